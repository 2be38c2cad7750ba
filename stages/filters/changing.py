"""The base of the filters that change files which a server sends, and so must change its manifest too."""

import msgspec

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import MANIFEST, Entry
from bbpipe.pgformats.checksums import Algorithm, new_checksum
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter
from bbpipe.pgformats.relations import incremental_path
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.path_map import PathMap

_decode_change = msgspec.msgpack.Decoder(tuple[bool, int, bytes]).decode


class FileChange:
    """One file on its way. A subclass takes its bytes, and gives the sink the file as it is to be."""

    def __init__(self, entry: Entry, sink: FileSink, algorithm: Algorithm) -> None:
        self.entry = entry
        """The file as the sink gets it. It may become an incremental file, but keeps its name otherwise."""
        self.sink = sink
        self.checksum = new_checksum(algorithm)

    def write(self, pieces: list[memoryview]) -> None:
        raise NotImplementedError

    def finish(self) -> bool:
        """Give the rest, but do not close the file. Return False if it keeps its entry in the manifest."""
        raise NotImplementedError

    def put(self, *pieces: memoryview) -> None:
        self.checksum.update_all(pieces)
        self.sink.write(list(pieces))


class ChangeFiles(Filter):
    def __init__(self, onward: FileSink, context: Context, *, algorithm: Algorithm, encodes_paths: bool) -> None:
        super().__init__(onward, context)
        self.algorithm = algorithm
        self._encodes_paths = encodes_paths
        self._path = b""
        self._change: FileChange | None = None
        self._manifest: ManifestRewriter | None = None
        self._changed = PathMap()
        """For each file that was changed: whether it has become an incremental file, its size, and its checksum."""

    def change_of(self, entry: Entry) -> FileChange | None:
        """None for a file that is to pass as it is."""
        raise NotImplementedError

    def open(self, entry: Entry) -> None:
        if entry.archive != MANIFEST:
            self._path, self._change = entry.manifest_path, self.change_of(entry)
        elif self._changed:
            system_id = self.context.wait(ClusterInfo).manifest_system_id
            encoder = ManifestEncoder(system_id, encode_paths=self._encodes_paths)
            self._manifest = ManifestRewriter(encoder, self._as_changed)
        if not self._change:
            self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._change:
            self._change.write(pieces)
        elif self._manifest:
            self.onward.write([memoryview(self._manifest.feed(b"".join(pieces)))])
        else:
            self.onward.write(pieces)

    def close(self) -> None:
        if (change := self._change) and change.finish():
            entry, digest = change.entry, change.checksum.digest()
            self._changed[self._path] = msgspec.msgpack.encode((entry.manifest_path != self._path, entry.size, digest))
        elif self._manifest:
            self.onward.write([memoryview(self._manifest.finish())])
        self._change = self._manifest = None
        self.onward.close()

    def _as_changed(self, file: ManifestFile) -> ManifestFile:
        if not (change := self._changed.get(file.path)):
            return file
        is_renamed, size, digest = _decode_change(change)
        path = incremental_path(file.path) if is_renamed else file.path
        return msgspec.structs.replace(file, path=path, size=size, digest=digest)
