"""Checks a stored backup's files as they pass, against a manifest that was read before."""

from collections.abc import Callable, Mapping, Sequence

from bbpipe.pgformats.checksums import Checksum, new_checksum
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestFile
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.settings import AUTO_CONF_PATH
from bbpipe.pipeline.messages import Fact
from bbpipe.stages.files.sink import Entry, FileSink, Filter, write_zeros
from bbpipe.stages.files.verify import is_listed, mismatch
from bbpipe.stages.files.wal_check import WatchWal, wal_findings
from bbpipe.stages.files.wal_scan import Scan
from bbpipe.stages.stored.listing import Listing

EDITABLE = (AUTO_CONF_PATH, *SIGNAL_FILES)
"""The server's manifest does not cover what a client adds to these."""


class Essentials(Fact, frozen=True):
    """What one reader met, in one backup of the chain, of the files that recovery needs."""

    backup: int
    control: bytes | None
    scans: dict[str, Scan]
    wal_paths: list[bytes]
    """No manifest lists them, so nothing else notices one that comes twice."""


class WatchEssentials(WatchWal):
    control: bytes | None = None
    _in_control = False

    def __init__(self, onward: FileSink, *, verifies: bool) -> None:
        super().__init__(onward, verifies=verifies)
        self.wal_paths: list[bytes] = []

    def open(self, entry: Entry) -> None:
        is_control = entry.manifest_path == CONTROL_PATH
        self._in_control = is_control and entry.size <= CONTROL_BYTES
        if is_control:
            self.control = b""
        elif not is_listed(entry.manifest_path):
            self.wal_paths.append(entry.manifest_path)
        super().open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._in_control:
            self.control = (self.control or b"") + b"".join(pieces)
        super().write(pieces)


def recovery_findings(
    control: bytes | None, system_id: int | None, ranges: Sequence[WalRange], scans: Mapping[str, Scan]
) -> list[str]:
    """What would keep a server from starting on the backup. Without `ranges`, the WAL is not looked for."""
    if control is None:
        return [f"{shown(CONTROL_PATH)} is missing"]
    try:
        parsed = parse_control(control)
    except FormatError as error:
        return [str(error)]
    if system_id not in (None, parsed.system_id):
        return ["pg_control and the manifest are of different clusters"]
    return wal_findings(ranges, parsed.wal_segment_bytes, parsed.system_id, scans)


def chain_findings(older: ControlFile, newest: ControlFile) -> list[str]:
    """What would make the pages of an older backup of a chain wrong in the newest one's cluster."""
    if older.system_id != newest.system_id:
        return ["it is of another cluster than the last backup of the chain"]
    if newest.checksum_version and not older.checksum_version:
        return ["it has no page checksums, but the last backup of the chain has: they were turned on in between"]
    if not older.has_usual_sizes:
        return ["its server was built with another page or segment size, so only pg_combinebackup can combine it"]
    return []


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
