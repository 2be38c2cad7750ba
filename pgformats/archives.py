"""The archives that a base backup consists of, and the entries in them."""

from collections.abc import Container

import msgspec

from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pgformats.tar import Kind

MAIN = 0
"""The number of the data directory's archive. The number of a tablespace's archive is the tablespace's OID."""
WAL = -1
"""The archive of streamed WAL, with paths relative to pg_wal."""
MANIFEST = -2
"""The archive that holds only `MANIFEST_NAME`. It comes after the data."""
STORED = -3
"""A pseudo-archive whose entries are whole tar files, kept just as the server compressed them."""
MANIFEST_NAME = b"backup_manifest"
UNKNOWN_SIZE = -1
EDITABLE = (AUTO_CONF_PATH, *SIGNAL_FILES)
"""Files that a client may create or add to after the server has made the manifest, so they need not match it."""


class Entry(msgspec.Struct, gc=False):
    """A file, directory or link."""

    archive: int
    kind: Kind
    path: bytes
    """The path relative to the archive, in the normal form that `tar.clean_path` gives."""
    size: int
    """The final size, or `UNKNOWN_SIZE`."""
    mode: int
    link_target: bytes = b""
    header: bytes = b""
    """The tar header that the entry came with, if any."""
    modified_seconds: float | None = None
    """The modification time, for an entry that has no tar header to give it."""
    digest: bytes = b""
    """The file's checksum. The filter that computes it sets this before it passes on the close of the file."""
    keep_bytes: int | None = None
    """If this is set, the entry patches a file that exists, which keeps this many of its first bytes.

    The rest of the file, up to `size`, is zeros wherever the patch writes nothing.
    """
    part: range | None = None
    """If this is set, only the bytes at these offsets follow. Other entries bring the rest, in any lane."""
    is_sparse: bool = False
    """If this is set, only the pages that the target lacks follow, with a seek for each gap. The source checks them."""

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
    """The file name that pg_basebackup gives the archive, without any suffix for compression."""
    return {MAIN: b"base.tar", WAL: b"pg_wal.tar"}.get(archive, b"%d.tar" % archive)


def is_listed(path: bytes) -> bool:
    """Whether a manifest would list a file with this path. It lists nothing below pg_wal."""
    return not path.startswith(b"pg_wal/")
