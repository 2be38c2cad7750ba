"""The filters that look at pg_control as it passes."""

from contextlib import suppress

from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, nonce_in
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.folders import LINK_HINT
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.sharing import SharedValue


class WatchControl(Filter):
    """Passes everything on, and keeps the content of pg_control, for the filters that build on this one."""

    control: bytes | None = None
    """None until the file has come. One that is too large to be a pg_control counts as empty."""
    _is_control = False

    def open(self, entry: Entry) -> None:
        self._is_control = entry.path == CONTROL_PATH and entry.archive == MAIN
        if self._is_control:
            self.control, self._is_control = b"", entry.size <= CONTROL_BYTES
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_control:
            self.control = (self.control or b"") + b"".join(pieces)
        self.onward.write(pieces)


class NoteNonce(WatchControl):
    """Leaves the nonce in pg_control for the stage that commits, which encrypts the copy of the map to it."""

    def __init__(self, onward: FileSink, context: Context, *, nonce: SharedValue[bytes]) -> None:
        super().__init__(onward, context)
        self._nonce = nonce

    def close(self) -> None:
        if self._is_control:
            with suppress(FormatError):
                self._nonce.set(nonce_in(self.control or b""))
        self.onward.close()


class RequireWholeControl(Filter):
    """Where pg_control is a link, the server gives no warning, and sends as many bytes as the link's text has."""

    def open(self, entry: Entry) -> None:
        if entry.path == CONTROL_PATH and entry.size < CONTROL_BYTES:
            raise RunError(
                f"the server sent only {entry.size} bytes of {shown(CONTROL_PATH)}, as it does if that is a link",
                LINK_HINT,
            )
        self.onward.open(entry)
