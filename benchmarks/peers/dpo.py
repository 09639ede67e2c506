"""TRL's DPOTrainer, on pairs of messages."""

import json
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from peers.common import flags
from peers.trainer import Report, training_arguments


class TimedReference(trl.DPOTrainer):
    def _precompute_ref_logps(self, dataset: Any, *arguments: Any) -> Any:
        began = time.perf_counter()
        scored = super()._precompute_ref_logps(dataset, *arguments)
        print(f"{len(dataset)} pairs scored in {time.perf_counter() - began:.2f} s")
        return scored


def main() -> None:
    args = flags()
    is_half = args.lora_rank and args.precision == "bf16"  # A frozen base needs no master weights.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16 if is_half else torch.float32
    )
    data = datasets.Dataset.from_list([json.loads(line) for line in args.data.read_text(encoding="utf-8").splitlines()])
    lora = None
    if args.lora_rank:
        lora = peft.LoraConfig(
            r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.DPOConfig(
            **training_arguments(args, folder), max_length=args.length, precompute_ref_log_probs=args.precompute
        )
        TimedReference(model, args=arguments, train_dataset=data, callbacks=[Report()], peft_config=lora).train()


if __name__ == "__main__":
    main()
