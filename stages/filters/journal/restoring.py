"""The sink that journals a restore's files, and drops those that an earlier attempt has finished."""

import os
from contextlib import suppress

from bbpipe.pgformats.archives import MANIFEST, Entry, is_listed
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pipeline.context import Context
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.stages.filters.journal.keeper import Keeper
from bbpipe.stages.filters.journal.others import NoteOthers
from bbpipe.stages.records import Roots
from bbpipe.stages.sink import FileSink
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import KeptFile, State, TaskDone, kept_records
from bbpipe.stages.workdir.tree import locate

MAX_TASK_FILES = 100_000
"""A task with more is read again, since its record would be too large."""
NEVER_KEPT = (CONTROL_PATH, AUTO_CONF_PATH)
"""One has another name until the commit, and the other is added to just before."""


class Restoring(NoteOthers):
    """`level` is the backup of the chain that is passing. A patch can be applied twice, so it drops no file first."""

    level = 0

    def __init__(self, journal: Journal, state: State, onward: FileSink, context: Context) -> None:
        super().__init__(journal, onward, context)
        self._state = state
        self._keeper = Keeper(journal, onward, lambda files: list(kept_records(None, files)), context)
        self._entry: Entry | None = None

    def open(self, entry: Entry) -> None:
        path = entry.manifest_path
        if (kept := self._state.kept.get(path)) and kept.level >= self.level:
            return
        if self._note(entry) and self._state.roots and path != JOURNAL_NAME:
            with suppress(FileNotFoundError):
                os.unlink(locate(self._context.wait(Roots).paths, path))
        self._entry = entry
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._entry:
            self.onward.write(pieces)

    def seek(self, offset: int) -> None:
        if self._entry:
            self.onward.seek(offset)

    def close(self) -> None:
        entry, self._entry = self._entry, None
        if entry:
            self.onward.close()
            if entry.archive != MANIFEST and can_be_kept(entry.manifest_path):
                self._keeper.add(KeptFile(entry.manifest_path, entry.size, level=self.level))

    def end_task(self, key: bytes, paths: list[bytes]) -> None:
        if len(paths) <= MAX_TASK_FILES and all(map(can_be_kept, paths)):
            self._keeper.add_record(TaskDone(key, paths))

    def flush(self) -> None:
        self._keeper.flush()

    def pause(self) -> None:
        self._keeper.pause()
        self.onward.pause()

    def finish(self) -> None:
        self.onward.finish()
        self._keeper.stop()


def can_be_kept(path: bytes) -> bool:
    return is_listed(path) and path not in NEVER_KEPT
