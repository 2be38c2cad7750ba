"""The filters that read the configuration in an archive as it passes."""

from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgconf.archiving import role_question, would_archive
from bbpipe.pgconf.files import HeldFiles
from bbpipe.pgconf.hazards import missing_files
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.settings import AUTO_CONF_PATH, CONF_PATH, read_inherited
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import UsageError


class _HoldConfiguration(Filter):
    """Passes everything on. It sees nothing of archives that the server has compressed, which pass unopened."""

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


class WatchConfiguration(_HoldConfiguration):
    """Warns of configuration that a tar backup does not hold."""

    def finish(self) -> None:
        if self._saw_cluster:
            for problem in missing_files(read_inherited(self.files)):
                self.context.warn(problem.message, problem.hint)
        self.onward.finish()


class RequireRole(_HoldConfiguration):
    """Fails the restore of an archive that can be read only once, as soon as it shows that the copy would archive."""

    def close(self) -> None:
        self.onward.close()
        has_both = all(self.files.read(path) is not None for path in (CONF_PATH, AUTO_CONF_PATH))
        if self._content is not None and has_both:
            configuration = read_inherited(self.files)
            # A file that is still to come may turn archiving off again.
            if would_archive(configuration) and not configuration.unread:
                UsageError.raise_for([role_question(is_certain=True)])

    def finish(self) -> None:
        archives = would_archive(read_inherited(self.files))
        if self._saw_cluster and archives is not False:
            UsageError.raise_for([role_question(is_certain=bool(archives))])
        self.onward.finish()
