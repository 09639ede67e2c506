"""What every kind of data hands to a recipe."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

from toolkit import migration
from toolkit.console import log, plural
from toolkit.data.config import DataConfig
from toolkit.data.readers.shards import FORMATS, TEXT, TOKENS
from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError
from toolkit.experiment.stored import current, decision, effects


class Prepared(NamedTuple):
    """What `prepare` returns: the Trainer's data, `evals` and `collate`, and the names of the training sources."""

    train: Any
    """None when there is no training data."""
    evals: dict[str, Any]
    sources: list[str]
    collate: Callable[[list[Any]], Any]
    show: Callable[[Any], tuple[str, str]]
    """A row's heading and text, for a preview."""


def find_sources(config: DataConfig) -> tuple[list[Source], list[Source]]:
    """The training sources and the evaluation sets. Whatever is missing is reported here, before any slow work."""
    train = [
        Source(name, "train", own, config.streaming, config.cache) for name, own in config.sources("train").items()
    ]
    trained = {path for source in train for path in source.paths}
    evals = [
        Source(name, role, own, cache=config.cache, trained=trained)
        for role in ("validation", "test")
        for name, own in config.sources(role).items()
    ]
    for source in (*train, *evals):
        _refuse_absent_split(source, config, train)
        if not _is_stored(source):
            source.refuse_other_dtype()
    if (checks := effects()) and train:  # Without them, as when only scoring, a flag may be meant for what is absent.
        checks.check_sources(config, {each.flag[2:]: (each.config, _kinds(each)) for each in (*train, *evals)})
    for scored, source in product(evals, train):
        _keep_apart(source, scored)
    leaves_out = any(source.leaves_out and not source.config.split for source in train)
    if leaves_out and migration.read_every_file(decision("holdout")):
        log.warning(
            "This run was also trained on the files that are now left out, which inflates any score on them. To carry "
            "it on as it was, list all its files after --data.train. To go on without them, add "
            "--checkpoint.restart_data with --data.validation or --data.holdout 0."
        )
    return train, evals


def _refuse_absent_split(source: Source, config: DataConfig, train: list[Source]) -> None:
    split = source.config.split
    if not split or source.role == split == "train":  # As a preset may say. `check_sources` refuses a flag.
        return
    is_shared = source.role == "train" and split == config.split
    candidates = train if is_shared else [source]
    if not any(each.has_splits for each in candidates):
        raise UsageError(f"{source.flag}: {source.label} has no splits to take {split} from. Drop the split.")


def _is_stored(source: Source) -> bool:
    """Whether a stored run had the same settings for it. A stream could not drop one and still find its place."""
    stored = current()
    names = (f"data.{source.role}", "data.token_dtype")
    return bool(stored and stored.has_weights and all(stored.previous.get(n) == stored.asked.get(n) for n in names))


def _kinds(source: Source) -> set[str]:
    """The kinds of input that a source has, as the rules for its reading settings name them."""
    kinds = {"splits"} if source.has_splits else set()
    for shard in source.shards:
        suffix = shard.format
        if suffix in (None, ".parquet"):
            kinds.add("columns")
        elif suffix in (".csv", ".tsv"):
            kinds.add("table")
        elif suffix in TOKENS:
            kinds.add("tokens")
        else:
            kinds.add("json" if suffix in FORMATS - TEXT else "text")
    return kinds


def check_text(config: DataConfig, eval_only: bool) -> None:
    """Refuse what is a mistake in a config that is read as documents."""
    stored = current()
    if config.train is None and config.given and not eval_only and not (stored and stored.previous):
        raise UsageError("There is no --data.train. Give it, or add --eval.only to score without training.")
    if checks := effects():
        checks.check_text(config)
        if not config.given:
            checks.check_sources(config, {"data.train": (config, {"texts"})})


def _keep_apart(trained: Source, scored: Source) -> None:
    """A file that both have stays with the one that names it more narrowly. Named alike, it is meant for both."""
    both = trained.breadth.keys() & scored.breadth.keys()
    scored.is_trained_on |= any(trained.breadth[file] == scored.breadth[file] for file in both)
    for source, other in ((trained, scored), (scored, trained)):
        if lost := {file for file in both if source.breadth[file] > other.breadth[file]}:
            source.leave_out(lost, other.flag)
            both -= lost


def held_name(source: Source, train: Sequence[Source]) -> str:
    return "validation" if len(train) == 1 else source.name


def say_only_held_is_scored() -> None:
    log.info("Only the held-out part of --data.train is scored. To score all of a file, give it as --data.test.")


def overlap_note(source: Source, shared: int, total: int, noun: str) -> str:
    """For the summary, what an evaluation set has in common with the training data."""
    if shared == total:
        return "all of it is trained on, so this only checks overfitting"
    if shared:
        log.warning("%s: %s of %s are in the training data too.", source.label, f"{shared:,}", plural(total, noun))
    return f"{shared:,} of them trained on" if shared else ""


def set_name(source: Source) -> str:
    """An evaluation set's name. Every test set's starts with `test`, which holds it back until the end."""
    return f"test.{source.name}" if source.role == "test" and source.name != "test" else source.name
