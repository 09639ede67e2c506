"""What a LoRA run exports: its adapters as peft loads them, or its base with them merged in."""

import copy
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from toolkit import migration
from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.data.hub import Repository
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.errors import UsageError, import_extra
from toolkit.experiment.folder import RunFolder
from toolkit.loaded_info import Adapters, loaded_info
from toolkit.model_info import ModelInfo
from toolkit.models import pretrained, quantization, ties, trained_rows
from toolkit.models.export_check import WrongExport, compare_names
from toolkit.models.loading import loading
from toolkit.models.lora_targets import quietly
from toolkit.models.streamed import Rows, rows_of, stream_weights, streamed
from toolkit.models.vocabulary import grow_embeddings

NOTE = "lora.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"


def describe(model: Any, lora: Adapters, folder: Path) -> None:
    """Write what an export needs to know beside the adapters' weights."""
    lora.peft_config.save_pretrained(folder)
    known, added = loaded_info(model).identity, loaded_info(model).added_tokens
    base = {"base": known["first weights"], "weights": known.get("all first weights"), "config": known["architecture"]}
    dtype = str(model.config.dtype).removeprefix("torch.")
    grown = {"grown to": added[-1] + 1} if added else {}
    (folder / NOTE).write_text(json.dumps({"export": lora.export, **base, "dtype": dtype, **grown}))
    quantization.describe(model, folder)


def holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def rebuild(folder: Path, weights: Mapping[str, Tensor], rows: Mapping[str, trained_rows.Blocks], trusted: bool) -> Any:
    """The model as it was trained, streamed in fp32, from what `describe` wrote and a checkpoint's weights."""
    peft = _peft()
    adapter = Repository(str(folder), trusted=trusted)
    model = _open_base(adapter, adapter.config())
    stream_weights(model)
    with quietly():
        peft.inject_adapter_in_model(peft.LoraConfig.from_pretrained(folder), model)
    trained_rows.add_rows(model, rows)
    for name, parameter in model.named_parameters():  # Also a weight of the base that a recipe has unfrozen.
        parameter.requires_grad_(name in weights or ".lora_" in name or ".row_changes." in name)
    ModelInfo(reloads_frozen_weights=True).give_to(model)
    compare_names(saved_weights(model), weights)
    model.load_state_dict(weights, strict=False)
    return model.eval()


def adapts_tied_layer(model: Any) -> bool:
    """Merging its adapter would then change the other layer too."""
    shared = {getattr(module, name) for module, name in ties.shared_parameters(model)}
    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    return any(not shared.isdisjoint(layer.get_base_layer().parameters()) for layer in adapted)


def merge(model: Any) -> Any:
    """Fold adapters and trained rows into a rebuilt model's layers. A tied layer with an adapter is untied first."""
    adapted = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
    outermost = {name: layer for name, layer in adapted.items() if name.rpartition(".")[0] not in adapted}
    if adapts_tied_layer(model):
        ties.untie(model)
    trained_rows.merge_rows(model)
    for layer in adapted.values():
        weight = layer.get_param() if isinstance(layer, _peft().tuners.lora.ParamWrapper) else layer.weight
        merged = streamed(weight.shape, weight.dtype, partial(_merged_rows, layer, rows_of(weight)))
        weight.detach().copy_(merged)
    for name, layer in outermost.items():
        model.set_submodule(name, layer.get_base_layer())
    del model.peft_config
    return model


@torch.no_grad()
def _merged_rows(layer: Any, base: Rows, block: slice) -> Tensor:
    """As peft merges, but it would compute the change of the whole weight."""
    lora, name = _peft().tuners.lora, "default"
    if isinstance(layer, lora.ParamWrapper) and layer.num_experts > 1:
        left, right, _ = layer.get_delta_factors(name)
        change = left[block] @ right[block]
    elif isinstance(layer, lora.Embedding):
        change = (layer.lora_embedding_B[name] @ layer.lora_embedding_A[name][:, block]).T
    elif isinstance(layer, lora.Linear):
        down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
        change = (up @ down[:, block]).T if layer.fan_in_fan_out else up[block] @ down
    else:
        return base(block) + layer.get_delta_weight(name)[block]
    return base(block) + change * layer.scaling[name]


