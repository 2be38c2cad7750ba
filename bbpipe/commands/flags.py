"""Says which settings a command's user knows by their flags, so that messages name those. See `spell`."""

import argparse

from bbpipe.config.load import is_among
from bbpipe.pipeline.errors import flags_in_use

_FLAGS = {
    "source.dsn": ("dsn", "the DSN"),
    "source.connections": ("connections", "--connections"),
    "source.max_rate": ("max_rate", "--max-rate"),
    "source.incremental_from": ("incremental_from", "--incremental-from"),
    "source.allow_damaged_pages": ("allow_damaged_pages", "--allow-damaged-pages"),
    "source.at": ("at", "--at"),
    "target.path": ("location", "the location"),
    "target.compression": ("compress", "--compress"),
    "target.owner": ("owner", "--owner"),
    "target.replace": ("replace", "--replace"),
    "target.standby": ("standby", "--standby"),
    "target.no_archive": ("no_archive", "--no-archive"),
    "target.tablespaces": ("tablespace", "--tablespace"),
    "target.force": ("force", "--force"),
    "target.time": ("target_time", "--target-time"),
    "target.lsn": ("target_lsn", "--target-lsn"),
    "target.name": ("target_name", "--target-name"),
    "target.xid": ("target_xid", "--target-xid"),
    "target.latest": ("target_latest", "--target-latest"),
    "target.recovery.primary_conninfo": ("primary_conninfo", "--primary-conninfo"),
    "target.tablespace_dir": ("tablespace_dir", "--tablespace-dir"),
    "s3.as_of": ("as_of", "--as-of"),
    "wal.slot": ("slot", "--slot"),
    "wal.dir": ("wal_dir", "--wal-dir"),
}
"""For each setting, the name under which argparse keeps its flag, and the words for that flag."""
_PHRASES = {
    "wal.slot": {
        "set wal.slot and wal.create_slot": "give --slot NAME",
        "without wal.create_slot": "with --set wal.create_slot=false",
    },
    "source.dsn": {"~/.pgpass, PGPASSWORD or source.password": "~/.pgpass or PGPASSWORD"},
}
"""What is said otherwise as a whole, once that setting comes by its flag."""


def speak_in_flags(options: argparse.Namespace) -> None:
    for setting, (key, words) in _FLAGS.items():
        if _comes_by_flag(options, setting, key):
            flags_in_use.update({setting: words, **_PHRASES.get(setting, {})})


def _comes_by_flag(options: argparse.Namespace, setting: str, key: str) -> bool:
    """Whether the user has given that flag, or would: the command has it, and there is no config file."""
    if key not in options or is_among(setting, options.set):
        return False
    return getattr(options, key) not in (None, False, []) or not options.config
