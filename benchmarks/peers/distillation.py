"""Distillation as a plain loop on both models' full logits."""

import torch
import torch.nn.functional as F
from peers.common import DEVICE, adamw, autocast, flags, update, windows
from transformers import AutoModelForCausalLM


def main() -> None:
    args = flags()
    student = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE).train()
    frozen = torch.bfloat16 if args.precision == "bf16" else torch.float32
    teacher = AutoModelForCausalLM.from_pretrained(args.teacher, dtype=frozen).to(DEVICE).eval()
    optimizer = adamw(student, args.lr)
    for step, rows in enumerate(windows(args).to(DEVICE).split(args.rows), 1):
        with autocast(args):
            with torch.no_grad():
                theirs = teacher(rows[:, :-1], use_cache=False).logits.flatten(0, 1).float().log_softmax(-1)
            ours = student(rows[:, :-1], use_cache=False).logits.flatten(0, 1).float().log_softmax(-1)
        divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        loss = 0.5 * F.nll_loss(ours, rows[:, 1:].flatten()) + 0.5 * divergence
        del ours, theirs
        update(step, loss, student, optimizer)


if __name__ == "__main__":
    main()
