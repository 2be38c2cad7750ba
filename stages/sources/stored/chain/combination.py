"""What a chain of backups adds up to: which backup has the base of each file, and which have patches to it."""

import re
from array import array
from collections.abc import Collection, Sequence
from functools import lru_cache

import msgspec

from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS, incremental_path, is_incremental
from bbpipe.stages.sources.stored.chain.contents import ABSENT, FIRST_PATCH, WHOLE, Contents, Numbering
from bbpipe.stages.sources.stored.chain.layers import Layer, StoredPatch

NO_BASE = -1
_IN_TABLESPACE = re.compile(rb"pg_tblspc/(\d{1,10})/(.+)", re.DOTALL)


class Bases:
    """Which backup has each file whole. `contents` has those of each backup, oldest first."""

    def __init__(self, numbering: Numbering, contents: Sequence[Contents]) -> None:
        self.numbering = numbering
        self.newest = len(contents) - 1
        self._contents = contents
        self._bases = array("i", [NO_BASE]) * numbering.count
        self.givers = {self.newest}
        """The backups that have a whole file which goes into the result."""
        self.baseless: list[bytes] = []
        """The newest backup's incremental files that have nothing to patch."""
        older = [(backup, each.states) for backup, each in enumerate(contents[:-1])][::-1]
        for path in filter(is_incremental, numbering.paths):
            number = numbering.paths.number(path)
            backup = next((backup for backup, states in older if states[number] in (ABSENT, WHOLE)), None)
            if backup is None or contents[backup].states[number] == ABSENT:
                self.baseless.append(path)
            else:
                self._bases[number] = backup
                self.givers.add(backup)

    def backup_with(self, number: int) -> int:
        """The backup that has the base of the file with this number, or `NO_BASE`."""
        return self._bases[number]

    def based_number(self, backup: int, path: bytes) -> int | None:
        """The number of the file whose base is this file of that backup, if there is one."""
        number, is_patch = self.numbering.patched(path) or (0, True)
        return number if not is_patch and self._bases[number] == backup else None

    def patch_number(self, backup: int, path: bytes) -> int | None:
        """The number that this file has among that backup's patches, if it goes into the result."""
        number, is_patch = self.numbering.patched(path) or (0, False)
        if not (is_patch and NO_BASE < self._bases[number] < backup):
            return None
        state = self._contents[backup].states[number]
        return FIRST_PATCH - state if state <= FIRST_PATCH else None


class FileLayout(msgspec.Struct, frozen=True):
    """What the newer backups make of one file's base."""

    size: int
    kept_bytes: int
    """The base has no say beyond this. What no patch gives there is zeros."""
    patches: list[tuple[StoredPatch, int]]
    """Those with blocks, newest first. Each has the number of pages to which the newer ones have cut the file."""

    def changes(self, base_bytes: int) -> bool:
        return bool(self.patches) or not self.size == self.kept_bytes == base_bytes


class Combination:
    """It is made before the fork. `layers` has one for each backup but the oldest, by the backup's number.

    `tablespaces` are those that the newest backup stores apart from its data directory.
    """

    def __init__(self, bases: Bases, layers: dict[int, Layer], tablespaces: Collection[int], file_mode: int) -> None:
        self.bases = bases
        self.layers = layers
        self.newest = bases.newest
        self._tablespaces = tablespaces
        self._file_mode = file_mode
        # A reader asks again for each part of a file.
        self.layout = lru_cache(1)(self._layout)

    def needs(self, backup: int, path: bytes) -> bool:
        """Whether this file of that backup must pass through a reader's filters."""
        if not is_incremental(path):
            return backup == self.newest or self.bases.based_number(backup, path) is not None
        is_spooled = backup in self.layers and not self.layers[backup].is_source
        return is_spooled and self.bases.patch_number(backup, path) is not None

    def foreseen_size(self, backup: int, path: bytes, size: int) -> int:
        """The size that this file of that backup will have in the result, if that is known yet, or else its own."""
        if (number := self.bases.based_number(backup, path)) is None:
            return size
        layer = self.layers[self.newest]
        if (state := layer.contents.states[number]) >= 0:
            return state * PAGE_BYTES
        patch = _patch_of(layer, state, incremental_path(path)) if layer.is_source else None
        return patch.header.result_blocks * PAGE_BYTES if patch else size

    def as_in_newest(self, entry: Entry) -> Entry:
        """An older backup's entry, with the archive and the mode that the newest backup would give it.

        One backup may have a tablespace as an archive of its own, and the next as a folder in the main one.
        """
        archive, path = MAIN, entry.manifest_path
        if (match := _IN_TABLESPACE.fullmatch(path)) and int(match[1]) in self._tablespaces:
            archive, path = int(match[1]), match[2]
        if (archive, self._file_mode) == (entry.archive, entry.mode):
            return entry
        return msgspec.structs.replace(entry, archive=archive, path=path, mode=self._file_mode, header=b"")

    def _layout(self, number: int, path: bytes) -> FileLayout:
        """For the file with this number and this path. A patch that cannot be read is reported, and left out."""
        size, kept_pages, patches = None, SEGMENT_BLOCKS, []
        for backup in range(self.newest, self.bases.backup_with(number), -1):
            layer = self.layers[backup]
            pages = truncation_pages = layer.contents.states[number]
            if pages < 0:
                if not (patch := _patch_of(layer, pages, incremental_path(path))):
                    continue
                pages, truncation_pages = patch.header.result_blocks, patch.header.truncation_blocks
                if patch.header.blocks:
                    patches.append((patch, kept_pages))
            if size is None:
                size = pages * PAGE_BYTES
            if truncation_pages < kept_pages:
                kept_pages = truncation_pages
        return FileLayout(size or 0, min(size or 0, kept_pages * PAGE_BYTES), patches)


def _patch_of(layer: Layer, state: int, path: bytes) -> StoredPatch | None:
    try:
        if state > FIRST_PATCH:
            raise FormatError("it is missing")
        return layer.patch(FIRST_PATCH - state, path)
    except FormatError as error:
        layer.found(f"{shown(path)}: {error}")
        return None
