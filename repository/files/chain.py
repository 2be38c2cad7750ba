"""Answers "this file, these pages" for a backup or a chain of them."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.incremental import PREFIX_BYTES, IncrementalHeader, decode_header, measure_header
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.relations import PAGE_BYTES, incremental_path, is_incremental
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.backup import Backup
from bbpipe.repository.files.base import FoundFile
from bbpipe.repository.files.cache import Cache
from bbpipe.repository.files.checked import CheckedFiles

DEFAULT_CACHE_BYTES = 64 * MIB
_MOST_READ_PAGES = 2048
"""No request is for more, so that a large read takes little memory beside its result."""


class _Layer(msgspec.Struct, frozen=True):
    """What one backup has of a file: all of it or, with a `header`, the pages that have changed."""

    source: CheckedFiles
    file: FoundFile
    header: IncrementalHeader | None = None


class ChainReader:
    """Reads files as the chain adds up to them, by the paths that they have in a data directory.

    All that it gives has been checked. Damage raises DamageError, and a store's failure its RunError. Zeros stand only
    where a restore puts them: in pages that a file has gained without any backup having stored them.

    Threads may share one. Beside the cache, it takes what each backup's map keeps and, for a backup without a map or
    once a file is read that is not all pages, the manifest's list of files.
    """

    def __init__(
        self, backups: Sequence[Backup], cache_bytes: int = DEFAULT_CACHE_BYTES, *, allows_unchecked: bool = False
    ) -> None:
        """`backups` start with the full one. Without `allows_unchecked`, a file that has no checksum is an error."""
        _require_chain(backups)
        self._data = Cache[bytes](cache_bytes * 7 // 8, len)
        self._layouts = Cache[list[_Layer]](cache_bytes // 8, _layout_bytes)
        self._sources = [CheckedFiles(each, self._data, allows_unchecked=allows_unchecked) for each in backups]

    @property
    def cached_bytes(self) -> int:
        return self._data.held_bytes + self._layouts.held_bytes

    @property
    def damaged_maps(self) -> dict[str, str]:
        """What was found wrong with each, by its backup's location. Such a backup is read slowly, as one without."""
        return {each.backup.store.location: found for each in self._sources if (found := each.stored.map_damage)}

    def size(self, path: bytes) -> int | None:
        """None if there is no such file."""
        layers = self._layers(path)
        return _size(layers) if layers else None

    def read_file(self, path: bytes) -> bytes | None:
        """A whole file, or None if there is none. The label and the tablespace map are the newest backup's own."""
        size = self.size(path)
        return None if size is None else self.read_pages(path, 0, -(-size // PAGE_BYTES))

    def read_pages(self, path: bytes, first: int, count: int) -> bytes:
        """It gives less where the file ends. Raises FileNotFoundError if there is no such file."""
        if first < 0 or count < 0:
            raise ValueError(f"there are no {count} pages from page {first} on")
        if not (layers := self._layers(path)):
            raise FileNotFoundError(shown(path))
        size = _size(layers)
        stop = min(first + count, -(-size // PAGE_BYTES))
        steps = (range(start, min(stop, start + _MOST_READ_PAGES)) for start in range(first, stop, _MOST_READ_PAGES))
        return b"".join([_combined(layers, pages) for pages in steps])[: size - first * PAGE_BYTES]

    def _layers(self, path: bytes) -> list[_Layer]:
        """From the newest backup down to the one that has the whole file. There are none if the file is absent."""
        return self._layouts.get(path, partial(self._find_layers, path))

    def _find_layers(self, path: bytes) -> list[_Layer]:
        if is_incremental(path):
            return []
        layers, patch_path = list[_Layer](), incremental_path(path)
        for source in reversed(self._sources):
            with source.backup.judging():
                if whole := source.find(path):
                    return [*layers, _Layer(source, whole)]
                if not (is_incremental(patch_path) and (patch := source.find(patch_path))):
                    break
                layers.append(_Layer(source, patch, _header_of(source, patch)))
        if layers:
            finding = f"no earlier backup of the chain has the file that {shown(patch_path)} changes"
            raise layers[-1].source.backup.damage(finding)
        return []


def _combined(layers: list[_Layer], pages: range) -> bytearray:
    """Each page comes from the newest backup that has it, unless a newer one has cut the file short of it."""
    result = bytearray(len(pages) * PAGE_BYTES)
    wanted = list(pages)
    for layer in layers:
        if header := layer.header:
            blocks, skipped = header.blocks, header.header_bytes // PAGE_BYTES
            indexes = range(bisect_left(blocks, pages.start), bisect_left(blocks, pages.stop))
            places = {blocks[index]: skipped + index for index in indexes}
            taken = [(page, places[page]) for page in wanted if page in places]
            wanted = [page for page in wanted if page not in places and page < header.truncation_blocks]
        else:
            taken = [(page, page) for page in wanted]
        with layer.source.backup.judging():
            for page, content in _read_places(layer, taken):
                start = (page - pages.start) * PAGE_BYTES
                result[start : start + len(content)] = content
    return result


def _read_places(layer: _Layer, taken: list[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
    """`taken` has each page's number, and its place in the stored file. Those between come too, in the one request."""
    if taken:
        first, last = taken[0][1], taken[-1][1]
        data = memoryview(layer.source.read(layer.file, first * PAGE_BYTES, (last + 1) * PAGE_BYTES))
        for page, place in taken:
            yield page, data[(place - first) * PAGE_BYTES :][:PAGE_BYTES]


def _header_of(source: CheckedFiles, patch: FoundFile) -> IncrementalHeader:
    try:
        header = patch.mapped.incremental_header() if patch.mapped else None
        if not header:
            header_bytes = measure_header(source.read(patch, 0, PREFIX_BYTES))
            header = decode_header(source.read(patch, 0, header_bytes), patch.size)
    except FormatError as error:
        raise FormatError(f"{error}, in {shown(patch.path)}") from None
    return IncrementalHeader(header.truncation_blocks, array("I", header.blocks))


def _size(layers: list[_Layer]) -> int:
    newest = layers[0]
    return newest.header.result_blocks * PAGE_BYTES if newest.header else newest.file.size


def _layout_bytes(layers: list[_Layer]) -> int:
    """A header's block numbers are there twice: as the map has them, and decoded."""
    return sum(512 + (2 * layer.header.header_bytes if layer.header else 0) for layer in layers)


def _require_chain(backups: Sequence[Backup]) -> None:
    for parent, backup in zip([None, *backups], backups, strict=False):
        if findings := backup.decrypted.findings:
            raise backup.damage(findings[0])
        if _link_of(backup)[1] != (_link_of(parent)[0] if parent else None):
            relation = f"does not build on {parent.store.location}" if parent else "is an incremental backup"
            raise UsageError(f"{backup.store.location} {relation}", "name its whole chain, from the full backup on")


def _link_of(backup: Backup) -> tuple[WalPoint, WalPoint | None]:
    """Where the backup starts, and where its parent does."""
    if record := backup.decrypted.record:
        return record.start, record.parent.start if record.parent else None
    return backup.label.start, backup.label.parent_start
