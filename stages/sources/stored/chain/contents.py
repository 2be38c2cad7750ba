"""What one backup of a chain has of the files that the newest backup has only as incremental files."""

from array import array
from collections.abc import Iterable
from functools import lru_cache

from bbpipe.formats.map.reader import BackupMap
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.incremental import PREFIX_BYTES, decode_unpadded_header
from bbpipe.pgformats.relations import incremental_path, is_incremental
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.path_map import PathMap
from bbpipe.repository.listing import Listing

ABSENT, WHOLE, FIRST_PATCH = -1, -2, -3
_REMEMBERED_PATHS = 8192
_FILE = Kind.FILE.value[0]


class Numbering:
    """Gives each file of the newest backup a number, by which the chain's tables are indexed."""

    def __init__(self, paths: Listing | PathMap) -> None:
        self.paths = paths
        self.count = paths.count if isinstance(paths, Listing) else paths.added
        # Every backup of the chain asks for much the same paths.
        self.patched = lru_cache(_REMEMBERED_PATHS)(self._patched)

    def _patched(self, path: bytes) -> tuple[int, bool] | None:
        """The number of the incremental file into which this file would go, and whether this is one itself."""
        is_patch = is_incremental(path)
        patch_path = path if is_patch else incremental_path(path)
        if patch_path in self.paths and (is_patch or is_incremental(patch_path)):
            return self.paths.number(patch_path), is_patch
        return None


class Contents:
    """It takes four bytes for each file of the newest backup, and twelve more for each patch."""

    def __init__(self, numbering: Numbering) -> None:
        self.states = array("i", [ABSENT]) * numbering.count
        """For each file, `ABSENT`, `WHOLE`, or `FIRST_PATCH` minus the number of its patch in this backup.

        An incremental file without blocks needs no reading. For that, it is the number of pages which it keeps.
        """
        self.patches = 0
        self.archives, self.offsets = array("I"), array("q")
        """Where the tar has each patch, if this was made from a map."""

    @classmethod
    def of_paths(cls, paths: Iterable[bytes], numbering: Numbering) -> "Contents":
        contents = cls(numbering)
        for number, is_patch in filter(None, map(numbering.patched, paths)):
            contents.states[number] = contents._next_patch() if is_patch else WHOLE
        return contents

    @classmethod
    def of_map(cls, backup_map: BackupMap, numbering: Numbering) -> "Contents":
        """This raises FormatError if the map is damaged."""
        contents, patched = cls(numbering), numbering.patched
        states = contents.states
        for archive in backup_map.archives:
            prefix = Entry(archive, Kind.FILE, b"", 0, 0).manifest_path
            for kind, path, size, detail, offset in backup_map.rows(archive):
                if kind != _FILE or not (found := patched(prefix + path)):
                    continue
                number, is_patch = found
                if not is_patch:
                    states[number] = WHOLE
                elif size == PREFIX_BYTES:
                    states[number] = _kept_pages(detail)
                else:
                    states[number] = contents._next_patch()
                    contents.archives.append(archive)
                    contents.offsets.append(offset)
        return contents

    def _next_patch(self) -> int:
        self.patches += 1
        return FIRST_PATCH - (self.patches - 1)


@lru_cache(1024)
def _kept_pages(header: bytes) -> int:
    return decode_unpadded_header(header, PREFIX_BYTES).truncation_blocks
