"""The filter that puts recovery settings into a tar backup."""

from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.recovery import RecoverySettings
from bbpipe.pgformats.settings import AUTO_CONF_PATH, read_configuration
from bbpipe.pipeline.context import Context
from bbpipe.stages.configuration.auto_conf import asked_settings, auto_conf_of_copy
from bbpipe.stages.filters.configuration import WatchConfiguration
from bbpipe.stages.sink import FileSink, Filter, put_file


class AddRecovery(Filter):
    """Adds the recovery settings and their signal file at the end of the main archive."""

    def __init__(self, onward: FileSink, context: Context, *, recovery: RecoverySettings) -> None:
        self._watch = WatchConfiguration(onward, context)
        super().__init__(self._watch, context)
        self._recovery = recovery
        self._auto_conf = bytearray()
        self._holding: bytes | None = None
        self._mode = 0
        """The mode of pg_control, from when that has passed until the files have been added. Otherwise 0."""

    def add(self, entry: Entry) -> None:
        if entry.archive != MAIN and self._mode:
            self._add_files()
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        if entry.archive != MAIN and self._mode:
            self._add_files()
        if entry.archive == MAIN and entry.path in (AUTO_CONF_PATH, self._recovery.signal_name):
            self._holding = entry.path
            return
        if entry.archive == MAIN and entry.path == CONTROL_PATH:
            self._mode = entry.mode
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if not self._holding:
            self.onward.write(pieces)
        elif self._holding != self._recovery.signal_name:
            self._auto_conf += b"".join(pieces)

    def close(self) -> None:
        if not self._holding:
            self.onward.close()
        self._holding = None

    def finish(self) -> None:
        if self._mode:
            self._add_files()
        self.onward.finish()

    def _add_files(self) -> None:
        present = bytes(self._auto_conf)
        self._watch.files.put(AUTO_CONF_PATH, present)
        configuration = read_configuration(self._watch.files)
        asked = asked_settings(self._recovery, configuration, self.context)
        content = auto_conf_of_copy(present, configuration, asked, self.context)
        put_file(self.onward, MAIN, AUTO_CONF_PATH, content, self._mode)
        put_file(self.onward, MAIN, self._recovery.signal_name or b"", b"", self._mode)
        self._mode = 0
