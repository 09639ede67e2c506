"""All that a checkpoint keeps of a run besides its tensors, and putting a whole checkpoint back."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from toolkit.checkpoint.save_state import Stateful, load_registered
from toolkit.checkpoint.saved import Saved
from toolkit.core.engine import Engine
from toolkit.experiment.history import History
from toolkit.loader.loader import Loader
from toolkit.loader.order import Cursor
from toolkit.optim import Schedules
from toolkit.recovery.identity import Identity, differences
from toolkit.settings import Settings, flat


@dataclass
class TrainerState:
    """Every rank makes the same calls."""

    engine: Engine
    loader: Loader
    parts: Callable[[], Mapping[str, Stateful]]
    """The other things that have a state, under the names that they are stored by."""
    identity: Identity
    history: History
    settings: Settings
    restart_averages: Callable[[], None]
    """Drops what was measured since the last log."""
    start_step: int = 0
    """The step that this folder's run began after: 0, unless it is a branch or its data was restarted."""
    _first_groups: list[dict[str, Any]] = field(init=False)

    def __post_init__(self) -> None:
        self.schedules: Schedules = self.engine.scheduler
        self._first_groups = self.engine.trained.hyperparameters()

    def state_dict(self) -> dict[str, Any]:
        """It leaves the Engine with the weights that a checkpoint holds."""
        self.engine.use_evaluation_weights()
        return {
            "step": self.loader.step,
            "start": self.start_step,
            "cursor": self.loader.cursor,
            "identity": self.identity.fingerprints,
            "meaning": self.identity.meaning,
            "settings": flat(self.settings),
            "record": asdict(self.history.record),
            "decisions": self.identity.decisions,
            "groups": {"first": self._first_groups, "now": self.engine.trained.hyperparameters()},
            "parts": {name: part.state_dict() for name, part in self._parts().items()},
        }

    def _parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"schedules": self.schedules, **self.parts()}
        if self.engine.accelerator.scaler:
            parts["scaler"] = self.engine.accelerator.scaler
        return parts

    def load(self, saved: Saved, cursor: Cursor | None = None) -> None:
        """Put everything back. The checkpoint must be known to fit. `cursor` is the place in data that has changed."""
        state = saved.state
        self.engine.discard()
        saved.load_trained(self.engine.trained)
        self._load_groups(saved)
        load_registered(self.engine.accelerator, saved.folder)

        self.loader.seek(state["step"], cursor or state["cursor"])
        self.schedules.total = self.loader.last_step() or 0
        for name, part in self._parts().items():
            if name in state["parts"]:
                part.load_state_dict(state["parts"][name])
        if cursor:  # Totals by source are kept by each one's place in the mixture.
            self.restart_averages()
        self.schedules.anneal_from(state["step"], self._rates_in(saved))

    def _rates_in(self, saved: Saved) -> list[float]:
        """What each group's next update was to have. A group that has been gained since takes the first one's."""
        stored = [float(group["lr"]) for group in saved.state["groups"]["now"]]
        rates = dict(zip(self.groups_in(saved), stored, strict=True))
        return [rates.get(index, stored[0]) for index in range(len(self._first_groups))]

    def _load_groups(self, saved: Saved) -> None:
        """Some optimizers keep state in their groups. What the user has changed since keeps its new value."""
        stored = saved.state["groups"]
        for first, last, index in zip(stored["first"], stored["now"], self.groups_in(saved), strict=True):
            group = self.engine.optimizer.param_groups[index]
            for key in last.keys() - {"betas"}:
                if first.get(key) == self._first_groups[index].get(key):
                    group[key] = last[key]

    def groups_in(self, saved: Saved) -> list[int]:
        """The places of the optimizer's groups, but for one that holds only weights gained since the checkpoint."""
        model, groups = self.engine.model, self.engine.optimizer.param_groups
        if not (lacking := saved.lacking(model)):
            return list(range(len(groups)))
        gained = {parameter for name, parameter in model.named_parameters() if name in lacking}
        has_others = self.engine.world.any([not gained.issuperset(group["params"]) for group in groups])
        return [index for index, is_old in enumerate(has_others) if is_old]

    def changed_groups(self, saved: Saved) -> list[str]:
        """How the optimizer was made otherwise than the checkpoint's."""
        changes = []
        for first, index in zip(saved.state["groups"]["first"], self.groups_in(saved), strict=True):
            changes += [f"optimizer group {index}: {each}" for each in differences(first, self._first_groups[index])]
        return changes
