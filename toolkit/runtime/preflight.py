"""What a launch tries before its first step, so that it fails now and not hours from now."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toolkit.console import log, plural
from toolkit.core.executor import Executor
from toolkit.distributed.agreement import refuse_disagreement
from toolkit.distributed.device import memory_limit
from toolkit.errors import UsageError
from toolkit.evaluation.evaluator import Evaluator
from toolkit.experiment.folder import RunFolder
from toolkit.loader.data import data_info
from toolkit.loader.loader import Loader
from toolkit.loader.planner import Budget
from toolkit.recovery.identity import Identity
from toolkit.runtime.dry_run import HEADROOM, DryRun
from toolkit.runtime.trial_notes import note_peak, noted_peak, trial_digest

_LONG_ROW = 256  # Tokens. Data with a longer example is tried on it.


@dataclass
class Preflight:
    """Every rank makes the same calls."""

    executor: Executor
    loader: Loader
    evaluator: Evaluator
    identity: Identity
    code: str
    """A digest of the recipe's."""

    def dry_run(self) -> DryRun:
        return DryRun(self.executor, self.loader)

    def compare_ranks(self, trains: bool) -> None:
        layout, loader = self.executor.engine.layout, self.loader
        if layout.world.size == 1:
            return
        facts: dict[str, Any] = self.evaluator.samples()
        if loader.length and (trains or loader.info.origin):  # Only rank 0 reads an iterable.
            facts |= {f"the training data's {name}": value for name, value in loader.identity().items()}
        facts |= {f"the model's {name}": value for name, value in self.identity.of_model().items()}
        refuse_disagreement(layout.world, facts, "Give every node the same files, and seed whatever makes the rows.")

    def choose_budget(self, folder: RunFolder | None) -> Budget:
        """For `--micro_batch_size auto`. The choice is kept in `folder`, since another would change the rounding."""
        engine, layout = self.executor.engine, self.executor.engine.layout
        shape = self.loader.plan.full_batch_size, self.loader.info.seq_len, engine.recomputes, engine.compiled
        in_rows = f"{layout.describe()}; {layout.precision}; {shape}"
        in_tokens = f"{in_rows}; tokens"
        known: dict[str, int] = layout.world.on_main(lambda: folder.read("micro", {}) if folder else {})
        budget = Budget(known.get(in_rows), known.get(in_tokens))
        if budget == Budget():
            budget = self.dry_run().largest_budget()
            if folder:
                chosen = {in_tokens: budget.tokens} if budget.tokens else {in_rows: budget.rows}
                layout.world.on_main(lambda: folder.write("micro", known | chosen))
        size = plural(budget.tokens, "token") if budget.tokens else plural(budget.rows or 1, "row")
        log.info("--micro_batch_size auto is %s here.", size)
        self.loader.resize(budget)
        return budget

    def try_longest_rows(self, shortcuts: Mapping[str, str]) -> None:
        """It takes as long as a step. So it is left out where the same trial has fitted, with room to spare."""
        engine, sets = self.executor.engine, self.evaluator.sets
        if not any(data_info(data).longest > _LONG_ROW for data in (self.loader.data, *sets.values())):
            return
        origin = self.loader.info.origin
        if origin is None or engine.compiled:  # The trial decides which graphs there are, and so the rounding.
            self.dry_run().try_longest_rows(sets)
            return
        known = self.identity.of_model(), shortcuts.get("fast path"), self.code, self.evaluator.samples()
        note = origin.cache / "trials" / trial_digest(self.executor, self.loader, *known)
        peak = engine.world.on_main(lambda: noted_peak(note))
        if engine.world.any([peak > HEADROOM * memory_limit(engine.device)])[0]:
            peak = engine.world.combine(self.dry_run().try_longest_rows(sets), max)
            engine.world.on_main(lambda: note_peak(note, peak))

    def refuse_copies_of_the_model(self) -> None:
        """Before other weights are loaded into it. A task that has an identity knows what its frozen modules are."""
        engine = self.executor.engine
        if self.executor.task.identity:
            return
        for name in engine.frozen:
            if engine.first_weights[name] and engine.first_weights[name] == engine.first_weights[""]:
                raise UsageError(
                    f"The frozen module {name!r} is a copy of the model, and --checkpoint.weights_only would replace "
                    "only the model's weights. Run `toolkit export` on the checkpoint, and build both from that."
                )
