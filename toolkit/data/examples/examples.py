"""Examples to fine-tune on: each record becomes one row, which is never split."""

from functools import partial
from typing import Any

import numpy as np

from toolkit.access import Access
from toolkit.console import log, plural
from toolkit.data.cache import cached, content_key
from toolkit.data.config import DataConfig
from toolkit.data.examples.encoder import encode_all
from toolkit.data.examples.forms import Form
from toolkit.data.examples.held_out import NO_ROWS, as_the_run_has_it, held_examples
from toolkit.data.examples.questions import Questions
from toolkit.data.examples.rows import ExampleRows
from toolkit.data.examples.store import LAYOUT, Stored
from toolkit.data.holdout import NO_KEYS, Holdouts
from toolkit.data.mixture import Mixture
from toolkit.data.origin import Origin
from toolkit.data.prepared import Prepared, find_sources, held_name, overlap_note, say_only_held_is_scored, set_name
from toolkit.data.readers.records import Omissions
from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError, some
from toolkit.experiment.stored import decision
from toolkit.files import fingerprint
from toolkit.settings import copied


class Examples:
    """The examples that a DataConfig points at."""

    def __init__(self, config: DataConfig, *, eval_only: bool = False) -> None:
        if config.streaming:
            raise UsageError(
                "--data.streaming is for documents. Examples are prepared once and memory-mapped; drop it."
            )
        if config.train is None and not eval_only:
            raise UsageError("There is no --data.train. Give it, or add --eval.only to score without training.")
        self.config, self._eval_only = config, eval_only
        self.train, self.evals = find_sources(config)
        self._only_evals = eval_only and bool(self.evals)

    def prepare(self, form: Form) -> Prepared:
        """Rows for `Trainer`, in a form: `Chat`, `Pairs` or `Labelled`."""
        return self._prepare(form, decision("holdout"))

    def _prepare(self, form: Form, stored_holdouts: dict[str, Any] | None) -> Prepared:
        form.begin([*self.train, *self.evals])
        train = {} if self._only_evals else {source: self._stored(source, form) for source in self.train}
        evals = {source: self._stored(source, form) for source in self.evals}
        form.finish(train, evals)

        holdouts = Holdouts(self.config, stored_holdouts)
        for index, source in enumerate(train):
            train[source] = as_the_run_has_it(index, source, train[source], holdouts)
        labelled = self._labelled(train, form)
        held = held_examples(train, holdouts, labelled)
        parts = {source: ExampleRows(train[source], form, source.access, held[source]) for source in train}
        trained = np.concatenate([NO_KEYS, *(rows.own(rows.stored.keys) for rows in parts.values())])
        holdouts.trained.add(trained)

        sets = {}
        for source, stored in train.items():
            scored = held[source][labelled[source][held[source]]]
            if copies := len(held[source]) - len(scored):
                left_out = plural(copies, "example| with no label or answer")
                log.info("%s: left out %s, whose text is held out.", source.label, left_out)
            if len(scored):
                note = _held_note(source, stored.keys[scored], trained)
                rows = ExampleRows(stored, form, source.access, scored, only_held=True, note=note)
                sets[held_name(source, self.train)] = self._with_questions(rows, source)
        if self._eval_only and sets:
            say_only_held_is_scored()
        for source, stored in evals.items():
            seen = np.concatenate([trained, holdouts.before.keys])
            shared = np.isin(stored.keys, seen) | np.isin(stored.prompt_keys, seen)
            note = overlap_note(source, int(shared.sum()), len(stored), "example")
            rows = ExampleRows(stored, form, source.access, NO_ROWS, note=note)
            sets[set_name(source)] = self._with_questions(rows, source)

        mixture = self._mixture(parts, form, holdouts) if parts else None
        return Prepared(mixture, sets, [source.name for source in self.train], form.collate, form.show)

    def _labelled(self, train: dict[Source, Stored], form: Form) -> dict[Source, np.ndarray]:
        if not form.keeps_unlabelled:
            return {source: np.ones(len(stored), bool) for source, stored in train.items()}
        labelled = {source: ~form.unlabelled(stored) for source, stored in train.items()}
        flag = f"--data.{form.label_setting}"
        for source, stored in train.items():
            if stored.unread and not labelled[source].any():
                log.warning(
                    "%s: to learn from a column that is not read (%s), give %s.",
                    source.label,
                    some(stored.unread),
                    flag,
                )
        if not train or any(map(np.any, labelled.values())):
            return labelled
        for source in train:
            if column := getattr(source.config, form.label_setting):
                raise UsageError(f'{flag}: no row of {source.label} has a "{column}". Check the name.')
        if self.config.holdout:
            raise UsageError("--data.holdout: no training row has a label or an answer to score. Drop it.")
        if not self.evals:
            log.info("No row has a label or an answer, so none is held out. To evaluate, give --data.validation.")
        return labelled

    def _with_questions(self, rows: ExampleRows, source: Source) -> ExampleRows:
        rows.questions = lambda: Questions(source, rows.form, rows.records(), self.config.cache)
        return rows

    def _mixture(self, parts: dict[Source, ExampleRows], form: Form, holdouts: Holdouts) -> Mixture:
        sources = [{"size": len(rows), "digest": holdouts.known_as(rows.stored.digest)} for rows in parts.values()]
        access = Access.to_all(source.access for source in self.train)
        origin = Origin(holdouts, access, self.config.cache, again=partial(self._again, form))
        return Mixture(parts, {"sources": sources}, origin)

    def _again(self, form: Form, holdouts: dict[str, Any], **reading: object) -> Prepared:
        return Examples(copied(self.config, reading), eval_only=self._eval_only)._prepare(form, holdouts)

    def _stored(self, source: Source, form: Form) -> Stored:
        cache = self.config.cache
        key = fingerprint(content_key(source, cache), LAYOUT, form.key, source.role == "train", form.keeps_unlabelled)
        entry = cached(cache / "examples" / key, partial(encode_all, source, form), [source], cache)
        stored = Stored(entry)
        Omissions.from_dict(entry.meta).report(source.label)
        for notice, number in stored.notices.items():
            log.warning("%s: %s of %s %s.", source.label, f"{number:,}", plural(stored.records, "example"), notice)
        return stored


def _held_note(source: Source, held: np.ndarray, trained: np.ndarray) -> str:
    if not (shared := int(np.isin(held, trained).sum())):
        return "held out"
    examples = plural(shared, "example")
    log.warning("%s: %s held out by this run are trained on too, which inflates its scores.", source.label, examples)
    return f"held out, with {shared:,} trained on"
