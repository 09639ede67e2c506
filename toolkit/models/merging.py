"""Open a model with its adapters merged in. Each piece of a weight is merged as it is read."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit import console, seeds
from toolkit.console import log
from toolkit.distributed import deferred
from toolkit.distributed.world import join
from toolkit.errors import UsageError, import_extra, some
from toolkit.files import fingerprint
from toolkit.models import pretrained, quantization, ties
from toolkit.models.lora_targets import quietly
from toolkit.models.model_files import Adapter, ModelFiles, loading
from toolkit.models.streamed import Rows, as_source, rows_of, stream_weights, streamed
from toolkit.models.vocabulary import grow_embeddings, resize_embeddings, restore_sizes

_NAME = "default"  # peft's, for a model's only adapter.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other ways to start an adapter rewrite its base.


class Weights(NamedTuple):
    model: Any
    new: list[str]
    """The names of the weights that its files do not give."""
    identify: Callable[[], dict[str, str]]
    """Gives what a run knows them by. Call it before they are changed."""


def open_model(
    auto_class: Any,
    files: ModelFiles,
    architecture: Any,
    build: dict[str, Any],
    restored: bool = False,
    seed: int = 0,
    sharded: bool = False,
) -> Weights:
    """As `pretrained.open_weights`. `architecture` is for the base: an adapter may resize or untie its embedding."""
    sharded = sharded and not files.adapters
    opened = pretrained.open_weights(auto_class, files.base, architecture, build, restored, seed, sharded)
    if not files.adapters:
        identify = partial(pretrained.weights_identity, opened)
        is_on_main_alone = sharded and not opened.files
        return Weights(opened.model, opened.new, partial(join().on_main, identify) if is_on_main_alone else identify)
    pretrained.refuse_quantized_files(opened.model, f"{files.base.name}, the base of {files.name},")
    merged = open_merged(files)
    taken = _take_weights(opened.model, merged)
    _give_generation_settings(opened.model, files)
    return Weights(opened.model, [name for name in opened.new if name not in taken], merged.identify)


def open_merged(files: ModelFiles) -> Weights:
    """In fp32, and in the class that the last adapter was trained in. Its weights are streamed where they can be."""
    adapter = files.adapters[-1]
    _refuse_unmergeable(adapter)
    base = open_base(files)
    if "grown to" not in adapter.note:
        resize_embeddings(base.model, _embedding_size(adapter, base.model))
    is_streamed = _is_plain_lora(adapter.config) and next(base.model.parameters()).is_meta
    if is_streamed:
        stream_weights(base.model)
    else:
        log.info("Only peft can merge %s, so each process loads its base whole.", adapter.folder)
        deferred.fill_whole(base.model)

    adapted = _adapt(base.model, adapter)
    replaced = tuple(f"{name}." for name, _ in _layers(base.model, _peft().utils.ModulesToSaveWrapper))
    if adapts_tied_layer(base.model):
        ties.untie(base.model)
    with quietly():
        model = _merge_streamed(adapted) if is_streamed else adapted.merge_and_unload()
    _give_generation_settings(model, files)

    # Not from the merged values, which would have to be computed, and whose last bits may depend on the CPU.
    identity = {name: fingerprint(value, adapter.digest())[:12] for name, value in base.identify().items() if value}
    new = [name for name in base.new if not name.startswith(replaced)]
    return Weights(model, new, lambda: base.identify() | identity)


def open_base(files: ModelFiles, trained: Any = None) -> Weights:
    """What the last adapter was trained on, in fp32, if it is still that. `trained` is the config of its run."""
    adapter, below = files.adapters[-1], files.below()
    files.refuse_lost_base()
    with loading("The LoRA base", below.name), console.quietly():
        own = below.base.config()
        architecture = _as_stored(trained, own, files) if trained else copy.deepcopy(own)
        if not trained and (labels := adapter.labels(own)):
            architecture.id2label = dict(enumerate(labels))

        def open_in(dtype: torch.dtype) -> Weights:
            return open_model(adapter.model_class(own), below, copy.deepcopy(architecture), {"dtype": dtype})

        base = open_in(torch.float32)
        trained_in = adapter.note.get("dtype") or str(trained and trained.dtype).removeprefix("torch.")
        identity = base.identify()
        known = open_in(torch.float16).identify() if trained_in == "float16" else identity
        found = {"base": known.get("first weights"), "weights": known["all first weights"]}
        if not trained:
            found["config"] = pretrained.architecture_name(below.base)
    if any(value and adapter.note.get(key, value) != value for key, value in found.items()):
        raise _other_base(below)
    quantization.round_as_trained(base.model, adapter.folder)
    grow_embeddings(base.model, adapter.note.get("grown to", 0))
    return Weights(base.model, base.new, lambda: identity)


def _other_base(below: ModelFiles) -> UsageError:
    names = [*(str(each.folder) for each in below.adapters), below.base.name]
    earlier = [path for name in names for path in sorted(Path(name).parent.glob("exports/*"))]
    what = f"{below.name}, or its own base," if below.adapters else below.name
    return UsageError(
        f"{what} is no longer the model that these adapters were trained on. Put that back"
        + (f": its run has kept {', '.join(map(str, earlier))}." if earlier else ".")
    )


def _as_stored(trained: Any, own: Any, files: ModelFiles) -> Any:
    """A run's config, less what was done to the model after it was read from files whose config is `own`."""
    config, has_adapters = copy.deepcopy(trained), bool(files.below().adapters)
    for ours, theirs in ((config, own), (config.get_text_config(), own.get_text_config())):
        if has_adapters or "grown to" in files.adapters[-1].note:
            restore_sizes(ours, theirs)
        if has_adapters and hasattr(theirs, "tie_word_embeddings"):
            ours.tie_word_embeddings = theirs.tie_word_embeddings
        if form := getattr(theirs, "quantization_config", None):  # Dequantising took it out of the run's config.
            ours.quantization_config = form
    return config


