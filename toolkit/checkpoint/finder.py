"""Find a checkpoint that can be trusted, on this disk or in the remote store."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from toolkit.checkpoint.client import StoreError
from toolkit.checkpoint.remote import Listing, Remote
from toolkit.checkpoint.store import (
    MANIFEST,
    Manifest,
    Store,
    all_returns,
    damage,
    damage_of_files,
    named_checkpoint,
    read_manifest,
)
from toolkit.console import log
from toolkit.disks import explaining_disk
from toolkit.distributed.world import World
from toolkit.errors import TrainingError, UsageError
from toolkit.side_channels import cause_of


class Finder:
    """Every rank makes the same calls, and gets the same answers. Only the main process has the `remote`.

    `noted_returns` gives the step that each of the run's rollbacks went back to. What they abandoned is never found.
    """

    def __init__(
        self, world: World, store: Store, remote: Remote | None, noted_returns: Callable[[], Sequence[int]]
    ) -> None:
        self.world, self.store, self.remote, self._noted_returns = world, store, remote, noted_returns
        self._damaged: list[Path] = []
        self._distrusted: list[Manifest] = []
        """Of the uploads whose files are damaged."""
        self._outage: str | None = None
        """Why the store has just failed. One search waits for it only once."""

    def manifests(self) -> list[Manifest]:
        """Of every checkpoint, on this disk or in the remote store. Their lists of files are left out."""

        def find() -> list[Manifest]:
            self._outage = None
            self._list_remote(is_needed=not self.store.folders())
            found = [*self._uploaded(), *self.store.manifests()]
            returns = all_returns(found, self._noted_returns())
            kept = (each for each in found if not each.is_abandoned(returns))
            return list({each.step: replace(each, files={}) for each in kept}.values())

        return self.world.on_main(find)

    def _list_remote(self, is_needed: bool) -> None:
        remote = self.remote
        if remote and not remote.listing and (is_needed or not remote.channel.is_failing):
            try:
                remote.use(remote.client.ask(remote.list, is_needed))
            except StoreError as error:
                if is_needed:
                    raise unlisted(error) from None
                remote.channel.failed(str(error))

    @property
    def _listing(self) -> Listing:
        return self.remote.listing if self.remote and self.remote.listing else Listing()

    def _uploaded(self) -> list[Manifest]:
        found = list(self._listing.whole.values())
        returns = all_returns([*found, *self.store.manifests()], self._noted_returns()) if found else ()
        return [manifest for manifest in found if not manifest.is_abandoned(returns)]

    def _steps(self, is_needed: bool) -> set[int]:
        """Of the checkpoints that may be resumed, whole or not."""
        self._list_remote(is_needed)
        local, uploaded = self.store.manifests(), self._uploaded()
        returns = all_returns(local + uploaded, self._noted_returns())
        steps = {int(path.name.removeprefix("step-")) for path in self.store.folders()}
        steps -= {manifest.step for manifest in local if manifest.is_abandoned(returns)}
        return steps | {manifest.step for manifest in uploaded} | self._listing.damaged.keys()

    def newest(self) -> Path | None:
        """The newest checkpoint that a run can go on from. None only if the run has never had one."""
        self._outage = None
        path, problems, steps = self._search(is_needed=False)
        if path is None and self.world.on_main(lambda: bool(self.remote and not self.remote.listing)):
            path, problems, steps = self._search(is_needed=True)
        if path:
            self.world.on_main(self._adopt_uploads)
            for step, problem in problems.items():
                log.warning("%s is damaged (%s), so %s is used instead.", self.store.path(step), problem, path.name)
            self._damaged = [self.store.path(step) for step in problems]
            return path
        if steps or any(self.store.root.glob("step-*.damaged*")):
            found = "; ".join(f"{Manifest(step).name}: {problem}" for step, problem in problems.items())
            raise UsageError(
                f"No checkpoint in {self.store.root} can be resumed ({found or 'none is whole'}). Nothing was changed. "
                "Restore one from a copy, or start over in another --output_dir."
            )
        return None

    def _adopt_uploads(self) -> None:
        """The run goes on from the store's history, unless some of that could not be downloaded."""
        if self.remote and not self._outage:
            self.remote.ancestry.adopt([*self._listing.whole.values(), *self._distrusted])

    def _search(self, is_needed: bool) -> tuple[Path | None, dict[int, str], set[int]]:
        """Also returns what is wrong with the damaged ones that it passed over, and all steps."""
        steps = self.world.on_main(lambda: self._steps(is_needed))
        problems: dict[int, str] = {}
        for step in sorted(steps, reverse=True):
            path = self.store.path(step)
            with explaining_disk(f"{path.name} could not be downloaded", self.store.root, "Nothing was lost."):
                problem = self._fetch_and_verify(step)
            if problem is None and not self.world.on_main(partial(_has_only_weights, path)):
                return path, problems, steps
            if isinstance(problem, str):
                problems[step] = problem
            elif problem:
                log.warning("%s is ignored, since it could not be downloaded.", path.name)
        if outage := self.outage():
            raise TrainingError(
                f"{self.store.root} has no whole checkpoint, and none could be downloaded: {outage}. Nothing was "
                "changed. Run the same command again once the store answers."
            )
        return None, problems, steps

    def outage(self) -> str | None:
        """Why a download has failed, since `manifests` or `newest` was last called."""
        return self.world.on_main(lambda: self._outage)

    def fetch_and_verify(self, step: int) -> str | None:
        """What is wrong with a step's checkpoint, after fetching it where the remote store may have it better."""
        try:
            problem = self._fetch_and_verify(step)
        except OSError as error:
            return f"it could not be downloaded to this disk: {cause_of(error)}"
        return f"it could not be downloaded: {problem}" if isinstance(problem, StoreError) else problem

    def _fetch_and_verify(self, step: int) -> str | StoreError | None:
        """Returns a StoreError where only the remote store has it, and that fails. This disk's errors are raised."""
        path = self.store.path(step)
        is_here = self.world.on_main(lambda: self._is_here(step))
        problem = verify(self.world, path) if is_here else f"{MANIFEST} is missing"
        if problem is None:
            return None
        try:
            draft = self.world.on_main(lambda: self._download(step, problem if is_here else None))
        except StoreError as error:
            return problem if is_here else error
        if isinstance(draft, Path):
            found = verify(self.world, draft)
            self.world.on_main(lambda: self._keep_if_whole(step, found))
        else:
            found = draft or problem
        if found is None or draft is None:
            return found
        return f"{problem}, and in the uploaded copy {found}" if is_here else f"in the uploaded copy, {found}"

    def _is_here(self, step: int) -> bool:
        """An abandoned one that could not be removed is another checkpoint of the same step."""
        path, uploaded = self.store.path(step), self._listing.whole.get(step)
        if uploaded and not damage(path, prefix=MANIFEST) and read_manifest(path).rollbacks < uploaded.rollbacks:
            return False
        return path.exists()

    def _download(self, step: int, local_problem: str | None) -> Path | str | None:
        """Returns the draft; or else what is wrong with the uploaded copy, if there is one."""
        remote, manifest = self.remote, next((each for each in self._uploaded() if each.step == step), None)
        if not (remote and manifest):
            return self._listing.damaged.get(step)
        if self._outage:
            raise StoreError(self._outage)
        if local_problem:
            log.warning("%s is damaged (%s), so its uploaded copy is tried.", self.store.path(step), local_problem)
        log.info("Downloading %s from %s.", manifest.name, remote.url)
        steps = [int(path.name.removeprefix("step-")) for path in self.store.folders()]
        try:
            return remote.download(manifest, is_needed=not steps, with_metrics=step > max(steps, default=-1))
        except StoreError as error:
            self._outage = str(error)
            if steps:
                remote.channel.failed(str(error))
            raise

    def _keep_if_whole(self, step: int, problem: str | None) -> None:
        assert self.remote  # It has given the draft.
        draft, path = self.store.draft(step), self.store.path(step)
        if problem:
            self._distrusted.append(read_manifest(draft))
            self.remote.distrust(step, problem)
            shutil.rmtree(draft, ignore_errors=True)
            return
        if path.exists():
            self.store.set_aside(path, "damaged")
        self.store.commit(read_manifest(draft))

    def clear_leftovers(self) -> None:
        """Before a resume: see that the remote store can be written, and finish what a killed run left half done."""
        self.world.on_main(self._check_remote)
        self.world.on_main(self.store.clear_drafts)

    def _check_remote(self) -> None:
        """Only a run that has no checkpoint anywhere is refused for a store that fails."""
        remote = self.remote
        if remote and not remote.channel.is_failing:
            is_new = not (self.store.folders() or self._listing.whole)
            try:
                remote.client.ask(remote.check, is_needed=is_new)
            except StoreError as error:
                if is_new:
                    advice = "Check the URL and the credentials."
                    raise UsageError(f"--checkpoint.upload cannot be written: {error}. {advice}") from None
                remote.channel.failed(str(error))

    def set_damaged_aside(self) -> None:
        """Those that `newest` passed over. One that cannot be renamed now is, when its step is saved again."""

        def rename() -> None:
            for path in self._damaged:
                with suppress(OSError):
                    self.store.set_aside(path, "damaged")

        self.world.on_main(rename)


