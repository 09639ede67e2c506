"""The config that a Trainer takes. Most sections are defined beside the code that reads them."""

from dataclasses import dataclass
from typing import Any, Literal

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from toolkit.checkpoint.config import CheckpointConfig
from toolkit.core.guard import GuardConfig, parse_ranges
from toolkit.distributed.blocks import Recompute
from toolkit.distributed.layout import ParallelConfig
from toolkit.errors import UsageError, suggest
from toolkit.loader.plan import Plan, RampConfig
from toolkit.loader.planner import Budget
from toolkit.optim import Beta2Config, OptimConfig, ScheduleConfig
from toolkit.settings import SettingError, Settings, flat, setting


def is_multiple(step: int, every: int) -> bool:
    """Whether an interval falls on this step. One of 0 never does."""
    return every > 0 and step % every == 0


@dataclass
class EvalConfig(Settings):
    """When to evaluate, and on how many rows."""

    every: int = setting(0, minimum=0, neutral=True)
    """Steps between evaluations; 0 means only at the end."""
    each_epoch: bool = setting(False, neutral=True)
    """Evaluate at the end of every epoch too."""
    at_start: bool = setting(False, neutral=True)
    """Evaluate before the first step too, as a baseline. It is never the best, and test sets are left out."""
    micro_batch_size: int | None = setting(None, minimum=1, per_launch=True)
    """Rows per forward pass in evaluation. Unset: as in training."""
    max_rows: int | None = setting(None, minimum=1, neutral=True)
    """Score only this many rows from the start of each set."""
    patience: int = setting(0, minimum=0)
    """Finish early after this many evaluations in a row without a new best (by checkpoint.best, or else the loss);
    0 means never."""
    only: bool = setting(False, per_launch=True)
    """Evaluate the model as it is, and train nothing."""

    @property
    def is_regular(self) -> bool:
        """Whether there are evaluations before the end."""
        return self.every > 0 or self.each_epoch


