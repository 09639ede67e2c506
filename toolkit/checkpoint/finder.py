"""Find a checkpoint that can be trusted, on this disk or in the remote store."""

from pathlib import Path
from typing import Any

from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.retention import Surplus
from toolkit.checkpoint.store import MANIFEST, Manifest, Store, damage, read_manifest
from toolkit.console import log
from toolkit.distributed.world import World
from toolkit.errors import UsageError
from toolkit.runtime.folder import RunFolder


class Finder:
    """Every rank makes the same calls, and gets the same answers. Only the main process has the `remote`."""

    def __init__(self, world: World, folder: RunFolder, remote: Remote | None) -> None:
        self.world, self.folder, self.store, self.remote = world, folder, folder.store, remote

    def manifests(self) -> list[Manifest]:
        """Of every checkpoint, near or far."""
        return self.world.on_main(lambda: list({m.step: m for m in self._far() + self.store.manifests()}.values()))

    def _far(self) -> list[Manifest]:
        return self.remote.manifests() if self.remote else []

    def newest(self) -> Path | None:
        """The newest checkpoint that a run can go on from. None only if the run has never had one."""
        near, far = self.world.on_main(lambda: (self.store.folders(), self._far()))
        problems = self._damaged = dict[Path, str]()
        for step in sorted({int(path.name[5:]) for path in near} | {m.step for m in far}, reverse=True):
            path, problem = self.store.path(step), self.problem(step)
            if problem is None and not read_manifest(path).weights_only:
                for name, reason in problems.items():
                    log.warning("%s is damaged (%s), so %s is used instead.", name, reason, path.name)
                return path
            if problem:
                problems[path] = problem
        if near or far or any(self.store.root.glob("step-*.damaged*")):
            found = "; ".join(f"{path.name}: {problem}" for path, problem in problems.items()) or "none is whole"
            raise UsageError(
                f"No checkpoint in {self.store.root} can be resumed ({found}). Nothing was changed. Restore one from a "
                "copy, or start over in another --output_dir."
            )
        return None

    def problem(self, step: int) -> str | None:
        """What is wrong with a step's checkpoint, after fetching it where the remote store may have it better."""
        path = self.store.path(step)
        problem = verify(self.world, path)
        if problem and self.world.on_main(lambda: self._fetch(step)):
            return verify(self.world, path)
        return problem

    def _fetch(self, step: int) -> bool:
        found = [manifest for manifest in self._far() if manifest.step == step]
        if found and self.remote:
            self.remote.download(found[0])
        return bool(found)

    def set_damaged_aside(self) -> None:
        """Those that `newest` passed over."""
        self.world.on_main(lambda: [self.store.set_aside(path, "damaged") for path in self._damaged])

    def drop_abandoned(self, rollbacks: list[dict[str, Any]]) -> None:
        """Remove the checkpoints of the stretches that rollbacks have undone."""

        def abandoned(manifests: list[Manifest]) -> list[Manifest]:
            return [m for m in manifests if any(m.step > rollback["to"] for rollback in rollbacks[m.rollbacks :])]

        def drop() -> None:
            if self.remote and rollbacks:
                self.remote.prune(Surplus(abandoned(self._far()), []))
            for manifest in abandoned(self.store.manifests()):
                self.store.remove(manifest)

        self.world.on_main(drop)


def verify(world: World, path: Path) -> str | None:
    return next(filter(None, world.gather(damage(path, world.rank, world.size))), None)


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
