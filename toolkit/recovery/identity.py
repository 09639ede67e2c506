"""What a run is of: its model, optimizer and data. A checkpoint of anything else is refused."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.saved import Saved
from toolkit.core.engine import Engine
from toolkit.errors import UsageError
from toolkit.experiment.stored import COMMITS, current
from toolkit.loader.data import DATA_BEGAN, Earlier
from toolkit.loader.loader import Loader
from toolkit.loader.order import Cursor
from toolkit.model_info import model_info

_OF_THE_MIXTURE = ("sources", "weighted", "rows")


class Identity:
    """Every rank makes the same calls. The main process speaks for all."""

    def __init__(self, engine: Engine, of_task: Mapping[str, Any], loader: Loader, decisions: dict[str, Any]) -> None:
        self._world, self._trained, self._loader = engine.world, engine.trained, loader
        frozen = {name: engine.first_weights[name] for name in engine.frozen}
        self._of_task = {**of_task, **{f"frozen module {name!r}": digest for name, digest in frozen.items() if digest}}
        self.decisions = decisions
        """Choices that the run keeps, such as its held-out rows. Until `decide`, those of the stored run."""

    def of_model(self) -> dict[str, Any]:
        """As this rank sees it."""
        return {**model_info(self._trained.model).identity, **self._of_task}

    @cached_property
    def meaning(self) -> dict[str, Any]:
        """What the weights are worthless without, such as the tokenizer. Even loading them alone compares this."""
        return self._world.on_main(lambda: model_info(self._trained.model).meaning)

    @cached_property
    def fingerprints(self) -> dict[str, dict[str, Any]]:
        """Of the model, the optimizer and the data. A resume must find them unchanged."""
        optimizer = self._trained.optimizer
        kind = type(optimizer)
        package = kind.__module__.partition(".")[0] if kind.__name__ in vars(torch.optim) else None
        of_optimizer = {"class": kind.__name__, "from": package, "groups": len(optimizer.param_groups)}
        return self._world.on_main(
            lambda: {"model": self.of_model(), "optimizer": of_optimizer, "data": self._loader.identity()}
        )

    def notes(self) -> dict[str, Any]:
        return {"decisions": self.decisions, "meaning": self.meaning}

    def data_changes(self, saved: Saved) -> list[str]:
        found = differences(saved.state["identity"]["data"], self.fingerprints["data"])
        origin = self._loader.info.origin
        return [*origin.changes(saved.state["decisions"]), *found] if origin else found

    def cursor_in_other_mixture(self, saved: Saved) -> Cursor | None:
        """Where a branch goes on if only its sources differ from the checkpoint's. None in any other case."""
        origin, state = self._loader.info.origin, saved.state
        before, now = state["identity"]["data"], self.fingerprints["data"]
        changed = {name for name in before.keys() & now.keys() if before[name] != now[name]}
        if not (origin and "sources" in before and changed and changed.issubset(_OF_THE_MIXTURE)):
            return None
        earlier = Earlier(state["step"], before, state["cursor"], state["settings"], state["decisions"])
        return origin.cursor_after(earlier)

    def decide(self, before: dict[str, Any], other_data: bool) -> None:
        """Check what is decided for the data against what was for the weights that are loaded, and keep both."""
        if origin := self._loader.info.origin:
            before = origin.decide(before, other_data)
        self.decisions = before | model_info(self._trained.model).decisions
        if (stored := current()) and stored.commits:  # A teacher's and a tokenizer's too.
            self.decisions[COMMITS] = stored.commits

    def adopt_decisions_of(self, saved: Saved, data_begins_after: int | None = None) -> None:
        other_data = self._loader.info.origin is not None and bool(self.data_changes(saved))
        began = {} if data_begins_after is None else {DATA_BEGAN: data_begins_after}
        self.decide(saved.state["decisions"] | began, other_data)

    def refuse_other_weights(self, saved: Saved) -> None:
        if mismatch := saved.mismatch(self._trained.model):
            raise UsageError(
                f"{saved.folder} is of another model: {mismatch}. Give that run's model settings (its config.yaml has "
                "them), or start a new run in another --output_dir. --checkpoint.weights_only needs the same shapes "
                "too."
            )
        self.refuse_other_meaning(saved.folder, saved.state.get("meaning", {}))

    def refuse_other_meaning(self, weights: Path, before: Mapping[str, Any]) -> None:
        """Weights of the right shapes still mean something else under other token ids or classes, or another base."""
        if found := differences(before, self.meaning):
            message = f"The weights in {weights} are for another model ({'; '.join(found)}). Undo that change."
            if found[0].startswith("tokenizer"):
                message += (
                    " To get that tokenizer, `toolkit export` the checkpoint and give the folder as --model.tokenizer."
                )
            raise UsageError(message)

    def refuse_other_extra_modules(self, saved: Saved) -> None:
        if mismatch := saved.extra_mismatch(self._trained):
            raise UsageError(
                f"{saved.folder} was trained with other extra modules: {mismatch}. Undo that change, or start from its "
                f"weights alone: {_weights_only(saved)}."
            )

    def refuse_other_run(self, saved: Saved, optimizer_groups: int) -> None:
        """`optimizer_groups` leaves out a group that the run has gained since."""
        self.refuse_other_weights(saved)
        self.refuse_other_extra_modules(saved)
        before = saved.state["identity"]
        now = {
            "model": self.fingerprints["model"],
            "optimizer": self.fingerprints["optimizer"] | {"groups": optimizer_groups},
        }
        for part in now:
            if found := differences(before[part], now[part]):
                what = "model or teacher" if "teacher" in before[part] else part
                raise UsageError(
                    f"{saved.folder} was trained with another {what} ({'; '.join(found)}). Undo that change, or start "
                    f"from its weights alone: {_weights_only(saved)}."
                )

    def refuse_other_data(self, saved: Saved) -> None:
        if found := self.data_changes(saved):
            raise UsageError(
                f"{saved.folder} was trained on other data ({'; '.join(found)}), so its place in the data means "
                "nothing here. Undo that change; or keep the optimizer and start the data anew with "
                f"--checkpoint.restart_data; or take only the weights: {_weights_only(saved)}."
            )


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What only one side has counts as equal."""
    changed = (name for name in now if name in before and before[name] != now[name])
    return [f"{name} was {before[name]}, is {now[name]}" for name in changed]


def _weights_only(saved: Saved) -> str:
    return f"--checkpoint.resume {saved.folder} --checkpoint.weights_only, with a new --output_dir"
