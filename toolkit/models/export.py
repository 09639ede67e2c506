"""A plain model folder from a checkpoint, made in one process whatever layout saved it."""

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from toolkit.checkpoint.contents import Saved
from toolkit.console import log
from toolkit.core.hook import Hook
from toolkit.errors import TrainingError
from toolkit.files import whole_folder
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
        step, form = trainer.export_step, self.files.get(lora.NOTE)
        note = [step, trainer.step, form and form.decode()]

        def export() -> None:
            if not (folder.model.exists() and folder.read("exported") == note):
                export_checkpoint(folder.store.path(step), folder.model, form)
                folder.write("exported", note)

        trainer.engine.layout.world.on_main(export)
        log.info("The model is in %s", folder.model)


def export_checkpoint(checkpoint: str | Path, destination: str | Path, lora_note: bytes | None = None) -> None:
    """Replace `destination`, whole or not at all. A checkpoint made without `Export` gives only model.safetensors."""
    saved = Saved(Path(checkpoint))
    states = [state for state in saved.state["parts"].values() if isinstance(state, dict) and "model files" in state]
    files = states[0]["model files"] if states else {}
    files |= {lora.NOTE: lora_note} if lora_note else {}  # --lora.export may have changed since.
    weights = {name: saved.weights.read(name) for name in saved.weights.names()}
    try:
        with whole_folder(Path(destination)) as draft:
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
