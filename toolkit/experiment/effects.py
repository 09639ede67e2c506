"""A flag that can have no effect on the experiment is a mistake. These are the rules that find one.

Only typed flags are refused. A config file is shared between experiments, so its settings get a note. What a resume may
change freely is no reason: the launch's mode and layout, and the length of the run.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from toolkit.console import log
from toolkit.experiment.usage import Usage
from toolkit.optim.schedules import FALLING, resolve_schedule
from toolkit.settings import SettingError, Settings

# The recipes name these only to pass them on, or to fill them in.
_PASSED_ON = ("optim.lr", "eval.metrics")

# For each reading setting, the kinds of input that it is used for, and their name in a message.
_NAMED_FIELDS = ({"table", "json", "columns"}, "data with named fields")
_READ_BY = {
    "documents": ({"text"}, "a text file"),
    "columns": ({"table"}, "a CSV or TSV file"),
    "quoted": ({"table"}, "a CSV or TSV file"),
    "token_dtype": ({"tokens"}, "a file of token ids"),
    "encoding": ({"text", "table", "json"}, "a text, CSV or JSON file"),
    "special_tokens": ({"text", "texts", *_NAMED_FIELDS[0]}, "text"),
    "text_column": _NAMED_FIELDS,
    "config": ({"splits"}, "a data set with configs"),
    "split": ({"splits"}, "a data set or a folder with splits"),
}


class Effects:
    """The flags of one launch. Each `check` is called as soon as what it needs is known."""

    def __init__(self, config: Settings, flags: Collection[str], files: Mapping[str, str], usage: Usage) -> None:
        """`files` has the path of the file that gave a setting; `usage` is what the recipe's own code names."""
        self._config: Any = config
        self._flags, self._files, self._usage = flags, dict(files), usage

    def check_settings(self) -> None:
        self._check_optimizing()
        self._check_upkeep()
        self._check_model_and_loss()
        self._check_data()

    def _check_optimizing(self) -> None:
        config, refuse = self._config, self._refuse
        shape = resolve_schedule(config.schedule)
        if shape not in FALLING:
            reason = f"on the schedule {config.schedule.name or 'constant'}: only cosine, wsd and linear have a floor"
            refuse("schedule.floor", reason, "schedule.name")
        if shape in (OneCycleLR, CyclicLR):
            reason = f"under {shape.__name__}, which takes its rate from --schedule.args.max_lr"
            refuse("optim.lr", reason, "schedule.name", "schedule.args")
        if config.schedule.warmup_steps is not None:
            refuse("schedule.warmup_fraction", "beside --schedule.warmup_steps", "schedule.warmup_steps")
        if not config.beta2.c:
            refuse("beta2.init", "without --beta2.c", "beta2.c")
        if config.ramp.start is None:
            refuse("ramp.increment ramp.every", "without --ramp.start", "ramp.start")
        elif config.ramp.start == config.batch_size:
            reason = "where the ramp starts at the full --batch_size"
            refuse("ramp.start ramp.increment ramp.every", reason, "ramp.start", "batch_size")
        if not config.guard.spikes:
            refuse("guard.sigmas", "without --guard.spikes", "guard.spikes")
        follows_epochs = config.eval.each_epoch or self._usage.names & {"on_epoch_start", "on_epoch_end", "epoch"}
        if (config.max_steps or config.max_tokens) and not (config.epochs or follows_epochs):
            reason = "without --epochs or --eval.each_epoch"
            refuse("steps_per_epoch", reason, "epochs", "eval.each_epoch")

    def _check_upkeep(self) -> None:
        config, checkpoint, refuse = self._config, self._config.checkpoint, self._refuse
        if not (checkpoint.best or config.eval.patience):
            refuse("checkpoint.best_mode", "without --checkpoint.best", "checkpoint.best", "eval.patience")
        if checkpoint.milestone_weights_only and not (checkpoint.milestones and checkpoint.keep):
            reason = "with --checkpoint.keep 0" if checkpoint.milestones else "without --checkpoint.milestones"
            refuse("checkpoint.milestone_weights_only", reason, "checkpoint.milestones", "checkpoint.keep")
        if not set(config.log.trackers) - {"tensorboard"}:
            refuse("log.project", "without one of --log.trackers, such as wandb", "log.trackers")
            if config.log.trackers and not config.log.tensorboard:
                refuse("log.trackers", "beside --log.tensorboard false", "log.tensorboard")
        if self._has("eval.metrics") and not config.eval.metrics:
            names = "generate.max_new_tokens generate.answer_pattern generate.micro_batch_tokens"
            refuse(names, "without --eval.metrics", "eval.metrics")
        if self._has("eval.tasks") and not config.eval.tasks:
            refuse("eval.num_fewshot eval.apply_chat_template", "without --eval.tasks", "eval.tasks")
        if self._has("sample.prompts", "sample.tokens"):
            if not config.sample.tokens:
                refuse("sample.prompts sample.temperature sample.each_eval", "with --sample.tokens 0", "sample.tokens")
            elif not config.sample.prompts:
                reason = "without --sample.prompts"
                refuse("sample.tokens sample.temperature sample.each_eval", reason, "sample.prompts")
            if config.sample.each_eval and not config.log.tensorboard:
                reason = "with --log.tensorboard false, since the samples go there"
                refuse("sample.each_eval", reason, "log.tensorboard")

    def _check_model_and_loss(self) -> None:
        config, refuse, names = self._config, self._refuse, self._usage.names
        if self._has("model.name") and not config.model.name:
            refuse("model.from_scratch", "without --model.name, whose architecture it takes", "model.name")
        if self._has("lora.rank") and not config.lora.rank:
            refuse("lora.alpha lora.dropout lora.targets lora.export", "without --lora.rank", "lora.rank")
        if "DPO" in names:
            refuse("lora.dropout", "in this recipe: DPO turns dropout off, as the reference has none")
        if "Export" not in names:
            refuse("export.dtype", "in this recipe, which has no Export hook")
        if self._has("kd.divergence") and config.kd.divergence.lower() != "jsd":
            refuse("kd.beta", "without --kd.divergence jsd", "kd.divergence")
        if self._has("kd.ce_weight") and not config.kd.ce_weight:
            reason = "with --kd.ce_weight 0, since it is part of the cross-entropy"
            refuse("loss.label_smoothing loss.z_loss", reason, "kd.ce_weight")
        if self._has("teacher.name") and not (config.teacher.name or config.teacher.cache):
            of_loss = (
                "kd.weight kd.ce_weight kd.temperature kd.divergence kd.on_policy kd.max_new_tokens kd.hidden_weight"
            )
            of_teacher = "teacher.quantize teacher.shard teacher.trust_remote_code"
            refuse(f"{of_loss} {of_teacher}", "without --teacher.name", "teacher.name")
        if "TeacherCache" not in names:
            refuse("teacher.cache teacher.top_k", "in this recipe: only a causal language model's teacher is cached")
        if self._has("kd.on_policy") and not config.kd.on_policy and "Seq2Seq" not in names:
            refuse("kd.max_new_tokens", "without --kd.on_policy", "kd.on_policy")
        if names & {"Seq2Seq", "Classification"} and "CausalLM" not in names:
            refuse("loss.packed", "in this recipe: only a causal language model packs documents")
            if "Seq2Seq" not in names:
                refuse("loss.chunked", "in this recipe: only a language model's head is run in chunks")

    def _check_data(self) -> None:
        if not self._has("data.streaming"):
            return
        data, refuse = self._config.data, self._refuse
        if not data.streaming:
            refuse("data.shuffle_buffer", "without --data.streaming", "data.streaming")
        elif not self._config.shuffle:
            refuse("data.shuffle_buffer", "with --shuffle false", "shuffle")
        if data.prompt_column or data.completion_column:
            columns = ("data.prompt_column", "data.completion_column")
            refuse("data.messages_column", "beside --data.prompt_column or --data.completion_column", *columns)

    def check_text(self, data: Settings) -> None:
        """Once the data section is known to be read as documents."""
        names = self._usage.names
        makes_chats_too = "Chat" in names and "holds_conversations" not in names
        if self._is_the_data(data) and not makes_chats_too:
            reason = "on plain text, which has no turns and is not put in a template"
            self._refuse("data.train_on data.chat_template data.template_args", reason)

    def check_sources(self, data: Settings, sources: Mapping[str, tuple[Settings, set[str]]]) -> None:
        """`sources` has each one's reading settings and kinds of input, by its flag's name."""
        if not self._is_the_data(data):
            return
        for setting, (wanted, what) in _READ_BY.items():
            shared = [kinds for own, kinds in sources.values() if getattr(own, setting) == getattr(data, setting)]
            if not shared:
                self._refuse(f"data.{setting}", f"where every source has its own {setting}", *sources)
            elif not wanted & set().union(*shared):
                self._refuse(f"data.{setting}", f"on this data, none of which is {what}", *sources)
            for name, (_, kinds) in sources.items():
                if not wanted & kinds:
                    self._refuse(f"{name}.{setting}", f"on that source, none of which is {what}", name)

    def check_evaluation(self, has_validation: bool, has_test: bool, hooks_evaluate: bool) -> None:
        """Once the Trainer has its sets, which a recipe may take from anywhere."""
        has_benchmarks = self._has("eval.tasks", "data.validation") and self._config.eval.tasks
        if has_benchmarks and not (self._config.data.has_validation or has_test):  # They count as validation sets.
            self._refuse("eval.metrics", "without a validation or test set")
        if has_validation or self._config.eval.only:
            return
        if not (hooks_evaluate and self._config.eval.is_regular):
            asked = [name for name in ("eval.every", "eval.each_epoch", "sample.each_eval") if self._value(name)]
            self._refuse(" ".join(asked), "without a validation set, named or held out")
        if not hooks_evaluate:
            self._refuse("eval.at_start", "without a validation set, named or held out")
        if not has_test:
            self._refuse("eval.max_rows eval.metrics", "without a validation or test set")

    def _refuse(self, names: str, reason: str, *causes: str) -> None:
        """`causes` are the settings that leave those of `names` without effect."""
        if any(map(self._usage.may_set, causes)):
            return
        for name in names.split():
            if not self._has(".".join(name.split(".")[:2])):
                continue
            if self._usage.may_read(name) and name not in _PASSED_ON:
                continue
            if name in self._flags:
                raise SettingError(
                    name, f"has no effect {reason}. Drop the flag, or change the run so that it applies."
                )
            if path := self._files.pop(name, None):
                log.info("%s: %s has no effect %s.", path, name, reason)

    def _is_the_data(self, data: Settings) -> bool:
        return data is getattr(self._config, "data", None)

    def _has(self, *names: str) -> bool:
        """Whether these are the toolkit's settings. A recipe may have its own of the same names."""
        for name in names:
            section, _, field = name.rpartition(".")
            owner = getattr(self._config, section, None) if section else self._config
            ours = [cls for cls in type(owner).__mro__ if cls.__module__.startswith("toolkit.")]
            if not any(field in getattr(cls, "__dataclass_fields__", ()) for cls in ours):
                return False
        return True

    def _value(self, name: str) -> Any:
        section, _, field = name.partition(".")
        return getattr(getattr(self._config, section, None), field, None)
