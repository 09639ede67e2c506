"""Give rows answers that were sampled in this step: by the student, or by the teacher where a row has none."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit import seeds
from toolkit.core.context import StepContext
from toolkit.data.rows import IGNORE, SAMPLED, TOKEN_FIELDS, answer_row, is_prompt_alone
from toolkit.errors import UsageError
from toolkit.loader.rows import Row
from toolkit.metrics.recorder import record
from toolkit.models.limits import positions
from toolkit.models.lm.continuation import decoder_start
from toolkit.models.lm.plain import PlainDecoder
from toolkit.models.sampling import Sample, Sampler, sample_with, stops_of
from toolkit.tasks.causal_lm import CausalLM
from toolkit.tasks.scoring import ScoringTask
from toolkit.tasks.seq2seq import Seq2Seq

NEW_TOKENS = 256
_BATCH_TOKENS = 16384  # Of prompts and answers that are sampled together. It bounds the key-value cache.

Data = Mapping[str, Any]
Prepared = Sequence[Row | list[Row]]


class OnPolicy:
    """`share` of a step's rows are the student's to answer."""

    def __init__(self, task: ScoringTask, teacher: nn.Module, share: float, max_new_tokens: int | None) -> None:
        if not isinstance(task, CausalLM | Seq2Seq):
            raise UsageError(f"--kd.on_policy samples answers, which {type(task).__name__} has none of. Drop it.")
        self.task, self.teacher, self.share, self._is_causal = task, teacher, share, isinstance(task, CausalLM)
        self.max_new_tokens = max_new_tokens or (task.max_tokens if isinstance(task, Seq2Seq) else NEW_TOKENS)
        self.vocabulary: int | None = None
        """The ids that both models have. Beyond them, one is only padded."""
        self.last_samples: list[Sample] = []
        """The student's, of this rank's last step."""

    def setup(self, student: nn.Module) -> None:
        """A plain module's vocabulary is known once the task has tried it."""
        self.vocabulary = min(map(self._vocabulary_of, (student, self.teacher)))

    def _vocabulary_of(self, model: Any) -> int:
        decoder = self.task.decoders[model] if isinstance(self.task, CausalLM) else None
        if isinstance(decoder, PlainDecoder):
            return decoder.vocabulary
        return model.get_output_embeddings().weight.shape[0]

    def summary(self) -> str:
        return f"the student answers {self.share:.0%} of the rows, with up to {self.max_new_tokens:,} tokens"

    def prepare(self, context: StepContext, prepared: Prepared) -> Prepared:
        """Every rank calls it, for training steps alone."""
        groups = [each if isinstance(each, list) else [each] for each in prepared]
        rows = [row for group in groups for row in group]
        room = min(filter(None, map(positions, (context.model, self.teacher))), default=None)
        for_student, for_teacher = {}, {}  # Prompts, by their rows' numbers.
        for number, (place, data) in enumerate(rows):
            if self._is_chosen(context, place) and (prompt := self._prompt(data, room)):
                for_student[number] = Row(place, prompt)
            elif is_prompt_alone(data):
                for_teacher[number] = Row(place, self._prompt(data, room))
        of_student = self._sample(context, context.model, for_student, room)
        of_teacher = self._sample(context, self.teacher, for_teacher, room)
        self.last_samples = list(of_student.values())
        _record("", self.last_samples, always=bool(self.share))
        _record("teacher_", list(of_teacher.values()), always=False)
        samples = of_student | of_teacher
        if not (samples or self.share):
            return prepared
        answered = iter(Row(row.place, self._row(context, row.data, samples.get(n))) for n, row in enumerate(rows))
        return [[next(answered) for _ in group] for group in groups]

    def _is_chosen(self, context: StepContext, place: int) -> bool:
        """Evenly spaced places from a random start, so that each step and each rank has its share."""
        start = seeds.derive(context.seed, "on-policy", context.step) % 2**20 / 2**20
        return math.floor(start + (place + 1) * self.share) > math.floor(start + place * self.share)

    def _prompt(self, data: Data, room: int | None) -> list[int]:
        """What precedes the row's last answer. Empty for a row to leave as it is: a blank one, or one with no room."""
        if is_prompt_alone(data):
            return list(data["prompt"])
        needed = TOKEN_FIELDS if self._is_causal else ("input_ids", "labels")
        if not (isinstance(data, Mapping) and data.keys() >= set(needed)):
            raise UsageError(f'--kd.on_policy needs rows with {", ".join(needed)}, or with a "prompt" of ids alone.')
        ids, is_target = np.asarray(data["input_ids"]), np.asarray(data[needed[1]]) != IGNORE
        if not is_target.any():
            return []
        if not self._is_causal:
            return ids.tolist()
        last = np.flatnonzero(is_target)[-1]
        begin = last - int(data["position_ids"][last])
        first = max(begin, np.flatnonzero(~is_target[:last]).max(initial=-1) + 1)
        prompt = ids[max(0, begin) : first + 1].tolist()
        return [] if room and len(prompt) >= room else prompt

    def _sample(self, context: StepContext, model: Any, rows: dict[int, Row], room: int | None) -> dict[int, Sample]:
        if context.trial:
            return {number: self._longest_sample(context, row.data, room) for number, row in rows.items()}
        if not (context.any(bool(rows)) if context.sharded else rows):
            return {}
        sampler = Sampler(stops_of(context.model), vocabulary=self.vocabulary)
        prompts = list(rows.values())
        groups = sample_with(context, model, sampler, prompts, self.max_new_tokens, room, batch_tokens=_BATCH_TOKENS)
        return {number: group[0] for number, group in zip(rows, groups, strict=True)}

    def _longest_sample(self, context: StepContext, prompt: list[int], room: int | None) -> Sample:
        """What the model writes now may be far shorter than what must fit in memory later."""
        before = len(prompt if self._is_causal else decoder_start(context.model))
        length = min(self.max_new_tokens, room - before) if room else self.max_new_tokens
        return Sample(prompt, prompt[-1:] * length)

    def _row(self, context: StepContext, data: Data, sample: Sample | None) -> Data:
        if sample is None:
            return {**data, SAMPLED: False}
        others = {name: value for name, value in data.items() if name != "prompt" or not is_prompt_alone(data)}
        if self._is_causal:
            return {**others, **answer_row(sample.prompt, sample.tokens), SAMPLED: True}
        start, *forced = decoder_start(context.model)
        # mBART takes the token that decoding starts from off the end of the target.
        decoded, labels = [*forced, *sample.tokens, start], [*[IGNORE] * len(forced), *sample.tokens, IGNORE]
        arrays = {"input_ids": sample.prompt, "decoded": decoded, "labels": labels}
        return {"reference": "", **others, **{name: np.array(ids) for name, ids in arrays.items()}, SAMPLED: True}


def _record(prefix: str, samples: list[Sample], always: bool) -> None:
    if samples or always:
        record(f"{prefix}samples", len(samples), "sum")
        record(f"{prefix}samples_cut", sum(sample.cut_off for sample in samples), "sum")
        record(f"{prefix}sample_tokens", torch.tensor([len(sample.tokens) for sample in samples]))


def labelled_targets(batch: Data) -> Tensor:
    """For each target of a batch on the CPU, whether it is the data's own."""
    targets = batch["targets"] if "targets" in batch else batch["labels"]
    return (~torch.as_tensor(batch[SAMPLED])).repeat_interleave((targets != IGNORE).sum(dim=1))
