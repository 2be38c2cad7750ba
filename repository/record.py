"""The record that each backup keeps of itself, as the last entry of its manifest.

PostgreSQL's tools refuse an unknown field in a manifest, and an unknown file beside it, but ignore all entries
below pg_wal. So the record is the name of such an entry. It goes wherever the manifest goes, appears with it in
the one commit step, and is covered by its checksum.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import IO

import msgspec

from bbpipe.formats.map.blocks import MapPointer
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal.events import Checkpoint

MAX_PARTS = 10_000
"""The most archives whose sizes are recorded. The limit keeps the entry small enough for a manifest's readers."""
MAX_ENDING_BYTES = 1 << 20
"""This much of a manifest's end is enough to hold the record and all that follows it."""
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
    """A digest of the summary's first rows, or an empty string if it has none."""


class WalSample(msgspec.Struct, frozen=True, array_like=True):
    """The position and digest of one WAL record."""

    lsn: int
    end_lsn: int
    digest: str


class Block(msgspec.Struct, frozen=True, array_like=True):
    """One block of a relation's main fork."""

    tablespace: int
    database: int
    filenode: int
    number: int


class Witness(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a server showed of its history when a copy was taken, as evidence to compare a later server with."""

    postmaster: str | None = None
    """The time at which the postmaster was started, to the microsecond."""
    summaries: tuple[Summary, ...] = ()
    """The server's last few WAL summaries, oldest first and with no gap between them."""
    summarizer_lsn: int = 0
    """How far the WAL summarizer had read. No summary that it wrote afterwards ends before this LSN."""
    samples: tuple[WalSample, ...] = msgspec.field(default=(), name="marks")
    """WAL records near the copy's end."""
    blocks: tuple[Block, ...] = ()
    """Some of the blocks that were changed near the copy's end."""
    is_unbroken: bool = False
    """True if no other history can have branched off unnoticed at the server's last checkpoint.

    That could happen at a shutdown checkpoint, from which a cold copy of the server may have gone another way.
    """


class FullReading(msgspec.Struct, frozen=True):
    """The last time that a full or a compared backup has read all of a chain's pages on the server."""

    seconds: float
    end_lsn: int
    """The end of that backup."""
    primary_timeline: int | None
    """It is set if that backup, and each that has followed it, was of a primary on this timeline."""


class Miss(msgspec.Struct, frozen=True):
    """The earliest change that an audit has found missing from the backups that go back to `reading`."""

    reading: FullReading
    lsn: int


class ParentLink(msgspec.Struct, frozen=True):
    id: str | None
    """The parent's identity, or None if the parent is known only from backup_label."""
    start: WalPoint
    end: WalPoint | None = None
    is_compared: bool = False
    """Whether each page was compared with the parent's chain. If so, the backup is sound even if that lacks rows."""
    miss: Miss | None = None


class LastCheckpoint(msgspec.Struct, frozen=True, array_like=True):
    """What the backup's pg_control says of its server, for a reader who cannot decrypt that file."""

    checkpoint: Checkpoint | None
    is_in_recovery: bool

    @classmethod
    def of(cls, control: ControlFile) -> "LastCheckpoint":
        return cls(control.checkpoint, control.is_in_recovery)


class Encrypted(msgspec.Struct, frozen=True):
    token: str
    """What the label of each of this copy's objects names as its owner."""
    recipients: tuple[str, ...]
    """The first letters of each."""
    manifest_bytes: int
    """The size of the encrypted manifest."""


class BackupRecord(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    """The backup's identity, which every copy of it shares."""
    system_id: int
    major: int
    has_page_checksums: bool
    label: str
    start: WalPoint
    end: WalPoint
    started_seconds: float
    """The backup's start, in seconds since the epoch, by the server's clock."""
    ended_seconds: float | None
    client_seconds: float
    """The backup's start by the clock of the host that took it. Earlier releases dropped the fraction."""
    follows_seconds: float | None = None
    """The greatest `order_seconds` among its neighbours when the backup was taken, or None if they were not looked at.
    """
    parent: ParentLink | None = None
    doubt: str | None = None
    """Why the backup may lack rows, if it may: its blocks were not checked, or its parent was not proved."""
    has_wal: bool = True
    """Whether the backup holds its own WAL. If not, it can be restored only with a WAL archive."""
    archives: bool | None = None
    """Whether the server had archive_mode on, wherever that was set. Earlier releases did not record it."""
    is_restored: bool = False
    """Whether this is a directory that a restore has made."""
    parts: dict[str, int] = {}
    """The stored size of each archive, its numbered objects taken together."""
    map: MapPointer | None = None
    """It is true only of archives with the names and sizes in `parts`. A readable manifest beside an encrypted one has
    none.
    """
    hash_seed: int | None = None
    """The seed of the hashes in its map, which a backup that builds on it takes over. It tells nothing of any page."""
    reading: FullReading | None = None
    witness: Witness = Witness()
    last_checkpoint: LastCheckpoint | None = None
    encrypted: Encrypted | None = None
    """It is set only in the readable manifest of an encrypted backup."""
    damaged_pages: dict[str, list[int]] | None = None
    """The blocks of each file that were damaged in the source. It is empty if the server did not say which they were.
    """

    @property
    def order_seconds(self) -> float:
        """The time by which backups are ordered. Whatever the clock said, it is later than `follows_seconds`."""
        return max(self.client_seconds, (self.follows_seconds or 0) + ORDER_STEP_SECONDS)


def describe_damaged_pages(blocks: Mapping[str, Sequence[int]]) -> str:
    files = [f'"{path}", block {", ".join(map(str, numbers))}' for path, numbers in islice(blocks.items(), 3)]
    if len(blocks) > len(files):
        files.append("and more")
    return f"its source had damaged pages ({'; '.join(files)})" if files else "its source had damaged pages"


def manifest_checksum(ending: bytes) -> str | None:
    """Return the checksum in the manifest's last line. It serves as the identity of a backup that has no record."""
    match = _LAST_LINE.search(ending)
    return match[1].decode() if match else None


def holds_last_entry(ending: bytes) -> bool:
    """Whether this much of a manifest's end is enough for `find_record`."""
    return _ENTRY_START[:3] in ending[: max(0, ending.rfind(_FILES_END))]


def find_record(ending: bytes) -> BackupRecord | None:
    """Return the record in the last bytes of a manifest, if there is one. Raises FormatError if it is damaged."""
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


def add_record(
    manifest: IO[bytes], record: BackupRecord | None, parts: Mapping[str, int], pointer: MapPointer | None = None
) -> bool:
    """Put the record into a manifest or, if `record` is None, update the one that is there.

    `parts` and `pointer` describe this copy of the backup, and replace what the record says of another.

    Return False, and leave the manifest alone, if it is not laid out as PostgreSQL does it. Raises FormatError if the
    manifest is damaged.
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
        # Verify the old checksum first, or the new one would hide any damage done since the manifest was checked.
        if before.hexdigest().encode() != last_line[1]:
            raise FormatError("the manifest does not match its own checksum")
        recorded = msgspec.structs.replace(record, parts=dict(islice(parts.items(), MAX_PARTS)), map=pointer)
        text = _entry(_path_of(recorded)) + ending[end : last_line.start()]
        sha256.update(text)
        manifest.seek(ending_start + start)
        manifest.write(text + b'"Manifest-Checksum": "%s"}\n' % sha256.hexdigest().encode())
        manifest.truncate()
    return True


def _path_of(record: BackupRecord) -> bytes:
    body = msgspec.json.encode(record)
    return _PREFIX + digest_of("crc32c", body).hex().encode() + b":" + body


def _entry(path: bytes) -> bytes:
    return _ENTRY_START + msgspec.json.encode(path.decode()) + _ENTRY_END


def _span_of_record(ending: bytes) -> tuple[int, int]:
    """Return the start and end of the record's entry in `ending`.

    Without a record, both are the offset at which it would go, or -1 if the end of the file list is not found.
    """
    end = ending.rfind(_FILES_END)
    start = ending.rfind(_ENTRY_START + b'"' + _PREFIX, 0, max(0, end))
    return (start if start >= 0 else end), end


def _hash_start(file: IO[bytes], length: int) -> "hashlib._Hash":
    sha256 = hashlib.sha256()
    file.seek(0)
    for done in range(0, length, MAX_ENDING_BYTES):
        sha256.update(file.read(min(MAX_ENDING_BYTES, length - done)))
    return sha256
