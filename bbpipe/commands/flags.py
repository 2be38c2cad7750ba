"""Says which settings a command's user knows by their flags, so that messages name those. See `spell`."""

import argparse

from bbpipe.config.load import is_among
from bbpipe.pipeline.errors import flags_in_use

FLAGS = {
    "source.connections": "--connections",
    "source.max_rate": "--max-rate",
    "source.incremental_from": "--incremental-from",
    "source.full": "--full",
    "source.compare": "--compare",
    "source.allow_damaged_pages": "--allow-damaged-pages",
    "source.at": "--at",
    "source.accept": "--accept",
    "source.cluster": "--cluster",
    "source.salvage": "--salvage",
    "target.compression": "--compress",
    "target.owner": "--owner",
    "target.replace": "--replace",
    "target.standby": "--standby",
    "target.no_archive": "--no-archive",
    "target.tablespaces": "--tablespace",
    "target.force": "--force",
    "target.time": "--target-time",
    "target.lsn": "--target-lsn",
    "target.name": "--target-name",
    "target.xid": "--target-xid",
    "target.latest": "--target-latest",
    "target.timeline": "--target-timeline",
    "target.recovery.primary_conninfo": "--primary-conninfo",
    "target.tablespace_dir": "--tablespace-dir",
    "encryption.allow_plain": "--allow-plain",
    "s3.as_of": "--as-of",
    "retention.keep": "--keep",
    "retention.keep_days": "--keep-days",
    "retention.keep_weekly": "--keep-weekly",
    "retention.keep_monthly": "--keep-monthly",
    "retention.keep_yearly": "--keep-yearly",
    "merge.now": "--now",
    "wal.slot": "--slot",
    "wal.dir": "--wal-dir",
}
_OPERANDS = {"source.dsn": "the DSN", "target.path": "the location"}
_PHRASES = {
    "wal.slot": {
        "set wal.slot and wal.create_slot": "give --slot NAME",
        "without wal.create_slot": "with --set wal.create_slot=false",
    },
    "source.dsn": {"~/.pgpass, PGPASSWORD or source.password": "~/.pgpass or PGPASSWORD"},
}
"""What is said otherwise as a whole, once that setting comes by its flag."""


def speak_in_flags(options: argparse.Namespace) -> None:
    for setting, words in (FLAGS | _OPERANDS).items():
        if _comes_by_flag(options, setting, key_of(words)):
            flags_in_use.update({setting: words, **_PHRASES.get(setting, {})})


def key_of(words: str) -> str:
    """The name under which argparse keeps that flag or operand."""
    return words.removeprefix("--").removeprefix("the ").replace("-", "_").lower()


def _comes_by_flag(options: argparse.Namespace, setting: str, key: str) -> bool:
    """Whether the user has given that flag, or would: the command has it, and there is no config file."""
    if key not in options or is_among(setting, options.set):
        return False
    return getattr(options, key) not in (None, False, []) or not options.config
