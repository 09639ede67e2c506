"""Pretrained weights: none of them is silently new, and they are known by all their values."""

import hashlib
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers
from torch import nn

from toolkit.console import log
from toolkit.data.hub import from_hub
from toolkit.errors import UsageError, some
from toolkit.files import fingerprint

_WRAPPERS = re.compile(r"(^|\.)(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\.")


def load_weights(
    auto_class: Any, name: str, architecture: Any, build: dict[str, Any], restored: bool = False
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files did not give. A checkpoint replaces `restored` ones."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its table of keys would come from every rank.
    try:
        model, report = from_hub(
            name,
            "weights",
            auto_class.from_pretrained,
            config=architecture,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # Or on a GPU it would download kernels, and fail on a node without a network.
            **build,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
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
    return model, resized + sorted(report["missing_keys"])


def refuse_new_weights(model: Any, name: str, new: list[str], needs_head: bool) -> None:
    """Only a classifier's head may start new, where the model has none for these classes."""
    below = f"{model.base_model_prefix}."
    in_head = {key for key in new if needs_head and (not key.startswith(below) or "pooler" in key)}
    if lacking := [key for key in new if key not in in_head]:
        raise UsageError(
            f"{name} has no weights for {some(lacking)}, which would be random. Check that its files are whole and of "
            "this kind of model, and drop any --model.overrides that add to it; or add --model.from_scratch."
        )
    if new:
        log.info("In %s, these weights start new: %s.", name, some(new))


def stored_labels(known: Any) -> list[str]:
    """The labels of a config whose model already classifies, in its order."""
    classifies = any(name.endswith("ForSequenceClassification") for name in known.architectures or ())
    if not classifies or known.num_labels < 2:
        return []
    return [str(known.id2label[index]) for index in range(known.num_labels)]


def order_head(model: Any, trained: list[str], only_scored: bool) -> None:
    """Give each class the output that was trained for its name. Classes with new names share the rest, in order."""
    wanted = [str(label) for label in model.config.id2label.values()]
    names = [label.strip().casefold() for label in trained]
    places = [_place(label.strip().casefold(), names) for label in wanted]
    places = [place if places.count(place) == 1 else None for place in places]
    free = [index for index in range(len(trained)) if index not in places]
    if len(free) > 1 and not trained[0].startswith("LABEL_"):
        if only_scored:
            raise UsageError(
                f"The model's classes are {', '.join(trained)}, and nothing tells which is which of "
                f"{', '.join(wanted)}. Use the model's names in the data, or their numbers."
            )
        log.info("The head was trained for %s, and now learns %s.", ", ".join(trained), ", ".join(wanted))
    order = [free.pop(0) if place is None else place for place in places]
    last = [each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == len(order)][-1]
    for parameter in last.parameters():
        parameter.data = parameter.data[order]


def _place(label: str, names: list[str]) -> int | None:
    """By its name, or else as a short form, such as pos for positive."""
    if label in names:
        return names.index(label)
    near = [index for index, name in enumerate(names) if name.startswith(label) or label.startswith(name)]
    return near[0] if len(near) == 1 else None


def weights_digest(model: nn.Module, loaded_as: torch.dtype | None = None, without: Collection[str] = ()) -> str:
    """Of every value, rounded to bf16 so that the precision of a run does not change it."""

    def digest(parameter: torch.Tensor) -> str:
        values = parameter.detach().to(loaded_as).to("cpu", torch.bfloat16).reshape(-1)
        return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()

    parameters = [parameter for name, parameter in sorted(model.named_parameters()) if name not in without]
    with ThreadPoolExecutor(4) as pool:
        return fingerprint(list(pool.map(digest, parameters)))[:12]


def read_config(name: str) -> tuple[Any, dict[str, Any]]:
    """A model's config, and the fields of its config.json."""

    def load(name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        known = transformers.AutoConfig.from_pretrained(name, **options)
        return known, type(known).get_config_dict(name, **options)[0]

    return from_hub(name, "config", load)


def architecture_name(name: str) -> str:
    """Of a model's config.json, whatever its folder or the version of transformers."""
    known, stored = read_config(name)
    return f"{known.model_type} {fingerprint({k: v for k, v in stored.items() if not k.startswith('_')})[:12]}"
