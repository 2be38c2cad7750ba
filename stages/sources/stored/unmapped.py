"""Finds the places at which an archive without a map can be cut: by an index of spans, or by the manifest's sizes."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec

from bbpipe.formats import frames
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.tar import BLOCK_BYTES, TarDecoder, TarMember, padding_bytes
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.backup import StoredArchive
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile

MIN_CUT_BYTES = 32 * MIB
CUTS_PER_READER = 8
SEARCH_BYTES = 256 << 10


class Members(msgspec.Struct, frozen=True):
    """A task that is a range of one archive, which holds whole members."""

    archive: int
    stored: StoredArchive
    pieces: list[Piece]
    is_span: bool
    cost: int
    """About how many bytes there are to unpack."""
    needs_map: bool = False
    """Whether it is damage if the range breaks off inside the map. No file is lost, but other programs fail there."""

    @property
    def key(self) -> bytes:
        """Names the task in the journal. It is the same for the same work in another run."""
        return msgspec.msgpack.encode([(piece.name, piece.offset, piece.length) for piece in self.pieces])


def member_runs(
    number: int, archive: StoredArchive, listing: Listing | None, readers: int, findings: list[str]
) -> list[Members]:
    """The tasks of the archive with this number, in its order. Any damage that shows is added to `findings`."""
    try:
        return _spans(number, archive) if archive.compression else _cuts(number, archive, listing, readers)
    except FormatError as error:
        findings.append(f"{archive.file.name}: {error}")
        return [Members(number, archive, list(archive.file.parts), False, archive.file.size)]


def _spans(number: int, archive: StoredArchive) -> list[Members]:
    """A task for each span of a compressed archive, or just one if it has no index."""
    file, compression = archive.file, archive.compression
    assert compression
    index_bytes = frames.measure_index(compression, file.tail(frames.TAIL_BYTES))
    if index_bytes is None:
        return [Members(number, archive, list(file.parts), False, file.size)]
    spans = frames.decode_index(compression, file.tail(index_bytes), file.size)
    return [
        Members(number, archive, file.pieces(span.offset, span.stored_bytes), True, span.tar_bytes) for span in spans
    ]


def _cuts(number: int, archive: StoredArchive, listing: Listing | None, readers: int) -> list[Members]:
    """The tasks of an uncompressed archive, which is cut at headers that the manifest leads to."""
    file = archive.file
    step = max(MIN_CUT_BYTES, file.size // (CUTS_PER_READER * readers))
    offsets = [0]
    if listing and readers > 1:
        offsets += _header_offsets(number, file, listing, step)
    offsets.append(file.size)
    return [
        Members(number, archive, file.pieces(start, end - start), is_span=False, cost=end - start)
        for start, end in pairwise(offsets)
    ]


def _header_offsets(number: int, file: StoredFile, listing: Listing, step: int) -> Iterator[int]:
    """The offsets of headers that lie about `step` bytes apart, as long as the archive has the manifest's order.

    The sizes of the files before a header add up to its offset, less the headers of directories and links. So a short
    search from there finds it.
    """
    prefix = b"pg_tblspc/%d/" % number if number else b""
    offset = last = 0
    for path, size in listing.sizes():
        if not path.startswith(prefix) or (not prefix and path.startswith(b"pg_tblspc/")):
            continue
        if offset - last >= step:
            shift = _find_header(file.read(offset, SEARCH_BYTES), path.removeprefix(prefix), size)
            if shift is None:
                return
            last = offset = offset + shift
            yield offset
        offset += BLOCK_BYTES + size + padding_bytes(size)


def _find_header(window: bytes, path: bytes, size: int) -> int | None:
    for start in range(0, len(window), BLOCK_BYTES):
        if window.startswith(path + b"\0", start):
            header = memoryview(window)[start : start + BLOCK_BYTES]
            member = next(TarDecoder(lambda error: None).feed([header]), None)
            if isinstance(member, TarMember) and member.size == size:
                return start
    return None
