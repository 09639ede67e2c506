"""A run's `model/`: what each checkpoint needs for it, when it is written, and reading it back."""

import copy
import json
import shutil
import tempfile
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from toolkit import migration
from toolkit.checkpoint.store import read_manifest
from toolkit.console import log
from toolkit.core.hook import Hook
from toolkit.distributed.pieces import Piece, local, piece_of
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.loaded_info import loaded_info
from toolkit.model_info import model_info
from toolkit.models import adapters, ties
from toolkit.models.export_folder import Live, export_checkpoint
from toolkit.runtime.folder import RunFolder

if TYPE_CHECKING:
    from toolkit.core.trainer import Trainer


class Export(Hook):
    """Writes the run's `model/` when it finishes, and puts what that takes into every checkpoint."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer
        self.files: dict[str, bytes] = {}

    def on_run_start(self, trainer: "Trainer") -> None:
        model: Any = trainer.model
        with tempfile.TemporaryDirectory() as folder:
            config = copy.deepcopy(model.config)
            config.architectures = [_class_of(model).__name__]
            config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.to_json_file(Path(folder) / "generation_config.json")
            if lora := loaded_info(model).lora:
                adapters.describe(model, lora, Path(folder))
            if self.tokenizer is not None:
                _save_tokenizer(self.tokenizer, Path(folder))
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def state_dict(self) -> dict[str, Any]:
        return {"model files": self.files}

    def on_run_end(self, trainer: "Trainer") -> None:
        if not (trainer.finished and (folder := trainer.folder)):
            return
        layout, note = trainer.engine.layout, self.files.get(adapters.NOTE)
        live = None if layout.splits_weights else Live(trainer.model, layout.dtype)
        layout.world.on_main(lambda: _export_run(folder, trainer, note, live))
        log.info("The model is in %s", folder.model)

    def load_export(self, model: Any, folder: Path) -> None:
        """Give the model the weights of an export, on any layout. Adapters that are merged into it stay at zero."""
        if adapters.holds_adapter(folder):
            stored = adapters.read_adapter(model, folder)
            wanted = adapters.trained_weights(model)
            wanted = {
                name: wanted[name]
                for name in wanted
                if name in stored or name not in model_info(model).optional_weights
            }
        else:
            exported = _class_of(model).from_pretrained(folder)
            if (classes := exported.config.id2label) != model.config.id2label:
                raise UsageError(
                    f"{folder} has the classes {', '.join(classes.values())}. Give --data.labels in that order."
                )
            if loaded_info(model).lora and ties.has_tied_head(model) and not ties.has_tied_head(exported):
                raise UsageError(
                    f"The checkpoints are gone, and the head of {folder} is no longer tied as its base's is. "
                    f"Score it as a model of its own: --model.name {folder} --eval.only, without --output_dir."
                )
            stored = exported.state_dict()
            wanted = {name.replace(".base_layer", ""): each for name, each in model.state_dict(keep_vars=True).items()}
            wanted = {name: each for name, each in wanted.items() if "lora_" not in name and "row_changes" not in name}
        for name, tensor in wanted.items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise UsageError(f"{folder} is of another model, from {name} on. Give that run's model settings.")
            piece_of(tensor).fill(local(tensor), Piece.whole(tensor.shape), stored[name])


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    source = Path(getattr(tokenizer, "vocab_file", None) or "")
    if source.suffix == ".model" and source.is_file():  # SentencePiece's own file, which converters ask for.
        shutil.copyfile(source, folder / source.name)


def _class_of(model: Any) -> Any:
    """The class that transformers has for a model, past FSDP2's subclass or the user's."""
    own = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return next(own, type(model))


def _export_run(folder: RunFolder, trainer: "Trainer", lora_note: bytes | None, live: Live | None) -> None:
    """Write `model/` unless it is current. An earlier export moves to `exports/`, and the user's own files stay."""
    step, last_step = trainer.export_step, trainer.step
    before = migration.export_note(folder.read("exported"), folder.model)
    note: dict[str, Any] = {"step": step, "last step": last_step, "lora": json.loads(lora_note) if lora_note else None}
    files = read_manifest(folder.store.path(step)).files
    note["weights"] = fingerprint(
        [entry["sha256"] for name, entry in sorted(files.items()) if name.startswith("weights")]
    )
    is_same = before["step"] == step and before.get("weights", note["weights"]) == note["weights"]
    forms = [each["lora"] and each["lora"]["export"] for each in (before, note)]
    is_current = folder.model.exists() and is_same and forms[0] == forms[1]
    if is_current and forms[0] == "merged" and adapters.adapts_tied_layer(trainer.model):
        is_current = not transformers.AutoConfig.from_pretrained(folder.model).tie_word_embeddings  # Or it is ruined.
    if is_current:
        if before["last step"] != last_step:
            folder.write("exported", before | {"last step": last_step})
        return
    names = (f"step-{before['step'] or 0:08d}" + (f"-{number}" if number > 1 else "") for number in count(1))
    earlier = next(path for name in names if not (path := folder.path / "exports" / name).exists())
    export_checkpoint(folder.store.path(step), folder.model, lora_note, earlier, live)
    folder.write("exported", note | {"files": sorted(path.name for path in folder.model.iterdir())})
    if earlier.exists():
        for path in earlier.iterdir():
            if path.name not in before["files"] and not (folder.model / path.name).exists():
                shutil.move(path, folder.model)
        log.info("The earlier model is in %s", earlier)
