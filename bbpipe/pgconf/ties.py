"""Every setting by which a copy could be tied to its source's world, and the kind of tie that it is.

A setting that names something outside the server is a string, or concerns replication, archiving or recovery. Each of
those is in the table, and a test holds that against `pg_settings`.
"""

from enum import Enum, auto
from typing import NamedTuple

from bbpipe.pgformats.recovery import TARGET_DEFAULTS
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
    TARGET = auto()
    """Where an earlier recovery stopped. No copy keeps it."""
    ADDRESS = auto()
    """How the server is reached, or known in logs. It stays, as a lock keeps it from taking a running source's."""
    CODE = auto()
    """What the server loads or runs for its own needs. It stays, as the data may be unreadable without it."""
    NONE = auto()
    """It only tunes the server, or one of the ties above."""


class Rule(NamedTuple):
    tie: Tie
    harmless: str = ""
    """The value that cuts the tie."""
    default: str | None = None
    """The server's default, if that is not the harmless value."""
    majors: range = range(100)


def _all(tie: Tie, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(tie))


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
    **_all(
        Tie.READ_PATH,
        "ssl_cert_file ssl_key_file ssl_ca_file ssl_crl_file ssl_crl_dir ssl_dh_params_file krb_server_keyfile",
    ),
    "data_directory": Rule(Tie.DATA_DIRECTORY),
    **dict.fromkeys(TARGET_DEFAULTS, Rule(Tie.TARGET)),
    **_all(
        Tie.ADDRESS,
        """listen_addresses port unix_socket_directories unix_socket_group bonjour_name cluster_name
        log_destination syslog_ident event_source""",
    ),
    **_all(
        Tie.CODE,
        """shared_preload_libraries session_preload_libraries local_preload_libraries dynamic_library_path
        extension_control_path extension_destdir jit_provider oauth_validator_libraries output_plugin_libraries
        ssl_passphrase_command""",
    ),
    **_all(
        Tie.NONE,
        """application_name archive_timeout backtrace_functions client_encoding config_file createrole_self_grant
        datestyle debug_io_direct default_table_access_method default_tablespace default_text_search_config
        hot_standby idle_replication_slot_timeout lc_collate lc_ctype lc_messages lc_monetary lc_numeric lc_time
        log_connections log_line_prefix log_min_messages log_timezone max_active_replication_origins
        max_parallel_apply_workers_per_subscription max_repack_replication_slots max_replication_slots
        max_slot_wal_keep_size max_standby_archive_delay max_standby_streaming_delay
        max_sync_workers_per_subscription max_wal_senders recovery_min_apply_delay recovery_prefetch
        restrict_nonsystem_relation_kind search_path server_encoding server_version ssl_ciphers ssl_ecdh_curve
        ssl_groups ssl_library ssl_tls13_ciphers temp_tablespaces timezone timezone_abbreviations
        track_commit_timestamp vacuum_defer_cleanup_age wal_consistency_checking wal_decode_buffer_size
        wal_keep_size wal_receiver_create_temp_slot wal_receiver_status_interval wal_receiver_timeout
        wal_retrieve_retry_interval wal_sender_shutdown_timeout wal_sender_timeout""",
    ),
}


def rules_of(*ties: Tie, major: int) -> dict[str, Rule]:
    """The settings of those kinds that a server of that version has. It refuses to start with any other."""
    return {name: rule for name, rule in TIES.items() if rule.tie in ties and major in rule.majors}
