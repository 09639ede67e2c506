"""A copy of a run's checkpoints at an fsspec URL. A checkpoint there counts once its manifest has arrived."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from toolkit.checkpoint.client import Client, StoreError, retrying
from toolkit.checkpoint.s3 import S3Client
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.store import MANIFEST, NAME, Damaged, Manifest, Store, damage
from toolkit.errors import UsageError
from toolkit.files import Access, make_folder, sync, whole_file
from toolkit.settings import CONFIG_HEADER
from toolkit.side_channels import SideChannel, cause_of

_CONFIG, _METRICS = "config.yaml", "metrics.jsonl"
_OWN_FILE = re.compile(
    r"(weights|extra|optimizer|state)-(\d+\.safetensors|index\.json)|state\.json|\w+_\d+\.pkl|scaler\.pt"
)


@dataclass
class Listing:
    """By step."""

    whole: dict[int, Manifest] = field(default_factory=dict)
    damaged: dict[int, str] = field(default_factory=dict)
    """What is wrong with each."""
    folders: set[int] = field(default_factory=set)
    """Of those two kinds, and of uploads that were cut short."""


class Remote:
    """It is listed once, and the listing is then kept up to date. Any method may raise a StoreError."""

    def __init__(self, url: str, store: Store) -> None:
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
        return self.client.path("checkpoints", *names)

    # Reading

    def list(self) -> Listing:
        steps = sorted(int(name[5:]) for name in self.client.names(self._path()) if NAME.fullmatch(name))
        listing = Listing(folders=set(steps))
        paths = [self._path(Manifest(step).name, MANIFEST) for step in steps]
        for step, text in zip(steps, self.client.read(paths), strict=True):
            if step in self._distrusted:
                listing.damaged[step] = self._distrusted[step]
            elif text is not None:
                try:
                    listing.whole[step] = Manifest.from_json(text, f"{self.url}/checkpoints/{Manifest(step).name}")
                except Damaged as error:
                    listing.damaged[step] = str(error)
        if self.refuse_other_run and (newest := self.newest_state(listing)):
            self.refuse_other_run(newest[1])
        self.refuse_other_run = None
        return listing

    def newest_state(self, listing: Listing) -> tuple[Manifest, dict[str, Any]] | None:
        """The run's state in the last checkpoint to have been saved, of those in which it is whole."""
        for manifest in sorted(listing.whole.values(), key=lambda each: (each.rollbacks, each.step), reverse=True):
            try:
                with tempfile.TemporaryDirectory() as name:
                    folder = Path(name)
                    self._fetch(manifest, folder, self.client.names(self._path(manifest.name)), prefix="state")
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
            self._fetch(manifest, draft, names)
            (draft / MANIFEST).write_text(manifest.to_json())
            if with_metrics and _METRICS in retrying(partial(self.client.names, self.client.path())):
                with whole_file(self.store.root.parent / _METRICS) as target:
                    self.client.get(self.client.path(_METRICS), target)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return draft

    def _fetch(self, manifest: Manifest, folder: Path, present: Iterable[str], prefix: str = "") -> None:
        for name in manifest.files.keys() & present:
            if name.startswith(prefix):
                self.client.get(self._path(manifest.name, name), folder / name)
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
        names = client.names(client.path())
        if taken := [name for name in (_CONFIG, _METRICS) if name in names]:
            (config,) = client.read([client.path(_CONFIG)])
            if config is None or "checkpoints" not in names or not _has_our_header(config):
                raise UsageError(
                    f"--checkpoint.upload {self.url} already holds {' and '.join(taken)}, which no upload wrote. "
                    "Nothing was changed. Name a new folder."
                )
        client.make_folder(client.path())
        client.write(client.path(".toolkit-probe"), b"")
        client.delete([client.path(".toolkit-probe")])
        self.is_checked = True

    def upload(self, manifest: Manifest, listing: Listing, on_part: Callable[[], None]) -> None:
        """Another try sends only the files that did not arrive. `on_part` may raise, to give it up."""
        client, step, folder = self.client, manifest.step, self._path(manifest.name)
        there = listing.whole.get(step)
        if there and there.without_optimizer() == manifest:
            self.strip(there, listing)
            return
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
                client.put(self.store.root.parent / name, client.path(name), None, partial(arrived, name))
        if lost := self._files_sent.difference(client.names(folder)):
            self._files_sent -= lost
            raise StoreError(f"{self.url} has lost {min(lost)} of {manifest.name}")
        on_part()
        client.write(f"{folder}/{MANIFEST}", manifest.to_json().encode())
        listing.whole[step], self._sending = manifest, None

    def strip(self, manifest: Manifest, listing: Listing) -> None:
        stripped = manifest.without_optimizer()
        self.client.write(self._path(manifest.name, MANIFEST), stripped.to_json().encode())
        listing.whole[manifest.step] = stripped
        self.client.delete([self._path(manifest.name, name) for name in manifest.files if name not in stripped.files])

    def remove(self, step: int, listing: Listing) -> None:
        """Only the files that a checkpoint wrote. Without a manifest they are known by their names."""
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
