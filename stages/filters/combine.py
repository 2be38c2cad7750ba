"""Makes one data directory out of a chain of backups, which pass through oldest first (but see overlay.py)."""

import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import msgspec

from bbpipe.contracts.news import Upcoming
from bbpipe.contracts.sink import FileSink, Filter, put_file
from bbpipe.pgformats.archives import MAIN, Entry, is_listed
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.incremental import IncrementalHeader, runs_of
from bbpipe.pgformats.label import LABEL_PATH, TABLESPACE_MAP_PATH, without_incremental_lines
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter, with_content
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.relations import PAGE_BYTES, incremental_path, is_incremental, whole_path
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.pipeline.path_map import PathMap
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile
from bbpipe.stages.filters.patch import Patch

NOT_RESTORED = (TABLESPACE_MAP_PATH, *SIGNAL_FILES)
"""The links are made directly, and what the copy does when it starts is for the job to say."""
_IN_TABLESPACE = re.compile(rb"pg_tblspc/(\d{1,10})/(.+)", re.DOTALL)
_NO_BASE = -1


class Combination:
    """Which backup of a chain gives which file. It is made before the fork, and all readers share it.

    `contents` has the paths of each backup, and `listings` the manifests. `label` is the content of the newest
    backup's backup_label, and `tablespaces` are those that it stores apart from its data directory.
    """

    def __init__(
        self,
        contents: Sequence[Listing | PathMap],
        listings: Sequence[Listing | None],
        label: bytes,
        tablespaces: Collection[int],
    ) -> None:
        self._tablespaces = tablespaces
        self._newest_paths = newest = contents[-1]
        self._bases = array("i", [_NO_BASE]) * (newest.count if isinstance(newest, Listing) else newest.added)
        """For each file of the newest backup, by its number there: the backup that has the file that it patches."""
        self.baseless: list[bytes] = []
        """The newest backup's incremental files that have nothing to patch."""
        self._find_bases(contents[:-1])
        self._listings = listings
        self.newest = len(contents) - 1
        self.label = without_incremental_lines(label) if self.newest else label
        count = listings[-1].count if self.newest and listings[-1] else 0
        self._sizes = anonymous_shared_memory(8 * count + 8).cast("q")
        """By its number in the newest manifest: the final size of each patched file."""
        self._changed = anonymous_shared_memory(count)
        """By the same number: whether the file differs from its base, whose checksum then no longer holds."""

    def base_of(self, path: bytes) -> int | None:
        """The number of the backup that has this file whole, if all later ones hold only changes to it."""
        try:
            base = self._bases[self._newest_paths.number(path if is_incremental(path) else incremental_path(path))]
        except KeyError:
            return None
        return None if base == _NO_BASE else base

    def patched_number(self, path: bytes) -> int:
        """The number of a file that has a base, as an index into a table of `numbers` entries."""
        return self._newest_paths.number(incremental_path(path))

    @property
    def numbers(self) -> int:
        return len(self._bases)

    def needs(self, number: int, path: bytes) -> bool:
        """Whether the file goes into the result as the backup with this number has it."""
        if number == self.newest:
            return path not in NOT_RESTORED
        base = self.base_of(path)
        return base is not None and (number > base if is_incremental(path) else number == base)

    def as_in_newest(self, entry: Entry) -> Entry:
        """The entry, in the archive in which the newest backup has it.

        One backup may have a tablespace as an archive of its own, and the next as a folder in the main one.
        """
        path = entry.manifest_path
        if not (match := _IN_TABLESPACE.fullmatch(path)):
            return entry
        if int(match[1]) in self._tablespaces:
            return msgspec.structs.replace(entry, archive=int(match[1]), path=match[2])
        return msgspec.structs.replace(entry, archive=MAIN, path=path)

    def note_patch(self, backup: int, path: bytes, header: IncrementalHeader) -> None:
        """Record what a patch does to its file's size and content, for the restored manifest."""
        if (listing := self._listings[-1]) and path in listing:
            number, base, size = listing.number(path), self._base_entry(path), header.result_blocks * PAGE_BYTES
            if backup == self.newest:
                self._sizes[number] = size
            if header.blocks or not base or base.size != size:
                self._changed[number] = 1

    def manifest(self, stored: StoredFile) -> Iterator[bytes]:
        """The newest manifest, as it is for the files that were restored. A patched file has only its size."""
        listing = self._listings[-1]
        assert listing
        rewriter = ManifestRewriter(ManifestEncoder(listing.summary.system_id), partial(self._restored, listing))
        return rewriter.pieces(stored.chunks())

    def _restored(self, listing: Listing, file: ManifestFile) -> ManifestFile | None:
        if file.path in NOT_RESTORED or not is_listed(file.path):
            return None
        if self.newest and file.path == LABEL_PATH:
            return with_content(file, self.label)
        if not is_incremental(file.path):
            return file
        number, base = listing.number(file.path), self._base_entry(file.path)
        if self._changed[number] or not base:
            base = ManifestFile(whole_path(file.path), self._sizes[number], "none", b"")
        return msgspec.structs.replace(base, modified=file.modified)

    def _base_entry(self, path: bytes) -> ManifestFile | None:
        number = self.base_of(path)
        listing = None if number is None else self._listings[number]
        return listing.get(whole_path(path)) if listing else None

    def _find_bases(self, older: Sequence[Listing | PathMap]) -> None:
        for path in filter(is_incremental, self._newest_paths):
            base = _find_base(path, older)
            self._bases[self._newest_paths.number(path)] = base
            if base == _NO_BASE:
                self.baseless.append(path)


