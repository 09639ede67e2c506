"""Runs a teacher over rows, for the parts that its cache lacks."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from toolkit import liveness
from toolkit.console import progress_bar
from toolkit.core.config import TrainConfig
from toolkit.core.runner import Runner
from toolkit.data.rows import IGNORE, Row, collate_rows
from toolkit.devices import send
from toolkit.errors import UsageError
from toolkit.loader.data import data_info
from toolkit.losses.divergences import TopTokens
from toolkit.losses.head import summed_loss
from toolkit.models.lm.checks import choose_decoder
from toolkit.models.teacher_answers import Rows
from toolkit.models.teacher_parts import AnswerStore


class Scorer:
    """Every rank makes the same calls."""

    def __init__(self, teacher: Runner, top_k: int, temperature: float, vocabulary: int) -> None:
        self.teacher = teacher
        self._decoder, _ = choose_decoder(teacher)
        self._top_tokens = partial(TopTokens, k=top_k, temperature=temperature, vocabulary=vocabulary)

    def score(
        self, rows: Rows, store: AnswerStore, parts: list[int], run: TrainConfig, save: Callable[[Path, bytes], None]
    ) -> None:
        """In rounds, where each rank answers one part and saves it."""
        teacher, world, budget = self.teacher, self.teacher.world, run.micro_batch_budget
        advice = teacher.advice.while_scoring(budget.flag, budget.rows)
        if budget.tokens:
            budget = budget.for_rows_of(_longest(rows))
        size = budget.rows or math.ceil(run.batch_size / teacher.data_size)
        with advice, progress_bar(total=len(parts), desc="teacher", unit="part", leave=False) as bar:
            for first in range(0, len(parts), world.size):
                of_round = parts[first : first + world.size]
                mine = store.rows(of_round[world.rank]) if world.rank < len(of_round) else range(0)
                answers = []
                for start in range(0, max(len(store.rows(part)) for part in of_round), size):
                    if indices := mine[start : start + size]:
                        answers.append(self._answer([rows[index] for index in indices], store.entry))
                    elif teacher.sharded:  # It needs every rank in every call.
                        self._answer([rows[0]], store.entry)
                    liveness.progress()
                if mine:
                    part = of_round[world.rank]
                    save(store.path(part), store.encoded(part, np.concatenate(answers)))
                bar.update(len(of_round))
        world.barrier()

    def _answer(self, rows: list[Row], entry: np.dtype) -> np.ndarray:
        batch = collate_rows(rows)
        wanted = batch["targets"] != IGNORE
        targets = send(batch["targets"][wanted], self.teacher.device)
        top = self._top_tokens(targets)
        self.teacher.run(lambda model: summed_loss(self._decoder(model, batch, wanted)[0], top))
        answers = np.empty(len(targets), entry)
        for name, values in (("ids", top.ids), ("log_probs", top.log_probs), ("loss", top.losses)):
            answers[name] = values.cpu().numpy()
        if not np.isfinite(answers["log_probs"]).all():
            raise UsageError("The teacher's outputs are not finite. Try --precision bf16 or fp32.")
        return answers


def _longest(rows: Rows) -> int:
    info = data_info(rows)
    return info.seq_len or info.longest or max(len(rows[index]["input_ids"]) for index in range(len(rows)))
