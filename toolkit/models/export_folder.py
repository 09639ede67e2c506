"""A plain model folder from a checkpoint, made in one process whatever layout saved it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from toolkit import seeds
from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.checkpoint.saved import Saved
from toolkit.console import log
from toolkit.disks import explaining_disk
from toolkit.errors import TrainingError
from toolkit.files import whole_folder
from toolkit.models import adapters, export_check, plain_export, ties
from toolkit.models.export_check import Probe, WrongExport
from toolkit.models.lora import ROWS
from toolkit.models.portable import calls_head_untied, make_portable
from toolkit.side_channels import is_device_error

_ADVICE = "An export holds a config and weights: see whether the recipe changes the model beyond those."


class Live(NamedTuple):
    """The model of a run that is not sharded, and that run's precision."""

    model: Any
    dtype: torch.dtype


def export_checkpoint(
    checkpoint: str | Path,
    destination: str | Path,
    lora_note: bytes | None = None,
    earlier: Path | None = None,
    live: Live | None = None,
) -> None:
    """Write `destination`, whole and checked or not at all.

    A checkpoint made without `Export` gives only model.safetensors.
    """
    saved = Saved(Path(checkpoint))
    states = [state for state in saved.state["parts"].values() if isinstance(state, dict) and "model files" in state]
    files = states[0]["model files"] if states else {}
    files |= {adapters.NOTE: lora_note} if lora_note else {}  # --lora.export may have changed since.
    weights = {name: saved.weights.read(name) for name in saved.weights.names()}
    transformers.utils.logging.disable_progress_bar()
    comfort = f"The weights are safe in {checkpoint}."
    on_disk = explaining_disk(f"{destination} could not be written", Path(destination).parent, comfort)
    try:
        with on_disk, seeds.seeded(0), whole_folder(Path(destination), earlier) as draft:
            _write_files(draft, files)
            if plain_export.NOTE in files:
                plain_export.write_weights(draft, weights)
                make_portable(draft)
            elif files:
                _write_checked(draft, files, weights, saved.state["decisions"].get(ROWS, {}), live)
            else:
                log.warning("The run had no Export hook, so there is no config or tokenizer: only the weights.")
                save_file(weights, draft / "model.safetensors")
                export_check.compare_tensors(load_file(draft / "model.safetensors"), weights)
            if "tokenizer.json" in files:
                with _reading_back():
                    export_check.compare_tokenizer(draft, files["tokenizer.json"])
    except WrongExport as fault:
        is_adapter = adapters.NOTE in files and json.loads(files[adapters.NOTE])["export"] == "adapter"
        raise TrainingError(
            f"The export is not the model that was trained: {fault}. {destination} was not written, and the weights "
            f"are safe in {checkpoint}. " + ("Run again with --lora.export merged." if is_adapter else _ADVICE)
        ) from None


def _probe_live(live: Live, weights: dict[str, Tensor]) -> Probe | None:
    """With the checkpoint's weights, in case a hook has put others there, such as their average."""
    own = {name: tensor.detach() for name, tensor in saved_weights(live.model).items() if name in weights}
    others = {name: own[name].to("cpu", copy=True) for name in own if not torch.equal(own[name].cpu(), weights[name])}
    try:
        for name in others:
            own[name].copy_(weights[name])
        return export_check.probe(live.model, live.dtype)
    finally:
        for name, tensor in others.items():
            own[name].copy_(tensor)


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _write_checked(
    folder: Path, files: dict[str, bytes], weights: dict[str, Tensor], rows: dict[str, Any], live: Live | None
) -> None:
    """Write the export, load it as its users will, and compare it with what was trained."""
    config = transformers.AutoConfig.from_pretrained(folder)
    probes = [_probe_live(live, weights)] if live else []
    if adapters.NOTE in files:
        weights, unmerged = _write_lora(folder, weights, rows, live)
        probes.insert(0, unmerged)
    else:
        _save(_assemble(folder, weights), folder)
    if (name := "generation_config.json") in files:
        (folder / name).write_bytes(files[name])  # The run's own, in place of the default just written.
    make_portable(folder)

    with _reading_back():
        loaded, tensors = _load(folder)
        export_check.compare_tensors(tensors, weights)
        del tensors
        for probe in filter(None, probes):
            if probe.attention and loaded.config._attn_implementation != probe.attention:
                loaded.set_attn_implementation(probe.attention)
            export_check.compare_outputs(loaded, probe)
        if not adapters.holds_adapter(folder):
            export_check.compare_config(folder, config)


def _write_lora(
    folder: Path, weights: dict[str, Tensor], rows: dict[str, Any], live: Live | None
) -> tuple[dict[str, Tensor], Probe | None]:
    """Returns the tensors that were written, and what the model gave before anything was merged."""
    model = adapters.rebuild(folder, weights, rows)
    if live:
        export_check.compare_frozen(model, live.model)
    unmerged = export_check.probe(model)
    if json.loads((folder / adapters.NOTE).read_bytes())["export"] == "adapter":
        return adapters.write_adapter(model, folder), unmerged
    adapters.remove_description(folder)
    _save(adapters.merge(model), folder)
    return model.state_dict(), unmerged


def _assemble(folder: Path, weights: dict[str, Tensor]) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])._from_config(config)
    slots = model.state_dict(keep_vars=True)
    filled = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in weights.items()}
    by_slot = {id(slots[name]): filled[name] for name in reversed(filled) if name in slots}  # A tied one is saved once.
    export_check.compare_names([name for name in slots if name in filled or id(slots[name]) not in by_slot], filled)
    if resized := [name for name in filled if filled[name].shape != slots[name].shape]:
        raise WrongExport(f"its config gives {resized[0]} another shape")
    model.load_state_dict({name: filled.get(name, by_slot.get(id(slot))) for name, slot in slots.items()}, assign=True)
    return model


def _save(model: Any, folder: Path) -> None:
    """transformers 4 ties a head whenever the config says so, whatever the files hold."""
    config, head = model.config, model.get_output_embeddings()
    is_tied, says_tied = ties.has_tied_head(model), getattr(config, "tie_word_embeddings", False)
    if is_tied and calls_head_untied(config):
        head.weight = nn.Parameter(head.weight.clone())
    elif says_tied and not is_tied and head is not None and not config.is_encoder_decoder:
        ties.untie(model)
    model._keys_to_ignore_on_save = None  # Such as Marian's tables of positions, which training may have changed.
    model.save_pretrained(folder, max_shard_size="5GB")


def _load(folder: Path) -> tuple[Any, dict[str, Tensor]]:
    """The exported model in fp32, and its tensors."""
    if adapters.holds_adapter(folder):
        return adapters.load_as_peft_does(folder)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, use_kernels=False, output_loading_info=True)
    if report["missing_keys"]:
        raise WrongExport(f"it lacks {min(report['missing_keys'])}")
    return model, model.state_dict()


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