def _find_base(patch: bytes, older: Sequence[Listing | PathMap]) -> int:
    """The number of the last backup that has the file whole, or `_NO_BASE` if a later one lacks the file."""
    whole = whole_path(patch)
    for number in reversed(range(len(older))):
        if whole in older[number]:
            return number
        if patch not in older[number]:
            break
    return _NO_BASE


class Combine(Filter):
    """Takes one backup of the chain. It drops what a later one replaces, and turns incremental files into patches."""

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        combination: Combination,
        number: int,
        found: Callable[[str], None],
        foretells: bool = False,
    ) -> None:
        super().__init__(onward, context)
        self._combination = combination
        self._number = number
        self._found = found
        self._foretells = foretells
        self._patch: Patch | None = None
        self._path = b""
        self._is_open = self._is_passing = False

    def add(self, entry: Entry) -> None:
        if self._number == self._combination.newest:
            self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._path = path = entry.manifest_path
        if not self._combination.needs(self._number, path):
            return
        if self._combination.newest:
            entry = self._combination.as_in_newest(entry)
        if self._number and is_incremental(path):
            if self._combination.base_of(path) is not None:
                with self._decoding():
                    self._patch = Patch(entry, self.onward, self._begin_patch)
        elif self._number and path == LABEL_PATH:
            put_file(self.onward, entry.archive, entry.path, self._combination.label, entry.mode)
        else:
            self.onward.open(entry)
            self._is_open = self._is_passing = True

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_passing:
            self.onward.write(pieces)
        elif self._patch:
            with self._decoding():
                self._patch.write(pieces)

    def close(self) -> None:
        if self._is_open:
            self.onward.close()
        self._patch, self._is_open, self._is_passing = None, False, False

    def _begin_patch(self, header: IncrementalHeader) -> int:
        self._combination.note_patch(self._number, self._path, header)
        if self._foretells:
            path, runs = whole_path(self._path), runs_of(header.blocks)
            self.onward.tell(Upcoming([Piece(path, at * PAGE_BYTES, (end - at) * PAGE_BYTES) for at, end in runs]))
        self._is_open = True
        return header.truncation_blocks * PAGE_BYTES

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            self._patch = None
            self._found(f"{shown(self._path)}: {error}")
