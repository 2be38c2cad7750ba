"""The filter that adds configuration from outside the data directory to what a server sends."""

import time
from collections.abc import Mapping

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import MAIN, MANIFEST, Entry
from bbpipe.pgformats.checksums import Algorithm, digest_of
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter, format_modified
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context


class AddOutsideFiles(Filter):
    """Puts `files` just before pg_control, in the archive and in the manifest, so that both keep the same order.

    A file of the same name in the data directory is not the one that the server reads, and is left out.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        files: Mapping[bytes, bytes],
        algorithm: Algorithm,
        encodes_paths: bool,
    ) -> None:
        super().__init__(onward, context)
        self._files = files
        self._algorithm = algorithm
        self._encodes_paths = encodes_paths
        self._added: list[ManifestFile] = []
        self._is_dropping = False
        self._manifest: ManifestRewriter | None = None

    def open(self, entry: Entry) -> None:
        if entry.archive == MANIFEST:
            system_id = self.context.wait(ClusterInfo).manifest_system_id
            encoder = ManifestEncoder(system_id, encode_paths=self._encodes_paths)
            self._manifest = ManifestRewriter(encoder, self._unless_dropped, before={CONTROL_PATH: self._added})
        elif entry.archive == MAIN and entry.path in self._files:
            self._is_dropping = True
            return
        elif entry.archive == MAIN and entry.path == CONTROL_PATH:
            self._add_files(entry.mode)
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._manifest:
            self.onward.write([memoryview(self._manifest.feed(b"".join(pieces)))])
        elif not self._is_dropping:
            self.onward.write(pieces)

    def close(self) -> None:
        if self._manifest:
            self.onward.write([memoryview(self._manifest.finish())])
        if not self._is_dropping:
            self.onward.close()
        self._manifest, self._is_dropping = None, False

    def _add_files(self, mode: int) -> None:
        now_seconds = time.time()
        for path, content in self._files.items():
            digest = digest_of(self._algorithm, content)
            self.onward.open(
                Entry(MAIN, Kind.FILE, path, len(content), mode, modified_seconds=now_seconds, digest=digest)
            )
            self.onward.write([memoryview(content)])
            self.onward.close()
            self._added.append(ManifestFile(path, len(content), self._algorithm, digest, format_modified(now_seconds)))

    def _unless_dropped(self, file: ManifestFile) -> ManifestFile | None:
        return None if file.path in self._files else file
