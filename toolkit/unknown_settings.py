"""What to tell someone who gives a setting that does not exist. Often it is one of Trainer's, TRL's or Axolotl's."""

from collections.abc import Collection

from toolkit.errors import suggest

_BETAS = "It takes both betas, as in [0.9,0.95]."
_ACCUMULATION = "It is per_device_train_batch_size x gradient_accumulation_steps x devices."
_BEST = "It takes the metric's name, such as loss."
_ANSWERS = "By default only the answers are targets; all adds the prompts."

# By an argument of TrainingArguments or of transformers' example scripts: the setting here, and what differs.
TRAINER_NAMES = {
    "num_train_epochs": ("epochs", ""),
    "per_device_train_batch_size": ("micro_batch_size", "The whole step's rows, over all devices, are batch_size."),
    "gradient_accumulation_steps": ("batch_size", _ACCUMULATION),
    "auto_find_batch_size": ("micro_batch_size", "Set it to auto."),
    "learning_rate": ("optim.lr", ""),
    "max_grad_norm": ("optim.max_grad_norm", ""),
    "weight_decay": ("optim.weight_decay", ""),
    "optim": ("optim.name", "It takes a name such as adamw."),
    "optim_args": ("optim.args", ""),
    "adam_beta1": ("optim.args.betas", _BETAS),
    "adam_beta2": ("optim.args.betas", _BETAS),
    "adam_epsilon": ("optim.args.eps", ""),
    "lr_scheduler_type": ("schedule.name", ""),
    "lr_scheduler_kwargs": ("schedule.args", ""),
    "warmup_steps": ("schedule.warmup_steps", ""),
    "warmup_ratio": ("schedule.warmup_fraction", ""),
    "label_smoothing_factor": ("loss.label_smoothing", ""),
    "bf16": ("precision", "Set it to bf16."),
    "fp16": ("precision", "Set it to fp16."),
    "gradient_checkpointing": ("activation_checkpointing", ""),
    "torch_compile": ("compile", ""),
    "full_determinism": ("deterministic", ""),
    "logging_steps": ("log.every", ""),
    "report_to": ("log.trackers", ""),
    "project": ("log.project", ""),
    "eval_strategy": ("eval.each_epoch", "For an interval in steps, there is eval.every."),
    "eval_steps": ("eval.every", ""),
    "eval_on_start": ("eval.at_start", ""),
    "per_device_eval_batch_size": ("eval.micro_batch_size", ""),
    "do_eval": ("eval.only", "That scores without training. A run that trains evaluates anyway."),
    "save_strategy": ("checkpoint.every", "It takes a number of steps."),
    "save_steps": ("checkpoint.every", ""),
    "save_total_limit": ("checkpoint.keep", ""),
    "save_only_model": ("checkpoint.milestone_weights_only", "It applies to checkpoint.milestones."),
    "load_best_model_at_end": ("checkpoint.best", _BEST),
    "metric_for_best_model": ("checkpoint.best", _BEST),
    "greater_is_better": ("checkpoint.best_mode", "Set it to max or min."),
    "resume_from_checkpoint": ("checkpoint.resume", "A run resumes from its own newest checkpoint without it."),
    "dataloader_num_workers": ("workers", ""),
    "train_sampling_strategy": ("shuffle", "Set it to false for the data's own order."),
    "torch_empty_cache_steps": ("monitor.gc_every", ""),
    "ddp_timeout": ("parallel.timeout", "It is in minutes."),
    "model_name_or_path": ("model.name", ""),
    "tokenizer_name": ("model.tokenizer", ""),
    "dataset_name": ("data.train", ""),
    "train_file": ("data.train", ""),
    "validation_file": ("data.validation", ""),
    "block_size": ("data.seq_len", ""),
    "max_seq_length": ("data.seq_len", ""),
    # TRL's.
    "model_revision": ("model.revision", ""),
    "trust_remote_code": ("model.trust_remote_code", ""),
    "attn_implementation": ("model.attention", ""),
    "max_length": ("data.seq_len", ""),
    "dataset_text_field": ("data.text_column", ""),
    "chat_template_path": ("data.chat_template", ""),
    "assistant_only_loss": ("data.train_on", _ANSWERS),
    "completion_only_loss": ("data.train_on", _ANSWERS),
    "use_peft": ("lora.rank", "A rank above 0 turns LoRA on."),
    "lora_r": ("lora.rank", ""),
    "lora_alpha": ("lora.alpha", ""),
    "lora_dropout": ("lora.dropout", ""),
    "lora_target_modules": ("lora.targets", ""),
    "load_in_4bit": ("model.quantize", "Set it to nf4."),
    "beta": ("dpo.beta", ""),
    "loss_type": ("dpo.loss", ""),
    # Axolotl's.
    "base_model": ("model.name", ""),
    "datasets": ("data.train", ""),
    "test_datasets": ("data.validation", ""),
    "val_set_size": ("data.holdout", ""),
    "dataset_prepared_path": ("data.cache_dir", ""),
    "sequence_len": ("data.seq_len", ""),
    "chat_template": ("data.chat_template", ""),
    "train_on_inputs": ("data.train_on", _ANSWERS),
    "adapter": ("lora.rank", "For QLoRA, also set model.quantize to nf4."),
    "lora_target_linear": ("lora.targets", "Its default is every linear layer."),
    "num_epochs": ("epochs", ""),
    "optimizer": ("optim.name", "It takes a name such as adamw."),
    "lr_scheduler": ("schedule.name", ""),
    "evals_per_epoch": ("eval.every", "It takes a number of steps."),
    "saves_per_epoch": ("checkpoint.every", "It takes a number of steps."),
    "early_stopping_patience": ("eval.patience", ""),
    "loss_watchdog_threshold": ("guard.spikes", "It is a switch, and finds its own threshold."),
    "wandb_project": ("log.project", ""),
    "wandb_name": ("log.name", ""),
    "context_parallel_size": ("parallel.context", ""),
}

