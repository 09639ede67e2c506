"""Write what the model predicted beside what it should have."""

import json
from collections.abc import Sequence
from functools import partial

from toolkit.console import log
from toolkit.core.hook import Hook
from toolkit.core.trainer import Trainer
from toolkit.experiment.folder import RunFolder
from toolkit.files import write_atomically
from toolkit.metric_keys import is_test
from toolkit.side_channels import SideChannel


class Predictions(Hook):
    """After each evaluation, writes the rows that `Scored` gathered to `predictions/<set>-step-N.jsonl`.

    With `labels`, classes are written by name.
    """

    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.labels = labels
        self._channel = SideChannel("Writing predictions", "file")

    evaluates = False

    def on_eval_end(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        folder = trainer.folder
        listed = {name: columns for name, columns in trainer.listed.items() if columns}
        if not (listed and folder and trainer.accelerator.is_main_process):
            return
        if trainer.config.eval.only and folder.has_trained():
            log.info("The predictions are not saved. To get them, score these weights in a new --output_dir.")
            return
        if trainer.config.eval.only:  # The folder is claimed only once there are scores to write.
            folder.refuse_foreign_files()
        for name, columns in listed.items():
            if self.labels:
                columns = {key: [self.labels[index] for index in values] for key, values in columns.items()}
            rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
            step = trainer.export_step if is_test(name) else trainer.step
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            write = partial(_write, trainer, folder, f"predictions/{name}-step-{step:08d}.jsonl", text)
            self._channel.attempt(write, loses=1, now=True)


def _write(trainer: Trainer, folder: RunFolder, name: str, text: str) -> None:
    if trainer.config.eval.only:
        folder.private.mkdir(parents=True, exist_ok=True)
    write_atomically(trainer.file(name), text)
