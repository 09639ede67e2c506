"""What a launch tries before its first step, so that it fails now and not hours from now."""

from dataclasses import dataclass
from typing import Any

from toolkit.console import log
from toolkit.core.executor import Executor
from toolkit.distributed.agreement import refuse_disagreement
from toolkit.evaluation.evaluator import Evaluator
from toolkit.experiment.folder import RunFolder
from toolkit.loader.data import data_info
from toolkit.loader.loader import Loader
from toolkit.recovery.identity import Identity
from toolkit.runtime import split_check
from toolkit.runtime.dry_run import DryRun

_LONG_ROW = 256  # Tokens. Data with a longer example is tried on it.


@dataclass
class Preflight:
    """Every rank makes the same calls."""

    executor: Executor
    loader: Loader
    evaluator: Evaluator
    identity: Identity

    def dry_run(self) -> DryRun:
        return DryRun(self.executor, self.loader)

    def compare_ranks(self, trains: bool) -> None:
        layout, loader = self.executor.engine.layout, self.loader
        if layout.world.size == 1:
            return
        facts: dict[str, Any] = self.evaluator.samples()
        if loader.length and (trains or loader.info.origin):  # Only rank 0 reads an iterable.
            facts |= {f"the training data's {name}": value for name, value in loader.identity().items()}
        if not layout.splits_weights:  # Or only rank 0 has loaded any weights.
            facts |= {f"the model's {name}": value for name, value in self.identity.of_model().items()}
        refuse_disagreement(layout.world, facts, "Give every node the same files, and seed whatever makes the rows.")

    def choose_micro_batch_size(self, folder: RunFolder | None) -> int:
        """For `--micro_batch_size auto`. The choice is kept in `folder`, since another would change the rounding."""
        engine, layout = self.executor.engine, self.executor.engine.layout
        shape = self.loader.plan.full_batch_size, self.loader.info.seq_len, engine.recomputes, engine.compiled
        key = f"{layout.describe()}; {layout.precision}; {shape}"
        known: dict[str, int] = layout.world.on_main(lambda: folder.read("micro", {}) if folder else {})
        if key not in known:
            known[key] = self.dry_run().largest_micro_batch()
            if folder:
                layout.world.on_main(lambda: folder.write("micro", known))
        log.info("--micro_batch_size auto is %d here.", known[key])
        self.loader.resize(known[key])
        return known[key]

    def try_longest_rows(self) -> None:
        sets = self.evaluator.sets
        if any(data_info(data).longest > _LONG_ROW for data in (self.loader.data, *sets.values())):
            self.dry_run().try_longest_rows(sets)

    def check_split(self) -> None:
        task, splitter = self.executor.task, self.loader.splitter
        budget = splitter.planner.budget
        may_accumulate = budget is not None and (budget < self.loader.rows_per_rank or task.prepares_steps)
        if task.couples_rows is None and (splitter.has_peers or may_accumulate):
            split_check.check_split(DryRun(self.executor, self.loader, sample=2 * split_check.ROWS))
