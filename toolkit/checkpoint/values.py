"""Nested Python state as strict JSON and tensors, so that loading it runs no code."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.errors import UsageError


def encode(value: Any, tensors: dict[str, Tensor], where: str = "state") -> Any:
    """The JSON form of `value`. What JSON lacks becomes `{"$kind": ...}`, and arrays move into `tensors`."""

    def stored(array: Tensor | np.ndarray, suffix: str = "") -> str:
        name = f"{where}{suffix}"
        while name in tensors:
            name += "+"
        tensors[name] = array if isinstance(array, Tensor) else torch.from_numpy(array.copy())
        return name

    def each(items: Any) -> list[Any]:
        return [encode(item, tensors, f"{where}/{index}") for index, item in enumerate(items)]

    match value:
        case np.generic():
            return encode(value.item(), tensors, where)
        case float() if not math.isfinite(value):
            return {"$float": repr(value)}
        case None | bool() | int() | float() | str():
            return value
        case Path():
            return {"$path": str(value)}
        case Tensor():
            return {"$tensor": stored(value)}
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"$array": stored(value)}
        case bytes():
            return {"$bytes": stored(np.frombuffer(value, np.uint8))}
        case list() if value and all(isinstance(item, bytes) for item in value):
            joined, sizes = np.frombuffer(b"".join(value), np.uint8), np.array([len(item) for item in value])
            return {"$chunks": [stored(joined), stored(sizes, "/sizes")]}
        case list():
            return each(value)
        case tuple() | set():
            return {"$tuple" if isinstance(value, tuple) else "$set": each(value)}
        case deque():
            return {"$deque": [each(value), value.maxlen]}
        case Counter():
            return {"$counter": each(value.items())}
        case Mapping() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, tensors, f"{where}/{key}") for key, item in value.items()}
        case Mapping():
            return {"$pairs": each(value.items())}
    raise UsageError(
        f"A checkpoint cannot hold the {type(value).__name__} at {where}. "
        "Return only tensors, arrays, numbers, text, and lists and dictionaries of those from state_dict()."
    )


def decode(value: Any, read: Callable[[str], Tensor]) -> Any:
    if isinstance(value, list):
        return [decode(item, read) for item in value]
    if not isinstance(value, dict):
        return value
    tag = next(iter(value), "")
    if not tag.startswith("$"):
        return {key: decode(item, read) for key, item in value.items()}
    body = decode(value[tag], read)
    if tag == "$chunks":
        joined, sizes = read(body[0]).numpy().tobytes(), read(body[1]).tolist()
        return [joined[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
    builders: dict[str, Callable[[Any], Any]] = {
        "$float": float,
        "$path": Path,
        "$tensor": read,
        "$array": lambda name: read(name).numpy(),
        "$bytes": lambda name: read(name).numpy().tobytes(),
        "$tuple": tuple,
        "$set": set,
        "$deque": lambda parts: deque(*parts),
        "$counter": lambda pairs: Counter(dict(pairs)),
        "$pairs": dict,
    }
    return builders[tag](body)
