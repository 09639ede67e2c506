"""transformers.Trainer and TRL's SFTTrainer, on token ids or on questions and answers."""

import argparse
import json
import tempfile
from typing import Any

import torch
import transformers
from peers.common import DECAY, DEVICE, flags, windows


class Report(transformers.TrainerCallback):
    def on_log(self, arguments: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:
            if DEVICE.type == "cuda":  # The step is timed by this line.
                torch.cuda.synchronize()
            print(f"step {state.global_step} loss {logs['loss']:.4f}")


def examples(args: argparse.Namespace, tokenizer: Any) -> list[dict[str, list[int]]]:
    """Each question joined to its answer, with the loss on the answer and its end."""
    rows = []
    for line in args.data.read_text(encoding="utf-8").splitlines()[: args.rows * args.steps]:
        question, answer = (json.loads(line)[key] for key in ("question", "answer"))
        encoded = tokenizer(question + answer + tokenizer.eos_token, return_offsets_mapping=True)
        ends = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        labels = [token if end > len(question) else -100 for token, (_, end) in ends]
        rows.append({"input_ids": encoded["input_ids"], "labels": labels})
    return rows


def training_arguments(args: argparse.Namespace, folder: str) -> dict[str, Any]:
    micro_rows = args.micro_rows or args.rows
    return {
        "output_dir": folder,
        "max_steps": args.steps,
        "per_device_train_batch_size": micro_rows,
        "gradient_accumulation_steps": args.rows // micro_rows,
        "learning_rate": args.lr,
        "weight_decay": DECAY,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": args.precision == "bf16",
        "use_cpu": DEVICE.type == "cpu",
        "torch_compile": args.compile,
        "gradient_checkpointing": args.recompute,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # It would wait for the device in every micro-batch.
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def main() -> None:
    args = flags()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    trainer_class, arguments_class, parts = transformers.Trainer, transformers.TrainingArguments, {}
    data: Any = examples(args, tokenizer) if args.variant else None
    if args.variant == "trl":
        import datasets
        import trl

        trainer_class, arguments_class, parts = trl.SFTTrainer, trl.SFTConfig, {"processing_class": tokenizer}
        data = datasets.Dataset.from_list(data)
    elif args.variant == "padded":
        parts = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer)}
    elif args.variant == "flattened":
        parts = {"data_collator": transformers.DataCollatorWithFlattening()}
    else:
        data = [{"input_ids": row[:-1], "labels": row[:-1], "shift_labels": row[1:]} for row in windows(args)]

    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments_class(**training_arguments(args, folder))
        trainer_class(model, arguments, train_dataset=data, callbacks=[Report()], **parts).train()


if __name__ == "__main__":
    main()
