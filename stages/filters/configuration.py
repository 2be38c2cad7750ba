"""The filter that warns of configuration which a tar backup does not hold."""

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.settings import read_configuration
from bbpipe.pipeline.context import Context
from bbpipe.stages.configuration.files import HeldFiles
from bbpipe.stages.configuration.hazards import missing_files
from bbpipe.stages.sink import FileSink, Filter


class WatchConfiguration(Filter):
    """Passes everything on. It says nothing of archives that the server has compressed, which pass unopened."""

    def __init__(self, onward: FileSink, context: Context) -> None:
        super().__init__(onward, context)
        self.files = HeldFiles()
        self._content: bytearray | None = None
        self._saw_cluster = False

    def add(self, entry: Entry) -> None:
        self.files.note(entry)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._content = self.files.note(entry)
        if entry.path == CONTROL_PATH:
            self._saw_cluster = True
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._content is not None:
            self._content += b"".join(pieces)
        self.onward.write(pieces)

    def finish(self) -> None:
        if self._saw_cluster:
            for problem in missing_files(read_configuration(self.files)):
                self.context.warn(problem.message, problem.hint)
        self.onward.finish()
