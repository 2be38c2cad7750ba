"""Divides a backup into tasks that readers can take in any order."""

import zlib
from collections.abc import Iterator
from itertools import chain, pairwise, zip_longest

import msgspec

from bbpipe.formats import frames
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, TarDecoder, TarMember, padding_bytes
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.backup import Backup, StoredArchive
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile

BATCH_BYTES, BATCH_FILES = 32 * MIB, 256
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

    @property
    def key(self) -> bytes:
        """Names the task in the journal. It is the same for the same work in another run."""
        return msgspec.msgpack.encode([(piece.name, piece.offset, piece.length) for piece in self.pieces])


class Files(msgspec.Struct, frozen=True):
    """A task that is a batch of a plain backup's entries. They are compressed, since there may be millions."""

    archive: int
    compressed: bytes
    cost: int

    @property
    def key(self) -> bytes:
        return digest_of("sha256", b"%d %b" % (self.archive, zlib.decompress(self.compressed)))

    @property
    def entries(self) -> list[Entry]:
        rows = msgspec.msgpack.decode(zlib.decompress(self.compressed))
        return [Entry(self.archive, Kind(kind), *fields) for kind, *fields in rows]

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(entry.manifest_path, 0, entry.size) for entry in self.entries]


Task = Members | Files
_Row = tuple[bytes, bytes, int, int, bytes]
"""An entry's kind, path, size, mode and link target."""


def divide(backup: Backup, listing: Listing | None, readers: int, findings: list[str], *, in_order: bool) -> list[Task]:
    """Divide the backup into tasks, and add to `findings` any damage that shows.

    With `in_order` or one reader, the tasks keep the backup's order.
    """
    tasks: list[Task] = list(_batches(backup)) if backup.is_plain else []
    for number, archive in backup.archives.items():
        whole = archive.file
        try:
            tasks += _spans(number, archive) if archive.compression else _cuts(number, archive, listing, readers)
        except FormatError as error:
            findings.append(f"{whole.name}: {error}")
            tasks.append(Members(number, archive, list(whole.parts), False, whole.size))
    if readers == 1 or in_order:
        return tasks
    # Large tasks go first, so that the readers end together. Archives take turns, and so do their devices.
    tasks.sort(key=lambda task: -task.cost)
    by_archive: dict[int, list[Task]] = {}
    for task in tasks:
        by_archive.setdefault(task.archive, []).append(task)
    return [task for task in chain.from_iterable(zip_longest(*by_archive.values())) if task]


def _batches(backup: Backup) -> Iterator[Files]:
    rows: list[_Row] = []
    archive, cost = MAIN, 0
    for entry in backup.walk():
        if rows and (entry.archive != archive or cost + entry.size > BATCH_BYTES or len(rows) == BATCH_FILES):
            yield _batch(archive, rows, cost)
            rows, cost = [], 0
        rows.append((entry.kind.value, entry.path, entry.size, entry.mode, entry.link_target))
        archive, cost = entry.archive, cost + entry.size
    yield _batch(archive, rows, cost)


def _batch(archive: int, rows: list[_Row], cost: int) -> Files:
    return Files(archive, zlib.compress(msgspec.msgpack.encode(rows), level=1), cost)


def _spans(number: int, archive: StoredArchive) -> list[Task]:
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


def _cuts(number: int, archive: StoredArchive, listing: Listing | None, readers: int) -> list[Task]:
    """The tasks of an uncompressed archive, which is cut at headers that the manifest leads to."""
    file = archive.file
    step = max(BATCH_BYTES, file.size // (CUTS_PER_READER * readers))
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