def _refuse_unmergeable(adapter: Adapter) -> None:
    config = adapter.config
    for field in ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens", "layer_replication"):
        if config.get(field):
            raise UsageError(
                f"{adapter.folder} is no change of its base's weights (its config has {field}), so it cannot be merged "
                f"into them. Name another adapter, or its base: {config['base_model_name_or_path']}."
            )


def _is_plain_lora(config: dict[str, Any]) -> bool:
    """Whether it adds a product of two matrices to a weight, and nothing else."""
    is_variant = any(
        value and name != "use_rslora" and (name.startswith("use_") or name.endswith("_config") or name == "lora_bias")
        for name, value in config.items()
    )
    leaves_base = config.get("init_lora_weights", True) in _LEAVE_THE_BASE
    return config.get("peft_type") == "LORA" and leaves_base and not is_variant


def _embedding_size(adapter: Adapter, base: Any) -> int:
    """Where a base's embedding was resized for training, peft saves it with the adapter."""
    embedding = base.get_input_embeddings()
    names = [name for name, module in base.named_modules() if module in (embedding, base.get_output_embeddings())]
    inner = ("", ".base_layer", ".token_adapter.base_layer")
    endings = tuple(f".{name}{each}.weight" for name in names for each in inner)
    sizes = [shape[0] for name, shape in adapter.shapes().items() if name.endswith(endings)]
    return max(sizes, default=embedding.weight.shape[0])


def _adapt(base: Any, adapter: Adapter) -> Any:
    """peft only warns of an adapter's weights that are missing, and passes over those that have no place."""
    with loading("The adapter", str(adapter.folder)), quietly(), warnings.catch_warnings(), seeds.seeded(0):
        warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys")
        adapted = _peft().PeftModel.from_pretrained(base, adapter.folder, torch_device="cpu")
        report = adapted.load_adapter(str(adapter.folder), _NAME, torch_device="cpu")
    # Of a resized embedding that it has wrapped, peft saves some weights twice, and loads them under one name.
    wrapped = tuple(f"{name}." for name, _ in _layers(adapted, _peft().utils.other.AuxiliaryTrainingWrapper))
    unexpected = [name for name in report.unexpected_keys if not name.startswith(wrapped)]
    if misfits := [*unexpected, *report.missing_keys]:
        fault = "has no place for" if unexpected else "finds no weights for"
        raise UsageError(
            f"{adapter.folder} does not fit its base: {type(base).__name__} {fault} {some(misfits, most=2)}. Check "
            "the base, the targets and the task_type in its adapter_config.json."
        )
    return adapted


