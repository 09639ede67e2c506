"""A run's `model/`: what each checkpoint needs for it, when it is written, and reading it back."""

import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit import liveness, migration
from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.checkpoint.store import damage, read_manifest
from toolkit.console import log
from toolkit.core.config import ExportConfig
from toolkit.core.hook import Hook
from toolkit.core.trainer import Trainer
from toolkit.data.any_tokenizer import OwnTokenizer, as_tokenizer
from toolkit.data.hub import Repository
from toolkit.disks import explaining_disk
from toolkit.distributed import deferred
from toolkit.distributed.pieces import local, piece_of
from toolkit.distributed.precision import DTYPES
from toolkit.distributed.world import join
from toolkit.errors import TrainingError, UsageError, some
from toolkit.experiment.folder import RunFolder
from toolkit.files import fingerprint
from toolkit.loaded_info import loaded_info, tokenizer_info
from toolkit.model_info import is_staged, model_info, whole_model
from toolkit.models import adapters, own_code, plain_export, pretrained, ties
from toolkit.models.export_folder import Live, export_checkpoint
from toolkit.models.model_files import holds_adapter, loading

Tensors = dict[str, Tensor]


class Export(Hook):
    """Writes the run's `model/` when it finishes, and puts what that takes into every checkpoint."""

    def __init__(self, tokenizer: Any = None) -> None:
        if isinstance(tokenizer, tokenizers.Tokenizer):
            tokenizer = as_tokenizer(tokenizer)
        elif isinstance(tokenizer, OwnTokenizer):
            tokenizer = tokenizer.own
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise UsageError(
                f"Export saves a transformers tokenizer, and this is a {type(tokenizer).__name__}. Wrap it in "
                "transformers.PreTrainedTokenizerFast, or save it yourself and use Export()."
            )
        self.tokenizer = tokenizer
        self.files: dict[str, bytes] = {}

    def on_run_start(self, trainer: Trainer) -> None:
        on_disk = explaining_disk("The model's config could not be written to a temporary folder", Path("$TMPDIR"))
        with on_disk, tempfile.TemporaryDirectory() as folder:
            if own_code.model_class(trainer.model):
                _describe(trainer.model, Path(folder))
            else:
                plain_export.describe(trainer.model, Path(folder))
            if self.tokenizer is not None:
                _save_tokenizer(self.tokenizer, Path(folder))
            paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
            self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def state_dict(self) -> dict[str, Any]:
        return {"model files": self.files}

    def on_run_end(self, trainer: Trainer) -> None:
        if not (trainer.finished and (folder := trainer.folder)):
            return
        is_split = is_staged(trainer.model) or any(isinstance(each, DTensor) for each in trainer.model.parameters())
        live = None if is_split else Live(trainer.model, trainer.engine.dtype)
        has_info = isinstance(self.tokenizer, transformers.PreTrainedTokenizerBase)
        chat_setup = tokenizer_info(self.tokenizer).chat_setup if has_info else {}
        with explaining_disk(f"The export in {folder.path} could not be completed", folder.path, "Nothing was lost."):
            join().on_main(lambda: _export_run(folder, trainer, self.files, live, chat_setup))
        log.info("The model is in %s", folder.model)

    def load_export(self, model: Any, folder: Path) -> None:
        """Give the model the weights of an export, on any layout. Adapters that are merged into it stay at zero."""
        sources: dict[Tensor, deferred.Source] = {}
        if holds_adapter(folder):
            wanted, stored = _adapter_weights(model, folder)
        elif own_code.model_class(model):
            exported = _open_stock(whole_model(model), folder)
            wanted, stored = _plain_weights(model), exported.state_dict(keep_vars=True)
            sources = deferred.sources(exported)
        else:
            path = folder / plain_export.WEIGHTS
            wanted, stored = saved_weights(model), load_file(path) if path.exists() else {}
        for name, tensor in wanted.items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise UsageError(f"{folder} is of another model, from {name} on. Give that run's model settings.")
            source = sources.get(stored[name]) or deferred.held(stored[name].detach())
            local(tensor).copy_(source(piece_of(tensor)))
            liveness.progress()