_NO_COUNTERPART = "This setting has no counterpart here. Drop it."
_LAUNCHER = "Sharding is chosen with accelerate launch --config_file."
# Those that are no setting here, and what to do.
TRAINER_ONLY = {
    "do_train": "A run trains unless eval.only is set. Drop it.",
    "average_tokens_across_devices": "A task that weighs by tokens always does that. Drop it.",
    "ignore_data_skip": "A resume seeks to its row at no cost. Drop it.",
    "fsdp": _LAUNCHER,
    "fsdp_config": _LAUNCHER,
    "deepspeed": _NO_COUNTERPART,
    "push_to_hub": _NO_COUNTERPART,
    "neftune_noise_alpha": _NO_COUNTERPART,
    "use_liger_kernel": _NO_COUNTERPART,
    "tf32": _NO_COUNTERPART,
    "dataloader_drop_last": _NO_COUNTERPART,
    **dict.fromkeys(
        ("load_in_8bit", "use_dora", "use_rslora", "lora_modules_to_save", "activation_offloading"), _NO_COUNTERPART
    ),
    **dict.fromkeys(
        ("packing", "padding_free", "sample_packing", "pad_to_sequence_len"),
        "Rows always run without padding, and batch_size counts examples. Drop it.",
    ),
    "precompute_ref_log_probs": "The reference is always scored first. Drop it.",
}


def trainer_hint(name: str, known: Collection[str], spelling: str = '"{}"') -> str:
    """What stands for an argument of transformers.Trainer among the `known` settings. Empty for any other name."""
    if name in TRAINER_NAMES:
        ours, difference = TRAINER_NAMES[name]
        if any(f"{ours}.".startswith(f"{setting}.") for setting in known):
            return f"Did you mean {spelling.format(ours)}? {difference}".strip()
    return TRAINER_ONLY.get(name, "")


def flag_hint(name: str, known: Collection[str]) -> str:
    """For a flag that is none of the `known` settings, which are given by their dotted names."""
    return _elsewhere(name, known, "--{}") or suggest(name, known, "--")


def key_hint(name: str, known: Collection[str]) -> str:
    """The same for a key in Python or YAML. A misspelt key is compared with those of its own section."""
    section, dot, key = name.rpartition(".")
    inside = section + dot
    siblings = [setting.removeprefix(inside).partition(".")[0] for setting in known if setting.startswith(inside)]
    return _elsewhere(name, known, '"{}"') or suggest(key, siblings)


def _elsewhere(name: str, known: Collection[str], spelling: str) -> str:
    """Where the name is not misspelt, but is Trainer's or lacks its section."""
    if hint := trainer_hint(name.rpartition(".")[2], known, spelling):
        return hint
    same_ending = [spelling.format(setting) for setting in known if setting.endswith(f".{name}")]
    return f"Did you mean {' or '.join(same_ending)}?" if same_ending else ""
