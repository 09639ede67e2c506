"""Notice at a resume that a stream's shard has changed, without reading the stream."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from toolkit import liveness
from toolkit.console import log
from toolkit.data.readers.shards import HASHED, Mark, Shard
from toolkit.data.readers.sources import Source
from toolkit.distributed.once import once
from toolkit.errors import some
from toolkit.side_channels import cause_of

DECISION = "shards"
_THREADS = 16


class _Look(NamedTuple):
    mark: Mark
    failure: str = ""


class ShardMarks:
    """The marks of a stream's shards, in their order, so that files may move. One process makes them for all."""

    def __init__(self, sources: Sequence[Source], cache: Path, stored: list[Mark] | None) -> None:
        self._shards = [shard for source in sources for shard in source.shards]
        self._starts = [0, *accumulate(len(source.shards) for source in sources)]
        self._identities, self._cache = [source.identity for source in sources], cache
        self._stored = stored if stored and len(stored) == len(self._shards) else [Mark() for _ in self._shards]

    @cached_property
    def marks(self) -> list[Mark]:
        return once([DECISION, self._identities], self._make)

    def changed(self, decisions: Mapping[str, Any]) -> list[str]:
        """The names of the shards that are not as a stored run had them."""
        before = decisions.get(DECISION, ())
        if len(before) != len(self._shards):  # The stream's identity says so; or the run has stored none.
            return []
        marks = zip(self._shards, before, self.marks, strict=True)
        return [shard.name for shard, then, now in marks if _differ(then, now)]

    def changed_in(self, staying: Mapping[int, int], counts: Sequence[int], decisions: Mapping[str, Any]) -> list[str]:
        """The same for the sources that stay in a branch. `counts` has the shards of each source of the stored run."""
        before, starts = decisions.get(DECISION, ()), [0, *accumulate(counts)]
        changed = []
        for now, then in staying.items():
            own = slice(self._starts[now], self._starts[now + 1])
            marks = zip(self._shards[own], before[starts[then] :], self.marks[own], strict=False)
            changed += [shard.name for shard, old, new in marks if _differ(old, new)]
        return changed

    def _make(self) -> list[Mark]:
        total = sum(shard.size for shard in self._shards)

        def look(shard: Shard, known: Mark) -> _Look:
            is_small = total <= HASHED or shard.size <= HASHED / len(self._shards)
            try:
                return _Look(shard.mark(known, is_small, self._cache))
            except Exception as error:  # Each client has its own. The stream retries when it comes to that shard.
                return _Look(known, cause_of(error))

        looks = []
        with ThreadPoolExecutor(_THREADS, "shards") as pool, liveness.working("looking at the stream's shards"):
            for each in pool.map(look, self._shards, self._stored):
                looks.append(each)
                liveness.progress()
        self._say_doubts(looks)
        return [each.mark for each in looks]

    def _say_doubts(self, looks: list[_Look]) -> None:
        found = list(zip(self._shards, self._stored, looks, strict=True))
        if failed := [f"{shard.name} ({look.failure})" for shard, _, look in found if look.failure]:
            log.warning("%s cannot be read now, and so was not checked for changes.", some(failed, most=2))
        if touched := [shard.name for shard, then, look in found if _is_in_doubt(then, look.mark)]:
            log.warning(
                "Copied or written since the last launch: %s. Sizes and samples show no change, so the run goes on. "
                "A small edit would not show in them.",
                some(touched),
            )


def _differ(then: Mark, now: Mark) -> bool:
    """What only one of them has counts as equal."""
    pairs = [(then.get("size"), now.get("size")), (then.get("digest"), now.get("digest"))]
    pairs += zip(then.get("samples", ()), now.get("samples", ()), strict=False)
    if then.get("tagged_at") == now.get("tagged_at"):
        pairs.append((then.get("tag"), now.get("tag")))
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def _is_in_doubt(then: Mark, now: Mark) -> bool:
    is_certain = ("digest" in then and "digest" in now) or ("tag" in then and then["tag"] == now.get("tag"))
    return bool(then) and then.get("version") != now.get("version") and not is_certain and not _differ(then, now)
