"""Checks a stored backup's files as they pass, against a manifest that was read before."""

from collections.abc import Callable

from bbpipe.pgformats.archives import EDITABLE, Entry, is_listed
from bbpipe.pgformats.checksums import Checksum, new_checksum
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.manifest import ManifestFile
from bbpipe.repository.listing import Listing
from bbpipe.stages.filters.verify import mismatch
from bbpipe.stages.sink import FileSink, Filter, write_zeros


class Check(Filter):
    """`found` hears of each damage, and may raise. A file that comes a second time is not passed on."""

    def __init__(self, onward: FileSink, listing: Listing | None, found: Callable[[str], None]) -> None:
        super().__init__(onward)
        self._listing = listing
        self._found = found
        self._entry: Entry | None = None
        self._expected: ManifestFile | None = None
        self._checksum = Checksum()
        self._missing_bytes = 0
        self.verified_files = 0
        self.paths: list[bytes] = []
        """Those that have passed, for the caller to take away."""

    def open(self, entry: Entry) -> None:
        path, self._expected = entry.manifest_path, None
        self.paths.append(path)
        if self._listing and is_listed(path):
            expected = self._listing.get(path)
            if expected and not self._listing.see(path):
                self._found(f"{shown(path)} is there twice")
                return
            if path not in EDITABLE or (expected and expected.size == entry.size):
                self._expected = expected
                if not expected:
                    self._found(f"{shown(path)} is not in the manifest")
        self._entry, self._missing_bytes = entry, entry.size
        self._checksum = new_checksum(self._expected.algorithm if self._expected else "none")
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._entry:
            self._checksum.update_all(pieces)
            self._missing_bytes -= sum(map(len, pieces))
            self.onward.write(pieces)

    def close(self) -> None:
        entry, self._entry = self._entry, None
        if not entry:
            return
        if self._expected:
            if finding := mismatch(self._expected, entry.size, self._checksum.digest()):
                self._found(finding)
            else:
                self.verified_files += 1
        self.onward.close()

    @property
    def place(self) -> str:
        return f", in {shown(self._entry.manifest_path)}" if self._entry else ""

    def break_off(self) -> None:
        """The rest of the open file, if any, cannot be read. Zeros take its place."""
        if self._entry:
            self._found(f"{shown(self._entry.manifest_path)} lacks its last {self._missing_bytes} bytes")
            self._expected = None
            write_zeros(self, self._missing_bytes)
            self.close()
