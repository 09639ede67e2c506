"""Let `toolkit status` say why the watchdog ended a run, which it does without leaving the loop."""

from toolkit.distributed.job_watchdog import LOST_PEER
from toolkit.distributed.world import World
from toolkit.experiment.folder import RunFolder


def note_silence(world: World, folder: RunFolder | None, message: str) -> None:
    """A run that has finished or stopped keeps its note, and so does one that has failed for a cause of its own."""
    note = folder.read("status", {}) if folder else {}
    if folder and (note.get("state") == "running" or LOST_PEER.search(note.get("error", ""))):
        folder.write("status", note | {"state": "failed", "error": message}, in_place=True)
        world.is_first("error note")  # So that no rank notes the broken connection which follows.
