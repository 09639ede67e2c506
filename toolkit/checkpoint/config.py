"""When checkpoints are saved, how many are kept, and where they are uploaded."""

from dataclasses import dataclass
from typing import Literal

from toolkit.settings import SettingError, Settings, setting


@dataclass
class CheckpointConfig(Settings):
    """When to save checkpoints, which to keep, where to upload them, and which to start from."""

    every: int = setting(1000, minimum=0, neutral=True)
    """Steps between checkpoints; 0 means only at the end. A rollback returns to these."""
    minutes: float = setting(0.0, minimum=0, neutral=True)
    """Also save when this many minutes have passed since the last checkpoint; 0 means never."""
    at_start: bool = setting(False, neutral=True)
    """Keep a checkpoint from before the first step."""
    keep: int = setting(3, minimum=0, neutral=True)
    """Newest checkpoints to keep, 0 for all. The best one, milestones and the one for a rollback are kept too."""
    milestones: int = setting(0, minimum=0, neutral=True)
    """Steps between checkpoints that are never pruned; 0 means none."""
    milestone_weights_only: bool = setting(False, neutral=True)
    """Drop a milestone's optimizer state once it is no longer among the newest."""
    best: str | None = None
    """Keep the checkpoint that is best by this metric, such as loss or eval/validation/accuracy."""
    best_mode: Literal["min", "max"] | None = None
    """Which way is better. Unset: min for a loss, perplexity or bits per byte, max for other built-in metrics."""
    export: Literal["last", "best"] | None = setting(None, neutral=True)
    """The weights that a finished run ends with, scores on the test set, and exports. Unset: the best where
    checkpoint.best is set, or else the last."""
    background: bool = setting(True, neutral=True)
    """Write while training goes on, from a copy in host memory."""
    upload: str | None = setting(None, neutral=True)
    """An fsspec URL, such as s3://bucket/run, that checkpoints are copied to and resumed from."""
    resume: str | None = setting(None, per_launch=True)
    """A chosen checkpoint's folder to branch from into a new output_dir, or with --eval.only to score. A branch may
    change the sources of its data."""
    weights_only: bool = setting(False, per_launch=True)
    """Take only the weights from --checkpoint.resume, and start at step 1 with a new optimizer."""
    restart_data: bool = setting(False, per_launch=True)
    """Accept other data or another seed: keep weights, optimizer and step, and start the data from its beginning."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights_only and not self.resume:
            raise SettingError("weights_only", "needs --checkpoint.resume, the checkpoint to take them from.")
        if self.export == "best" and not self.best:
            raise SettingError("export", "best needs --checkpoint.best, the metric that decides.")

    @property
    def ends_with_best(self) -> bool:
        return bool(self.best) and self.export != "last"
