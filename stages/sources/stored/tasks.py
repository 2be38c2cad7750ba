"""Divides a backup into tasks that readers can take in any order."""

import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain, filterfalse, zip_longest

import msgspec

from bbpipe.formats.frames import GZIP_HEADER
from bbpipe.formats.map.reader import MappedMember
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.layout import is_paged
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.backup import Backup, StoredArchive
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup
from bbpipe.stages.sources.stored.sections import SectionSizes, TarSection, check_frames, sections
from bbpipe.stages.sources.stored.unmapped import Members, member_runs

BATCH_BYTES, BATCH_FILES = 32 * MIB, 256
_GZIP_TRAILER_BYTES = 8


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


Task = TarSection | Members | Files
_Row = tuple[bytes, bytes, int, int, bytes]
"""An entry's kind, path, size, mode and link target."""


def divide(
    backup: Backup, listing: Listing | None, readers: int, findings: list[str], *, in_order: bool, is_audited: bool
) -> list[Task]:
    """Divide a backup without a usable map into tasks, and add to `findings` any damage that shows.

    With `in_order` or one reader, the tasks keep the backup's order.
    """
    tasks: list[Task] = list(_batches(backup)) if backup.is_plain else []
    archives, needs_map = dict(backup.archives), is_audited
    if listing and (pointer := backup.map_pointer):
        # The map is damaged, so the main archive is read only up to it.
        file, compression = archives[MAIN].file, archives[MAIN].compression
        archives[MAIN] = StoredArchive(StoredFile(file.store, tuple(file.pieces(0, pointer.offset))), compression)
        needs_map = False
    for number, archive in archives.items():
        runs = member_runs(number, archive, listing, readers, findings)
        tasks += (msgspec.structs.replace(run, needs_map=needs_map) for run in runs)
    if readers == 1 or in_order:
        return tasks
    # Large tasks go first, so that the readers end together.
    return _archives_by_turns(sorted(tasks, key=lambda task: -task.cost))


def divide_by_map(
    source: MappedBackup, readers: int, findings: list[str], *, in_order: bool, newer_backups: int
) -> list[Task]:
    """As `divide`, for a backup that so many newer ones change. This raises FormatError if the map is damaged."""
    check_frames(source.map)
    sizes = SectionSizes.fitting(readers, newer_backups, in_order=in_order)
    # A chain may need only some of an older backup's file, and without hashes nothing could vouch for those parts.
    divides_files = not in_order and (not newer_backups or source.map.seed is not None)
    is_divisible = partial(_is_divisible, source.listing) if divides_files else lambda member: False
    tasks: list[Task] = []
    for number, archive in source.backup.archives.items():
        if number not in source.map.archives:
            tasks += member_runs(number, archive, source.listing, readers, findings)
            continue
        tasks += sections(source.map, number, readers, sizes, is_divisible)
        if source.is_audited:
            tasks.append(_ending(source, number))
            if archive.compression == "gzip" and archive.file.read(0, len(GZIP_HEADER)) != GZIP_HEADER:
                findings.append(f"{archive.file.name}: its gzip header is damaged")
    if readers == 1 or in_order:
        return tasks
    # Heads go first, so that no part waits for one. Next come the archives that only one reader can take, such as WAL.
    heads = [task for task in tasks if _is_head(task)]
    others = sorted(filterfalse(_is_head, tasks), key=lambda task: isinstance(task, TarSection))
    return heads + _archives_by_turns(others)


def divided_paths(source: MappedBackup, tasks: list[Task]) -> list[bytes]:
    """The files that come in parts."""
    heads = (task for task in tasks if isinstance(task, TarSection) and task.is_head)
    return [member.entry().manifest_path for head in heads for member in source.members(head)]


def _is_head(task: Task) -> bool:
    return isinstance(task, TarSection) and task.is_head


def _is_divisible(listing: Listing, member: MappedMember) -> bool:
    """Of the checksums that a manifest may have, only a CRC32C can be joined from its parts."""
    file = listing.get(member.entry().manifest_path)
    if not file or file.size != member.size or file.algorithm not in ("crc32c", "none"):
        return False
    return is_paged(file.path) and not file.size % PAGE_BYTES


def _ending(source: MappedBackup, number: int) -> Members:
    """The task for what follows an archive's members. It holds no file, but other programs must get past it."""
    archive, tar_bytes = source.backup.archives[number], source.map.archives[number].tar_bytes
    frames = source.map.frames(number, max(0, tar_bytes - 1))
    start = max((frame.stored_offset + frame.stored_bytes for frame in frames), default=0)
    length = archive.file.size - start - (_GZIP_TRAILER_BYTES if archive.compression == "gzip" else 0)
    return Members(number, archive, archive.file.pieces(start, length), True, length, needs_map=True)


def _archives_by_turns(tasks: list[Task]) -> list[Task]:
    """Let the archives take turns, and so their devices. Each keeps the order of its tasks."""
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
