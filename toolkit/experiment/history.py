"""Enter a launch in its run's record."""

import sys
import uuid
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from toolkit.console import log
from toolkit.distributed.world import World
from toolkit.experiment.code import edited_files
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.record import (
    LaunchRecord,
    Record,
    absolute,
    as_stored,
    config_text,
    library_versions,
    noted_record,
    with_changes_noted,
    write_record,
)
from toolkit.experiment.stored import StoredRun
from toolkit.files import fingerprint, write_atomically
from toolkit.settings import Settings, flat

# These say how one launch goes, and are expected to differ from the last one's.
PASSING = {"stop_after", "time_limit", "checkpoint.restart_data", "checkpoint.resume", "checkpoint.weights_only"}


class History:
    """Every rank has one, and only the main process writes it."""

    def __init__(self, stored: StoredRun) -> None:
        self.stored, self.record = stored, Record(uuid.uuid4().hex, [])
        self.given = stored.command.given
        """The settings that this launch's command names."""
        self._is_new = False

    def continue_from(self, saved: dict[str, Any], folder: RunFolder) -> None:
        """Take a checkpoint's record; or the folder's, which also has the launches that saved nothing."""
        self.record = Record.from_dict(saved)
        noted = noted_record(folder)
        if noted and noted.id == self.record.id and len(noted.launches) > len(self.record.launches):
            self.record = noted
        if self._is_copy():  # Both may go on, so trackers must tell them apart.
            tracking = self.tracking()
            self.record.tracking = tracking | {"id": fingerprint(tracking["id"], absolute(self.stored.output_dir))}

    def _is_copy(self) -> bool:
        """Whether the run is also still where its last launch was."""
        last = self.record.launches[-1]
        if not last.place or last.was_in(self.stored.output_dir):
            return False
        original = noted_record(RunFolder(last.place))
        return original is not None and original.id == self.record.id

    def tracking(self) -> dict[str, str]:
        """How trackers know the run. It is decided once, and the runs of one program share a project."""
        if not self.record.tracking:
            program = Path(sys.argv[0])
            is_script = program.suffix == ".py" and program.stem not in ("__main__", "ipykernel_launcher")
            self.record.tracking = {
                "id": fingerprint(self.record.id, [launch.settings for launch in self.record.launches[:1]]),
                "project": program.stem if is_script else "toolkit",
            }
        return self.record.tracking

    def record_launch(
        self, world: World, folder: RunFolder, step: int, config: Settings, trains: bool, notes: Mapping[str, Any]
    ) -> None:
        """`notes` are what scoring the run's export takes, once its checkpoints are gone."""
        self._enter(step, config, trains)
        world.on_main(lambda: self._write(folder, config, trains, notes))

    def _enter(self, step: int, config: Settings, trains: bool) -> None:
        """Add this launch, unless it only carries the last one on. Of one that trains nothing, only upkeep counts."""
        command, settings = self.stored.command, as_stored(flat(config))
        asked = {name: value for name, value in self.stored.asked.items() if value != settings.get(name)}
        place = absolute(self.stored.output_dir)
        launch = LaunchRecord(step, settings, command.given, asked, command.code, place, library_versions())
        if self.record.launches:
            last = self.record.launches[-1]
            dropped = {*command.dropped(last), *command.names("launch")}
            kept = {name: value for name, value in last.given.items() if name not in dropped}
            if edited := edited_files(last.code, launch.code):
                fate = f"It applies from step {step + 1}" if trains else "The weights were trained with the earlier one"
                log.info("The code of %s was edited. %s.", ", ".join(edited), fate)
            different = {name for name in settings.keys() & last.settings if settings[name] != last.settings[name]}
            changed = bool(edited or different & {*command.names("experiment")} or command["checkpoint.restart_data"])
            launch = replace(launch, given=kept | launch.given, changed=changed and trains)
            if not trains:
                launch.code = last.code
                is_new = bool(different & {*command.names("upkeep")})
            else:
                moved_on = (launch.code, place, launch.versions) != (last.code, last.place, last.versions)
                is_new = changed or moved_on or bool(different - PASSING)
            if not is_new:
                return
        self.record.launches.append(launch)
        self._is_new = True

    def _write(self, folder: RunFolder, config: Settings, trains: bool, notes: Mapping[str, Any]) -> None:
        """A launch that trains nothing and brings nothing new leaves the folder as it is."""
        is_noted = folder.read("record") is not None
        if not (self._is_new or trains):
            if folder.has("record") and not is_noted:
                folder.write("record", asdict(self.record))
            return
        text = config_text(config)
        if self._is_new or not is_noted:
            write_record(folder, self.record, text, self.stored.command.recipe if trains else ())
        noting_changes = with_changes_noted(text, self.record)
        folder.keep_trying(folder.config.name, lambda: write_atomically(folder.config, noting_changes))
        for name, note in notes.items() if trains else ():
            folder.write(name, note)
        self._is_new = False
