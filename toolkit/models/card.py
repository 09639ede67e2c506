"""An export's model card. What its owner adds outside the marks, or to the metadata, outlasts the next export."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import EvalResult, ModelCardData

from toolkit.checkpoint.saved import Saved
from toolkit.console import log, plural
from toolkit.data.hub import is_path
from toolkit.metric_keys import is_test
from toolkit.models import plain_export, quantization
from toolkit.models.card_facts import Facts, Named
from toolkit.models.model_files import holds_adapter

README = "README.md"
BESIDE_README = "MODEL_CARD.md"
"""The card's name where the README is its owner's."""

_BEGIN = "<!-- The toolkit writes this part anew with each export. Put your own text above or below it. -->"
_END = "<!-- End of the toolkit's part. -->"
_CARD = re.compile(
    rf"(?:---\n(?P<metadata>.*?)^---\n)?(?P<above>.*?)^{re.escape(_BEGIN)}$.*?^{re.escape(_END)}$(?P<below>.*)",
    re.DOTALL | re.MULTILINE,
)
_OWN_METADATA = ("library_name", "pipeline_tag", "base_model", "base_model_relation", "model-index")
_TAG = "accelerate-toolkit"
_ROLES = {"train": "Training", "validation": "Validation", "test": "Test"}


class _Card(NamedTuple):
    """The parts of a card that are not written anew."""

    metadata: dict[str, Any]
    above: str = "\n"
    below: str = "\n"


def write_card(draft: Path, saved: Saved, dtype: str, replaces: Path) -> None:
    """Into a new export, which will take the place of the folder that it `replaces`."""
    name = README
    if (replaces / README).is_file() and _read(replaces / README) is None:
        (draft / README).write_bytes((replaces / README).read_bytes())
        name = BESIDE_README
        log.info("The model's %s is yours, so its card is in %s.", README, name)
    (draft / name).write_text(_text(draft, Facts(saved), dtype, _read(replaces / name) or _Card({})), "utf-8")


def _read(path: Path) -> _Card | None:
    """None for a file that is no card of ours, or that could not be written again without loss."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        if found := _CARD.fullmatch(path.read_text("utf-8-sig")):
            metadata = yaml.safe_load(found["metadata"] or "") or {}
            return _Card(metadata, found["above"], found["below"]) if isinstance(metadata, dict) else None
    return None


def _text(folder: Path, facts: Facts, dtype: str, earlier: _Card) -> str:
    title, hub_base = _title(facts), _hub_base(facts)
    metadata = {name: value for name, value in earlier.metadata.items() if name not in _OWN_METADATA}
    for name, value in _metadata(folder, facts, title, hub_base).items():
        own = metadata.get(name)
        metadata[name] = own + [each for each in value if each not in own] if isinstance(own, list) else value
    sections = [
        f"# {_escaped(title)}",
        "\n".join(f"- {line}" for line in _summary(folder, facts, dtype, hub_base)),
        "## Data",
        _data(facts),
        "## Scores",
        _scores(facts, dtype),
        "## Settings",
        *(["They changed during the run. These are the last."] if facts.has_changed else []),
        _fenced(yaml.safe_dump(facts.settings(), sort_keys=False, width=1000, default_flow_style=False)),
    ]
    header = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True, width=1000)
    return "\n\n".join([f"---\n{header}---\n{earlier.above}{_BEGIN}", *sections, f"{_END}{earlier.below}"])


def _title(facts: Facts) -> str:
    if facts.teacher:
        return f"A student of {facts.teacher.name.rpartition('/')[2]}"
    if facts.base and not facts.is_from_scratch:
        return f"{facts.base.name.rpartition('/')[2]}, trained further"
    return "A new model"


def _hub_base(facts: Facts) -> str | None:
    """The model on the Hub that the weights go back to, through any earlier stages."""
    if facts.is_from_scratch or not facts.base:
        return None
    if facts.base.is_on_hub:
        return facts.base.name
    card = _read(Path(facts.given_base or "", README))
    earlier = card.metadata.get("base_model") if card else None
    return earlier if isinstance(earlier, str) and not is_path(earlier) else None


