"""The filter that journals a restore's files, and drops those that an earlier attempt has finished."""

from bbpipe.contracts.news import BackupBegins, News, TaskEnded
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import MANIFEST, Entry, is_listed
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pipeline.context import Context
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.stages.filters.journal.keeper import Keeper
from bbpipe.stages.filters.journal.others import is_other
from bbpipe.workdir.journal_format import TaskDone, kept_items
from bbpipe.workdir.kept import KeptFile
from bbpipe.workdir.workdir import Workdir

NEVER_KEPT = (CONTROL_PATH, AUTO_CONF_PATH)
"""pg_control has another name until the commit, and postgresql.auto.conf is added to just before it."""


class Restoring(Filter):
    """Journals each file with the number of the backup that it came from, and each task of the full backup.

    A patch can be applied twice, so a file need not leave the journal before it is patched.
    """

    def __init__(self, onward: FileSink, context: Context, *, workdir: Workdir) -> None:
        super().__init__(onward, context)
        self._state = workdir.state
        self._keeper = Keeper(workdir.journal, onward, lambda files: list(kept_items(None, files)), context)
        self._level = 0
        """The number of the backup whose files are passing. The full backup is 0."""
        self._entry: Entry | None = None

    def open(self, entry: Entry) -> None:
        path = entry.manifest_path
        if (kept := self._state.kept.get(path)) and kept.level >= self._level:
            return
        # A crash may have cost the journal its note of such a file, and then the target has not cleared it away.
        if self._state.roots and is_other(entry) and path != JOURNAL_NAME:
            self.onward.remove(entry)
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
                self._keeper.add(KeptFile(entry.manifest_path, entry.size, level=self._level))

    def tell(self, news: News) -> None:
        match news:
            case BackupBegins(number):
                self._level = number
            case TaskEnded(key, paths) if not self._level:
                if paths is not None and all(map(can_be_kept, paths)):
                    self._keeper.add_item(TaskDone(key, list(paths)))
        self.onward.tell(news)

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
