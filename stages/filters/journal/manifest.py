"""Turns the manifest of an incremental backup into that of the directory that it was applied to."""

from collections.abc import Iterator, Mapping

import msgspec

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestEncoder, ManifestFile
from bbpipe.pgformats.relations import whole_path
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.stages.sink import FileSink
from bbpipe.stages.workdir.records import KeptFile, State
from bbpipe.stages.workdir.tree import RootPaths, is_own, walk


class ManifestRewrite:
    """An unchanged file gets the checksum that it had on arrival, and a patched or unknown one only its size."""

    def __init__(self, sink: FileSink, encoder: ManifestEncoder, state: State) -> None:
        self._sink = sink
        self._encoder = encoder
        self._state = state
        self._decoder = ManifestDecoder()
        self._roots: RootPaths = {}
        self._reused: Mapping[bytes, KeptFile] = {}
        self.label = b""

    def open(self, entry: Entry, roots: RootPaths, reused: Mapping[bytes, KeptFile]) -> None:
        self._roots, self._reused = roots, reused
        self._sink.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        for file in self._decoder.feed(b"".join(pieces)):
            if not self._state.is_refresh or is_postgres_path(whole_path(file.path)):
                self._put(self._rewritten(file))

    def close(self) -> None:
        for file in self._standbys_own() if self._state.is_refresh else ():
            self._put(file)
        self._sink.write([memoryview(self._encoder.finish(self._decoder.finish().wal_ranges))])
        self._sink.close()

    def _put(self, file: ManifestFile) -> None:
        self._sink.write([memoryview(self._encoder.add(file))])

    def _rewritten(self, file: ManifestFile) -> ManifestFile:
        if file.path == LABEL_PATH:
            return msgspec.structs.replace(file, size=len(self.label), digest=digest_of(file.algorithm, self.label))
        kept = self._reused.get(whole_path(file.path))
        if not kept:
            return file
        return ManifestFile(kept.path, kept.size, kept.algorithm, kept.digest, file.modified)

    def _standbys_own(self) -> Iterator[ManifestFile]:
        for path, entry in walk(self._roots):
            if not (is_own(self._state, path) or path.startswith(JOURNAL_NAME)) and entry.is_file():
                yield ManifestFile(path, entry.stat().st_size, "none", b"")
