"""Notes the files of a stored backup that recovery cannot do without: pg_control and the WAL."""

from collections.abc import Callable, Collection, Mapping, Sequence

from bbpipe.contracts.news import BackupPassed, News
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import Entry, is_listed
from bbpipe.pgformats.control import CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.wal.scan import SegmentScan
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.repository.findings import Code, Finding
from bbpipe.stages.filters.control import WatchControl
from bbpipe.stages.filters.moved_databases import moved_database
from bbpipe.stages.filters.wal_check import WatchWal, wal_findings
from bbpipe.stages.verdicts.late_findings import weigh_late

WAL_HINT = 'if the WAL is in an archive, set target.recovery.restore_command, or wal.method = "none"'


class Essentials(Fact, frozen=True):
    """The files that recovery needs, as far as one reader met them in one backup of the chain."""

    backup: int
    control: bytes | None
    scans: dict[str, SegmentScan]
    wal_paths: list[bytes]
    """The files in pg_wal. No manifest lists them, so nothing else notices one that comes twice."""


class WatchEssentials(WatchControl):
    """Passes everything on, and notes what `Essentials` holds. It posts that when the backup has passed."""

    def __init__(self, onward: FileSink, context: Context, *, verifies_wal: bool, backup: int = 0) -> None:
        self.wal = WatchWal(onward, context, verifies=verifies_wal)
        super().__init__(self.wal, context)
        self._backup = backup
        self._wal_paths: list[bytes] = []

    def open(self, entry: Entry) -> None:
        if not is_listed(path := entry.manifest_path):
            self._wal_paths.append(path)
        super().open(entry)

    def tell(self, news: News) -> None:
        if isinstance(news, BackupPassed):
            self.context.post(Essentials(self._backup, self.control, self.wal.scans, self._wal_paths))
        self.onward.tell(news)


def check_recovery(
    control: bytes | None,
    system_id: int | None,
    ranges: Sequence[WalRange],
    scans: Mapping[str, SegmentScan],
    *,
    found: Callable[[str, str | None], None],
    accepted: Collection[str],
    context: Context,
) -> ControlFile | None:
    """Tell `found` what would keep a server from starting on the backup, and return its pg_control if that is intact.

    Without `ranges`, the WAL is not looked for.
    """
    try:
        if control is None:
            raise FormatError(f"{shown(CONTROL_PATH)} is missing")
        parsed = parse_control(control)
    except FormatError as error:
        found(str(error), None)
        return None
    if system_id not in (None, parsed.system_id):
        found("pg_control and the manifest are of different clusters", None)
    elif findings := wal_findings(ranges, parsed.wal_segment_bytes, parsed.system_id, scans):
        for finding in findings:
            found(finding, WAL_HINT)
    elif message := moved_database(ranges, parsed.wal_segment_bytes, parsed.major, scans):
        # Only another tool would have finished such a backup.
        hint, outcome = "use another backup", "take that database as it comes out"
        weigh_late(Finding(Code.MAY_LACK_ROWS, message, hint, if_accepted=outcome), accepted, context)
    return parsed


def chain_finding(older: ControlFile, newest: ControlFile) -> str | None:
    """What would make the pages of an older backup of a chain wrong in the newest one's cluster."""
    if older.system_id != newest.system_id:
        return "it is of another cluster than the last backup of the chain"
    if newest.checksum_version and not older.checksum_version:
        return "it has no page checksums, but the last backup of the chain has: they were turned on in between"
    if not older.has_usual_sizes:
        return "its server was built with another page or segment size, so only pg_combinebackup can combine it"
    return None
