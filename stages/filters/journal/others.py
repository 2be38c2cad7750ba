"""The sink that journals the files which PostgreSQL itself would not have made."""

from bbpipe.pgformats.archives import MANIFEST, Entry
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pipeline.context import Context
from bbpipe.stages.facts import Recorded
from bbpipe.stages.sink import FileSink, Filter
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import Other


class NoteOthers(Filter):
    """Enters what a later run could not tell for ours by its name."""

    def __init__(self, journal: Journal, onward: FileSink, context: Context) -> None:
        super().__init__(onward)
        self._journal = journal
        self._context = context

    def add(self, entry: Entry) -> None:
        self._note(entry)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._note(entry)
        self.onward.open(entry)

    def _note(self, entry: Entry) -> bool:
        if entry.archive == MANIFEST or is_postgres_path(entry.manifest_path):
            return False
        self._context.wait(Recorded)
        self._journal.append([Other(entry.manifest_path)], sync=False)
        return True
