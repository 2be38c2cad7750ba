"""Notes the files of a stored backup that recovery cannot do without: pg_control and the WAL."""

from collections.abc import Mapping, Sequence

from bbpipe.pgformats.archives import Entry, is_listed
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.wal_scan import SegmentScan
from bbpipe.pipeline.messages import Fact
from bbpipe.stages.filters.wal_check import WatchWal, wal_findings
from bbpipe.stages.sink import FileSink


class Essentials(Fact, frozen=True):
    """What one reader met, in one backup of the chain, of the files that recovery needs."""

    backup: int
    control: bytes | None
    scans: dict[str, SegmentScan]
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
    control: bytes | None, system_id: int | None, ranges: Sequence[WalRange], scans: Mapping[str, SegmentScan]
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
