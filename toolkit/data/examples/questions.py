"""The prompts of an evaluation set, with the answers that a model should give.

They are encoded from the records again, since a row may be cut or be one window of several.
"""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import dropwhile, islice, takewhile
from pathlib import Path

import numpy as np

from toolkit import liveness
from toolkit.data.cache import cached, content_key
from toolkit.data.examples.decoding import decoded
from toolkit.data.examples.forms import Broken, Dropped, Form, Question
from toolkit.data.examples.store import LAYOUT, Example, Stored, Writer, packed
from toolkit.data.readers.records import Omissions
from toolkit.data.readers.sources import Source
from toolkit.data.vocabulary import special_ids
from toolkit.files import fingerprint
from toolkit.loader.costs import size_of


class Questions:
    """Those of the `records` of a source, given by their numbers."""

    def __init__(self, source: Source, form: Form, records: np.ndarray, cache: Path) -> None:
        chosen = hashlib.sha256(records.tobytes()).hexdigest()
        key = fingerprint(content_key(source, cache), LAYOUT, form.key, "questions", chosen)
        build = partial(_encode, source, form, set(records.tolist()))
        self._stored = Stored(cached(cache / "examples" / key, build, [source], cache))
        self._tokenizer = form.tokenizer
        self.stops = set(form.turn_ends())
        self.left_out = len(records) - len(self._stored)
        """The records that ask nothing."""
        special = special_ids(self._tokenizer)
        inside = (dropwhile(special.__contains__, reversed(question.answer)) for question in self)
        self._kept = special & {token for ids in inside for token in ids}

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> Question:
        """Its answer ends where generation would."""
        ids, is_answer, _ = self._stored[index]
        answer = takewhile(lambda token: token not in self.stops, ids[is_answer == 1].tolist())
        return Question(ids[is_answer == 0].tolist(), list(answer))

    def __iter__(self) -> Iterator[Question]:
        return map(self.__getitem__, range(len(self)))

    def prompt_text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    def answer_text(self, ids: list[int]) -> str:
        """Of a model's answer or a reference. Only the special tokens that stand inside references are kept."""
        return decoded(self._tokenizer, ids, self._kept).strip()


def _encode(source: Source, form: Form, wanted: set[int], draft: Path) -> dict[str, object]:
    records = source.records(form.schema(source.config), Omissions(source.config.skip_broken))
    with ExitStack() as stack:
        writer = Writer(draft, stack)
        for number, (values, _) in enumerate(islice(records, max(wanted, default=-1) + 1)):
            liveness.progress()
            question = None
            if number in wanted:
                with suppress(Broken, Dropped):  # For what lies beyond the row's end.
                    question = form.question(values, source.config)
            examples = [_as_example(question)] if question else []
            writer.add([packed(example, size_of(len(example.ids))) for example in examples], 0)
    return {**writer.meta(), "notices": {}, "unread": [], "setup": None}


def _as_example(question: Question) -> Example:
    prompt, answer = question
    return Example(np.array(prompt + answer), np.repeat([0, 1], [len(prompt), len(answer)]))
