"""A copy of a run's checkpoints at an fsspec URL. A checkpoint there counts once its manifest has arrived."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from toolkit.access import Access, make_folder
from toolkit.checkpoint.ancestry import Ancestry, beyond, saves_of
from toolkit.checkpoint.client import Client, StoreError, retrying
from toolkit.checkpoint.s3 import S3Client
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.store import MANIFEST, NAME, Damaged, Manifest, Store, all_returns, damage
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.files import sync, whole_file
from toolkit.settings import CONFIG_HEADER
from toolkit.side_channels import SideChannel, cause_of

_CONFIG, _METRICS = "config.yaml", "metrics.jsonl"
_DIVERGED = "diverged-"
_OWN_FILE = re.compile(
    r"(weights|extra|optimizer|state)-(\d+\.safetensors|index\.json)|state\.json|\w+_\d+\.pkl|scaler\.pt"
)


class Outdated(Exception):
    """Another history has written to the store since it was listed."""


@dataclass
class Listing:
    """By step."""

    whole: dict[int, Manifest] = field(default_factory=dict)
    damaged: dict[int, str] = field(default_factory=dict)
    """What is wrong with each."""
    folders: set[int] = field(default_factory=set)
    """Of those two kinds, and of uploads that were cut short."""
    branch: tuple[str, ...] = ()
    """The folder under the URL that it is of."""
    others: Sequence[int] = ()
    """The steps of the other history, for whose sake that is not the URL itself."""


class Remote:
    """It is listed once, and the listing is then kept up to date. Any method may raise a StoreError.

    A place that holds a checkpoint of another history is never changed: this disk's go to a folder inside it.
    `noted_returns` gives the step that each of this disk's rollbacks went back to.
    """

    def __init__(self, url: str, store: Store, noted_returns: Callable[[], Sequence[int]]) -> None:
        self.ancestry, self._noted_returns = Ancestry(store), noted_returns
        self._branch: tuple[str, ...] = ()
        self._may_follow = True
        """Until training begins, a disk that is only behind can still take up the store's history."""
        self.client, self.store = S3Client(url) if url.startswith("s3://") else Client(url), store
        self.url = self.client.url
        self.channel = SideChannel("Uploading", "checkpoint", "The run goes on from the checkpoints on this disk.")
        self.listing: Listing | None = None
        """None until the store has answered."""
        self.is_checked = False
        self.refuse_other_run: Callable[[dict[str, Any]], None] | None = None
        """Given the state of the newest checkpoint there, where the store was down as the launch began."""
        self.access = Access()
        self.parts_sent = 0
        """A part that is sent again does not count, so this stands still while an upload gets no further."""
        self._distrusted: dict[int, str] = {}
        self._sending: Manifest | None = None
        self._files_sent: set[str] = set()
        self._parts_reached: set[tuple[str, int]] = set()

    def _path(self, *names: str) -> str:
        return self._top("checkpoints", *names)

    def _top(self, *names: str) -> str:
        return self.client.path(*self._branch, *names)

    def _url_of(self, branch: Sequence[str]) -> str:
        return "/".join((self.client.url.rstrip("/"), *branch)) if branch else self.client.url

    # Reading

    def list(self) -> Listing:
        """Of the place where this disk's history belongs. It takes effect with `use`."""
        listing = self.list_folder()
        if self.refuse_other_run and (newest := self.newest_state(listing)):
            self.refuse_other_run(newest[1])
        self.refuse_other_run = None
        while self.has_diverged(listing):
            # Named for the first launch that the other history lacks, so that every later launch finds it again.
            launch = min(beyond(self.ancestry.saves, saves_of(listing.whole.values())), default=self.ancestry.launch)
            others = listing.others or sorted(listing.whole)
            listing = self.list_folder((*listing.branch, _DIVERGED + launch))
            listing.others = others
        return listing

    def list_folder(self, branch: tuple[str, ...] = ()) -> Listing:
        folder, url = self.client.path(*branch, "checkpoints"), self._url_of(branch)
        steps = sorted(int(name[5:]) for name in self.client.names(folder) if NAME.fullmatch(name))
        listing = Listing(folders=set(steps), branch=branch)
        paths = [f"{folder}/{Manifest(step).name}/{MANIFEST}" for step in steps]
        for step, text in zip(steps, self.client.read(paths), strict=True):
            if step in self._distrusted and branch == self._branch:
                listing.damaged[step] = self._distrusted[step]
            elif text is not None:
                try:
                    listing.whole[step] = Manifest.from_json(text, f"{url}/checkpoints/{Manifest(step).name}")
                except Damaged as error:
                    listing.damaged[step] = str(error)
        return listing

    def has_diverged(self, listing: Listing) -> bool:
        """Whether it holds work that this disk's history lacks, and that the run cannot simply go on from."""
        self.ancestry.read()
        theirs = [*listing.whole.values()]
        if all(map(self.ancestry.includes, theirs)):
            return False
        if not self._may_follow or beyond(saves_of(self.store.manifests()), saves_of(theirs)):
            return True
        noted = self._noted_returns()  # A rollback may be noted here that no checkpoint has yet.
        has_more = len(noted) > max(each.rollbacks for each in theirs)
        return has_more or any(ours != other for ours, other in zip(noted, all_returns(theirs, ()), strict=False))

    def use(self, listing: Listing) -> None:
        if listing.branch != self._branch:
            self._branch, self.url = listing.branch, self._url_of(listing.branch)
            self.is_checked, self._sending, self._distrusted = False, None, {}
            if listing.branch:
                log.warning(
                    "This disk and %s have diverged: the store has work up to step %d that this run does not go on "
                    "from, and this disk has its own up to step %d. Both are kept, and this run uploads to %s. To "
                    "carry on the store's instead, move %s away and run the same command again.",
                    *(self.client.url, max(listing.others)),
                    max((each.step for each in self.store.manifests()), default=0),
                    *(self.url, self.store.root.parent),
                )
        self.listing = listing

    def stop_following(self) -> None:
        """Training begins. What the store has beyond this disk's history is from now on another's."""
        self._may_follow = False
        if self.listing and not all(map(self.ancestry.includes, [*self.listing.whole.values()])):
            self.listing = None

    def newest_state(self, listing: Listing) -> tuple[Manifest, dict[str, Any]] | None:
        """The run's state in the last checkpoint to have been saved, of those in which it is whole."""
        for manifest in sorted(listing.whole.values(), key=lambda each: (each.rollbacks, each.step), reverse=True):
            try:
                with tempfile.TemporaryDirectory() as name:
                    folder = Path(name)
                    source = self.client.path(*listing.branch, "checkpoints", manifest.name)
                    self._fetch(manifest, source, folder, self.client.names(source), prefix="state")
                    (folder / MANIFEST).write_text(manifest.to_json())
                    if not damage(folder, prefix="state"):
                        return manifest, Saved(folder).state
            except OSError as error:
                raise StoreError(f"the temporary folder ($TMPDIR) cannot be written ({cause_of(error)})") from None
        return None

    def download(self, manifest: Manifest, is_needed: bool, with_metrics: bool) -> Path:
        """Fetch a checkpoint into a draft of the local store, which the caller verifies."""
        names = self.client.ask(lambda: self.client.names(self._path(manifest.name)), is_needed)
        draft = self.store.draft(manifest.step)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            self._fetch(manifest, self._path(manifest.name), draft, names)
            (draft / MANIFEST).write_text(manifest.to_json())
            if with_metrics and _METRICS in retrying(partial(self.client.names, self._top())):
                with whole_file(self.store.root.parent / _METRICS) as target:
                    self.client.get(self._top(_METRICS), target)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return draft

    def _fetch(self, manifest: Manifest, source: str, folder: Path, present: Iterable[str], prefix: str = "") -> None:
        for name in manifest.files.keys() & present:
            if name.startswith(prefix):
                self.client.get(f"{source}/{name}", folder / name)
                sync(folder / name)

    def distrust(self, step: int, problem: str) -> None:
        """Its manifest vouches for files that are damaged. It is sent again, or else pruned."""
        self._distrusted[step] = problem
        if listing := self.listing:
            listing.whole.pop(step, None)
            listing.damaged[step] = problem

    # Writing

    def check(self) -> None:
        """See that it can be written. Refuse a place where an upload would replace files of someone else's."""
        client = self.client
        names = client.names(self._top())
        if taken := [name for name in (_CONFIG, _METRICS) if name in names]:
            (config,) = client.read([self._top(_CONFIG)])
            if config is None or "checkpoints" not in names or not _has_our_header(config):
                raise UsageError(
                    f"--checkpoint.upload {self.url} already holds {' and '.join(taken)}, which no upload wrote. "
                    "Nothing was changed. Name a new folder."
                )
        client.make_folder(self._top())
        client.write(self._top(".toolkit-probe"), b"")
        client.delete([self._top(".toolkit-probe")])
        self.is_checked = True
        for name in sorted(name for name in names if name.startswith(_DIVERGED)):
            log.warning(
                "%s holds work that diverged from this run's. To carry that on instead, give it as "
                "--checkpoint.upload on an empty disk. Otherwise it can be deleted.",
                self._url_of((*self._branch, name)),
            )

    def _confirm_ours(self, step: int) -> None:
        """Before a step is written or deleted, since another disk may be uploading too."""
        (text,) = self.client.read([self._path(Manifest(step).name, MANIFEST)])
        if text is not None and step not in self._distrusted:
            with suppress(Damaged):
                if not self.ancestry.includes(Manifest.from_json(text, self._path(Manifest(step).name))):
                    raise Outdated

    def upload(self, manifest: Manifest, listing: Listing, on_part: Callable[[], None]) -> None:
        """Another try sends only the files that did not arrive. `on_part` may raise, to give it up."""
        client, step, folder = self.client, manifest.step, self._path(manifest.name)
        there = listing.whole.get(step)
        if there and there.without_optimizer() == manifest:
            self.strip(there, listing)
            return
        self._confirm_ours(step)
        if manifest != self._sending:
            self._sending, self._files_sent, self._parts_reached = manifest, set(), set()
        if client.is_local:
            client.call(partial(make_folder, Path(self._path()), self.access))
        if step in listing.folders:  # An earlier checkpoint of this step must not vouch for the new files.
            self._delete_manifest(step, listing)
        listing.folders.add(step)
        client.make_folder(folder)

        def arrived(name: str, part: int) -> None:
            if (name, part) not in self._parts_reached:
                self._parts_reached.add((name, part))
                self.parts_sent += 1
            on_part()

        for name, entry in manifest.files.items():
            if name not in self._files_sent:
                client.put(self.store.path(step) / name, f"{folder}/{name}", entry["sha256"], partial(arrived, name))
                self._files_sent.add(name)
        for name in (_CONFIG, _METRICS):
            with suppress(OSError):  # A log that cannot be read must not keep the checkpoint back.
                client.put(self.store.root.parent / name, self._top(name), None, partial(arrived, name))
        if lost := self._files_sent.difference(client.names(folder)):
            self._files_sent -= lost
            raise StoreError(f"{self.url} has lost {min(lost)} of {manifest.name}")
        on_part()
        self.ancestry.adopt([manifest])
        client.write(f"{folder}/{MANIFEST}", manifest.to_json().encode())
        listing.whole[step], self._sending = manifest, None

    def strip(self, manifest: Manifest, listing: Listing) -> None:
        self._confirm_ours(manifest.step)
        stripped = manifest.without_optimizer()
        self.client.write(self._path(manifest.name, MANIFEST), stripped.to_json().encode())
        listing.whole[manifest.step] = stripped
        self.client.delete([self._path(manifest.name, name) for name in manifest.files if name not in stripped.files])

    def remove(self, step: int, listing: Listing) -> None:
        """Only the files that a checkpoint wrote. Without a manifest they are known by their names."""
        self._confirm_ours(step)
        folder = self._path(Manifest(step).name)
        if manifest := listing.whole.get(step):
            names = [*manifest.files]
        else:
            names = [name for name in self.client.names(folder) if _OWN_FILE.fullmatch(name)]
        self._delete_manifest(step, listing)
        self.client.delete([f"{folder}/{name}" for name in names])
        self.client.remove_folder(folder)
        listing.folders.discard(step)

    def _delete_manifest(self, step: int, listing: Listing) -> None:
        self.client.delete([self._path(Manifest(step).name, MANIFEST)])
        for known in (listing.whole, listing.damaged, self._distrusted):
            known.pop(step, None)

    def drop_unfinished_files(self) -> None:
        self.client.drop_unfinished(self._path())


def _has_our_header(config: bytes) -> bool:
    """Also with a flipped bit, or cut short by a kill."""
    return sum(found != wanted for found, wanted in zip(config, CONFIG_HEADER.encode(), strict=False)) <= 1
