"""The filter that journals the files which PostgreSQL itself would not have made."""

from bbpipe.contracts.facts import TenureTaken
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import MANIFEST, Entry
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pipeline.context import Context
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import Other


def is_other(entry: Entry) -> bool:
    """Whether a later run could not tell by its name alone that bbpipe wrote it."""
    return entry.archive != MANIFEST and not is_postgres_path(entry.manifest_path)


class JournalOthers(Filter):
    """Enters each such file or directory in the journal before the target makes it."""

    def __init__(self, onward: FileSink, context: Context, *, journal: Journal) -> None:
        super().__init__(onward, context)
        self._journal = journal

    def add(self, entry: Entry) -> None:
        if is_other(entry):
            self._note(entry)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        if is_other(entry):
            self._note(entry)
        self.onward.open(entry)

    def _note(self, entry: Entry) -> None:
        self.context.wait(TenureTaken)
        self._journal.append([Other(entry.manifest_path)], sync=False)
