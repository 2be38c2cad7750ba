"""A backup that has a map, as its readers see it."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bbpipe.formats.map.hashes import PageHasher
from bbpipe.formats.map.reader import BackupMap, MappedMember
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.checksums import new_checksum
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.backup import Backup
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile
from bbpipe.stages.sources.stored.sections import TarSection
from bbpipe.stages.sources.stored.tar_cursor import TarCursor

_READ_BYTES = 8 * MIB


def lost_map_notice(backup: Backup, cause: str) -> str:
    return f"{backup.store.location}: {cause}; its files do not depend on that, but reading them takes longer"


@dataclass(kw_only=True)
class MappedBackup:
    backup: Backup
    map: BackupMap
    manifest: StoredFile
    is_audited: bool
    """Whether all that the map says is to be held against the content, as a verify does."""
    found: Callable[[str], None]
    _remade: tuple[MappedMember, bytes] | None = field(default=None, init=False)
    """The last member whose hashes this reader had to make again, and those."""
    _remaking: threading.Lock = field(default_factory=threading.Lock, init=False)

    @cached
    def listing(self) -> Listing:
        """It raises FormatError if the manifest is damaged. A backup that gives only patches does without it."""
        return Listing(self.manifest)

    def members(self, section: TarSection) -> list[MappedMember]:
        with self.backup.judging():
            return list(self.map.members(section.archive, section.start, section.stop))

    def hashes(self, member: MappedMember, part: range | None, context: Context) -> bytes:
        """The hashes of the member's pages, or of those in the part. If the map has lost them, they are made again."""
        first, stop = (part.start // PAGE_BYTES, part.stop // PAGE_BYTES) if part else (0, member.hashed_pages)
        try:
            return self.map.hashes(member, first, stop)
        except FormatError as error:
            if not self._remade:
                context.notice(lost_map_notice(self.backup, str(error)))
        with self._remaking:
            if not self._remade or self._remade[0] != member:
                self._remade = member, self._hash_content(member, context)
            return self._remade[1][first * HASH_BYTES : stop * HASH_BYTES]

    def _hash_content(self, member: MappedMember, context: Context) -> bytes:
        """Read all of the file, since only so can the manifest vouch for it."""
        stored, path = self.backup.archives[member.archive], member.entry().manifest_path
        offset, end = member.content_offset, member.content_offset + member.size
        frames = list(self.map.frames(member.archive, offset, end))
        position = frames[0].stored_offset

        def take(size: int) -> Iterator[memoryview]:
            nonlocal position
            start, position = position, position + size
            for at in range(start, position, _READ_BYTES):
                context.check()
                yield memoryview(stored.file.read(at, min(_READ_BYTES, position - at)))

        assert self.map.seed is not None
        expected, tar = self.listing.get(path), TarCursor(frames, stored.compression, take)
        hasher, checksum = PageHasher(self.map.seed), new_checksum(expected.algorithm if expected else "none")
        while offset < end:
            offset += len(view := tar.at(offset, end - offset))
            hasher.update([view])
            checksum.update_all([view])
        if tar.causes or not expected or checksum.digest() != expected.digest:
            self.found(f"{shown(path)} does not match its checksum in the manifest")
        return hasher.take()
