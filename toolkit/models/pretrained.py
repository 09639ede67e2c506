"""Pretrained weights: none of them is silently new, and they are known by all their values."""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from toolkit import liveness, migration, seeds
from toolkit.console import log
from toolkit.data.hub import Repository
from toolkit.digests import Stamp, while_untouched
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.distributed.world import join
from toolkit.errors import UsageError, some
from toolkit.files import fingerprint, user_cache
from toolkit.models import stored_weights, ties
from toolkit.models.initial_weights import defer_initialisation, empty_model

_AT_ONCE = 2**20  # Values.
_WRAPPERS = re.compile(r"(^|\.)(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\.")


class Opened(NamedTuple):
    model: Any
    new: list[str]
    """The names of the weights that its files do not give."""
    files: list[Path]
    """Those that its deferred weights are in."""


def open_weights(
    auto_class: Any,
    repository: Repository,
    architecture: Any,
    build: dict[str, Any],
    restored: bool = False,
    seed: int = 0,
    sharded: bool = False,
) -> Opened:
    """A model with deferred weights. `seed` is for the new ones, unless they will be `restored` by a checkpoint.

    Where the weights cannot be deferred, they are real. If it will be `sharded`, only the main process has them then.
    """
    name = repository.name

    def load(name: str, **options: Any) -> tuple[Any, dict[str, Any], list[Path]]:
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # Its table of keys would come from every rank.
        try:
            model, report = auto_class.from_pretrained(
                name,
                config=architecture,
                trust_remote_code=repository.trusted,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # Or on a GPU it would download kernels, and fail on a node without a network.
                **build,
                **options,
            )
        finally:
            transformers.logging.set_verbosity(verbosity)
        is_deferred = "device_map" in options
        return model, report, stored_weights.weight_files(model, name, options.get("revision")) if is_deferred else []

    def load_whole() -> Any:
        with seeds.seeded(seed):
            return repository.load("weights", load)

    def open_whole() -> Opened:
        model, report, _ = load_whole()
        return Opened(model, _new_weights(model, name, report, restored), [])

    if not has_quantized_files(architecture):
        model, report, files = repository.load("weights", load, device_map="meta")
        new = _new_weights(model, name, report, restored)
        if _defer_stored(model, files, new):
            parameters = dict(model.named_parameters())
            if unstored := [key for key in new if key in parameters]:
                defer_initialisation(model, unstored, seed, lambda: load_whole()[0])
            return Opened(model, new, files)
    log.info("Some weights of %s are computed as it loads, so the model is loaded whole.", name)
    if not sharded:
        return open_whole()
    return _on_main_alone(open_whole, lambda config: empty_model(auto_class, repository, config, **build))


def has_quantized_files(architecture: Any) -> bool:
    return any(getattr(each, "quantization_config", None) for each in (architecture, architecture.get_text_config()))


def _on_main_alone(open_whole: Callable[[], Opened], build_empty: Callable[[Any], Any]) -> Opened:
    """The other ranks get a model of the same form, and later their pieces from the main process."""
    world, own = join(), []

    def describe() -> tuple[Any, ...]:
        own.append(open_whole())
        model, new, _ = own[0]
        refuse_quantized_files(model, model.name_or_path)
        return model.config, getattr(model, "generation_config", None), ties.has_tied_head(model), new

    config, generation, is_tied, new = world.on_main(describe)
    if world.is_main:
        return own[0]
    model = build_empty(config)
    model.generation_config = generation
    if ties.has_tied_head(model) and not is_tied:
        model.get_output_embeddings().weight = nn.Parameter(torch.empty_like(model.get_output_embeddings().weight))
    for parameter in model.parameters():
        deferred.defer(model, parameter, _held_by_main)
    return Opened(model, new, [])


def _held_by_main(piece: Piece) -> torch.Tensor:
    raise UsageError("Only the main process has this model's weights. Load it with everywhere=True to read them here.")


def refuse_quantized_files(model: Any, name: str | None) -> None:
    """A model that transformers has left quantised can only be run, and only whole."""
    if getattr(model, "is_quantized", False):
        raise UsageError(
            f"{name} is quantised already, so it cannot be trained, adapted or sharded. Name the model that it was "
            "made from, with --model.quantize nf4 under LoRA, or with --teacher.quantize nf4. As it is, it can be a "
            "teacher with --teacher.shard false."
        )


