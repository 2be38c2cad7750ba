"""The incremental files of PostgreSQL 17 and later: a header that lists block numbers, and then those blocks."""

import struct
from collections.abc import Iterator, Sequence
from operator import ge

import msgspec

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS

_MAGIC = 0xD3AE1F0D
_PREFIX = struct.Struct("<III")
PREFIX_BYTES = _PREFIX.size


class IncrementalHeader(msgspec.Struct, frozen=True):
    truncation_blocks: int
    """The older file is cut or extended to this length before the blocks are written."""
    blocks: Sequence[int]
    """The numbers of the blocks in the file, in ascending order and counted from the start of this segment."""

    @property
    def header_bytes(self) -> int:
        return _header_bytes(len(self.blocks))

    @property
    def file_bytes(self) -> int:
        """The size of the incremental file."""
        return self.header_bytes + len(self.blocks) * PAGE_BYTES

    @property
    def result_blocks(self) -> int:
        """The length of the relation file once this incremental file has been applied to it."""
        if not self.blocks:
            return self.truncation_blocks
        return max(self.truncation_blocks, self.blocks[-1] + 1)


def measure_header(prefix: bytes | bytearray | memoryview) -> int:
    """The size of the header, padding included, from a file's first `PREFIX_BYTES`."""
    if len(prefix) < PREFIX_BYTES:
        raise FormatError("the incremental file ends inside its header")
    magic, count, _ = _PREFIX.unpack_from(prefix)
    if magic != _MAGIC:
        raise FormatError("the incremental file does not start with the magic number")
    if count > SEGMENT_BLOCKS:
        raise FormatError(f"the incremental file declares more than a segment's {SEGMENT_BLOCKS} blocks")
    return _header_bytes(count)


def decode_header(data: bytes | bytearray | memoryview, file_bytes: int) -> IncrementalHeader:
    """Read the header at the start of `data`, and check it against the size of its file."""
    if len(data) < measure_header(data):
        raise FormatError("the incremental file ends inside its header")
    _, count, truncation_blocks = _PREFIX.unpack_from(data)
    blocks = struct.unpack_from(f"<{count}I", data, PREFIX_BYTES)
    if any(map(ge, blocks, (*blocks[1:], SEGMENT_BLOCKS))):
        raise FormatError("the incremental file's block numbers do not ascend within one segment")
    # If the relation was truncated in a later segment, PostgreSQL 17.0 to 17.7 give the distance to that point, which
    # is more than a segment holds. They mean the end of this segment.
    header = IncrementalHeader(min(truncation_blocks, SEGMENT_BLOCKS), blocks)
    if header.file_bytes != file_bytes:
        raise FormatError(f"the incremental file has {file_bytes} bytes, but its header needs {header.file_bytes}")
    return header


def unpadded_header_bytes(file_bytes: int) -> int:
    """The size of the header without its padding, in an incremental file of this size."""
    pages = file_bytes // PAGE_BYTES
    # Each page of the header leaves one block less to list.
    header_pages = -(-(PREFIX_BYTES + 4 * pages) // (PAGE_BYTES + 4))
    return PREFIX_BYTES + 4 * max(0, pages - header_pages)


def decode_unpadded_header(data: bytes, file_bytes: int) -> IncrementalHeader:
    if len(data) != unpadded_header_bytes(file_bytes):
        raise FormatError("the incremental file ends inside its header")
    return decode_header(data.ljust(measure_header(data), b"\0"), file_bytes)


def encode_header(header: IncrementalHeader) -> bytes:
    count = len(header.blocks)
    fields = _PREFIX.pack(_MAGIC, count, header.truncation_blocks) + struct.pack(f"<{count}I", *header.blocks)
    return fields.ljust(header.header_bytes, b"\0")


def blocks_between(header: bytes, start: int, stop: int) -> Sequence[int]:
    """The numbers of the blocks that lie between those offsets of the incremental file which has this header."""
    first, end = (max(0, offset - len(header)) // PAGE_BYTES for offset in (start, stop))
    return struct.unpack_from(f"<{end - first}I", header, PREFIX_BYTES + 4 * first)


class Blocks(msgspec.Struct, gc=False):
    """Bytes from a run of consecutive blocks, and the offset at which they belong in the relation file."""

    offset: int
    view: memoryview


class IncrementalDecoder:
    """Decodes an incremental file, which may be split anywhere. It yields the header, and then the blocks."""

    def __init__(self, file_bytes: int) -> None:
        if file_bytes < PREFIX_BYTES:
            raise FormatError("the incremental file ends inside its header")
        self._file_bytes = file_bytes
        self._gathered = bytearray()
        self._wanted_bytes = PREFIX_BYTES
        self._runs: Iterator[tuple[int, int]] | None = None
        self._offset = self._end = 0

    @property
    def header_as_sent(self) -> bytearray:
        return self._gathered

    def feed(self, view: memoryview) -> Iterator[IncrementalHeader | Blocks]:
        while view and self._runs is None:
            part = view[: self._wanted_bytes - len(self._gathered)]
            self._gathered += part
            view = view[len(part) :]
            if len(self._gathered) >= PREFIX_BYTES:
                self._wanted_bytes = min(measure_header(self._gathered), self._file_bytes)
            if len(self._gathered) == self._wanted_bytes:
                header = decode_header(self._gathered, self._file_bytes)
                self._runs = runs_of(header.blocks)
                yield header
        while view and self._runs:
            if self._offset == self._end:
                self._offset, self._end = (block * PAGE_BYTES for block in next(self._runs))
            part = view[: self._end - self._offset]
            yield Blocks(self._offset, part)
            self._offset += len(part)
            view = view[len(part) :]


def runs_of(blocks: Sequence[int]) -> Iterator[tuple[int, int]]:
    """For each run of consecutive blocks, yield its first block and the block after its last."""
    start = end = -1
    for block in blocks:
        if block != end:
            if start >= 0:
                yield start, end
            start = block
        end = block + 1
    if start >= 0:
        yield start, end


def _header_bytes(count: int) -> int:
    """The size of a header that lists `count` blocks. It is padded to a whole page unless no blocks follow it."""
    size = PREFIX_BYTES + 4 * count
    return size + -size % PAGE_BYTES if count else size
