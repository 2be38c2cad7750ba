"""Checks a stored backup's files as they pass, against a manifest that was read before."""

from collections.abc import Callable

from bbpipe.contracts.facts import Verified
from bbpipe.contracts.news import MAX_TASK_FILES, BackupPassed, CutShort, News, TaskEnded
from bbpipe.contracts.sink import FileSink, Filter, write_summed
from bbpipe.pgformats.archives import EDITABLE, Entry, is_listed
from bbpipe.pgformats.checksums import Checksum, new_checksum
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.manifest import ManifestFile
from bbpipe.pipeline.context import Context
from bbpipe.repository.listing import Listing
from bbpipe.stages.filters.journal.resuming import can_be_kept
from bbpipe.stages.filters.verify import mismatch


class Check(Filter):
    """Calls `found` for each damage, which may raise. A file that comes a second time is not passed on.

    With `lists_tasks`, it adds the paths of each task to the news of its end.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        listing: Listing | None,
        found: Callable[[str], None],
        lists_tasks: bool,
    ) -> None:
        super().__init__(onward, context)
        self._listing = listing
        self._found = found
        self._entry: Entry | None = None
        self._expected: ManifestFile | None = None
        self._checksum = Checksum()
        self._verified_files = 0
        self._lists_tasks = lists_tasks
        self._task_paths: list[bytes] | None = [] if lists_tasks else None

    def open(self, entry: Entry) -> None:
        path, self._expected = entry.manifest_path, None
        if self._task_paths is not None and len(self._task_paths) < MAX_TASK_FILES and can_be_kept(path):
            self._task_paths.append(path)
        else:
            self._task_paths = None
        if self._listing and (entry.part or entry.is_held):
            # The reader has checked these bytes against their range's hash. A file counts at its first part.
            if not (entry.part and entry.part.start):
                self._listing.see(path)
                self._verified_files += 1
        elif self._listing and is_listed(path):
            expected = self._listing.get(path)
            if expected and not self._listing.see(path):
                self._found(f"{shown(path)} is there twice")
                return
            if path not in EDITABLE or (expected and expected.size == entry.size):
                self._expected = expected
                if not expected:
                    self._found(f"{shown(path)} is not in the manifest")
        self._entry = entry
        self._checksum = new_checksum(self._expected.algorithm if self._expected else "none")
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._entry:
            write_summed(self.onward, pieces, self._checksum)

    def close(self) -> None:
        entry, self._entry = self._entry, None
        if not entry:
            return
        if self._expected:
            if finding := mismatch(self._expected, entry.size, self._checksum.digest()):
                self._found(finding)
            else:
                self._verified_files += 1
        self.onward.close()

    def tell(self, news: News) -> None:
        match news:
            case CutShort():
                # The reader has reported the damage, so a wrong checksum would only repeat it.
                self._expected = None
            case TaskEnded(key) if self._lists_tasks:
                news, self._task_paths = TaskEnded(key, self._task_paths), []
            case BackupPassed():
                self.context.post(Verified(self._verified_files))
        self.onward.tell(news)
