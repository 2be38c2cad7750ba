"""The configuration of a drill's server. Of the copy's own, it takes only a few sizes, and never a command."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bbpipe.config.load import parse_quantity
from bbpipe.operations.drill.sandbox import RUN_FOLDER
from bbpipe.pgformats.control import CONTROL_PATH, parse_control
from bbpipe.pgformats.recovery import TARGET_DEFAULTS
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.settings import Configuration
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.limits import find_limits
from bbpipe.pipeline.quantities import MIB

PORT = 5432
FORCED = {
    "config_file": str(RUN_FOLDER / "postgresql.conf"),
    "hba_file": str(RUN_FOLDER / "pg_hba.conf"),
    "ident_file": str(RUN_FOLDER / "pg_ident.conf"),
    "listen_addresses": "",
    "port": str(PORT),
    "unix_socket_directories": str(RUN_FOLDER),
    "archive_mode": "off",
    "max_wal_senders": "0",
    "max_logical_replication_workers": "0",
    "max_worker_processes": "0",
    "hot_standby": "off",
    "autovacuum": "off",
    "session_replication_role": "replica",
    "restart_after_crash": "off",
    "dynamic_shared_memory_type": "sysv",
    "logging_collector": "off",
    "log_destination": "stderr",
    "log_line_prefix": "",
    "lc_messages": "C",
}
"""These go on the command line. With no workers, no subscription or scheduler runs. As a replica, no trigger fires."""

_LIMITS = ("max_connections", "max_prepared_transactions", "max_locks_per_transaction")
_INHERITED = ("max_wal_size", "recovery_prefetch", "maintenance_io_concurrency", "allow_in_place_tablespaces")
_MOST_ORIGINS = "1000"
_MEMORY_SHARE = 8
"""The server's buffers take at most one such part of this host's memory, as another server may run here."""


def parse_own_settings(words: Iterable[str]) -> dict[str, str]:
    settings = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals and re.fullmatch(r"[a-z_][\w.]*", name := name.strip().lower(), re.ASCII)):
            raise UsageError("--setting needs a name and a value", "write it as --setting shared_buffers=8GB")
        if name in FORCED or name in TARGET_DEFAULTS or name in ("data_directory", "restore_command"):
            raise UsageError(f"a drill sets {name} itself", "leave it out")
        settings[name] = value
    return settings


def settings_for(copy: Configuration, data: Path, major: int, *, recovers: bool) -> dict[str, str]:
    """With `recovers`, the restore has written all the recovery targets, so those are no longer the source's."""
    control = parse_control((data / os.fsdecode(CONTROL_PATH)).read_bytes())
    settings = {name: value for name in _INHERITED if (value := copy.value(name))}
    for name in _LIMITS:
        value = copy.value(name)
        settings[name] = str(max(getattr(control, name), int(value) if value.isdecimal() else 0))
    has_own_limit = major >= Since.REPLICATION_ORIGINS_SETTING
    settings["max_active_replication_origins" if has_own_limit else "max_replication_slots"] = _MOST_ORIGINS
    if major >= Since.EVENT_TRIGGERS_SETTING:
        settings["event_triggers"] = "off"
    settings["shared_buffers"] = f"{_buffer_bytes(copy.value('shared_buffers')) // MIB}MB"
    if recovers:
        settings |= {name: copy.value(name, default) for name, default in TARGET_DEFAULTS.items()}
    return settings


def _buffer_bytes(inherited: str) -> int:
    wanted_bytes = 128 * MIB
    with suppress(ValueError):
        wanted_bytes = int(inherited) * PAGE_BYTES if inherited.isdecimal() else parse_quantity(inherited.rstrip("B"))
    return max(16 * MIB, min(wanted_bytes, find_limits().memory_bytes // _MEMORY_SHARE))
