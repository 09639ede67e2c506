"""A plain model folder from a checkpoint, made in one process whatever layout saved it."""

import copy
import json
import shutil
import tempfile
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from toolkit import migration
from toolkit.checkpoint.contents import Saved
from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.checkpoint.pieces import Piece, local, piece_of
from toolkit.checkpoint.store import read_manifest
from toolkit.console import log
from toolkit.core.folder import RunFolder
from toolkit.core.hook import Hook
from toolkit.errors import TrainingError, UsageError
from toolkit.files import fingerprint, whole_folder
from toolkit.models import lora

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
            config.architectures = [type(model).__name__.removeprefix("FSDP")]
            config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.to_json_file(Path(folder) / "generation_config.json")
            if hasattr(model, "lora"):
                lora.describe(model, Path(folder))
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def state_dict(self) -> dict[str, Any]:
        return {"model files": self.files}

    def on_run_end(self, trainer: "Trainer") -> None:
        if not (trainer.finished and (folder := trainer.folder)):
            return
        form = self.files.get(lora.NOTE)
        trainer.engine.layout.world.on_main(lambda: _export_run(folder, trainer.export_step, trainer.step, form))
        log.info("The model is in %s", folder.model)

    def load_export(self, model: Any, folder: Path) -> None:
        """Give the model the weights of an export, on any layout. Adapters that are merged into it stay at zero."""
        if lora.holds_adapter(folder):
            stored = load_file(folder / "adapter_model.safetensors")
            wanted = {
                f"base_model.model.{name.replace('.default', '')}": each for name, each in saved_weights(model).items()
            }
            lora.load_merged(folder)  # Refuses a changed base.
        else:
            exported = getattr(transformers, type(model).__name__.removeprefix("FSDP")).from_pretrained(folder)
            if (classes := exported.config.id2label) != model.config.id2label:
                raise UsageError(
                    f"{folder} has the classes {', '.join(classes.values())}. Give --data.labels in that order."
                )
            stored = exported.state_dict()
            wanted = {name.replace(".base_layer", ""): each for name, each in model.state_dict(keep_vars=True).items()}
            wanted = {name: each for name, each in wanted.items() if "lora_" not in name}
        for name, tensor in wanted.items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise UsageError(f"{folder} is of another model, from {name} on. Give that run's model settings.")
            piece_of(tensor).fill(local(tensor), Piece.whole(tensor.shape), stored[name])


def _export_run(folder: RunFolder, step: int, last_step: int, lora_note: bytes | None) -> None:
    """Write `model/` unless it is current. An earlier export moves to `exports/`, and the user's own files stay."""
    before = migration.export_note(folder.read("exported"), folder.model)
    note: dict[str, Any] = {"step": step, "last step": last_step, "lora": json.loads(lora_note) if lora_note else None}
    files = read_manifest(folder.store.path(step)).files
    note["weights"] = fingerprint(
        [entry["sha256"] for name, entry in sorted(files.items()) if name.startswith("weights")]
    )
    is_same = before["step"] == step and before.get("weights", note["weights"]) == note["weights"]
    forms = [each["lora"] and each["lora"]["export"] for each in (before, note)]
    if folder.model.exists() and is_same and forms[0] == forms[1]:
        if before["last step"] != last_step:
            folder.write("exported", before | {"last step": last_step})
        return
    names = (f"step-{before['step'] or 0:08d}" + (f"-{number}" if number > 1 else "") for number in count(1))
    earlier = next(path for name in names if not (path := folder.path / "exports" / name).exists())
    export_checkpoint(folder.store.path(step), folder.model, lora_note, earlier)
    folder.write("exported", note | {"files": sorted(path.name for path in folder.model.iterdir())})
    if earlier.exists():
        for path in earlier.iterdir():
            if path.name not in before["files"] and not (folder.model / path.name).exists():
                shutil.move(path, folder.model)
        log.info("The earlier model is in %s", earlier)


def export_checkpoint(
    checkpoint: str | Path, destination: str | Path, lora_note: bytes | None = None, earlier: Path | None = None
) -> None:
    """Write `destination`, whole or not at all. A checkpoint made without `Export` gives only model.safetensors."""
    saved = Saved(Path(checkpoint))
    states = [state for state in saved.state["parts"].values() if isinstance(state, dict) and "model files" in state]
    files = states[0]["model files"] if states else {}
    files |= {lora.NOTE: lora_note} if lora_note else {}  # --lora.export may have changed since.
    weights = {name: saved.weights.read(name) for name in saved.weights.names()}
    try:
        with whole_folder(Path(destination), earlier) as draft:
            for name, content in files.items():
                if (draft / name).resolve().is_relative_to(draft.resolve()):
                    (draft / name).parent.mkdir(exist_ok=True)
                    (draft / name).write_bytes(content)
            if files:
                transformers.utils.logging.disable_progress_bar()
                if lora.NOTE in files:
                    lora.export(draft, weights)
                else:
                    _assemble(draft, weights).save_pretrained(draft, max_shard_size="5GB")
                if (name := "generation_config.json") in files:
                    (draft / name).write_bytes(files[name])  # The run's own, in place of the default just written.
            else:
                log.warning("The run had no Export hook, so there is no config or tokenizer: only the weights.")
                save_file(weights, draft / "model.safetensors")
    except OSError as error:
        raise TrainingError(f"{destination} could not be written: {error}. Make room, and run this again.") from None


def _assemble(folder: Path, weights: dict[str, torch.Tensor]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])._from_config(config)
    slots = model.state_dict(keep_vars=True)
    filled = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in weights.items()}
    by_slot = {id(slots[name]): tensor for name, tensor in reversed(filled.items())}  # A tied weight is saved once.
    model.load_state_dict({name: filled.get(name, by_slot.get(id(slot))) for name, slot in slots.items()}, assign=True)
    return model