def trained_weights(model: Any) -> dict[str, Tensor]:
    """Without the buffers that a checkpoint holds too, such as a router's bias."""
    return {name: tensor for name, tensor in saved_weights(model).items() if tensor.requires_grad}


def make_adapter(model: Any, folder: Path) -> dict[str, Tensor]:
    """Write peft's config for a rebuilt model's adapters, and return their tensors under peft's names."""
    trained = {name: tensor for name, tensor in trained_weights(model).items() if ".row_changes." not in name}
    if beside := [name for name in trained if ".lora_" not in name]:
        raise WrongExport(f"{beside[0]} was trained too, and an adapter cannot hold it")
    tensors = {_key(name): tensor for name, tensor in trained.items()}
    config = _peft().LoraConfig.from_pretrained(folder)
    layers = {layer.row_changes: name for name, layer in reversed(trained_rows.layers_with_rows(model).items())}
    for changes, name in layers.items():  # peft ties the head's rows to the embedding's by itself.
        tensors[_PREFIX + name + _ROWS] = changes.added_to(model.get_submodule(name).weight)
    config.trainable_token_indices = {name: changes.ids.tolist() for changes, name in layers.items()} or None
    if "grown to" in _note_of(folder):  # An adapter adds to the new rows, which peft would start at other values.
        names = {module: name for name, module in model.named_modules()}
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if hasattr(layer, "base_layer"):
                tensors[_key(f"{names[layer]}.base_layer.weight")] = layer.weight.clone()
    config.inference_mode = True
    config.save_pretrained(folder)
    (folder / "config.json").unlink()  # With it, transformers would look for a whole model here.
    return {name: tensor.detach() for name, tensor in tensors.items()}


def remove_description(folder: Path) -> None:
    for name in (NOTE, "adapter_config.json"):
        (folder / name).unlink()
    (folder / quantization.NOTE).unlink(missing_ok=True)


def load_as_peft_does(folder: Path, trusted: bool) -> tuple[Any, dict[str, Tensor]]:
    """An exported adapter on its streamed base, loaded as its users would; and the adapter's tensors there."""
    repository = _base_of(Repository(str(folder), trusted=trusted))
    base = _open(repository, repository.config())
    quantization.round_as_trained(base, folder)
    if size := _note_of(folder).get("grown to"):
        _resize_as_peft_does(base, size)
    stream_weights(base)
    with quietly():
        model = _peft().PeftModel.from_pretrained(base, folder, torch_device="cpu")
    tensors = {name.replace(".default", ""): tensor for name, tensor in model.state_dict().items()}
    return model.get_base_model(), tensors


def _resize_as_peft_does(base: Any, size: int) -> None:
    """The new rows are zero. peft's are random, so the adapter must not depend on them."""
    sources = deferred.Sources(base)
    before = {name: (sources[weight], weight.shape) for name, weight in base.state_dict(keep_vars=True).items()}
    with torch.device("meta"):
        base.resize_token_embeddings(size, mean_resizing=False)
    for name, weight in base.state_dict(keep_vars=True).items():
        source, shape = before[name]
        if weight.shape != shape:
            deferred.set_values(base, weight, partial(_padded, source, shape))


def _padded(source: deferred.Source, shape: torch.Size, piece: Piece) -> Tensor:
    values = torch.zeros(piece.sizes)
    for here, there in piece.overlaps(Piece.whole(shape)):
        values[here] = source(Piece(shape, [[(side.start, side.stop)] for side in there]))
    return values


