"""A plain model folder from a checkpoint, made in one process whatever layout saved it."""

import copy
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from toolkit import migration
from toolkit.checkpoint.contents import Saved, optional_weights
from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.checkpoint.pieces import Piece, local, piece_of
from toolkit.checkpoint.store import read_manifest
from toolkit.console import log
from toolkit.core import seeds
from toolkit.core.folder import RunFolder
from toolkit.core.hook import Hook
from toolkit.errors import TrainingError, UsageError
from toolkit.files import fingerprint, whole_folder
from toolkit.models import adapters, export_check, ties
from toolkit.models.export_check import Probe, WrongExport
from toolkit.models.lora import ROWS
from toolkit.models.portable import calls_head_untied, make_portable

if TYPE_CHECKING:
    from toolkit.core.trainer import Trainer


class Live(NamedTuple):
    """The model of a run that is not sharded, and that run's precision."""

    model: Any
    dtype: torch.dtype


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
            if hasattr(model, "lora"):
                adapters.describe(model, Path(folder))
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
            wanted = {name: wanted[name] for name in wanted if name in stored or name not in optional_weights(model)}
        else:
            exported = _class_of(model).from_pretrained(folder)
            if (classes := exported.config.id2label) != model.config.id2label:
                raise UsageError(
                    f"{folder} has the classes {', '.join(classes.values())}. Give --data.labels in that order."
                )
            if hasattr(model, "lora") and ties.has_tied_head(model) and not ties.has_tied_head(exported):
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
    try:
        with seeds.seeded(0), whole_folder(Path(destination), earlier) as draft:
            if files:
                probes = [_probe_live(live, weights)] if live else []
                _write_checked(draft, files, weights, saved.state["decisions"].get(ROWS, {}), probes)
            else:
                log.warning("The run had no Export hook, so there is no config or tokenizer: only the weights.")
                save_file(weights, draft / "model.safetensors")
                export_check.compare_tensors(load_file(draft / "model.safetensors"), weights)
    except OSError as error:
        raise TrainingError(f"{destination} could not be written: {error}. Make room, and run this again.") from None
    except WrongExport as fault:
        is_adapter = adapters.NOTE in files and json.loads(files[adapters.NOTE])["export"] == "adapter"
        raise TrainingError(
            f"The export is not the model that was trained: {fault}. {destination} was not written, and the weights "
            f"are safe in {checkpoint}. "
            + ("Run again with --lora.export merged." if is_adapter else _ONLY_CONFIG_AND_WEIGHTS)
        ) from None


_ONLY_CONFIG_AND_WEIGHTS = (
    "An export holds a config and weights: see whether the recipe changes the model beyond those."
)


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


def _write_checked(
    folder: Path, files: dict[str, bytes], weights: dict[str, Tensor], rows: dict[str, Any], probes: list[Probe | None]
) -> None:
    """Write the export, load it as its users will, and compare it with the weights and with each probe."""
    for name, content in files.items():
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    config = transformers.AutoConfig.from_pretrained(folder)
    if adapters.NOTE in files:
        model = adapters.rebuild(folder, weights, rows)
        probes = [export_check.probe(model), *probes]
        if json.loads(files[adapters.NOTE])["export"] == "adapter":
            weights = adapters.write_adapter(model, folder)
        else:
            adapters.remove_description(folder)
            _save(adapters.merge(model), folder)
            weights = model.state_dict()
    else:
        model = _assemble(folder, weights)
        _save(model, folder)
    del model
    if (name := "generation_config.json") in files:
        (folder / name).write_bytes(files[name])  # The run's own, in place of the default just written.
    make_portable(folder)

    with _reading_back():
        loaded, tensors = _load(folder)
        export_check.compare_tensors(tensors, weights)
        for probe in filter(None, probes):
            if probe.attention and loaded.config._attn_implementation != probe.attention:
                loaded = _load(folder, attn_implementation=probe.attention)[0]
            export_check.compare_outputs(loaded, probe)
        if not adapters.holds_adapter(folder):
            export_check.compare_config(folder, config)
        if "tokenizer.json" in files:
            export_check.compare_tokenizer(folder, files["tokenizer.json"])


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
    is_tied = ties.has_tied_head(model)
    if is_tied and calls_head_untied(config):
        head.weight = nn.Parameter(head.weight.clone())
    elif head is not None and not (is_tied or config.is_encoder_decoder) and getattr(config, "tie_word_embeddings", 0):
        ties.untie(model)
    model.save_pretrained(folder, max_shard_size="5GB")


def _load(folder: Path, **options: Any) -> tuple[Any, dict[str, Tensor]]:
    """The exported model in fp32, and its tensors."""
    if adapters.holds_adapter(folder):
        return adapters.load_as_peft_does(folder, **options)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    options |= {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
    model, report = kind.from_pretrained(folder, **options)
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
        raise WrongExport(f"using it raises {type(error).__name__}: {' '.join(str(error).split())[:300]}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)