def _describe(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    kind = own_code.model_class(model)
    config.architectures = [kind.__name__]
    own_code.save_code(kind, config, folder)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if lora := loaded_info(model).lora:
        adapters.describe(model, lora, folder)


def _adapter_weights(model: Any, folder: Path) -> tuple[Tensors, Tensors]:
    """The model's tensors to fill, and the export's."""
    stored, optional = (
        adapters.read_adapter(model, folder, own_code.runs_own_code(model)),
        model_info(model).optional_weights,
    )
    trained = adapters.trained_weights(model)
    return {name: trained[name] for name in trained if name in stored or name not in optional}, stored


def _open_stock(model: Any, folder: Path) -> Any:
    """The export of this model, with deferred weights."""
    if loaded_info(model).quantization:
        raise UsageError(
            f"The checkpoints are gone, and the merged weights of {folder} do not fit a quantised model. "
            f"Score it as a model of its own: --model.name {folder} --eval.only, without --output_dir."
        )
    with loading("The run's model", str(folder)):
        files = Repository(str(folder), trusted=own_code.runs_own_code(model))
        exported, lacking, _ = pretrained.open_weights(
            own_code.model_class(model), files, files.config(), {"dtype": torch.float32}
        )
    if lacking:
        raise UsageError(f"{folder} has no weights for {some(lacking)}. Check that its files are whole.")
    if (classes := exported.config.id2label) != model.config.id2label:
        raise UsageError(f"{folder} has the classes {', '.join(classes.values())}. Give --data.labels in that order.")
    if loaded_info(model).lora and ties.has_tied_head(model) and not ties.has_tied_head(exported):
        raise UsageError(
            f"The checkpoints are gone, and the head of {folder} is no longer tied as its base's is. "
            f"Score it as a model of its own: --model.name {folder} --eval.only, without --output_dir."
        )
    return exported


def _plain_weights(model: Any) -> Tensors:
    """Under the names that they have without adapters."""
    return {
        name.replace(".base_layer", ""): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if "lora_" not in name and "row_changes" not in name
    }


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    source = Path(getattr(tokenizer, "vocab_file", None) or "")
    if source.suffix == ".model" and source.is_file():  # SentencePiece's own file, which converters ask for.
        shutil.copyfile(source, folder / source.name)


def _export_run(
    folder: RunFolder, trainer: Trainer, files: dict[str, bytes], live: Live | None, chat_setup: dict[str, Any]
) -> None:
    """Write `model/` unless it is current. An earlier export moves to `exports/`, and the user's own files stay."""
    step, last_step, lora_note = trainer.export_step, trainer.step, files.get(adapters.NOTE)
    trusted = loaded_info(trainer.model).trusted or own_code.has_code(files)  # Then that code is running already.
    before = migration.export_note(folder.read("exported"), folder.model)
    note: dict[str, Any] = {"step": step, "last step": last_step, "lora": json.loads(lora_note) if lora_note else None}
    _refuse_damage(folder.store.path(step), "state")
    saved = read_manifest(folder.store.path(step)).files
    digests = [entry["sha256"] for name, entry in sorted(saved.items()) if name.startswith("weights")]
    note["weights"] = fingerprint(digests)
    settings = trainer.config.export  # A recipe may have a setting of its own by this name.
    note["dtype"] = settings.dtype if isinstance(settings, ExportConfig) else "fp32"
    has_same_weights = before["step"] == step and before.get("weights", note["weights"]) == note["weights"]
    has_same_form = _form(before) == _form(note) and before.get("dtype", "fp32") == note["dtype"]
    is_current = folder.model.exists() and has_same_weights and has_same_form
    if is_current and _form(note) == "merged" and adapters.adapts_tied_layer(whole_model(trainer.model)):
        # An export that still ties them has the adapter of one layer merged into both.
        exported = Repository(str(folder.model), trusted=own_code.has_model_code(files))
        is_current = not exported.config().tie_word_embeddings
    if is_current:
        if before["last step"] != last_step:
            folder.write("exported", before | {"last step": last_step})
        return
    _refuse_damage(folder.store.path(step), "weights")
    earlier = _free_path(folder.path / "exports", f"step-{before['step'] or 0:08d}")
    export_checkpoint(folder.store.path(step), folder.model, lora_note, earlier, live, DTYPES[note["dtype"]], trusted)
    note["chat setup"] = chat_setup  # It stays with the run, since the model may be published.
    folder.write("exported", note | {"files": sorted(path.name for path in folder.model.iterdir())})
    if earlier.exists():
        for path in earlier.iterdir():
            if path.name not in before["files"] and not (folder.model / path.name).exists():
                shutil.move(path, folder.model)
        log.info("The earlier model is in %s", earlier)


def _refuse_damage(checkpoint: Path, kind: str) -> None:
    if problem := damage(checkpoint, prefix=kind):
        raise TrainingError(
            f"{checkpoint} is damaged ({problem}), so nothing was exported. Run the same command again, which goes on "
            "from a whole checkpoint."
        )


def _form(note: dict[str, Any]) -> str | None:
    """merged or adapter; None without LoRA."""
    return note["lora"]["export"] if note["lora"] else None


def _free_path(folder: Path, name: str) -> Path:
    path, number = folder / name, 1
    while path.exists():
        number += 1
        path = folder / f"{name}-{number}"
    return path
