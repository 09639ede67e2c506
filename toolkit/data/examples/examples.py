"""Examples to fine-tune on: each record becomes one row, which is never split."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.console import log, plural, progress_bar
from toolkit.data.cache import cached, content_key
from toolkit.data.config import DataConfig
from toolkit.data.examples.forms import FEATURE, UNREAD, Broken, Dropped, Example, Form
from toolkit.data.examples.held_out import NO_ROWS, as_the_run_has_it, held_examples
from toolkit.data.examples.store import BROKEN, FILES, ExampleRows, Stored
from toolkit.data.holdout import NO_KEYS, Holdouts, key_of
from toolkit.data.mixture import Mixture
from toolkit.data.origin import Origin
from toolkit.data.prepared import Prepared, find_sources, held_name, overlap_note, say_only_held_is_scored, set_name
from toolkit.data.readers.records import Omissions
from toolkit.data.readers.sources import Source, reading
from toolkit.errors import UsageError
from toolkit.files import Access, fingerprint
from toolkit.runtime.stored import decision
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
        form.look_at([*self.train, *self.evals])
        train = {} if self._only_evals else {source: self._stored(source, form) for source in self.train}
        evals = {source: self._stored(source, form) for source in self.evals}
        form.settle(list(train.values()), list(evals.values()))
        holdouts = Holdouts(self.config, stored_holdouts)
        train = {
            source: as_the_run_has_it(index, source, each, holdouts)
            for index, (source, each) in enumerate(train.items())
        }
        held = held_examples(train, holdouts)
        parts = {source.name: ExampleRows(train[source], form, held[source], only_held=False) for source in train}
        trained = np.concatenate([NO_KEYS, *(rows.own(rows.stored.keys) for rows in parts.values())])
        holdouts.trained.add(trained)

        sets = {}
        for source in (source for source in train if len(held[source])):
            note = "held out"
            if shared := int(np.isin(train[source].keys[held[source]], trained).sum()):
                log.warning(
                    "%s: %s held out by this run are trained on too, which flatters its scores.",
                    source.label,
                    plural(shared, "example"),
                )
                note += f", with {shared:,} trained on"
            sets[held_name(source, self.train)] = ExampleRows(train[source], form, held[source], True, note)
        if self._eval_only and sets:
            say_only_held_is_scored()
        for source, stored in evals.items():
            shared = int((np.isin(stored.keys, trained) | np.isin(stored.keys, holdouts.before.keys)).sum())
            note = overlap_note(source, shared, len(stored), "example")
            sets[set_name(source)] = ExampleRows(stored, form, NO_ROWS, False, note)

        mixture = None
        if parts:
            weights = [source.config.weights for source in self.train if source.config.weights]
            sources = [{"size": len(rows), "digest": _known_as(rows, holdouts)} for rows in parts.values()]
            mixture = Mixture(parts, weights, {"sources": sources}, [source.label for source in self.train])
            access = Access.to_all(source.access for source in self.train)
            mixture.origin = Origin(holdouts, access, again=partial(self._again, form))
        return Prepared(mixture, sets, [source.name for source in self.train], form.collate, form.show)

    def _again(self, form: Form, holdouts: dict[str, Any], **reading: Any) -> Prepared:
        return Examples(copied(self.config, reading), eval_only=self._eval_only)._prepare(form, holdouts)

    def _stored(self, source: Source, form: Form) -> Stored:
        key = fingerprint(content_key(source, self.config.cache), form.key, source.role == "train")
        folder = cached(
            self.config.cache / "examples" / key, lambda draft: self._build(source, form, draft), source.access
        )
        stored = Stored(folder, source)
        if stored.meta["skipped"]:
            log.warning("%s: skipped %s.", source.label, stored.meta["skipped"])
        for notice, number in stored.meta["notices"].items():
            log.warning("%s: %s of %s %s.", source.label, f"{number:,}", plural(stored.records, "example"), notice)
        return stored

    def _build(self, source: Source, form: Form, draft: Path) -> dict[str, Any]:
        omitted, notices, events = Omissions(source.config.skip_broken), Counter[str](), dict[str, int]()
        digest, ends, rows, records = hashlib.sha256(), np.zeros(2, "<i8"), 0, 0
        with ExitStack() as stack:
            files = {name: stack.enter_context((draft / f"{name}.bin").open("wb")) for name in FILES}
            files["ends"].write(ends.data)
            for key, examples, own in _encoded(source, form, omitted):
                for notice in own:
                    if notice.startswith(UNREAD):
                        omitted.leave_unread([notice.removeprefix(UNREAD)])
                        continue
                    files["events"].write(np.array([rows, events.setdefault(notice, len(events))], "<u4").data)
                    if examples and not notice.startswith(FEATURE):
                        notices[notice] += 1
                for ids, marks, note in examples:
                    ends = ends + (len(ids), len(note.encode()))
                    values = {"ids": ids, "marks": marks, "notes": np.frombuffer(note.encode(), "u1"), "ends": ends}
                    for name, value in values.items():
                        files[name].write(data := np.asarray(value, FILES[name]).tobytes())
                        digest.update(data)
                    files["keys"].write(key.to_bytes(8, "little"))
                rows, records = rows + len(examples), records + bool(examples)
        if not rows:
            found = f", only {omitted.describe()}" if omitted.describe() else ""
            raise UsageError(f"{source.flag}: {source.label} has no usable example{found}.")
        counts = {"rows": rows, "records": records, "skipped": omitted.describe(), "notices": dict(notices)}
        counts |= {"events": list(events), "unread": sorted(omitted.unread)}
        return {**counts, "digest": digest.hexdigest()[:12]}


def _encoded(source: Source, form: Form, omitted: Omissions) -> Iterator[tuple[int, list[Example], list[str]]]:
    """Each record's key, rows and notices. One that is left out has no rows, and the reason as its notice."""
    config = source.config
    with progress_bar(desc=f"tokenizing {source.name}", unit=" rows", leave=False, delay=0.5) as bar:
        for shard in source.shards:
            with reading(shard, config):
                for values, where in shard.records(form.schema(config), config, omitted):
                    bar.update()
                    notices: Counter[str] = Counter()
                    try:
                        examples = form.examples(values, config, notices, scored=source.role != "train")
                    except Broken as problem:
                        omitted.broken(where, str(problem))
                        yield 0, [], [BROKEN]
                    except Dropped as kind:
                        omitted.counts[str(kind)] += 1
                        yield 0, [], [str(kind)]
                    else:
                        yield _key(form.content(values, config)), examples, list(notices)


def _key(texts: list[str]) -> int:
    """Letter case and spacing do not tell copies apart, and nor does what follows a text's first million characters."""
    return key_of("\n".join(" ".join(text[: 2**20].casefold().split()) for text in texts))


def _known_as(rows: ExampleRows, holdouts: Holdouts) -> str:
    """The digest of a source's training rows in a run's identity."""
    digest = rows.stored.meta["digest"]
    return holdouts.aliases.get(digest, digest)
