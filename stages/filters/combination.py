"""What a chain of backups adds up to: which backup gives which file, and the manifest of the result."""

import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import msgspec

from bbpipe.pgformats.archives import MAIN, Entry, is_listed
from bbpipe.pgformats.label import LABEL_PATH, TABLESPACE_MAP_PATH, without_incremental_lines
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter, with_content
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.relations import incremental_path, is_incremental, whole_path
from bbpipe.pipeline.path_map import PathMap
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile
from bbpipe.stages.filters.open_pages import OpenPages, PageMask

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
        if self.newest:
            self.open_pages = OpenPages(len(self._bases))

    def patched_number(self, backup: int, path: bytes) -> int | None:
        """The number of the patched file that this backup's file goes into, as its base or as a patch, if any."""
        is_patch = is_incremental(path)
        try:
            number = self._newest_paths.number(path if is_patch else incremental_path(path))
        except KeyError:
            return None
        base = self._bases[number]
        return number if base != _NO_BASE and (backup > base if is_patch else backup == base) else None

    def needs(self, backup: int, path: bytes) -> bool:
        """Whether the file, as the backup with this number has it, goes into the result."""
        if backup == self.newest:
            return path not in NOT_RESTORED
        return self.patched_number(backup, path) is not None

    def open_mask(self, backup: int, path: bytes) -> PageMask | None:
        """The pages that the newer backups, once read, leave to this backup's file. None if they have no say in it."""
        number = self.patched_number(backup, path) if backup < self.newest else None
        return self.open_pages.get(number) if number is not None and self.open_pages.is_settled(number) else None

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

    def manifest(self, stored: StoredFile) -> Iterator[bytes]:
        """The newest manifest, as it is for the files that were restored. A changed file has only its size."""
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
        number, path = listing.number(file.path), whole_path(file.path)
        if self._bases[number] == _NO_BASE:
            return ManifestFile(path, 0, "none", b"", file.modified)
        base_listing = self._listings[self._bases[number]]
        base = base_listing.get(path) if base_listing else None
        size = self.open_pages.changed_size(number, base.size if base else None)
        if base and size is None:
            return msgspec.structs.replace(base, modified=file.modified)
        return ManifestFile(path, size or 0, "none", b"", file.modified)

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