def _layers(model: Any, kind: type) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if isinstance(module, kind)]


def adapts_tied_layer(model: Any) -> bool:
    """Merging its adapter would then change the other layer too."""
    shared = {getattr(module, name) for module, name in ties.shared_parameters(model)}
    adapted = [module for module in model.modules() if hasattr(module, "lora_A")]
    return any(not shared.isdisjoint(layer.get_base_layer().parameters()) for layer in adapted)


@torch.no_grad()
def _merge_streamed(adapted: Any) -> Any:
    """As `merge_and_unload`, which would read every weight into memory."""
    model = adapted.get_base_model()
    for _, layer in _layers(model, _peft().tuners.trainable_tokens.TrainableTokensLayer):
        layer.get_base_layer().weight[torch.tensor(layer.token_indices[_NAME])] = layer.trainable_tokens_delta[_NAME]
    add_changes(model)
    for name, layer in _layers(model, _peft().utils.ModulesToSaveWrapper):
        model.set_submodule(name, layer.modules_to_save[_NAME])
    return adapted.unload()


def add_changes(model: Any) -> None:
    """Add what each LoRA layer of a streamed model has learnt to the weight below it."""
    lora = _peft().tuners.lora
    for _, layer in _layers(model, lora.LoraLayer):
        weight = layer.get_param() if isinstance(layer, lora.ParamWrapper) else layer.weight
        merged = streamed(weight.shape, weight.dtype, partial(_merged_rows, layer, rows_of(weight)))
        weight.detach().copy_(merged)


@torch.no_grad()
def _merged_rows(layer: Any, base: Rows, block: slice) -> Tensor:
    """As peft merges, but it would compute the change of the whole weight.

    In fp64, so that the order of a sum, which differs between CPUs, is lost in the rounding to fp32.
    """
    lora = _peft().tuners.lora
    if isinstance(layer, lora.ParamWrapper) and layer.num_experts > 1:
        left, right, _ = layer.get_delta_factors(_NAME)
        left, right = left[block], right[block]
    elif isinstance(layer, lora.Embedding):
        left, right = layer.lora_embedding_A[_NAME].T[block], layer.lora_embedding_B[_NAME].T
    elif isinstance(layer, lora.Linear):
        down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
        left, right = (down.T[block], up.T) if layer.fan_in_fan_out else (up[block], down)
    else:
        return base(block) + layer.get_delta_weight(_NAME)[block]
    return (left.double() @ right.double()).mul_(layer.scaling[_NAME]).add_(base(block)).float()


def _take_weights(model: Any, merged: Weights) -> set[str]:
    """Give a model, which may have another head, what it shares with the merged one. Returns those weights' names."""
    resize_embeddings(model, merged.model.get_input_embeddings().weight.shape[0])
    new = {merged.model.get_parameter_or_buffer(name) for name in merged.new}
    theirs = {name: weight for name, weight in _by_place(merged.model).items() if weight not in new}
    pairs = {(weight, theirs[name]) for name, weight in _by_place(model).items() if name in theirs}
    if len(pairs) > len({weight for weight, _ in pairs}):
        ties.untie(model)
    taken = set()
    for name, weight in _by_place(model).items():
        if name in theirs and theirs[name].shape == weight.shape:
            deferred.set_values(model, weight, as_source(theirs[name]))
            taken.add(weight)
    return {name for name, weight in model.state_dict(keep_vars=True).items() if weight in taken}


def _by_place(model: Any) -> dict[str, Tensor]:
    """Under names that are the same with any head, or with none."""
    prefix = f"{model.base_model_prefix}." if model.base_model is model else ""
    return {prefix + name: weight for name, weight in model.state_dict(keep_vars=True).items()}


def _give_generation_settings(model: Any, files: ModelFiles) -> None:
    if model.can_generate() and any((each.folder / "generation_config.json").exists() for each in files.adapters):
        model.generation_config = files.generation_config()


def _peft() -> Any:
    return import_extra("peft", "lora", "An adapter")
