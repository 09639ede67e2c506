"""A copy of a run's checkpoints at an fsspec URL. A checkpoint there counts once its manifest has arrived."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from toolkit.checkpoint.retention import Surplus
from toolkit.checkpoint.store import MANIFEST, NAME, Damaged, Manifest, Store
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.files import file_system, sync
from toolkit.retries import retried
from toolkit.settings import CONFIG_HEADER
from toolkit.urls import without_secrets

T = TypeVar("T")

PAUSES = (0.5, 2.0, 8.0, 30.0)  # Seconds before each retry.
_COMPANIONS = ("config.yaml", "metrics.jsonl")


class Remote:
    def __init__(self, url: str, store: Store) -> None:
        self.url, self.store = without_secrets(url), store
        try:
            self.fs, self.root = file_system(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise UsageError(f"--checkpoint.upload {self.url} cannot be opened: {error}") from None
        self.root = self.root.rstrip("/")

    def _path(self, *names: str) -> str:
        return "/".join((self.root, "checkpoints", *names))

    @property
    def local_root(self) -> Path | None:
        """The folder of its checkpoints, if it is on this machine's file system."""
        return Path(self._path()) if "file" in self.fs.protocol else None

    def _retrying(self, action: Callable[..., T], *arguments: object) -> T:
        return retried(partial(action, *arguments), self.url, PAUSES, final=FileNotFoundError)

    def check(self) -> None:
        """Refuse a place that cannot be written, or where an upload would replace files of someone else's."""
        probe, config = f"{self.root}/.toolkit-probe", f"{self.root}/config.yaml"
        try:
            taken = [name for name in _COMPANIONS if self.fs.exists(f"{self.root}/{name}")]
            ours = "config.yaml" in taken and self.fs.cat_file(config).startswith(CONFIG_HEADER.encode())
            ours = ours and self.fs.exists(self._path())
            if ours or not taken:
                self._make_folder(self.root)
                self.fs.pipe_file(probe, b"")
                self.fs.rm_file(probe)
        except Exception as error:
            raise UsageError(
                f"--checkpoint.upload {self.url} cannot be written: {error!r}. Check the URL and the credentials."
            ) from None
        if taken and not ours:
            raise UsageError(
                f"--checkpoint.upload {self.url} already holds {' and '.join(taken)}, which no upload wrote. "
                "Nothing was changed. Name a new folder."
            )

    def _make_folder(self, path: str) -> None:
        if path.startswith("/"):  # Any other starts with a bucket, which needs no folders and which this would create.
            self.fs.makedirs(path, exist_ok=True)

    def manifests(self) -> list[Manifest]:
        """Those of the complete checkpoints, oldest first."""
        try:
            names = [path.rstrip("/").rpartition("/")[2] for path in self._retrying(self.fs.ls, self._path(), False)]
        except FileNotFoundError:
            return []
        found = []
        for name in sorted(filter(NAME.fullmatch, names)):
            try:
                text = self._retrying(self.fs.cat_file, self._path(name, MANIFEST))
                found.append(Manifest.from_json(text, f"{self.url}/checkpoints/{name}"))
            except FileNotFoundError:
                continue
            except Damaged as error:
                log.warning("%s at %s is ignored: %s.", name, self.url, error)
        return found

    def upload(self, manifest: Manifest) -> None:
        self._retrying(self._make_folder, self._path(manifest.name))
        self._delete(manifest.name, MANIFEST)  # An earlier checkpoint of this step must not vouch for the new files.
        for name in manifest.files:
            source = self.store.path(manifest.step) / name
            self._retrying(self.fs.put_file, str(source), self._path(manifest.name, name))
        for name in _COMPANIONS:
            if (source := self.store.root.parent / name).exists():
                self._retrying(self.fs.pipe_file, f"{self.root}/{name}", source.read_bytes())
        self._put_manifest(manifest)

    def _put_manifest(self, manifest: Manifest) -> None:
        self._retrying(self.fs.pipe_file, self._path(manifest.name, MANIFEST), manifest.to_json().encode())

    def download(self, manifest: Manifest) -> Path:
        """Fetch a checkpoint into the local store, with the logs that lead up to it. The caller verifies it."""
        log.info("Downloading %s from %s.", manifest.name, self.url)
        draft = self.store.draft(manifest.step)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        self.fetch(manifest, draft)
        if manifest.step > max((local.step for local in self.store.manifests()), default=-1):
            self._get(f"{self.root}/metrics.jsonl", self.store.root.parent / "metrics.jsonl")
        return self.store.commit(manifest)

    def fetch(self, manifest: Manifest, folder: Path, prefix: str = "") -> None:
        """Copy those of a checkpoint's files that start with `prefix`."""
        for name in manifest.files:
            if name.startswith(prefix):
                self._get(self._path(manifest.name, name), folder / name)

    def _get(self, source: str, target: Path) -> None:
        if self._retrying(self.fs.exists, source):
            self._retrying(self.fs.get_file, source, str(target))
            sync(target)

    def prune(self, surplus: Surplus) -> None:
        for manifest in surplus.remove:
            self._delete(manifest.name, MANIFEST, *manifest.files)
        for manifest in surplus.strip:
            stripped = manifest.without_optimizer()
            self._put_manifest(stripped)
            self._delete(manifest.name, *(manifest.files.keys() - stripped.files.keys()))

    def _delete(self, folder: str, *names: str) -> None:
        for name in names:
            if self._retrying(self.fs.exists, self._path(folder, name)):
                self._retrying(self.fs.rm_file, self._path(folder, name))
