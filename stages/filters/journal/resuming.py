"""What a restore enters in the journal, and what the next one then leaves out."""

from dataclasses import dataclass

from bbpipe.contracts.sink import FileSink, Select
from bbpipe.pgformats.archives import MANIFEST, Entry, is_listed
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pipeline.context import Context
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.stages.filters.journal.others import is_other
from bbpipe.workdir.journal_format import JournalItem, kept_items
from bbpipe.workdir.kept import KeptFile, KeptFiles

NEVER_KEPT = (CONTROL_PATH, AUTO_CONF_PATH)
"""pg_control has another name until the commit, and postgresql.auto.conf is added to just before it."""


def can_be_kept(path: bytes) -> bool:
    return is_listed(path) and path not in NEVER_KEPT


@dataclass
class BackupVoucher:
    """Keeps any finished file. The chain's backups never change, so it needs no evidence."""

    newest: int

    def kept_file(self, entry: Entry) -> KeptFile | None:
        if entry.archive == MANIFEST or not can_be_kept(entry.manifest_path):
            return None
        return KeptFile(entry.manifest_path, entry.size, level=self.newest)

    def items(self, files: list[KeptFile]) -> list[JournalItem]:
        return list(kept_items(None, files))


class Resuming(Select):
    """Drops the files that an earlier attempt has finished."""

    def __init__(self, onward: FileSink, context: Context, *, kept: KeptFiles) -> None:
        super().__init__(onward, context, wanted=lambda entry: entry.manifest_path not in kept)

    def open(self, entry: Entry) -> None:
        # A crash may have cost the journal its item for such a file, and then the target has not cleared it away.
        if is_other(entry) and entry.manifest_path != JOURNAL_NAME and self._wanted(entry):
            self.onward.remove(entry)
        super().open(entry)
