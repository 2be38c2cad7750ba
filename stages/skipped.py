"""Judges the links, and other special files, whose content a live source leaves out of its backup."""

from collections.abc import Callable

from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.folders import holds_data
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.files.sink import Entry, Filter

LINK_HINT = "put the real files in its place, or mount their disk there; only pg_wal and tablespaces may be links"


def judge_skipped(path: bytes, warn: Callable[[str], None]) -> None:
    """Raise if the backup would lack data. The source has already said that it skips the file."""
    if holds_data(path):
        # A server's warning names a tablespace only by its location.
        where = shown(path.removeprefix(b"pg_tblspc/0/"))
        raise RunError(
            f"{where} on the source is a link or a special file, so the copy would lack the data behind it", LINK_HINT
        )
    if path.endswith(b".conf"):
        warn(f"{shown(path)} on the source is a link, so the copy lacks the configuration in it")


class RequireWholeControl(Filter):
    """Where pg_control is a link, the server gives no warning, and sends as many bytes as the link's text has."""

    def open(self, entry: Entry) -> None:
        if entry.path == CONTROL_PATH and entry.size < CONTROL_BYTES:
            raise RunError(
                f"the server sent only {entry.size} bytes of {shown(CONTROL_PATH)}, as it does if that is a link",
                LINK_HINT,
            )
        self.onward.open(entry)