@dataclass
class LogConfig(Settings):
    """How often to log metrics, and to which trackers."""

    every: int = setting(10, minimum=0)
    """Steps between logs; 0 means only at the end."""
    tensorboard: bool = True
    """Write to the run's tensorboard/ folder."""
    trackers: list[str] = setting(list)
    """More of Accelerate's trackers, such as wandb or mlflow."""
    project: str | None = None
    """The project in those trackers, which MLflow calls an experiment. Unset: the name of the recipe."""
    name: str | None = None
    """The run's name in trackers and plots. Unset: the name of its folder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.trackers:
            if name not in LOGGER_TYPE_TO_CLASS:
                raise SettingError("trackers", f"does not know {name}. {suggest(name, LOGGER_TYPE_TO_CLASS)}")
            is_built_in = LOGGER_TYPE_TO_CLASS[name].__module__ == "accelerate.tracking"
            if is_built_in and name not in map(str, get_available_trackers()):
                raise SettingError("trackers", f"needs {name}, which is not installed. Run `pip install {name}`.")


@dataclass
class ExportConfig(Settings):
    """The form of the finished model in the run's model/ folder."""

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the exported weights. Giving a finished run another one exports it again."""


@dataclass
class TrainConfig(Settings):
    """The settings of the loop: its length, batches and precision, and a section for each of its parts."""

    output_dir: str | None = setting(None, per_launch=True)
    """The run's folder. Running again with it resumes. Unset in a recipe: a folder in runs/, chosen by the settings."""
    max_steps: int | None = setting(None, minimum=1)
    """Length of the whole run in steps. With another length too, whichever comes first."""
    epochs: int | None = setting(None, minimum=1)
    """Length of the whole run in epochs. With no length given: 1."""
    max_tokens: int | None = setting(None, minimum=1)
    """Length of the whole run in tokens, as train/tokens counts them. It ends with the step that reaches them."""
    steps_per_epoch: int | None = setting(None, minimum=1)
    """Call this many steps an epoch, for data that has no end."""
    stop_after: int | None = setting(None, minimum=1, per_launch=True)
    """Steps in this launch; then save and exit, leaving the schedule as planned."""
    time_limit: float | None = setting(None, minimum=0, per_launch=True)
    """Minutes in this launch; then save and exit."""
    batch_size: int = setting(8, minimum=1)
    """Rows per step, over all ranks."""
    micro_batch_size: int | Literal["auto"] | None = setting(None, minimum=1, per_launch=True)
    """Rows per forward pass on each rank. Lower it to save memory, or give auto to find what fits. Unset: all of the
    rank's rows at once, or in a pipeline two micro-batches for each stage."""
    micro_batch_tokens: int | None = setting(None, minimum=1, per_launch=True)
    """Tokens per forward pass, in place of rows. Padding counts, and a longer row goes alone."""
    dry_run: bool = setting(False, per_launch=True)
    """Take a worst-case step that changes nothing, report peak memory and the expected duration, and exit."""
    seed: int = setting(0, minimum=0)
    """Seeds the initial weights, the order of rows and dropout."""
    shuffle: bool = True
    """Visit the rows in a new order every epoch."""
    skip_batches: str = ""
    """Steps whose batch is consumed and not trained on, as 2-5,9 (both ends included)."""
    workers: int = setting(0, minimum=0, per_launch=True)
    """Processes per rank that load batches ahead. A stream reads ahead by itself."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] | None = None
    """Precision of the forward pass; weights stay fp32. Unset: Accelerate's bf16 or fp16 if it was given one, or else
    bf16 on a CUDA GPU that has it, or else fp32. auto also takes bf16 on a CPU that has it."""
    compile: bool = setting(False, per_launch=True)
    """Compile the model's blocks, and on a GPU a language model's loss, which slows the first steps."""
    activation_checkpointing: Recompute = setting(False, per_launch=True)
    """Recompute each block's activations in the backward pass, to save memory: false, true or selective. selective
    keeps the outputs of attention and of the narrow layers, which takes more memory than true and less time."""
    deterministic: bool = setting(False, neutral=True)
    """Use only deterministic kernels, which a bit-identical resume needs on a GPU."""
    tune_allocator: bool = setting(False, per_launch=True)
    """On a CPU under glibc, keep freed memory in the process. Faster; but where batches vary in shape, it can take
    much more memory."""
    optim: OptimConfig = setting(OptimConfig)
    schedule: ScheduleConfig = setting(ScheduleConfig)
    beta2: Beta2Config = setting(Beta2Config)
    ramp: RampConfig = setting(RampConfig)
    guard: GuardConfig = setting(GuardConfig)
    eval: EvalConfig = setting(EvalConfig)
    log: LogConfig = setting(LogConfig, neutral=True)
    checkpoint: CheckpointConfig = setting(CheckpointConfig)
    export: ExportConfig = setting(ExportConfig, neutral=True)
    parallel: ParallelConfig = setting(ParallelConfig, per_launch=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_ranges(self.skip_batches, "skip_batches")
        if self.ramp.start and self.ramp.start > self.batch_size:
            raise SettingError("ramp.start", f"must be at most --batch_size, which is {self.batch_size}.")
        if self.micro_batch_size and self.micro_batch_tokens:
            raise SettingError("micro_batch_tokens", "takes the place of --micro_batch_size. Drop one of them.")

    @property
    def micro_batch_budget(self) -> Budget:
        """Until `auto` has been resolved, the one size that is sure to fit."""
        return Budget(1 if self.micro_batch_size == "auto" else self.micro_batch_size, self.micro_batch_tokens)

    def plan(self, length: int | None = None) -> Plan:
        """The run's steps, over data of `length` rows."""
        epochs = self.epochs or (None if self.max_steps or self.max_tokens else 1)
        return Plan(self.batch_size, self.ramp, self.max_steps, epochs, self.steps_per_epoch, length)

    def refuse_overridden(self, optimizer: Any, scheduler: Any) -> None:
        """A setting that a passed optimizer or scheduler would override is a mistake."""
        if scheduler is not None and (optimizer is None or getattr(scheduler, "optimizer", optimizer) is not optimizer):
            raise UsageError("A passed scheduler needs its own optimizer passed too, as optimizer=.")
        untouched = flat(TrainConfig())
        for name, value in flat(self).items():
            if value == untouched.get(name, value) or name == "optim.max_grad_norm":
                continue
            for section, kind, passed in (("optim.", "optimizer", optimizer), ("schedule.", "scheduler", scheduler)):
                if passed is not None and name.startswith(section):
                    raise UsageError(f"--{name} is set, but the {kind} that was passed would override it. Drop one.")
