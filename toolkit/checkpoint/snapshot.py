"""Take a checkpoint's contents at once, and write them later."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from toolkit import liveness
from toolkit.checkpoint import tensor_file, values
from toolkit.checkpoint.contents import STATE, Trained, index_name, plain_state, weights
from toolkit.checkpoint.index import Contents, Held, Index, file_name, packed, unpacked
from toolkit.checkpoint.staging import Staging
from toolkit.checkpoint.store import describe_file
from toolkit.checkpoint.writers import Part, Writer
from toolkit.errors import TrainingError
from toolkit.files import fingerprint


class Written(NamedTuple):
    """What one rank tells the main process of its part."""

    files: dict[str, dict[str, Any]]
    """Their entries in the manifest."""
    contents: dict[str, Contents]
    """For each kind, what its file holds."""
    by_name: bytes
    """Its part of state.json, packed. Ranks may hold different names."""
    run: Any
    """The run's state, from the main process."""
    replica: int
    shared: str
    """A digest of the tensors whose writing it shares with the other replicas."""


class Snapshot:
    """One rank's part of a checkpoint. It refers to the live tensors, until `copy_to` lets training go on."""

    def __init__(self, trained: Trained, state: dict[str, Any], writer: Writer) -> None:
        moments: dict[str, Tensor] = {}
        others: dict[str, Tensor] = {}
        states = trained.optimizer.state
        by_name = {name: states[each] for each, name in trained.parameter_names().items() if states.get(each)}
        self._run = values.encode(state, others, "run")
        self._by_name = {
            "model": values.encode(plain_state(trained.model), others, "model"),
            "extra": values.encode(plain_state(trained.extra_module), others, "extra"),
            "optimizer": values.encode(by_name, moments, "optimizer"),
        }
        self._replica = writer.replica
        self.is_read = threading.Event()
        """Set once `write` needs the tensors no more. The files are then still to be hashed and flushed."""
        self._parts: dict[str, dict[str, Part]] = {}
        self._shared: dict[str, dict[str, int]] = {}
        # A forward pass may change buffers and frozen weights, on each replica in its own way.
        optimized = {each for group in trained.optimizer.param_groups for each in group["params"] if each.requires_grad}
        self._add("weights", weights(trained.model), writer, is_alike=lambda tensor: tensor in optimized)
        self._add("extra", weights(trained.extra_module), writer, is_alike=lambda tensor: tensor in optimized)
        self._add("optimizer", moments, writer, is_alike=lambda tensor: True)
        self._add("state", others, writer, is_alike=lambda tensor: False)

    def _add(self, kind: str, held: Mapping[str, Tensor], writer: Writer, is_alike: Callable[[Tensor], bool]) -> None:
        self._parts[kind], self._shared[kind] = writer.parts(held, is_alike)

    @property
    def tensors(self) -> list[Tensor]:
        return [part.values for parts in self._parts.values() for part in parts.values()]

    def copy_to(self, staging: Staging) -> None:
        buffers = iter(staging.take(self.tensors))
        for parts in self._parts.values():
            for name, part in parts.items():
                parts[name] = part._replace(values=next(buffers).copy_(part.values))
                liveness.progress()

    def write(self, folder: Path, rank: int) -> Written:
        paths, contents = [], {}
        for kind, parts in self._parts.items():
            if parts:
                paths.append(folder / file_name(kind, rank))
                tensor_file.save_file({name: part.values for name, part in parts.items()}, paths[-1])
                contents[kind] = Contents.of({name: _held(part) for name, part in parts.items()})
        self.is_read.set()
        files = {path.name: describe_file(path) for path in paths}
        shared = fingerprint([list(sizes.items()) for sizes in self._shared.values()])
        return Written(files, contents, packed(self._by_name), self._run if rank == 0 else None, self._replica, shared)


def _held(part: Part) -> Held:
    return Held(str(part.values.dtype).removeprefix("torch."), part.piece)


def write_shared(folder: Path, ranks: Sequence[Written]) -> dict[str, dict[str, Any]]:
    """Once all ranks have written: the indexes and state.json. Returns the manifest's entries for all the files."""
    _refuse_unlike_replicas(ranks)
    document = {"run": ranks[0].run}
    for by_name in dict.fromkeys(written.by_name for written in ranks):
        for key, named in unpacked(by_name).items():
            known = document.setdefault(key, {})
            known.update({name: value for name, value in named.items() if name not in known})
    texts = {STATE: json.dumps(document, allow_nan=False)}
    for kind in dict.fromkeys(kind for written in ranks for kind in written.contents):
        holders = [(rank, written.contents[kind]) for rank, written in enumerate(ranks) if kind in written.contents]
        texts[index_name(kind)] = Index.of(kind, holders).to_json()

    files = {name: entry for written in ranks for name, entry in written.files.items()}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
        files[name] = describe_file(folder / name)
    return files


def _refuse_unlike_replicas(ranks: Sequence[Written]) -> None:
    """They would have cut in different places, and left gaps."""
    digests: dict[int, list[str]] = {}
    for written in ranks:
        digests.setdefault(written.replica, []).append(written.shared)
    if unlike := [replica for replica, own in digests.items() if own != digests[0]]:
        raise TrainingError(
            f"replica {unlike[0]} trains other tensors than replica 0, or has other optimizer state. Give every "
            "process the same trained parameters and optimizer"
        )
