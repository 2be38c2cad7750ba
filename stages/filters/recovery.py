"""The filter that puts recovery settings into a tar backup."""

from bbpipe.contracts.sink import FileSink, Filter, put_file
from bbpipe.pgconf.draft import Draft
from bbpipe.pgconf.recovery import RecoveryLines
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.recovery import RecoverySettings
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pipeline.context import Context
from bbpipe.stages.filters.configuration import WatchConfiguration


class AddRecovery(Filter):
    """Adds the recovery settings and their signal file at the end of the main archive."""

    def __init__(self, onward: FileSink, context: Context, *, recovery: RecoverySettings, is_verbatim: bool) -> None:
        self._watch = WatchConfiguration(onward, context)
        super().__init__(self._watch, context)
        self._recovery = recovery
        self._is_verbatim = is_verbatim
        self._signal_name = recovery.signal_name or b""
        self._held = {AUTO_CONF_PATH: bytearray(), self._signal_name: bytearray()}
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
        if entry.archive == MAIN and entry.path in self._held:
            self._holding = entry.path
            return
        if entry.archive == MAIN and entry.path == CONTROL_PATH:
            self._mode = entry.mode
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._holding:
            self._held[self._holding] += b"".join(pieces)
        else:
            self.onward.write(pieces)

    def close(self) -> None:
        if not self._holding:
            self.onward.close()
        self._holding = None

    def finish(self) -> None:
        if self._mode:
            self._add_files()
        self.onward.finish()

    def _add_files(self) -> None:
        for path, content in self._held.items():
            self._watch.files.put(path, bytes(content))
        draft = Draft(self._watch.files, home=None, may_edit=self._held.__contains__)
        recovery = RecoveryLines(draft, self._recovery, self._signal_name, self.context)
        if self._is_verbatim:
            recovery.write_verbatim()
        else:
            recovery.drop_inherited_targets()
            if recovery.write() is not None:
                self.context.notice("the password is left out of primary_conninfo, since a backup is no place for it")
        for path in self._held:
            put_file(self.onward, MAIN, path, draft.read(path) or b"", self._mode)
        self._mode = 0
