"""The record that each backup keeps of itself, as the last entry of its manifest.

PostgreSQL's tools refuse an unknown field in a manifest, and an unknown file beside it, but ignore all entries
below pg_wal. So the record is the name of such an entry. It goes wherever the manifest goes, appears with it in
the one commit step, and is covered by its checksum.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from itertools import islice
from typing import IO

import msgspec

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint

MAX_PARTS = 10_000
"""The sizes of further archives are not recorded, so that the entry stays within what readers take."""
MAX_ENDING_BYTES = 1 << 20
"""The record, and all that follows it."""
ORDER_STEP_SECONDS = 0.001

_PREFIX = b"pg_wal/bbpipe-record-1:"
_ENTRY_START, _ENTRY_END = b',\n{ "Path": ', b', "Size": 0 }'
_FILES_END = b'\n],\n"WAL-Ranges"'
_LAST_LINE = re.compile(rb'"Manifest-Checksum": ?"([0-9a-f]{64})" ?\}\n\Z')


class Summary(msgspec.Struct, frozen=True, array_like=True):
    """One of a server's WAL summaries."""

    timeline: int
    start_lsn: int
    end_lsn: int
    digest: str
    """Of its first rows. It is empty if there are none."""


class WalMark(msgspec.Struct, frozen=True, array_like=True):
    """One WAL record."""

    lsn: int
    end_lsn: int
    digest: str


class Block(msgspec.Struct, frozen=True, array_like=True):
    """Of a main fork."""

    tablespace: int
    database: int
    filenode: int
    number: int


class Witness(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a server showed of its history when a copy was taken, for a later server to be held against."""

    postmaster: str | None = None
    """When it was started, to the microsecond."""
    summaries: tuple[Summary, ...] = ()
    """The last few, oldest first, with no gap."""
    summarizer_lsn: int = 0
    """No further summary ends before this."""
    marks: tuple[WalMark, ...] = ()
    """Records near the copy's end."""
    blocks: tuple[Block, ...] = ()
    """Some that were changed near the copy's end."""
    is_unbroken: bool = False
    """Its last checkpoint was no shutdown, from which a cold copy could have gone another way unnoticed."""


class ParentLink(msgspec.Struct, frozen=True):
    id: str | None
    """None where only backup_label tells of the parent."""
    start: WalPoint
    end: WalPoint | None = None


class BackupRecord(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    """Every copy of the backup has the same."""
    system_id: int
    major: int
    has_page_checksums: bool
    label: str
    start: WalPoint
    end: WalPoint
    started_seconds: float
    """Since the epoch, by the server's clock."""
    ended_seconds: float | None
    client_seconds: float
    """Its start by the clock of the host that took it."""
    follows_seconds: float | None = None
    """The greatest `order_seconds` among the backups that lay beside it then. None if nobody looked."""
    parent: ParentLink | None = None
    doubt: str | None = None
    """Why it may lack rows: its blocks were not checked, or its parent was not proved."""
    has_wal: bool = True
    """Otherwise it restores only with a WAL archive."""
    is_restored: bool = False
    """It is a directory that a restore has made."""
    parts: dict[str, int] = {}
    """The stored size of each archive, its numbered objects taken together."""
    witness: Witness = Witness()

    @property
    def order_seconds(self) -> float:
        """A clock that cannot go back: a backup comes after all that were there before it."""
        return max(self.client_seconds, (self.follows_seconds or 0) + ORDER_STEP_SECONDS)


def manifest_checksum(ending: bytes) -> str | None:
    """As the manifest's last line gives it. It is the identity of a backup that has no record."""
    match = _LAST_LINE.search(ending)
    return match[1].decode() if match else None


def holds_last_entry(ending: bytes) -> bool:
    """Whether this much of a manifest's end is enough for `find_record`."""
    return _ENTRY_START[:3] in ending[: max(0, ending.rfind(_FILES_END))]


def find_record(ending: bytes) -> BackupRecord | None:
    """`ending` is the last bytes of a manifest. Raises FormatError."""
    start, end = _span_of_record(ending)
    if start == end:
        return None
    try:
        path = msgspec.json.decode(ending[start:end].removeprefix(_ENTRY_START).removesuffix(_ENTRY_END), type=str)
        checksum, _, body = path.encode().removeprefix(_PREFIX).partition(b":")
        if checksum == digest_of("crc32c", body).hex().encode():
            return msgspec.json.decode(body, type=BackupRecord)
    except (ValueError, msgspec.DecodeError):
        pass
    raise FormatError("the backup's record, in its manifest, is damaged")


def add_record(manifest: IO[bytes], record: BackupRecord | None, parts: Mapping[str, int]) -> bool:
    """Put the record into a manifest, or bring the parts of the one that is there up to date. Raises FormatError.

    False if the manifest is not laid out as PostgreSQL does it, and so was left alone.
    """
    ending_start = manifest.seek(max(0, manifest.seek(0, os.SEEK_END) - MAX_ENDING_BYTES))
    ending = manifest.read()
    start, end = _span_of_record(ending)
    last_line = _LAST_LINE.search(ending)
    if end < 0 or not last_line:
        return False
    if record := record or find_record(ending):
        sha256 = _hash_start(manifest, ending_start + start)
        before = sha256.copy()
        before.update(ending[start : last_line.start()])
        # A new checksum must not bless what has gone wrong since the manifest was checked.
        if before.hexdigest().encode() != last_line[1]:
            raise FormatError("the manifest does not match its own checksum")
        recorded = msgspec.structs.replace(record, parts=dict(islice(parts.items(), MAX_PARTS)))
        text = _entry(recorded) + ending[end : last_line.start()]
        sha256.update(text)
        manifest.seek(ending_start + start)
        manifest.write(text + b'"Manifest-Checksum": "%s"}\n' % sha256.hexdigest().encode())
        manifest.truncate()
    return True


def _entry(record: BackupRecord) -> bytes:
    body = msgspec.json.encode(record)
    path = _PREFIX + digest_of("crc32c", body).hex().encode() + b":" + body
    return _ENTRY_START + msgspec.json.encode(path.decode()) + _ENTRY_END


def _span_of_record(ending: bytes) -> tuple[int, int]:
    """Where it is, or would go."""
    end = ending.rfind(_FILES_END)
    start = ending.rfind(_ENTRY_START + b'"' + _PREFIX, 0, max(0, end))
    return (start if start >= 0 else end), end


def _hash_start(file: IO[bytes], length: int) -> "hashlib._Hash":
    sha256 = hashlib.sha256()
    file.seek(0)
    for done in range(0, length, MAX_ENDING_BYTES):
        sha256.update(file.read(min(MAX_ENDING_BYTES, length - done)))
    return sha256