def _defer_stored(model: Any, files: list[Path], new: list[str]) -> bool:
    """False if transformers has found a weight that cannot be traced to the files."""
    sources = stored_weights.stored_sources(model, files)
    stored_weights.tie_equal_weights(model, sources)
    if not stored_weights.are_all_traced(model, sources, new):
        return False
    stored_weights.fill_buffers(model, sources)
    for parameter in model.parameters():
        if parameter in sources:
            deferred.defer(model, parameter, sources[parameter])
    return True


def _new_weights(model: Any, name: str, report: dict[str, Any], restored: bool) -> list[str]:
    """From transformers' report. Files that do not fit the model are refused."""
    resized = sorted(key for key, *_ in report["mismatched_keys"])
    if inner := [key for key in resized if key.startswith(f"{model.base_model_prefix}.")]:
        raise UsageError(
            f"With these --model.overrides, {inner[0]} no longer fits the weights of {name}. "
            "Drop them, or add --model.from_scratch."
        )
    wrapped = [key for key in sorted(report["unexpected_keys"]) if _WRAPPERS.search(key)]
    if wrapped and report["missing_keys"] and not restored:
        raise UsageError(
            f"The weights of {name} have names such as {wrapped[0]}, as a wrapper saves them (DDP, torch.compile or "
            "peft). The model finds none under those, and its own would be random. Save the unwrapped model."
        )
    if unused := sorted(report["unexpected_keys"]):
        log.info("In %s, these weights go unused: %s.", name, some(unused))
    return resized + sorted(report["missing_keys"])


def refuse_new_weights(model: Any, name: str, new: list[str], needs_head: bool) -> None:
    """Only a classifier's head may start new, where the model has none for these classes."""
    if lacking := _below_head(model, new) if needs_head else new:
        raise UsageError(
            f"{name} has no weights for {some(lacking)}, which would be random. Check that its files are whole and of "
            "this kind of model, and drop any --model.overrides that add to it; or add --model.from_scratch."
        )
    if new:
        log.info("In %s, these weights start new: %s.", name, some(new))


def weights_digest(model: nn.Module, without: Collection[str] = ()) -> str:
    """Of every value, rounded to bf16 so that the precision of a run does not change it."""
    sources = deferred.Sources(model)

    def digest(parameter: torch.Tensor) -> str:
        hashed = hashlib.sha256()
        for part in deferred.in_parts(sources[parameter], parameter.shape):
            for values in part.reshape(-1).split(_AT_ONCE):
                if values.dtype != torch.bfloat16 or parameter.dtype == torch.float16:
                    values = values.to(parameter.dtype)
                hashed.update(values.to("cpu", torch.bfloat16).contiguous().view(torch.uint8).numpy().data)
        return hashed.hexdigest()

    parameters = [parameter for name, parameter in sorted(model.named_parameters()) if name not in without]
    with ThreadPoolExecutor(4) as pool:
        return fingerprint(list(pool.map(digest, parameters)))[:12]


def weights_identity(opened: Opened) -> dict[str, str]:
    """What a run knows its first weights by. They are read for it once, and not again while the files are untouched."""
    model, new, files = opened

    def compute() -> str:
        known = {"all first weights": weights_digest(model, without=new)}
        if not _below_head(model, new):  # Or this digest would have random values in it.
            known["first weights"] = migration.sampled_weights(model)
        return json.dumps(known, sort_keys=True)

    stamps = [Stamp.of(file) for file in files]
    form = [(name, list(each.shape), str(each.dtype)) for name, each in model.named_parameters()]
    note = user_cache() / "digests" / fingerprint(stamps, form, new, type(model).__name__, transformers.__version__)
    with liveness.working("reading the model's weights"):
        return json.loads(while_untouched(stamps, note, compute))


def _below_head(model: Any, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name]


def read_config(repository: Repository) -> tuple[Any, dict[str, Any]]:
    """A model's config, and the fields of its config.json."""

    def load(name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        known = transformers.AutoConfig.from_pretrained(name, trust_remote_code=repository.trusted, **options)
        return known, type(known).get_config_dict(name, **options)[0]

    return repository.load("config", load)


def architecture_name(repository: Repository) -> str:
    """Of a model's config.json, whatever its folder or the version of transformers."""
    known, stored = read_config(repository)
    return f"{known.model_type} {fingerprint({k: v for k, v in stored.items() if not k.startswith('_')})[:12]}"
