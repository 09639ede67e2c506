"""Which labels are classes, and in which order."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError
from toolkit.experiment.stored import decision

PLACEHOLDER = (
    "example| with a placeholder for a label, such as -1 or NaN (to make it a class, name it in --data.labels)"
)

WHOLE = re.compile(r"[-+]?\d+(\.0*)?")
# What data sets, pandas, R, spreadsheets and databases write for a missing value. A plain `none` is often a class.
_MISSING = re.compile(
    r"-(1|9|99|100|999|9999)(\.0*)?|None|NA|\\N|[-\u2013\u2014?.]+"
    r"|(?i:[-+]?nan|nat|null|undefined|unlabell?ed|#?n/a|#na|<na>|#(value|ref|null|num|div/0)!|#name\?)"
)


def key_of_label(label: str) -> str:
    """What a label's spellings have in common: Positive and positive, or 1 and 1.0."""
    label = label.strip()
    if not WHOLE.fullmatch(label) or len(label) > 100:
        return label.casefold()
    return str(int(label.partition(".")[0]))


def is_placeholder(label: str) -> bool:
    return bool(_MISSING.fullmatch(label.strip()))


def names_in_files(sources: Iterable[Source]) -> list[list[str]]:
    """Each distinct list of class names that the sources hold, for their label column."""
    found: list[list[str]] = []
    for source in sources:
        for names in source.read_once("classes", partial(_names_in_shards, source)):
            if names and names not in found:
                found.append(names)
    return found


def _names_in_shards(source: Source) -> list[list[str] | None]:
    columns = [source.config.label_column] if source.config.label_column else ["label", "labels"]
    return [next(filter(None, map(shard.class_names, columns)), None) for shard in source.shards]


def stored_classes() -> list[str]:
    """Those of a stored run that keeps its model's config."""
    names = (decision("model") or {}).get("config", {}).get("id2label", {})
    return [names[index] for index in sorted(names, key=int)]


def needs_its_placeholder(classes: Sequence[str]) -> bool:
    """Whether the other classes show that one which looks like a placeholder is none, as with -1 and 1."""
    others = [name for name in classes if not is_placeholder(name)]
    return len(others) < 2 or any(WHOLE.fullmatch(name) and name.startswith("-") for name in others)


def classes_in_data(spellings: Counter[str]) -> list[str]:
    """The labels that occur: numbers by value, names by the alphabet."""
    usual = {key_of_label(label): label for label, _ in reversed(spellings.most_common())}
    if len(usual) < 2 or (len(usual) > 20 and len(usual) > spellings.total() / 2):
        raise UsageError(
            f"The data has {len(usual):,} different labels in {spellings.total():,} rows, which gives no classes to "
            "learn. Check --data.label_column, and the order of any --data.columns. A label such as -1 is a class only "
            "if it is named, as in --data.labels=-1,1."
        )
    if not all(map(WHOLE.fullmatch, usual)):
        return [usual[key] for key in sorted(usual)]
    numbers = sorted(usual, key=float)
    if needs_its_placeholder(numbers):
        raise UsageError(
            f"The data has the label {numbers[0]}, and a negative label may be a class or may mark a row without "
            "one. Name the classes in order, as in --data.labels=-2,-1,0,1,2; or mark such rows with -1."
        )
    return numbers
