"""The archives that a base backup consists of, and the entries in them."""

from collections.abc import Container

import msgspec

from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pgformats.tar import Kind

MAIN = 0
"""The archive of the data directory. That of a tablespace is its OID."""
WAL = -1
"""The archive of streamed WAL, with paths relative to pg_wal."""
MANIFEST = -2
"""The archive that holds only `MANIFEST_NAME`. It comes after the data."""
STORED = -3
"""The archive of whole tar files, as the server compressed them."""
MANIFEST_NAME = b"backup_manifest"
UNKNOWN_SIZE = -1
EDITABLE = (AUTO_CONF_PATH, *SIGNAL_FILES)
"""The server's manifest does not cover what a client adds to these."""


class Entry(msgspec.Struct, gc=False):
    """A file, directory or link."""

    archive: int
    kind: Kind
    path: bytes
    """Relative to the archive, and clean (see `pgformats.tar.clean_path`)."""
    size: int
    """The final size, or `UNKNOWN_SIZE`."""
    mode: int
    link_target: bytes = b""
    header: bytes = b""
    """The tar header that it came with, if any."""
    modified_seconds: float | None = None
    """For one that came with no header."""
    digest: bytes = b""
    """Whoever checksums a file sets this before closing it."""
    keep_bytes: int | None = None
    """Makes this a patch: the file exists, and keeps that many bytes. The rest, up to `size`, is zeros."""

    @property
    def manifest_path(self) -> bytes:
        if self.archive > MAIN:
            return b"pg_tblspc/%d/%b" % (self.archive, self.path)
        return b"pg_wal/" + self.path if self.archive == WAL else self.path


def archive_of(manifest_path: bytes, tablespaces: Container[int]) -> int:
    """The archive that holds a file, given the tablespaces that have one of their own."""
    oid = manifest_path.split(b"/")[1] if manifest_path.startswith(b"pg_tblspc/") else b""
    return int(oid) if oid.isdigit() and int(oid) in tablespaces else MAIN


def archive_name(archive: int) -> bytes:
    """As pg_basebackup names it, before compression."""
    return {MAIN: b"base.tar", WAL: b"pg_wal.tar"}.get(archive, b"%d.tar" % archive)


def is_listed(path: bytes) -> bool:
    """A manifest leaves out WAL."""
    return not path.startswith(b"pg_wal/")
