"""The model that a format 1 run built, which the same settings may no longer give."""

import json
from collections.abc import Mapping
from typing import Any


def model_decisions(settings: Mapping[str, Any], config: bytes | str) -> dict[str, Any]:
    """From the config.json that the run stored.

    Format 1 replaced a whole map where an override named one key, made a class of a placeholder, and never grew the
    embedding. Its weights were trained so, and the run therefore keeps that config.
    """
    if not config:
        return {}
    return {"model": {"config": json.loads(config), "overrides": settings.get("model.overrides") or {}}}
