"""Which checkpoints are kept."""

from collections.abc import Sequence
from typing import NamedTuple

from toolkit.checkpoint.config import CheckpointConfig
from toolkit.checkpoint.store import Manifest


class Surplus(NamedTuple):
    remove: list[Manifest]
    strip: list[Manifest]


def way_back(manifests: Sequence[Manifest], before: int) -> Manifest | None:
    """The newest checkpoint that a rollback may return to, of those before a step."""
    usable = [m for m in manifests if m.anchor and not m.weights_only and m.step < before]
    return max(usable, key=lambda manifest: manifest.step, default=None)


def surplus(manifests: Sequence[Manifest], config: CheckpointConfig, guard_needs: int | None, start: int) -> Surplus:
    """What may go. The guard needs a way back to before step `guard_needs`; the run began after step `start`."""
    ordered = sorted(manifests, key=lambda manifest: manifest.step)
    # The guard's checkpoint of the start is not one that the user asked for.
    asked_for = [m for m in ordered if m.step != start or config.at_start or m is ordered[-1]]
    newest = asked_for[-config.keep :] if config.keep else asked_for
    may_go_on_from = ordered[-1:]
    if guard_needs is not None and (target := way_back(ordered, guard_needs)):
        may_go_on_from.append(target)
    kept = {m.step for m in newest + may_go_on_from} | {m.best_step for m in may_go_on_from}
    rest = [manifest for manifest in ordered if manifest.step not in kept]
    return Surplus(
        remove=[m for m in rest if not m.milestone],
        strip=[m for m in rest if m.milestone and config.milestone_weights_only and not m.weights_only],
    )
