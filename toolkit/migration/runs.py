"""The settings and decisions of a format 1 run."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.files import fingerprint
from toolkit.metrics.recorder import stacked
from toolkit.migration.examples import ANY_SOURCE
from toolkit.migration.models import model_decisions
from toolkit.settings import plain


def run_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    """A checkpoint's state."""
    if version > 1:
        return state
    settings, parts, data = plain(state["settings"]), state["parts"], state["identity"]["data"]
    places: dict[str, int | None] = {}
    for index, source in enumerate(data.get("sources", []) if "weighted" in data else []):
        if counted := re.fullmatch(r"([\d,]+) (?:tokens|examples), (\w+)", source):
            data["sources"][index] = {"size": int(counted[1].replace(",", "")), "digest": counted[2]}
            places[counted[2]] = data["sources"][index]["size"]
        else:  # A stream's.
            places[source] = None
    files: dict[str, bytes] = next((part["model files"] for part in parts.values() if "model files" in part), {})
    decisions = _decisions(settings, places, files.get("tokenizer.json", b"").decode())
    decisions |= model_decisions(settings, files.get("config.json", b""))

    if settings.get("teacher.cache") and (parts["best"]["key"] or "").endswith("/divergence"):
        settings["checkpoint.best"] = settings["checkpoint.best"].replace("divergence", "top_k_divergence")
    parts["meter"] = parts.pop("tally")
    parts["meter"]["totals"] = stacked(parts["meter"]["totals"])
    spent, schedules = parts["meter"]["counters"]["tokens"], parts["schedules"]
    warm = spent * min(1, schedules["warmup"] / max(1, schedules["updates"]))  # Only the sum was kept.
    schedules["tokens"] = {"spent": spent, "at_last_update": spent, "decay_start": round(warm)}
    parts["best"] |= {"basis": None, "loss": None}  # Its basis was a wording, so the best is scored again.
    return state | {"settings": settings, "record": _record(settings, state["start"]), "decisions": decisions}


def record_of_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The record of a run that has only its config.yaml. None where that is of an evaluation."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        settings |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return None if settings["eval.only"] else _record(plain(settings), 0)


def export_decisions(settings: Mapping[str, Any], model: Path) -> dict[str, Any]:
    """The decisions of a finished run whose checkpoints are gone."""
    tokenizer, config = (
        path.read_text("utf-8") if path.exists() else "" for path in (model / "tokenizer.json", model / "config.json")
    )
    return _decisions(settings, {ANY_SOURCE: None}, tokenizer) | model_decisions(settings, config)


def _decisions(settings: Mapping[str, Any], places: dict[str, int | None], tokenizer: str) -> dict[str, Any]:
    """Format 1 held rows out by their place, learnt `bpe` from all the text, and forgot what it trained on."""
    holdout: dict[str, Any] = {"places": places, "unconfirmed": list(places), "bound": 0}
    if "data.holdout" in settings:
        holdout["fraction"] = settings["data.holdout"]
    is_bpe = (settings.get("model.tokenizer") or settings.get("model.name") or "bpe").lower() == "bpe"
    learnt = {
        "json": tokenizer,
        "saw held-out text": settings.get("data.validation") is None and settings.get("data.holdout") != 0,
    }
    return {"holdout": holdout, **({"tokenizer": learnt} if is_bpe and tokenizer else {})}


def _record(settings: Mapping[str, Any], step: int) -> dict[str, Any]:
    settings = json.loads(json.dumps(settings))
    left = _left_unset(settings)
    given = {name: value for name, value in settings.items() if name not in left or value != left[name]}
    launch = {"step": step, "settings": settings, "given": given}
    return {"id": fingerprint(settings["output_dir"]), "launches": [launch]}


def _left_unset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the released recipes made of a setting that was not given, wherever today's default is something else.

    Format 1 does not say what was given, so a value other than these counts as given.
    """
    left: dict[str, Any] = {"precision": "fp32"}
    if "lora.rank" in settings:
        left |= {"data.seq_len": 1024, "optim.lr": 3e-4 if settings["lora.rank"] else 2e-5}
    elif "data.target_len" in settings:
        left |= {"data.seq_len": 512, "data.target_len": 128}
        if settings.get("eval.metrics"):
            first = settings["eval.metrics"][0].lower()
            left["checkpoint.best"] = {"rouge": "rougeL", "sacrebleu": "bleu"}.get(first, settings["checkpoint.best"])
    elif "data.labels" in settings:
        left["data.seq_len"] = 256
    elif "teacher.name" in settings:
        left["data.seq_len"] = 512
    elif "model.from_scratch" in settings:
        rates = (3e-3, 6e-4 if settings["model.from_scratch"] else 5e-5)
        left["optim.lr"] = rates[1] if settings["model.name"] else rates[0]
        left |= {"max_steps": 300} if settings.get("data.train") is None else {}
    return left
