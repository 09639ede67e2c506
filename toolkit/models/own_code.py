"""The class that builds an exported model: transformers' own, or one from the code that came with the model."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import custom_object_save, get_class_from_dynamic_module


def model_class(model: Any) -> Any:
    """Past FSDP2's subclass or the user's. None for a model that transformers cannot load."""
    for kind in type(model).__mro__:
        if kind.__module__.startswith("transformers.models.") or _is_remote(kind):
            return kind
    return None


def save_code(kind: Any, config: Any, folder: Path) -> None:
    """Copy a class's code, if it came with the model, and name it in the config."""
    if _is_remote(kind):
        custom_object_save(object.__new__(kind), folder, config=config)


def runs_own_code(model: Any) -> bool:
    kind = model_class(model)
    return kind is not None and _is_remote(kind)


def has_code(files: Iterable[str]) -> bool:
    return any(name.endswith(".py") for name in files)


def has_model_code(files: Mapping[str, bytes]) -> bool:
    """As opposed to a tokenizer's alone. A config may name code that the run did not use."""
    named = json.loads(files.get("config.json", b"{}")).get("auto_map") or {}
    references = [reference for auto, reference in named.items() if auto.startswith(("AutoConfig", "AutoModel"))]
    return any(f"{reference.rpartition('.')[0]}.py" in files for reference in references)


def exported_class(folder: Path, config: Any, trusted: bool) -> Any:
    name = config.architectures[0]
    for reference in getattr(config, "auto_map", {}).values() if trusted else ():
        module, _, kind = str(reference).rpartition(".")
        if kind == name and (folder / f"{module}.py").is_file():
            return get_class_from_dynamic_module(reference, folder)
    return getattr(transformers, name)


def _is_remote(kind: Any) -> bool:
    is_loaded_by_name = issubclass(kind, transformers.PreTrainedModel) and kind.is_remote_code()
    return is_loaded_by_name and kind.__module__.startswith("transformers_modules.")
