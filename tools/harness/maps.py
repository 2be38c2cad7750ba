"""Makes a backup's map in memory."""

from bbpipe.formats.map.blocks import VERSION, BlockEncoder, MapPointer, Prefix, no_prefix
from bbpipe.formats.map.encoder import Row, TableEncoder
from bbpipe.formats.map.reader import BackupMap
from bbpipe.formats.map.tables import HASH_BYTES


def map_body(archives: dict[int, list[Row]], frames: dict[int, list[tuple[int, int]]], hashes: bytes | None) -> bytes:
    body = bytearray(hashes or b"")
    encoder = TableEncoder(None if hashes is None else 7, len(body) // HASH_BYTES, body.extend)
    for number, rows in archives.items():
        encoder.add_archive(number, rows, frames[number], 0)
    encoder.finish()
    return bytes(body)


class StoredMap:
    """A body in its blocks, with nothing before them."""

    def __init__(self, body: bytes, prefix: Prefix = no_prefix) -> None:
        encoder = BlockEncoder([body])
        self.content = b"".join(prefix(len(block)) + block for block in encoder)
        self.pointer = MapPointer(VERSION, 0, len(body), len(prefix(0)), encoder.checksum)
        self.read_bytes = 0

    def read(self, offset: int, length: int) -> bytes:
        self.read_bytes += length
        return self.content[offset : offset + length]

    def open(self) -> BackupMap:
        return BackupMap(self.read, self.pointer)
