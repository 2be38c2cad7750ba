"""global/pg_control, as 64-bit little-endian servers write it."""

import struct

import msgspec

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS
from bbpipe.pgformats.versions import KNOWN_RANGE, NEWEST, VERSIONS
from bbpipe.pgformats.wal import SEGMENT_SIZES
from bbpipe.pgformats.wal.events import Checkpoint

CONTROL_PATH = b"global/pg_control"
CONTROL_BYTES = 8192
SHUT_DOWN, SHUT_DOWN_IN_RECOVERY, IN_ARCHIVE_RECOVERY = 1, 2, 5

_LAYOUTS = {version.control_version: version for version in VERSIONS.values()}
_CHECKSUMS_OFF, _CHECKSUMS_ON = 0, 1


class ControlFile(msgspec.Struct, frozen=True):
    system_id: int
    version: int
    """The version of the file's layout, which several major versions may share."""
    catalog_version: int
    state: int
    redo_lsn: int
    redo_timeline: int
    minimum_recovery_lsn: int
    minimum_recovery_timeline: int
    backup_start_lsn: int
    backup_end_required: bool
    max_connections: int
    max_worker_processes: int
    max_wal_senders: int
    max_prepared_transactions: int
    max_locks_per_transaction: int
    page_bytes: int
    segment_blocks: int
    wal_segment_bytes: int
    checksum_version: int
    """0 if pages have no checksums."""
    checkpoint: Checkpoint | None = None
    """The last checkpoint, or the one that the last restartpoint was made at."""

    @property
    def major(self) -> int:
        """PostgreSQL's major version, worked out from the catalog version, which is a date in the year of release."""
        return self.catalog_version // 100_000 - 2007

    @property
    def has_usual_sizes(self) -> bool:
        return (self.page_bytes, self.segment_blocks) == (PAGE_BYTES, SEGMENT_BLOCKS)

    @property
    def is_in_recovery(self) -> bool:
        return self.state in (IN_ARCHIVE_RECOVERY, SHUT_DOWN_IN_RECOVERY)

    @property
    def redo(self) -> WalPoint:
        """The redo point of the last checkpoint or restartpoint."""
        return WalPoint(self.redo_timeline, self.redo_lsn)

    @property
    def minimum_recovery(self) -> WalPoint:
        return WalPoint(self.minimum_recovery_timeline, self.minimum_recovery_lsn)


def parse_control(data: bytes) -> ControlFile:
    if len(data) != CONTROL_BYTES:
        raise FormatError(f"pg_control has {len(data)} bytes instead of {CONTROL_BYTES}")
    # The file starts alike in every version.
    version = int.from_bytes(data[8:12], "little")
    layout = _LAYOUTS.get(version, NEWEST)
    control = ControlFile(*struct.unpack_from(layout.control_layout, data))
    if control.major > NEWEST.major and version // 100 == control.major:
        raise FormatError(f"pg_control is of PostgreSQL {control.major}, which needs a later bbpipe")
    if version not in _LAYOUTS:
        raise FormatError(f"pg_control has version {version}, which is not of {KNOWN_RANGE}")
    crc_offset = layout.control_crc_offset
    if digest_of("crc32c", data[:crc_offset]) != data[crc_offset : crc_offset + 4]:
        raise FormatError("pg_control does not match its own checksum")
    if control.wal_segment_bytes not in SEGMENT_SIZES:
        raise FormatError(f"pg_control gives the impossible WAL segment size {control.wal_segment_bytes}")
    if control.checksum_version not in (_CHECKSUMS_OFF, _CHECKSUMS_ON):
        raise FormatError(f"pg_control has page checksums in state {control.checksum_version}, which is not on or off")
    checkpoint = Checkpoint.parse(int.from_bytes(data[32:40], "little"), data[40:], layout.major)
    return msgspec.structs.replace(control, checkpoint=checkpoint)


def nonce_in(data: bytes) -> bytes:
    """The 32 random bytes that initdb has put into pg_control. They never change, so even a torn read has them."""
    layout = _LAYOUTS.get(int.from_bytes(data[8:12], "little"), NEWEST)
    if len(data) != CONTROL_BYTES:
        raise FormatError(f"pg_control has {len(data)} bytes instead of {CONTROL_BYTES}")
    return data[layout.control_nonce_offset :][:32]
