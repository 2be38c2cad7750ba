"""Judges the links, and other special files, whose content a live source leaves out of its backup."""

from collections.abc import Callable

from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.folders import LINK_HINT, holds_data
from bbpipe.pipeline.errors import RunError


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
