"""The layout of a WAL record: its kind, its data, and the blocks that it changes."""

import struct
from collections.abc import Iterator

import msgspec

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import RelationFork

RECORD_HEADER_BYTES, _INFO_AT, _MANAGER_AT, CHECKSUM_AT = 24, 16, 17, 20
KIND_BYTES = _MANAGER_AT + 1
"""How much of a record shows its kind."""

# A record's kind has three hex digits: two for its resource manager, and then the upper half of its info byte.
KIND_COUNT = 0x1000
SHUTDOWN_CHECKPOINT, ONLINE_CHECKPOINT, SWITCH, BACKUP_END = 0x000, 0x001, 0x004, 0x005
PARAMETER_CHANGE, RESTORE_POINT, END_OF_RECOVERY = 0x006, 0x007, 0x009
REDO_POINT = 0x00E
"""It begins an online checkpoint, from PostgreSQL 17 on. A crash recovery ends with a shutdown checkpoint."""
# The end of a transaction has two kinds, since the highest bit says only whether flags follow.
COMMITS, ABORTS, PREPARED_ENDS = (0x010, 0x018), (0x012, 0x01A), (0x013, 0x01B, 0x014, 0x01C)
DATABASE_KINDS, TABLESPACE_KINDS = range(0x040, 0x050), range(0x050, 0x060)

_MAX_BLOCK_ID = 32
_OTHER_HEADER_BYTES = {252: 5, 253: 3}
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
    def kind(self) -> int:
        return kind_of(self.data)

    @property
    def xid(self) -> int:
        return int.from_bytes(self.data[4:8], "little")

    @property
    def main_data(self) -> bytes:
        """The data of a record that names no block, as far as `data` has it."""
        data, offset = self.data, RECORD_HEADER_BYTES
        while offset < len(data) and data[offset] in _OTHER_HEADER_BYTES:
            offset += _OTHER_HEADER_BYTES[data[offset]]
        # The main data's own header is an id, and then a length of either one byte or four.
        is_short = data[offset : offset + 1] == bytes([_SHORT_DATA])
        return data[offset + (2 if is_short else 5) :]

    def blocks(self) -> list[tuple[RelationFork, int]]:
        """The blocks that the record changes, in the layout of PostgreSQL 15 and later."""
        try:
            return list(_blocks(self.data))
        except (struct.error, IndexError):
            raise FormatError("a WAL record ends inside its block references") from None


def kind_of(record: bytes) -> int:
    return record[_MANAGER_AT] << 4 | record[_INFO_AT] >> 4


def _blocks(record: bytes) -> Iterator[tuple[RelationFork, int]]:
    """Yield the record's block references.

    In a record all the headers come first, and then the data whose sizes they give. So the headers have ended once the
    data declared so far fills the rest of the record.
    """
    offset, data_bytes, relation = RECORD_HEADER_BYTES, 0, (0, 0, 0)
    while offset + data_bytes < len(record):
        if record[offset] in _OTHER_HEADER_BYTES:
            offset += _OTHER_HEADER_BYTES[record[offset]]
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