def load_merged(adapter: Repository, device: torch.device | str = "cpu") -> Any:
    """An adapter's base with the adapter merged in, if that is still the base it was trained on."""
    folder, base = Path(adapter.name), _open_base(adapter)
    deferred.fill_whole(base, device)
    with quietly():
        model = _peft().PeftModel.from_pretrained(base.to(device), folder, torch_device="cpu")
        if adapts_tied_layer(base):
            ties.untie(base)
        merged = model.merge_and_unload()
    if (folder / "generation_config.json").exists():
        merged.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return merged


def read_adapter(model: Any, folder: Path, trusted: bool) -> dict[str, Tensor]:
    """An exported adapter's weights, under their names in the model that trains them."""
    base, stored = _open_base(Repository(str(folder), trusted=trusted)), load_file(folder / WEIGHTS)
    stream_weights(base)
    found = {name: stored[_key(name)] for name in trained_weights(model) if _key(name) in stored}
    for name, layer in trained_rows.layers_with_rows(model).items():
        if (rows := stored.get(_PREFIX + name + _ROWS)) is not None:
            changes = rows - base.get_submodule(name).weight.detach()[layer.row_changes.ids[: len(rows)].cpu()]
            for key in layer.row_changes.names:
                if len(changes):  # Or the model has gained this block since.
                    size = len(getattr(layer.row_changes, key))
                    found[f"{name}.row_changes.{key}"], changes = changes[:size], changes[size:]
    return found


def _open_base(adapter: Repository, config: Any = None) -> Any:
    """With deferred weights, and the run's `config`, or else with its own."""
    folder, repository = Path(adapter.name), _base_of(adapter)
    name, note = repository.name, _note_of(folder)
    with loading("The LoRA base", name):
        own = repository.config()
        architecture = copy.deepcopy(config or own)
        if "grown to" in note:
            _restore_sizes(architecture, own)
            _restore_sizes(architecture.get_text_config(), own.get_text_config())
        for ours, theirs in ((architecture, own), (architecture.get_text_config(), own.get_text_config())):
            if form := getattr(theirs, "quantization_config", None):  # Dequantising took it out of the run's config.
                ours.quantization_config = form
        base = _open(repository, architecture)
        trained_in = config.dtype if config else None
        if "dtype" in note:
            trained_in = getattr(torch, note["dtype"])
        found = {"base": migration.sampled_weights(base, trained_in)}
        found["weights"] = pretrained.weights_digest(base, trained_in)
        if config is None:
            found["config"] = pretrained.architecture_name(repository)
    if any(note.get(key, value) != value for key, value in found.items()):
        earlier = sorted(Path(name).parent.glob("exports/*"))
        raise UsageError(
            f"{name} is no longer the model that these adapters were trained on. Put that back"
            + (f": its run has kept {', '.join(map(str, earlier))}." if earlier else ".")
        )
    quantization.round_as_trained(base, folder)
    grow_embeddings(base, note.get("grown to", 0))
    return base


def _restore_sizes(config: Any, base: Any) -> None:
    base = base if type(base) is type(config) else base.get_text_config()
    for name, value in vars(base).items():
        if "vocab_size" in name:
            setattr(config, name, value)


def _base_of(adapter: Repository) -> Repository:
    config = json.loads(Path(adapter.name, "adapter_config.json").read_bytes())
    return replace(adapter, name=config["base_model_name_or_path"], revision=config.get("revision"))


def _open(base: Repository, config: Any) -> Any:
    return pretrained.open_weights(transformers.AutoModelForCausalLM, base, config, {"dtype": torch.float32}).model


def _note_of(folder: Path) -> dict[str, Any]:
    """What `describe` wrote, which the adapter's run has too. Of someone else's adapter, nothing is known."""
    if (folder / NOTE).exists():
        return json.loads((folder / NOTE).read_bytes())
    run = RunFolder(folder.parent)
    if folder != run.model:
        return {}
    return migration.export_note(run.read("exported"), folder)["lora"] or {}


def _key(name: str) -> str:
    return _PREFIX + name.replace(".default", "")


def _peft() -> Any:
    return import_extra("peft", "lora", "LoRA")
