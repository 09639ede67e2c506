"""Answer a file of prompts, or the rest of it."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from toolkit.console import log, plural, progress_bar
from toolkit.data.examples.forms import Broken
from toolkit.data.prompts import Prompt, Prompts, as_side, prompt_fields
from toolkit.data.readers.records import Omissions, unread_note
from toolkit.data.vocabulary import special_ids
from toolkit.errors import UsageError
from toolkit.models.inference.answer_file import OTHER_OUTPUT, AnswerFile, Row
from toolkit.models.inference.answerer import Answerer
from toolkit.models.sampling import Draw

_BATCHES_AT_ONCE = 4  # Their prompts are sorted by length, and their answers are written together.
_OF_ANSWER = ("completion", "finish_reason", "label", "generation")
_IN_WORDS = {"model": "another model", "format": "another chat template, --raw or --data.special_tokens"}


class BatchJob:
    def __init__(self, answerer: Answerer, prompts: Prompts, output: AnswerFile) -> None:
        self._answerer, self._prompts, self._output = answerer, prompts, output
        self._settings = answerer.settings()
        tokenizer = answerer.tokenizer
        self._special_tokens = tokenizer.convert_ids_to_tokens(sorted(special_ids(tokenizer)))
        self._counts: Counter[str] = Counter()

    def run(self, batch_size: int) -> None:
        total, done = self._check()
        self._output.mend_end()
        if 0 < done < total:
            log.info("%s has %s of %s. Going on from there.", self._output.path, f"{done:,}", plural(total, "answer"))
        # A restart forms the batches of an unbroken run, so that not even rounding tells the two apart.
        size = batch_size * _BATCHES_AT_ONCE
        kept = done % size if done < total else 0
        remaining = islice(self._draws(self._omissions()), done - kept, total if done < total else 0)
        with progress_bar(total=total, initial=done, desc="answering", unit="row") as bar:
            while group := list(islice(remaining, size)):
                self._answerer.fill([draw for _, draw in group], batch_size)
                rows = [self._row(prompt, draw) for prompt, draw in group[kept:]]
                self._output.add(rows)
                for row in rows:
                    self._count(row)
                bar.update(len(rows))
                kept = 0
        self._report(total)

    def _omissions(self) -> Omissions:
        return Omissions(self._prompts.source.config.skip_broken)

    def _draws(self, omitted: Omissions) -> Iterator[tuple[Prompt, Draw]]:
        for prompt in self._prompts.read(omitted):
            try:
                draw = self._answerer.draw(prompt.conversation, prompt.row)
            except Broken as problem:
                omitted.broken(prompt.where, str(problem))
            else:
                yield prompt, draw

    def _check(self) -> tuple[int, int]:
        """Read every prompt, so that none fails after hours. Returns how many there are, and how many are answered."""
        omitted, label, rows = self._omissions(), self._prompts.source.label, self._output.rows()
        total = done = 0
        for prompt, _ in self._draws(omitted):
            total += 1
            if (row := next(rows, None)) is not None:
                done += 1
                self._refuse_other_row(row, prompt, done)
                self._count(row)
        if not total:
            raise UsageError(f"--prompts: {label} has no usable prompt{omitted.only()}.")
        if next(rows, None) is not None:
            raise UsageError(f"{self._output.path} has more answers than {label} has prompts. {OTHER_OUTPUT}")
        omitted.report(label)
        unread = f" ({unread_note(omitted.unread)})" if omitted.unread else ""
        log.info("%s has %s%s.", label, plural(total, "prompt"), unread)
        return total, done

    def _refuse_other_row(self, row: Row, prompt: Prompt, line: int) -> None:
        path, before = self._output.path, row["generation"]
        changes = [
            _IN_WORDS.get(name) or f"--{name} {_shown(before.get(name))}, not {_shown(value)}"
            for name, value in self._settings.items()
            if before.get(name) != value
        ]
        if changes:
            raise UsageError(f"{path} was written with {'; '.join(changes)}. {OTHER_OUTPUT}")
        asked = json.loads(json.dumps(self._asked(prompt)))
        if different := sorted(name for name in {*asked, *row} - {*_OF_ANSWER} if asked.get(name) != row.get(name)):
            raise UsageError(
                f"{path}, line {line} is not the answer to {prompt.where}: they differ in {', '.join(different)}. "
                f"{OTHER_OUTPUT}"
            )

    def _asked(self, prompt: Prompt) -> Row:
        conversation = self._answerer.prompter.completed(prompt.conversation)
        return {"row": prompt.row, **prompt_fields(conversation), **prompt.carried}

    def _row(self, prompt: Prompt, draw: Draw) -> Row:
        answerer, is_cut = self._answerer, draw.sample.cut_off
        answer = answerer.prompter.answer(answerer.text(draw.sample), prompt.conversation.arguments)
        row = self._asked(prompt) | {"completion": as_side([answer], "assistant")}
        # Training would put an end token after a cut answer. It leaves out, and counts, the rows with this label.
        row |= {"finish_reason": "length", "label": False} if is_cut else {"finish_reason": "stop"}
        return row | {"generation": self._settings}

    def _count(self, row: Row) -> None:
        completion = row.get("completion")
        text = str(completion[0].get("content") if isinstance(completion, list) and completion else completion)
        if row.get("finish_reason") == "length":
            self._counts["cut"] += 1
        elif not text.strip():
            self._counts["empty"] += 1
        elif any(token in text for token in self._special_tokens):
            self._counts["special"] += 1

    def _report(self, total: int) -> None:
        answers = plural(total, "answer")
        notices = {
            "cut": f"are cut at --tokens {self._answerer.sampling.tokens} or at the model's positions. They have "
            '"label": false, so training leaves them out',
            "empty": "are empty, so training leaves them out",
            "special": "spell a special token. Training keeps that as text, unless --data.special_tokens is given",
        }
        for kind, notice in notices.items():
            if self._counts[kind]:
                log.warning("%s of %s %s.", f"{self._counts[kind]:,}", answers, notice)
        log.info("%s has all %s.", self._output.path, answers)


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)[:40]
