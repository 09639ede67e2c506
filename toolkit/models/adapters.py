"""What a LoRA run exports: its adapters as peft loads them, or its base with them merged in."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.data.hub import Repository
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.errors import UsageError, import_extra
from toolkit.loaded_info import Adapters, loaded_info
from toolkit.model_info import ModelInfo
from toolkit.models import pretrained, quantization, ties, trained_rows
from toolkit.models.export_check import WrongExport, compare_names
from toolkit.models.lora_targets import quietly
from toolkit.models.merging import adapts_tied_layer, add_changes, open_base, open_merged
from toolkit.models.model_files import CONFIG, NOTE, WEIGHTS, Adapter, ModelFiles
from toolkit.models.streamed import hold_weights, stream_weights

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


def rebuild(folder: Path, weights: Mapping[str, Tensor], rows: Mapping[str, trained_rows.Blocks], trusted: bool) -> Any:
    """The model as it was trained, streamed in fp32, from what `describe` wrote and a checkpoint's weights."""
    peft = _peft()
    adapter = Repository(str(folder), trusted=trusted)
    model = open_base(ModelFiles.find(adapter), adapter.config()).model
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


def merge(model: Any) -> Any:
    """Fold adapters and trained rows into a rebuilt model's layers. A tied layer with an adapter is untied first."""
    adapted = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
    outermost = {name: layer for name, layer in adapted.items() if name.rpartition(".")[0] not in adapted}
    if adapts_tied_layer(model):
        ties.untie(model)
    trained_rows.merge_rows(model)
    add_changes(model)
    for name, layer in outermost.items():
        model.set_submodule(name, layer.get_base_layer())
    del model.peft_config
    return model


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
    if "grown to" in Adapter(folder).note:  # An adapter adds to the new rows, which peft would start at other values.
        names = {module: name for name, module in model.named_modules()}
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if hasattr(layer, "base_layer"):
                tensors[_key(f"{names[layer]}.base_layer.weight")] = layer.weight.clone()
    config.inference_mode = True
    config.save_pretrained(folder)
    (folder / "config.json").unlink()  # With it, transformers would look for a whole model here.
    return {name: tensor.detach() for name, tensor in tensors.items()}


def remove_description(folder: Path) -> None:
    for name in (NOTE, CONFIG):
        (folder / name).unlink()
    (folder / quantization.NOTE).unlink(missing_ok=True)


def load_as_peft_does(folder: Path, trusted: bool) -> tuple[Any, dict[str, Tensor]]:
    """An exported adapter on its streamed base, loaded as its users would; and the adapter's tensors there."""
    repository, build = ModelFiles.find(Repository(str(folder), trusted=trusted)).base, {"dtype": torch.float32}
    base = pretrained.open_weights(transformers.AutoModelForCausalLM, repository, repository.config(), build).model
    quantization.round_as_trained(base, folder)
    if size := Adapter(folder).note.get("grown to"):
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
    model = open_merged(ModelFiles.find(adapter)).model
    if any("Classification" in kind.__name__ for kind in type(model).__mro__):
        raise UsageError(f"{adapter.name} is a classifier, which generates no text. Use transformers.pipeline for it.")
    hold_weights(model, device)
    return model.to(device).eval()


def read_adapter(model: Any, folder: Path, trusted: bool) -> dict[str, Tensor]:
    """An exported adapter's weights, under their names in the model that trains them."""
    base = open_base(ModelFiles.find(Repository(str(folder), trusted=trusted))).model
    stored = load_file(folder / WEIGHTS)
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


def _key(name: str) -> str:
    return _PREFIX + name.replace(".default", "")


def _peft() -> Any:
    return import_extra("peft", "lora", "LoRA")
