"""The settings that say how a copy recovers: whom it follows as a standby, and where it stops."""

import os
import re
from collections.abc import Iterable, Mapping

import msgspec

from bbpipe.pgformats.settings import Setting, format_setting, is_true

STANDBY_SIGNAL, RECOVERY_SIGNAL = SIGNAL_FILES = b"standby.signal", b"recovery.signal"
STOP_SETTINGS = (
    "recovery_target",
    "recovery_target_lsn",
    "recovery_target_name",
    "recovery_target_time",
    "recovery_target_xid",
)
"""At most one of these says where recovery stops."""
TARGET_DEFAULTS = {
    **dict.fromkeys(STOP_SETTINGS, ""),
    "recovery_target_action": "pause",
    "recovery_target_inclusive": "on",
    "recovery_target_timeline": "latest",
}
PASSFILE_PATH = b"pg_wal/standby.pgpass"
"""Where a standby has its password. No backup takes such a file from pg_wal, and pg_verifybackup ignores it there."""
_FOR_RECOVERY = re.compile(r"(recovery|primary)_\w+|restore_command|archive_cleanup_command|hot_standby", re.IGNORECASE)
_BARE_VALUE = re.compile(r"[A-Za-z0-9_.]+")


def primary_conninfo(options: Mapping[str, str]) -> str:
    """A libpq connection string with the options that have a value."""
    return " ".join(f"{name}={_conninfo_value(value)}" for name, value in options.items() if value)


def passfile_text(password: str) -> bytes:
    """A password file that gives this password for any server. The password must have no line break."""
    return os.fsencode("*:*:*:*:" + password.replace("\\", "\\\\").replace(":", "\\:") + "\n")


def settings_text(settings: Mapping[str, str]) -> bytes:
    """Lines for postgresql.auto.conf: one for each setting, whatever its value holds."""
    return b"".join(format_setting(name, value) for name, value in settings.items())


def _conninfo_value(value: str) -> str:
    if _BARE_VALUE.fullmatch(value):
        return value
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"


def is_for_recovery(name: str) -> bool:
    """Whether a setting that a job gives its copy has no more use once the recovery has ended."""
    return bool(_FOR_RECOVERY.fullmatch(name))


def is_target(setting: Setting) -> bool:
    """Whether the line gives one of the recovery_target settings a value other than its default."""
    if setting.name == "recovery_target_inclusive":
        return not is_true(setting.value)
    return setting.name in TARGET_DEFAULTS and setting.value.lower() != TARGET_DEFAULTS[setting.name]


def targets_in_force(settings: Iterable[Setting]) -> list[Setting]:
    """The lines that set a recovery target, and that no later line overrides.

    The server drops a line only for a later one whose name has the same letter case, so each spelling counts by itself.
    """
    last_lines = {setting.spelling: setting for setting in settings}
    return [setting for setting in last_lines.values() if is_target(setting)]


def with_settings(auto_conf: bytes, settings: Mapping[str, str]) -> bytes:
    """The content of postgresql.auto.conf, with these settings appended.

    Empty values go first, because once one kind of recovery target is set, the server refuses even to clear another.
    """
    if settings and auto_conf and not auto_conf.endswith(b"\n"):
        auto_conf += b"\n"
    return auto_conf + settings_text(dict(sorted(settings.items(), key=lambda item: item[1] != "")))


class RecoveryReport(msgspec.Struct, frozen=True, kw_only=True):
    """Where a restored server will stop its recovery."""

    backup: str
    timeline: int
    lsn: str
    last_commit: str | None
    action: str | None
    stops_short: bool = False
    """Whether the end of the archive was asked for, but cannot be reached."""


class RecoverySettings(msgspec.Struct, frozen=True):
    """What a copy is to do when it starts."""

    standby: bool
    slot: str | None
    """The replication slot that a standby is to use on its primary."""
    settings: Mapping[str, str]

    @property
    def signal_name(self) -> bytes | None:
        if self.standby:
            return STANDBY_SIGNAL
        return RECOVERY_SIGNAL if any(map(is_for_recovery, self.settings)) else None
