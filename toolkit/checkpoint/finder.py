"""Find a checkpoint that can be trusted, on this disk or in the remote store."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.retention import Surplus
from toolkit.checkpoint.store import MANIFEST, Manifest, Store, damage, read_manifest
from toolkit.console import log
from toolkit.distributed.world import World
from toolkit.errors import UsageError


class Finder:
    """Every rank makes the same calls, and gets the same answers. Only the main process has the `remote`."""

    def __init__(self, world: World, store: Store, remote: Remote | None) -> None:
        self.world, self.store, self.remote = world, store, remote
        self._damaged: dict[Path, str] = {}

    def manifests(self) -> list[Manifest]:
        """Of every checkpoint, on this disk or in the remote store."""
        found = self.world.on_main(lambda: self._uploaded() + self.store.manifests())
        return list({manifest.step: manifest for manifest in found}.values())

    def _uploaded(self) -> list[Manifest]:
        return self.remote.manifests() if self.remote else []

    def newest(self) -> Path | None:
        """The newest checkpoint that a run can go on from. None only if the run has never had one."""
        folders, uploaded = self.world.on_main(lambda: (self.store.folders(), self._uploaded()))
        problems = self._damaged = dict[Path, str]()
        steps = {int(path.name.removeprefix("step-")) for path in folders} | {manifest.step for manifest in uploaded}
        for step in sorted(steps, reverse=True):
            path, problem = self.store.path(step), self.fetch_and_verify(step)
            if problem is None and not read_manifest(path).weights_only:
                for name, reason in problems.items():
                    log.warning("%s is damaged (%s), so %s is used instead.", name, reason, path.name)
                return path
            if problem:
                problems[path] = problem
        if steps or any(self.store.root.glob("step-*.damaged*")):
            found = "; ".join(f"{path.name}: {problem}" for path, problem in problems.items()) or "none is whole"
            raise UsageError(
                f"No checkpoint in {self.store.root} can be resumed ({found}). Nothing was changed. Restore one from a "
                "copy, or start over in another --output_dir."
            )
        return None

    def fetch_and_verify(self, step: int) -> str | None:
        """What is wrong with a step's checkpoint, after fetching it where the remote store may have it better."""
        path = self.store.path(step)
        problem = verify(self.world, path)
        if problem and self.world.on_main(lambda: self._fetch(step)):
            return verify(self.world, path)
        return problem

    def _fetch(self, step: int) -> bool:
        found = [manifest for manifest in self._uploaded() if manifest.step == step]
        if found and self.remote:
            self.remote.download(found[0])
        return bool(found)

    def clear_leftovers(self) -> None:
        """Before a resume: see that the remote store answers, and finish what a killed run left half done."""
        self.world.on_main(lambda: self.remote.check() if self.remote else None)
        self.world.on_main(self.store.clear_drafts)

    def set_damaged_aside(self) -> None:
        """Those that `newest` passed over."""
        self.world.on_main(lambda: [self.store.set_aside(path, "damaged") for path in self._damaged])

    def drop_abandoned(self, returns: Sequence[int]) -> None:
        """Remove the checkpoints of the stretches that rollbacks have undone, given the step that each returned to."""

        def is_abandoned(manifest: Manifest) -> bool:
            return any(manifest.step > step for step in returns[manifest.rollbacks :])

        def drop() -> None:
            if self.remote and returns:
                self.remote.prune(Surplus(list(filter(is_abandoned, self._uploaded())), []))
            for manifest in filter(is_abandoned, self.store.manifests()):
                self.store.remove(manifest)

        self.world.on_main(drop)


def verify(world: World, path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading."""
    return world.first_problem(damage(path, world.rank, world.size))


def chosen(world: World, given: str) -> Path:
    """The verified checkpoint that the user named."""
    path = Path(given).expanduser()
    if not (path / MANIFEST).exists():
        inside = Store(path / "checkpoints").folders() or Store(path).folders() or Store(path.parent).folders()
        hint = f"such as {inside[-1]}" if inside else "such as RUN/checkpoints/step-00000100"
        raise UsageError(f"{given} is not a checkpoint: it has no {MANIFEST}. Give one step's folder, {hint}.")
    if problem := verify(world, path):
        raise UsageError(f"{given} is damaged: {problem}. Choose another checkpoint.")
    return path
