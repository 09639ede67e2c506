"""A plain model folder from a checkpoint, made in one process whatever layout saved it.

The weights are `Streamed` throughout, so no step holds the model.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from toolkit import seeds
from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.tensor_file import as_bytes
from toolkit.console import log
from toolkit.data.hub import Repository
from toolkit.disks import explaining_disk
from toolkit.distributed.precision import DTYPES
from toolkit.errors import TrainingError, UsageError
from toolkit.files import whole_folder
from toolkit.models import (
    adapters,
    card,
    export_check,
    export_dtype,
    export_weights,
    own_code,
    plain_export,
    pretrained,
    ties,
)
from toolkit.models.export_check import Probe, WrongExport
from toolkit.models.lora import ROWS
from toolkit.models.model_files import Adapter, holds_adapter
from toolkit.models.portable import calls_head_untied, make_portable
from toolkit.models.streamed import blocks, from_source, same, stream_weights
from toolkit.side_channels import is_device_error

Tensors = dict[str, Tensor]

_ADVICE = "An export holds a config and weights: see whether the recipe changes the model beyond those."


class Live(NamedTuple):
    """The model of a run that is not sharded, and that run's precision."""

    model: Any
    dtype: torch.dtype


class _Draft(NamedTuple):
    """The folder that is being written, and what was asked of it."""

    folder: Path
    dtype: torch.dtype
    trusted: bool

    def files(self) -> Repository:
        return Repository(str(self.folder), trusted=self.trusted)

    def config(self) -> Any:
        return self.files().config()

    def model_class(self) -> Any:
        return own_code.exported_class(self.folder, self.config(), self.trusted)


class _Written(NamedTuple):
    exact: Tensors
    stored: Tensors
    """In the types that the files have."""


def export_checkpoint(
    checkpoint: str | Path,
    destination: str | Path,
    lora_note: bytes | None = None,
    earlier: Path | None = None,
    live: Live | None = None,
    dtype: torch.dtype = torch.float32,
    trusted: bool = False,
) -> None:
    """Write `destination`, whole and checked or not at all.

    A checkpoint made without `Export` gives only model.safetensors. Code that came with the model runs if `trusted`.
    """
    saved = Saved(Path(checkpoint))
    states = [state for state in saved.state["parts"].values() if isinstance(state, dict) and "model files" in state]
    files = states[0]["model files"] if states else {}
    files |= {adapters.NOTE: lora_note} if lora_note else {}  # --lora.export may have changed since.
    if own_code.has_code(files) and not trusted:
        raise UsageError(
            f"{checkpoint} holds Python code that came with its model, which the export would run with your "
            "permissions. If you trust that model, run `toolkit export` with --trust_remote_code."
        )
    trusts_model = own_code.has_model_code(files)
    reader = saved.weights
    weights = {
        name: from_source(partial(reader.read, name), reader.shape(name), reader.dtype(name)) for name in reader.names()
    }
    transformers.utils.logging.disable_progress_bar()
    comfort = f"The weights are safe in {checkpoint}."
    on_disk = explaining_disk(f"{destination} could not be written", Path(destination).parent, comfort)
    try:
        with on_disk, seeds.seeded(0), whole_folder(Path(destination), earlier) as draft:
            _write_files(draft, files)
            if "config.json" in files and not trusts_model:  # A model's own code may load its parts by those names.
                _forget_places(draft / "config.json")
            if plain_export.NOTE in files:
                plain_export.write_weights(draft, weights, dtype)
                make_portable(draft, trusts_model)
            elif files:
                rows = saved.state["decisions"].get(ROWS, {})
                _write_checked(_Draft(draft, dtype, trusts_model), weights, rows, live)
            else:
                log.warning("The run had no Export hook, so there is no config or tokenizer: only the weights.")
                plain_export.write_bare(draft, weights, dtype)
            if "tokenizer.json" in files:
                with _reading_back():
                    export_check.compare_tokenizer(draft, files["tokenizer.json"], own_code.has_code(files))
            if files:
                precision = next(name for name, each in DTYPES.items() if each == dtype)
                card.write_card(draft, saved, precision, replaces=Path(destination))
    except WrongExport as fault:
        is_adapter = adapters.NOTE in files and json.loads(files[adapters.NOTE])["export"] == "adapter"
        raise TrainingError(
            f"The export is not the model that was trained: {fault}. {destination} was not written, and the weights "
            f"are safe in {checkpoint}. " + ("Run again with --lora.export merged." if is_adapter else _ADVICE)
        ) from None


def _probe_live(live: Live, weights: Tensors, scratch: Path) -> Probe | None:
    """With the checkpoint's weights, in case a hook has put others there, such as their average."""
    own = {name: tensor.detach() for name, tensor in saved_weights(live.model).items() if name in weights}
    others = [(name, block) for name in own if not same(own[name], weights[name]) for block in blocks(own[name].shape)]
    with tempfile.TemporaryFile(dir=scratch) as aside:
        for name, block in others:
            aside.write(as_bytes(own[name][block]))
        aside.seek(0)
        try:
            for name, block in others:
                own[name][block] = weights[name][block]
            return export_check.probe(live.model, live.dtype)
        finally:
            for name, block in others:
                part = own[name][block]
                part.copy_(torch.frombuffer(bytearray(aside.read(part.nbytes)), dtype=part.dtype).view(part.shape))


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _forget_places(config: Path) -> None:
    """transformers keeps, in the config of each part of a model, the folder that the part was loaded from."""

    def without_place(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"_name_or_path": ""} if fields.get("_name_or_path") else fields

    config.write_text(json.dumps(json.loads(config.read_bytes(), object_hook=without_place), indent=2) + "\n")


