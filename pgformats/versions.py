"""All that bbpipe knows of the differences between PostgreSQL's major versions.

To support a new version, add it to `VERSIONS`, give `Since` an entry for whatever it changes, and run the tests on it.
No other module compares a version with a number.
"""

from typing import NamedTuple


class ServerVersion(NamedTuple):
    major: int
    wal_magic: int
    """The number with which each WAL page starts (XLOG_PAGE_MAGIC)."""
    control_version: int
    """The version of pg_control's layout (PG_CONTROL_VERSION)."""
    control_crc_offset: int
    control_layout: str = "<QIII20xQI84xQI4xQ8x?11x5I16xII4xI20xI"
    """Where pg_control has the fields of `ControlFile`, as a format of `struct`."""
    control_nonce_offset: int = 256
    checkpoint_layout: str = "<24xQ32xq"
    """Where a checkpoint record has the next transaction's id and the time."""
    wal_overwrite_flag: int = 8
    """The flag of a WAL page that replaces the rest of a record (XLP_FIRST_IS_OVERWRITE_CONTRECORD)."""
    default_locks: int = 64
    """The default of max_locks_per_transaction."""


VERSIONS = {
    version.major: version
    for version in (
        ServerVersion(13, 0xD106, 1300, 288),
        ServerVersion(14, 0xD10D, 1300, 288),
        ServerVersion(15, 0xD110, 1300, 288),
        ServerVersion(16, 0xD113, 1300, 288),
        ServerVersion(17, 0xD116, 1700, 288),
        ServerVersion(18, 0xD118, 1800, 292, control_nonce_offset=257),
        ServerVersion(
            19,
            0xD122,
            1905,
            308,
            control_layout="<QIII20xQI92xQI4xQ8x?11x5I16xII8xI24xI",
            control_nonce_offset=273,
            checkpoint_layout="<32xQ32xq",
            wal_overwrite_flag=4,
            default_locks=128,
        ),
    )
}


class Since:
    """The first major version that has each of these."""

    IDLE_SESSION_TIMEOUT = 14
    CLIENT_CONNECTION_CHECK = 14
    IN_HOT_STANDBY_SETTING = 14
    PG_AMCHECK = 14
    CRL_FOLDER = 14

    BACKUP_OPTIONS_IN_BRACKETS = 15
    BACKUP_IN_ONE_COPY_STREAM = 15
    BACKUP_TARGETS = 15
    SERVER_COMPRESSION = 15
    PG_BACKUP_START = 15
    READ_REPLICATION_SLOT = 15
    RECOVERY_PREFETCH = 15
    CREATE_DATABASE_BY_WAL = 15
    ARCHIVE_LIBRARY = 15
    NO_STATISTICS_FILES = 15

    NO_TRIGGER_FILE = 16
    LASTING_SLOT_LOSS = 16
    """A replication slot that has been invalidated never holds WAL again."""

    INCREMENTAL_BACKUP = 17
    """With it came the WAL summaries."""
    SYSTEM_ID_IN_MANIFEST = 17
    EVENT_TRIGGERS_SETTING = 17
    FAILOVER_SLOTS = 17
    TRANSACTION_TIMEOUT = 17

    IDLE_REPLICATION_SLOT_TIMEOUT = 18
    CRC32C_FUNCTION = 18
    WIDE_STATISTICS_IDS = 18
    REPLICATION_ORIGINS_SETTING = 18

    HOSTS_FILE = 19
    PADDED_LSNS = 19


OLDEST, NEWEST = VERSIONS[min(VERSIONS)], VERSIONS[max(VERSIONS)]
KNOWN_RANGE = f"PostgreSQL {OLDEST.major} to {NEWEST.major}"
MAJORS_BY_WAL_MAGIC = {version.wal_magic: version.major for version in VERSIONS.values()}
