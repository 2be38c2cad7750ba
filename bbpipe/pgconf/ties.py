"""Every setting by which a copy could be tied to its source's world, and the kind of tie that it is.

A setting that names something outside the server is a string, or concerns replication, archiving or recovery. A test
holds that each of those in `pg_settings` is in the table, or else is known to need no change, and says why.
"""

from enum import Enum, auto
from typing import NamedTuple

from bbpipe.pgformats.versions import Since


class Tie(Enum):
    DUTY = auto()
    """What the primary does for others, or waits for. A copy keeps it if it takes over, now or at a promotion."""
    POSSESSION = auto()
    """What belongs to one server alone. A copy keeps it only if it replaces that server."""
    UPSTREAM = auto()
    """Where the source got its WAL. A copy keeps it if it replaces the source, or starts in recovery."""
    WRITTEN_PATH = auto()
    """One in the source's data directory becomes the copy's own. Any other outside it is a possession."""
    READ_PATH = auto()
    """One in the source's data directory becomes the copy's own. Any other is shared without harm."""
    DATA_DIRECTORY = auto()
    """A server that is started on the copy would run on the source's files."""


class Rule(NamedTuple):
    tie: Tie
    harmless: str = ""
    """The value that cuts the tie."""
    default: str | None = None
    """The server's default, if that is not the harmless value."""
    majors: range = range(100)


_TLS_PATHS = ("ssl_cert_file", "ssl_key_file", "ssl_ca_file", "ssl_crl_file", "ssl_dh_params_file")
TIES = {
    "archive_mode": Rule(Tie.DUTY, "off"),
    "archive_command": Rule(Tie.DUTY),
    "archive_library": Rule(Tie.DUTY, majors=range(Since.ARCHIVE_LIBRARY, 100)),
    "max_logical_replication_workers": Rule(Tie.DUTY, "0", default="4"),
    "synchronous_standby_names": Rule(Tie.DUTY),
    "synchronized_standby_slots": Rule(Tie.DUTY, majors=range(Since.FAILOVER_SLOTS, 100)),
    "sync_replication_slots": Rule(Tie.DUTY, "off", majors=range(Since.FAILOVER_SLOTS, 100)),
    "hot_standby_feedback": Rule(Tie.DUTY, "off"),
    "primary_slot_name": Rule(Tie.POSSESSION),
    "archive_cleanup_command": Rule(Tie.POSSESSION),
    "recovery_end_command": Rule(Tie.POSSESSION),
    "primary_conninfo": Rule(Tie.UPSTREAM),
    "restore_command": Rule(Tie.UPSTREAM),
    "external_pid_file": Rule(Tie.WRITTEN_PATH),
    "log_directory": Rule(Tie.WRITTEN_PATH, "log"),
    "log_filename": Rule(Tie.WRITTEN_PATH, "postgresql-%Y-%m-%d_%H%M%S.log"),
    "stats_temp_directory": Rule(Tie.WRITTEN_PATH, "pg_stat_tmp", majors=range(Since.NO_STATISTICS_FILES)),
    "promote_trigger_file": Rule(Tie.WRITTEN_PATH, majors=range(Since.NO_TRIGGER_FILE)),
    "hba_file": Rule(Tie.READ_PATH, "pg_hba.conf"),
    "ident_file": Rule(Tie.READ_PATH, "pg_ident.conf"),
    "hosts_file": Rule(Tie.READ_PATH, "pg_hosts.conf", majors=range(Since.HOSTS_FILE, 100)),
    **dict.fromkeys(_TLS_PATHS, Rule(Tie.READ_PATH)),
    "ssl_crl_dir": Rule(Tie.READ_PATH, majors=range(Since.CRL_FOLDER, 100)),
    "krb_server_keyfile": Rule(Tie.READ_PATH),
    "data_directory": Rule(Tie.DATA_DIRECTORY),
}


def rules_of(*ties: Tie, major: int) -> dict[str, Rule]:
    """The settings of those kinds that a server of that version has. It refuses to start with any other."""
    return {name: rule for name, rule in TIES.items() if rule.tie in ties and major in rule.majors}
