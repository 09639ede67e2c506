"""The processes of a job must have been given the same thing."""

import socket
from collections.abc import Mapping
from typing import Any

from toolkit.distributed.world import World
from toolkit.errors import UsageError

# Each process may have its own.
_LOCAL = ("stop_after", "time_limit", "workers", "tune_allocator", "data.cache_dir", "parallel.timeout", "alerts.")


def refuse_disagreement(world: World, facts: Mapping[str, Any], advice: str) -> None:
    """Every rank calls this with its own facts, and all raise if any differ from the main process's."""
    if world.size == 1:
        return
    facts = {name: value for name, value in facts.items() if not name.startswith(_LOCAL)}
    first = world.on_main(lambda: facts)
    names = [name for name in first | facts if repr(first.get(name)) != repr(facts.get(name))]
    found = "; ".join(f"{name} is {facts.get(name)} there and {first.get(name)} on rank 0" for name in names)
    own = f"Rank {world.rank} on {socket.gethostname()} differs from rank 0: {found}. {advice}"
    if problem := world.first_problem(own if names else None):
        raise UsageError(problem)


def refuse_other_settings(world: World, settings: Mapping[str, Any]) -> None:
    refuse_disagreement(world, settings, "Give every node the same flags, config files and recipe.")
