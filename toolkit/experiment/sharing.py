"""Every process must see the same run folder."""

import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from toolkit import liveness
from toolkit.distributed.world import World
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.lock import locked

PATIENCE = 10.0  # Seconds, for a network file system's cache to catch up.


@contextmanager
def claim(world: World, folder: RunFolder) -> Iterator[None]:
    """Hold a run's folder for this job."""
    with ExitStack() as stack:
        with liveness.no_timeout():  # Each waits for some seconds at most.
            world.on_main(lambda: stack.enter_context(locked(folder)))
            blind = cut_off(world, folder.private)
        if blind:
            folder.refused = True
            raise UsageError(
                f"{', '.join(blind)} cannot see what rank 0 writes in {folder.path}, and checkpoints need every rank's "
                "files. Give an --output_dir on a file system that all nodes share."
            )
        yield


def cut_off(world: World, folder: Path) -> list[str]:
    """The ranks that cannot see a file which the main process makes in `folder`."""
    if world.size == 1:
        return []

    def leave_mark() -> str:
        name = f".shared-{uuid.uuid4().hex}"
        (folder / name).touch()
        return name

    mark = folder / world.on_main(leave_mark)
    deadline = time.monotonic() + PATIENCE
    while not (seen := mark in folder.glob(".shared-*")) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = world.gather(None if seen else f"rank {world.rank} on {socket.gethostname()}")
    if world.is_main:
        mark.unlink()
    return [rank for rank in blind if rank]
