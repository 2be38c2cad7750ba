"""Reads single records out of a short stretch of WAL. What a record means is known only for PostgreSQL 17 and later."""

import struct
from collections.abc import Iterator

import msgspec
from fastcrc import crc32

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import RelationFork
from bbpipe.pgformats.wal import SEGMENT_SIZES

WAL_PAGE_BYTES = 8192

_PAGE_HEADER, _LONG_PAGE_HEADER_BYTES = struct.Struct("<2xH4xQI4x"), 40
_SEGMENT_HEADER = struct.Struct("<8xQ8xQI")
_CONTINUES, _IS_LONG = 1, 2
RECORD_HEADER_BYTES, INFO_AT, MANAGER_AT, CHECKSUM_AT = 24, 16, 17, 20

# A record's kind is its resource manager, and the upper bits of its info byte.
_SHUTDOWN_CHECKPOINT, _ONLINE_CHECKPOINT, _REDO_POINT = (0, 0x00), (0, 0x10), (0, 0xE0)
_COMMITS = ((1, 0x00), (1, 0x80))

_MAX_BLOCK_ID = 32
OTHER_HEADER_BYTES = {252: 5, 253: 3}
"""The sizes of the headers for the top-level transaction id and the replication origin, by the id that starts them.

Any other id above `_MAX_BLOCK_ID` starts the header of the main data, which is always the last header.
"""
_SHORT_DATA = 255
_HAS_IMAGE, _SAME_RELATION = 0x10, 0x80
_HAS_HOLE, _IS_COMPRESSED = 0x01, 0x1C


class WalRecord(msgspec.Struct, frozen=True):
    lsn: int
    end_lsn: int
    data: bytes

    @property
    def has_time(self) -> bool:
        """Whether the record holds a timestamp, which tells apart two servers that otherwise did the same work."""
        return self._kind in (_SHUTDOWN_CHECKPOINT, _ONLINE_CHECKPOINT, *_COMMITS)

    @property
    def begins_online_checkpoint(self) -> bool:
        return self._kind == _REDO_POINT

    @property
    def is_shutdown_checkpoint(self) -> bool:
        """Whether this is a shutdown checkpoint. A server also writes one at the end of crash recovery."""
        return self._kind == _SHUTDOWN_CHECKPOINT

    def blocks(self) -> list[tuple[RelationFork, int]]:
        """The blocks that the record changes."""
        try:
            return list(_blocks(self.data))
        except (struct.error, IndexError):
            raise FormatError("a WAL record ends inside its block references") from None

    @property
    def _kind(self) -> tuple[int, int]:
        return self.data[MANAGER_AT], self.data[INFO_AT] & 0xF0


class SegmentHeader(msgspec.Struct, frozen=True):
    lsn: int
    """Where the content belongs. A recycled segment has a new name, and still its old content."""
    system_id: int
    segment_bytes: int


def read_segment_header(data: bytes) -> SegmentHeader | None:
    """What the first bytes of a segment say, or None if they are no header."""
    if len(data) < _SEGMENT_HEADER.size:
        return None
    header = SegmentHeader(*_SEGMENT_HEADER.unpack_from(data))
    return header if header.segment_bytes in SEGMENT_SIZES and not header.lsn % header.segment_bytes else None


def is_page_at(data: bytes, lsn: int) -> bool:
    """Whether `data` starts with the header of the WAL page at that LSN."""
    return len(data) >= _PAGE_HEADER.size and _PAGE_HEADER.unpack_from(data)[1] == lsn


def read_records(data: bytes, lsn: int) -> Iterator[WalRecord]:
    """Yield the whole, intact records in `data`, which starts at the page boundary `lsn`. Anything else is skipped."""
    held, held_lsn = b"", 0
    for start in range(0, len(data) - _PAGE_HEADER.size + 1, WAL_PAGE_BYTES):
        page = data[start : start + WAL_PAGE_BYTES]
        flags, address, owed_bytes = _PAGE_HEADER.unpack_from(page)
        if address != lsn + start:
            held = b""
            continue
        offset = _LONG_PAGE_HEADER_BYTES if flags & _IS_LONG else _PAGE_HEADER.size
        if not flags & _CONTINUES:
            held = b""
        elif not held or _length_of(held) - len(held) != owed_bytes:
            held, offset = b"", offset + _aligned(owed_bytes)
        while offset < len(page):
            if not held:
                held_lsn = address + offset
            length = _length_of(held or page[offset : offset + 4])
            if length < RECORD_HEADER_BYTES:
                break
            piece = page[offset : offset + length - len(held)]
            held, offset = held + piece, offset + _aligned(len(piece))
            if len(held) == length:
                record, held = held, b""
                if not _is_intact(record):
                    break
                yield WalRecord(held_lsn, address + offset, record)


def main_data(record: bytes) -> bytes:
    """The data of a record that names no block, as far as `record` has it."""
    offset = RECORD_HEADER_BYTES
    while offset < len(record) and record[offset] in OTHER_HEADER_BYTES:
        offset += OTHER_HEADER_BYTES[record[offset]]
    # The main data's own header is an id, and then a length of either one byte or four.
    is_short = record[offset : offset + 1] == bytes([_SHORT_DATA])
    return record[offset + (2 if is_short else 5) :]


def _length_of(record: bytes) -> int:
    return int.from_bytes(record[:4], "little")


def _aligned(count: int) -> int:
    return count + -count % 8


def _is_intact(record: bytes) -> bool:
    checksum = crc32.iscsi(record[:CHECKSUM_AT], crc32.iscsi(record[RECORD_HEADER_BYTES:]))
    return checksum == int.from_bytes(record[CHECKSUM_AT:RECORD_HEADER_BYTES], "little")


def _blocks(record: bytes) -> Iterator[tuple[RelationFork, int]]:
    """Yield the record's block references.

    In a record all the headers come first, and then the data whose sizes they give. So the headers have ended once the
    data declared so far fills the rest of the record.
    """
    offset, data_bytes, relation = RECORD_HEADER_BYTES, 0, (0, 0, 0)
    while offset + data_bytes < len(record):
        if record[offset] in OTHER_HEADER_BYTES:
            offset += OTHER_HEADER_BYTES[record[offset]]
            continue
        if record[offset] > _MAX_BLOCK_ID:
            return
        flags, length = struct.unpack_from("<xBH", record, offset)
        offset, data_bytes = offset + 4, data_bytes + length
        if flags & _HAS_IMAGE:
            length, image_flags = struct.unpack_from("<H2xB", record, offset)
            offset, data_bytes = offset + 5, data_bytes + length
            if image_flags & _HAS_HOLE and image_flags & _IS_COMPRESSED:
                offset += 2
        if not flags & _SAME_RELATION:
            relation = struct.unpack_from("<III", record, offset)
            offset += 12
        [block] = struct.unpack_from("<I", record, offset)
        offset += 4
        yield RelationFork(*relation, flags & 0x0F), block
