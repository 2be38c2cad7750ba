"""Joins a command's arguments, its config file and --set into the settings of a job."""

import os
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import asdict

from bbpipe.config import Encryption, Job
from bbpipe.config.load import Values, convert_job, is_among, merged, read_config, server_source_type, with_settings
from bbpipe.operations.naming import may_be_name, with_names_resolved
from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.location import absolute_location
from bbpipe.repository.series import place_of_series, with_time

_CONNECTION_KEYS = ("type", "dsn", "options", "password", "connections", "mptcp", "timeout_seconds", "pgdata")
_HOST_KEYS = {"wal": ("verify",), "io": ("engine", "direct")}
"""The settings of a backup job that hold for the cluster or the host, and so for any other command too."""
_SWITCHES = (
    ("full", "source", "full", True),
    ("compare", "source", "compare", True),
    ("no_wal_archive", "source", "wal_archive", False),
    ("target_latest", "target", "latest", True),
    ("target_exclusive", "target", "inclusive", False),
)


class Options(Protocol):
    """A command's parsed arguments, or a request. Other flags that stand for settings are used if it has them."""

    config: str | os.PathLike[str] | None
    set: Sequence[str]


def values_of(options: Options, given: Values | None = None) -> Values:
    """Merge the config file, the command's own arguments (`given`) and --set. Each overrides those before it."""
    values, given = read_config(options.config) if options.config else {}, given or {}
    if _is_backup_job(values):
        values = _fitted_to_command(values, given)
    if "source" in given:
        given = merged({"source": {"type": server_source_type(values)}}, given)
    return with_settings(merged(merged(values, given), _shared_options(options)), options.set)


def job_of(options: Options, given: Values | None = None) -> Job:
    """A backup that is given by its name in a place gets its whole location here."""
    job = convert_job(values_of(options, given))
    return with_names_resolved(job, place_in_config(options) if any(map(may_be_name, job.source.path[:1])) else None)


def store_settings_of(options: Options) -> Job:
    """Return a stand-in job, for a command that runs none and needs only the config's store settings, such as [s3]."""
    values = values_of(options)
    accepted = source.get("accept", []) if isinstance(source := values.get("source"), dict) else []
    return convert_job({**values, "source": {"type": "backup", "accept": accepted}, "target": {"type": "blackhole"}})


def place_of(options: Options, named: str | os.PathLike[str] | None) -> str:
    """The place that the command line has `named`, or else the one into which the config's backup job writes."""
    if named == "":
        raise UsageError("the place is empty", "name the folder or prefix that holds the backups")
    if not (place := named or place_in_config(options)):
        raise UsageError("no place was given", "name it, or give the backup job's file with --config")
    return absolute_location(os.fspath(place))


def place_in_config(options: Options) -> str | None:
    if not (options.config and _is_backup_job(values := read_config(options.config))):
        return None
    path, hint = convert_job(values).target.path, "name the place on the command line"
    if is_among("target.path", options.set):
        raise UsageError("--set target.path does not say which backups to use", hint)
    if not (place := place_of_series(path)):
        return with_time(path, 0)
    # With db1-{time} and db2-{time} in one folder, a command would act on both servers' backups.
    if os.path.basename(path.rstrip("/")) != "{time}":
        raise UsageError(f"the backups of {path} may share {place} with those of other jobs", hint)
    return place


def _shared_options(options: Options) -> Values:
    """An empty value, as from a shell variable that was not set, is passed on to be refused."""

    def flags(*keys: str, prefix: str = "") -> Values:
        return {key: value for key in keys if (value := getattr(options, prefix + key, None)) is not None}

    given = {
        "encryption": flags(*Encryption.__struct_fields__),
        "source": flags("max_rate", "password", "accept", "cluster", "at"),
        "target": flags("time", "lsn", "name", "xid", "timeline", "action", prefix="target_"),
        "s3": flags("as_of"),
    }
    # A program may pass on what a result gave it, which has a system id as text and a timeline as a number.
    for section, key, kind in (("source", "cluster", int), ("target", "timeline", str)):
        if key in given[section]:
            given[section][key] = kind(given[section][key])
    for switch, section, key, value in _SWITCHES:
        if getattr(options, switch, False):
            given[section][key] = value
    for section in ("s3", "azure"):
        if store := getattr(options, section, None):
            # Only what differs from the defaults overrides the config file.
            defaults = asdict(type(store)())
            changed = {key: value for key, value in asdict(store).items() if value != defaults[key]}
            given[section] = changed | given.get(section, {})
    return {section: settings for section, settings in given.items() if settings}


def _is_backup_job(values: Values) -> bool:
    return _type_in(values, "source") in ("replication", "sql", "local") and _type_in(values, "target") == "tar"


def _type_in(values: Values, section: str) -> str:
    table = values.get(section)
    return str(table.get("type")).lower() if isinstance(table, dict) else ""


def _fitted_to_command(values: Values, given: Values) -> Values:
    """Leave out what a backup job's file says of the backup, if the command does something else.

    A restore must not inherit the nightly job's rate limit, or take its wal.method = "none" as leave to lack WAL.
    """
    reads_backups = _type_in(given, "source") == "backup"
    if not (reads_backups or _type_in(given, "target") == "directory"):
        return values
    convert_job(values)  # A mistake in the file is one for every command.
    source_keys = [] if reads_backups else list(_CONNECTION_KEYS)
    if source_keys and _type_in(given, "source") != "local":
        source_keys.remove("pgdata")
    kept = {"source": source_keys, "target": (), **_HOST_KEYS}
    return {
        section: {key: value for key, value in table.items() if section not in kept or key in kept[section]}
        for section, table in values.items()
    }