def _metadata(folder: Path, facts: Facts, title: str, hub_base: str | None) -> dict[str, Any]:
    is_adapter, task = holds_adapter(folder), _task(folder)
    results = [
        EvalResult(
            task_type=task or "other",
            dataset_type=_one_line(name),
            dataset_name=_one_line(name),
            metric_type=_one_line(metric),
            metric_value=float(f"{value:.6g}"),
        )
        for name, scores in facts.scores.items()
        for metric, value in scores.items()
    ]
    library = None if (folder / plain_export.NOTE).exists() else "transformers"
    data = ModelCardData(
        library_name="peft" if is_adapter else library,
        pipeline_tag=None if task == "text2text-generation" else task,  # The Hub has no such tag.
        base_model=hub_base,
        base_model_relation=hub_base and ("adapter" if is_adapter else "finetune"),
        datasets=[each.name for each in facts.data("train") if each.is_on_hub] or None,
        tags=[_TAG],
        model_name=_one_line(title) if results else None,
        eval_results=results or None,
    )
    return data.to_dict()


def _task(folder: Path) -> str | None:
    if holds_adapter(folder):
        return "text-generation"
    if not (folder / "config.json").exists():
        return None
    config = json.loads((folder / "config.json").read_bytes())
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures", ())):
        return "text-classification"
    if not (folder / "generation_config.json").exists():
        return None
    return "text2text-generation" if config.get("is_encoder_decoder") else "text-generation"


def _summary(folder: Path, facts: Facts, dtype: str, hub_base: str | None) -> list[str]:
    base = _named(facts.base) if facts.base else "not recorded"
    if facts.is_from_scratch:
        base = f"none; it has the architecture of {base}" if facts.base else "none; it was trained from scratch"
    elif hub_base and facts.base and not facts.base.is_on_hub:
        base += f", made from {_code(hub_base)}"
    if facts.student:
        base += f", pruned by importance to {facts.student['kept']}"
    weights = "the whole model"
    if holds_adapter(folder):
        is_quantized = (folder / quantization.NOTE).exists()
        weights = "a LoRA adapter" + (f" for the base in nf4 (see `{quantization.NOTE}`)" if is_quantized else "")
    elif facts.settings().get("lora.rank"):
        weights += ", with its LoRA adapter merged in"
    training = plural(facts.step, "step") + (f" and {plural(facts.tokens, 'token')}" if facts.tokens else "")
    training += f" of {_code(facts.recipe)}" if facts.recipe else ""
    return [
        f"Base: {base}",
        *([f"Teacher: {_named(facts.teacher)}"] if facts.teacher else []),
        f"Weights: {weights}, in {dtype}",
        f"Training: {training}, with {_TAG}",
    ]


def _data(facts: Facts) -> str:
    lines = [
        f"- {title}: {', '.join(map(_named, found))}" for role, title in _ROLES.items() if (found := facts.data(role))
    ]
    is_validated = any("loss" in scores and not is_test(name) for name, scores in facts.scores.items())
    if lines and is_validated and not facts.data("validation"):
        lines.insert(1, "- Validation: held out from the training data")
    if facts.is_branch:
        lines.append("- It began from another run's checkpoint, whose data is not listed here.")
    return "\n".join(lines) or "Not recorded."


def _scores(facts: Facts, dtype: str) -> str:
    if not (sets := facts.scores):
        return "None were recorded for these weights."
    rounding = "" if dtype == "fp32" else f", before they were rounded to {dtype}"
    rows = [
        f"| {_cell(name)} | {_cell(metric)} | {value:.6g} |"
        for name, scores in sets.items()
        for metric, value in scores.items()
    ]
    heading = f"The run gave these to the weights of step {facts.step:,}{rounding}."
    counts = [
        f"- {metric.replace('_', ' ').capitalize()} in {_code(name)}: {value:,.0f}"
        for name, found in facts.counts.items()
        for metric, value in found.items()
        if value
    ]
    return "\n".join([heading, "", "| Set | Metric | Score |", "|---|---|---|", *rows, "", *counts]).rstrip()


def _named(named: Named) -> str:
    if not named.is_on_hub:
        return _code(named.name)
    return f"{_code(named.name)} on the Hub" + (f", at commit {_code(named.commit)}" if named.commit else "")


# A name or a setting must not become markup.


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _escaped(text: str) -> str:
    return re.sub(r"[^\w ,.-]|_", lambda match: f"&#{ord(match[0])};", _one_line(text))


def _ticks(text: str, least: int) -> str:
    """More backticks than the text has in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks, space = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{space}{_one_line(text)}{space}{ticks}"


def _cell(text: str) -> str:
    """Renderers disagree on a bar within code, where it may end the cell."""
    return _code(text.replace("|", "\N{BROKEN BAR}"))


def _fenced(text: str) -> str:
    return f"{_ticks(text, 3)}yaml\n{text}{_ticks(text, 3)}"
