"""Score the answers that a causal language model generates, whatever task trains it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from toolkit.console import log, plural, progress_bar
from toolkit.core.engine import Engine
from toolkit.data.examples.generation import LEAST_GENERATED, stop_ids
from toolkit.data.examples.questions import Questions
from toolkit.data.examples.rows import ExampleRows
from toolkit.errors import UsageError
from toolkit.evaluation.set_metric import SetMetric
from toolkit.metrics.bridge import Scored
from toolkit.metrics.pattern import AnswerPattern
from toolkit.models.limits import positions
from toolkit.models.lm.plain import is_plain
from toolkit.models.sampling import Draw, Sample, Sampler, fill_batches, in_batches
from toolkit.settings import Settings, setting

_MOST_ROWS = 64  # In a batch, so that short prompts too are spread over the ranks.


@dataclass
class AnswerConfig(Settings):
    """How a causal model generates the answers that --eval.metrics scores, and which part of them is compared."""

    max_new_tokens: int | None = setting(None, minimum=1)
    """Tokens at most in an answer that --eval.metrics scores. Unset: room for the set's longest reference, and at
    least 128."""
    answer_pattern: str | None = None
    """A regular expression for the part to compare, in answers and references: the last match, or its first group.
    Unset: the whole text."""
    micro_batch_tokens: int = setting(16384, minimum=1, per_launch=True)
    """Tokens in the prompts and answers that a rank generates at once; lower it to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer_pattern:
            AnswerPattern(self.answer_pattern)


class Answers(Scored, SetMetric):
    """Generates the last answer of each example in `evals`, which come from `Examples`, and scores it as `Scored` does.

    It takes the likeliest token each time. With no `names`, it does nothing.
    """

    _taken = (*Scored._taken, "accuracy", "perplexity", "answers_cut")  # The first two are of the next token.

    def __init__(
        self, evals: Mapping[str, Any], names: Sequence[str | Callable[..., Any]], config: AnswerConfig | None = None
    ) -> None:
        self.config = config = config or AnswerConfig()
        self._sets = {name: _questions(name, rows) for name, rows in evals.items()} if names else {}
        self._most_tokens = {name: self._choose_most_tokens(name) for name in self._sets}
        self._said_too_long: set[str] = set()
        references = {name: [each.answer_text(answer) for _, answer in each] for name, each in self._sets.items()}
        super().__init__(names, texts=True, _pattern=config.answer_pattern, _references=references)
        if names:
            self.scoring = {**self.scoring, "max_new_tokens": config.max_new_tokens}

    def _choose_most_tokens(self, name: str) -> int:
        questions = self._sets[name]
        lengths = [len(answer) + 1 for _, answer in questions]  # With the token that stops it.
        most = self.config.max_new_tokens or max(LEAST_GENERATED, *lengths)
        if longer := sum(length > most for length in lengths):
            log.warning(
                "%s: %s of %s are longer than --generate.max_new_tokens %d, so answers like them will be cut.",
                *(name, f"{longer:,}", plural(len(lengths), "reference"), most),
            )
        compared = f"by the pattern {self.config.answer_pattern}" if self.config.answer_pattern else "whole"
        log.info("%s: answers of up to %s are generated, and compared %s.", name, plural(most, "token"), compared)
        return most

    def outputs(self, engine: Engine, name: str, limit: int | None) -> Iterator[tuple[int, Mapping[str, Any]]]:
        if name not in self._sets:
            return
        questions, model = self._sets[name], engine.model
        stops = questions.stops.union(() if is_plain(model) else stop_ids(model.generation_config))
        draws = self._draws(name, limit, positions(model))
        # Whole batches are dealt out, so that not even rounding depends on the ranks.
        batches = in_batches(draws, _MOST_ROWS, self.config.micro_batch_tokens)[engine.data_rank :: engine.data_size]
        _answer(engine, name, Sampler(stops, temperature=0), [batch for batch in batches if batch[0].most_tokens])
        for sample, _, place in (draw for batch in batches for draw in batch):
            written = sample.tokens if sample.cut_off else sample.tokens[:-1]
            row = {
                "inputs": [questions.prompt_text(sample.prompt)],
                "texts": [questions.answer_text(written)],
                "references": [questions.answer_text(questions[place].answer)],
                "cut": [sample.cut_off],
            }
            yield place, row

    def _draws(self, name: str, limit: int | None, room: int | None) -> list[Draw]:
        """Nothing is random, so each has its place in the set for a seed."""
        most, draws = self._most_tokens[name], []
        for place, (prompt, _) in enumerate(islice(self._sets[name], limit)):
            draws.append(Draw(Sample(prompt), min(most, max(0, room - len(prompt))) if room else most, place))
        if (too_long := sum(not draw.most_tokens for draw in draws)) and name not in self._said_too_long:
            self._said_too_long.add(name)
            log.warning(
                "%s: %s of %s fill the model's %s positions. Their answers are empty, and count as cut.",
                *(name, f"{too_long:,}", plural(len(draws), "prompt"), f"{room:,}"),
            )
        return draws

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**super().measure(outputs), "cut": outputs["cut"]}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {**super().compute(totals), "answers_cut": sum(totals["cut"])}


def _questions(name: str, rows: Any) -> Questions:
    if not (isinstance(rows, ExampleRows) and rows.questions and (questions := rows.questions())):
        raise UsageError(
            f"--eval.metrics scores answers to prompts, and the {name} set has none: it is plain text, or all its "
            "tokens are targets. Give conversations, or prompts with completions, or drop --eval.metrics."
        )
    if questions.left_out:
        total = plural(questions.left_out + len(questions), "example")
        log.warning("%s: %s of %s have no prompt to answer, and are left out.", name, f"{questions.left_out:,}", total)
    return questions


def _answer(engine: Engine, name: str, sampler: Sampler, batches: list[list[Draw]]) -> None:
    def anyone_works(this_rank_does: bool) -> bool:
        return engine.sharded and engine.world.any([this_rank_does])[0]

    shown = progress_bar(iterable=batches, desc=f"answering {name}", unit="batch", leave=False, delay=1)
    with engine.advice.while_scoring("--generate.micro_batch_tokens"), shown:
        engine.infer(lambda model: fill_batches(model, sampler, shown, anyone_works))