def _has_only_weights(path: Path) -> bool:
    return read_manifest(path).weights_only


def unlisted(error: StoreError) -> UsageError:
    return UsageError(
        f"--checkpoint.upload cannot be listed: {error}. This disk has no whole checkpoint, and the store may have "
        "one, so the run does not start over. Check the URL and the credentials, and run the same command again."
    )


def verify(world: World, path: Path, prefixes: tuple[str, ...] = ("",)) -> str | None:
    """What is wrong with a checkpoint's files of those names, if anything. The ranks share the reading."""
    if problem := world.on_main(lambda: damage(path, prefix=MANIFEST)):
        return problem
    shares = None
    if world.is_main:
        files = sorted(each for each in read_manifest(path).files.items() if each[0].startswith(prefixes))
        shares = [files[rank :: world.size] for rank in range(world.size)]
    problem = damage_of_files(path, world.scatter(shares))
    is_seen = (path / MANIFEST).exists()  # A rank that has no file to check may be on a node that lacks the folder.
    return world.first_problem(problem if is_seen else f"{MANIFEST} is missing")


def chosen(world: World, given: str) -> Path:
    """The verified checkpoint that the user named."""
    path = named_checkpoint(given)
    if problem := verify(world, path):
        raise UsageError(f"{given} is damaged: {problem}. Choose another checkpoint.")
    return path
