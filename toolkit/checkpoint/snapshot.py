"""Take a checkpoint's contents at once, and write them later."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.checkpoint import values
from toolkit.checkpoint.contents import STATE, Trained, index_name, plain_state, weights
from toolkit.checkpoint.index import Held, Index
from toolkit.checkpoint.store import describe_file
from toolkit.checkpoint.tensors import Shard, Staging


class Written(NamedTuple):
    """What one rank tells the main process of its part."""

    files: dict[str, dict[str, Any]]
    """Their entries in the manifest."""
    contents: dict[str, tuple[str, dict[str, Held]]]
    """For each kind, its file and what that holds."""
    document: dict[str, Any]


class Snapshot:
    """One rank's part of a checkpoint. With `staging` it is a copy, and training may go on."""

    def __init__(
        self, trained: Trained, state: dict[str, Any], owns: Callable[[Tensor], bool], staging: Staging | None = None
    ) -> None:
        moments: dict[str, Tensor] = {}
        others: dict[str, Tensor] = {}
        states = trained.optimizer.state
        by_name = {name: states[each] for each, name in trained.parameter_names().items() if states.get(each)}
        self._document = {
            "run": values.encode(state, others, "run"),
            "model": values.encode(plain_state(trained.model), others, "model"),
            "extra": values.encode(plain_state(trained.extra_module), others, "extra"),
            "optimizer": values.encode(by_name, moments, "optimizer"),
        }
        place = staging.take if staging else None
        self._shards = {
            "weights": Shard(weights(trained.model), owns, place),
            "extra": Shard(weights(trained.extra_module), owns, place),
            "optimizer": Shard(moments, owns, place),
            "state": Shard(others, owns, lambda like: torch.empty(like.shape, dtype=like.dtype)),  # Its shapes vary.
        }

    def write(self, folder: Path, rank: int) -> Written:
        files, contents = {}, {}
        for kind, shard in self._shards.items():
            if shard.contents:
                path = folder / f"{kind}-{rank}.safetensors"
                shard.write(path)
                files[path.name] = describe_file(path)
                contents[kind] = path.name, shard.contents
        # The run's state is the main process's. The rest is by name, and ranks may hold different names.
        document = {key: value for key, value in self._document.items() if key != "run" or rank == 0}
        return Written(files, contents, document)


def write_shared(folder: Path, ranks: Sequence[Written]) -> dict[str, dict[str, Any]]:
    """Once all ranks have written: the indexes and state.json. Returns the manifest's entries for all the files."""
    document = {"run": ranks[0].document["run"]}
    for key in ("model", "extra", "optimizer"):
        document[key] = {}
        for written in ranks:
            for name, value in written.document[key].items():
                document[key].setdefault(name, value)
    texts = {STATE: json.dumps(document, allow_nan=False)}
    for kind in dict.fromkeys(kind for written in ranks for kind in written.contents):
        index = Index.of(written.contents[kind] for written in ranks if kind in written.contents)
        texts[index_name(kind)] = index.to_json()

    files = {name: entry for written in ranks for name, entry in written.files.items()}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
        files[name] = describe_file(folder / name)
    return files
