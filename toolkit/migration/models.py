"""The model that a format 1 run built, which the same settings may no longer give."""

import json
from collections.abc import Mapping
from typing import Any

_FILLED_IN = {"rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}


def model_decisions(settings: Mapping[str, Any], config: bytes | str) -> dict[str, Any]:
    """From the config.json that the run stored.

    Format 1 replaced a whole map where an override named one key, made a class of a placeholder, and never grew the
    embedding. Its weights were trained so, and the run therefore keeps that config.
    """
    if not config:
        return {}
    return {"model": {"config": json.loads(config), "overrides": settings.get("model.overrides") or {}}}


def same_overrides(stored: Any, given: Any) -> bool:
    """Format 1 stored a map of rotary settings with the keys that transformers had filled into it."""
    if not (isinstance(stored, Mapping) and isinstance(given, Mapping)):
        return stored == given
    agree = all(name in stored and same_overrides(stored[name], value) for name, value in given.items())
    is_rotary = "rope_type" in stored
    return agree and stored.keys() - given.keys() <= (_FILLED_IN if is_rotary else set())