def _write_checked(draft: _Draft, weights: Tensors, rows: dict[str, Any], live: Live | None) -> None:
    """Write the export, load it as its users will, and compare it with what was trained."""
    folder, config = draft.folder, draft.config()
    probes = [_probe_live(live, weights, folder.parent)] if live else []
    if (folder / adapters.NOTE).exists():
        written, unmerged = _write_lora(draft, weights, rows, live)
        probes.insert(0, unmerged)
    else:
        written = _save(_assemble(draft, weights), draft)
    make_portable(folder, draft.trusted)

    with _reading_back():
        loaded, tensors = _load(draft)
        export_check.compare_tensors(tensors, written.stored)
        made = [probe for probe in probes if probe]
        if made and draft.dtype != torch.float32:
            moved = export_check.outputs_off_by(loaded, made[0])
            log.info("With its weights rounded, the export's outputs differ by %.2f%%.", 100 * moved)
            for name, tensor in written.exact.items():  # So that no other fault can hide behind the rounding.
                tensors[name].copy_(tensor)
        for probe in made:
            export_check.compare_outputs(loaded, probe)
        if not holds_adapter(folder):
            export_check.compare_config(draft.config(), config, draft.dtype)


def _write_lora(
    draft: _Draft, weights: Tensors, rows: dict[str, Any], live: Live | None
) -> tuple[_Written, Probe | None]:
    """Also returns what the model gave before anything was merged."""
    folder = draft.folder
    model = adapters.rebuild(folder, weights, rows, draft.trusted)
    if live:
        export_check.compare_frozen(model, live.model)
    unmerged = export_check.probe(model)
    if json.loads((folder / adapters.NOTE).read_bytes())["export"] == "adapter":
        exact = adapters.make_adapter(model, folder)
        if Path(base := Adapter(folder).config["base_model_name_or_path"]).is_absolute():
            log.info("adapter_config.json has the base's path, %s, which peft needs. Change it before sharing.", base)
        stored = export_dtype.rounded(exact, draft.dtype)
        export_weights.write_file(folder / adapters.WEIGHTS, stored)
        return _Written(exact, stored), unmerged
    adapters.remove_description(folder)
    return _save(adapters.merge(model), draft), unmerged


def _assemble(draft: _Draft, weights: Tensors) -> Any:
    kind, config = draft.model_class(), draft.config()
    with torch.device("meta"):
        model = kind._from_config(config)
    slots = model.state_dict(keep_vars=True)
    filled = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in weights.items()}
    by_slot = {id(slots[name]): filled[name] for name in reversed(filled) if name in slots}  # A tied one is saved once.
    export_check.compare_names([name for name in slots if name in filled or id(slots[name]) not in by_slot], filled)
    if resized := [name for name in filled if filled[name].shape != slots[name].shape]:
        raise WrongExport(f"its config gives {resized[0]} another shape")
    model.load_state_dict({name: filled.get(name, by_slot.get(id(slot))) for name, slot in slots.items()}, assign=True)
    return model


def _save(model: Any, draft: _Draft) -> _Written:
    """transformers 4 ties a head whenever the config says so, whatever the files hold."""
    config, head = model.config, model.get_output_embeddings()
    is_tied, says_tied = ties.has_tied_head(model), getattr(config, "tie_word_embeddings", False)
    if is_tied and calls_head_untied(config):
        head.weight = nn.Parameter(head.weight.clone())
    elif says_tied and not is_tied and head is not None and not config.is_encoder_decoder:
        ties.untie(model)
    stored = export_dtype.rounded_as_transformers_loads(model, draft.dtype)
    first_names: dict[Tensor, str] = {}
    for name in sorted(stored, key=model.all_tied_weights_keys.__contains__):  # Others are tied to the one that stays.
        first_names.setdefault(stored[name], name)
    distinct = {name: tensor for name, tensor in stored.items() if first_names[tensor] == name}
    export_weights.write_model(model, distinct, draft.folder)
    export_dtype.state_in_config(config, draft.dtype)
    config.architectures = [type(model).__name__]
    config.save_pretrained(draft.folder)
    return _Written(model.state_dict(), stored)


def _load(draft: _Draft) -> tuple[Any, Tensors]:
    """The exported model in fp32, and its tensors."""
    if holds_adapter(draft.folder):
        return adapters.load_as_peft_does(draft.folder, draft.trusted)
    build = {"dtype": torch.float32}
    model, lacking, _ = pretrained.open_weights(draft.model_class(), draft.files(), draft.config(), build)
    if lacking:
        raise WrongExport(f"it lacks {min(lacking)}")
    stream_weights(model)
    return model.eval(), model.state_dict()


@contextmanager
def _reading_back() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except WrongExport:
        raise
    except Exception as error:  # Damaged files surface as any of a dozen errors.
        if is_device_error(error):
            raise
        raise WrongExport(f"using it raises {type(error).__name__}: {' '.join(str(error).split())[:300]}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
