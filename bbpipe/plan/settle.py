"""Refuses a job whose settings contradict each other, and fills in the defaults that depend on others."""

import os
import re
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import fields, replace

from bbpipe.config import Job, Source
from bbpipe.config.kind import JobKind
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.recovery import TARGET_DEFAULTS
from bbpipe.pipeline.errors import Problem, UsageError, spell, spell_set
from bbpipe.repository.findings import unknown_codes
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.series import with_time

MAX_LABEL_TEXT_BYTES = 1024

_SERVERS = ("replication", "sql", "local")
ONLY_FOR_SOURCES = {
    **dict.fromkeys(("source.path", "source.at", "source.merge", "source.salvage", "source.cluster"), ("backup",)),
    "source.mptcp": ("replication", "sql"),
    "source.compression": ("replication",),
    **dict.fromkeys(("wal.slot", "wal.create_slot", "source.dsn", "source.password"), _SERVERS),
    **dict.fromkeys(("source.incremental_from", "source.full", "source.compare"), _SERVERS),
    "source.manifest": _SERVERS,
    "source.pgdata": ("local",),
    "source.connections": ("sql",),
    "source.allow_damaged_pages": _SERVERS,
}
_ONLY_FOR_TARGETS = {
    "target.path": ("directory", "tar", "server"),
    "target.handler": ("server",),
    "source.merge": ("tar",),
    "target.owner": ("directory", "tar"),
    "target.compression": ("tar",),
    "target.range_hashes": ("tar",),
    "target.standby": ("directory", "tar"),
    "target.recovery": ("directory", "tar"),
    "target.replace": ("directory",),
    "target.no_archive": ("directory",),
    "target.verbatim": ("directory", "tar"),
    "target.tablespaces": ("directory",),
    "target.tablespace_dir": ("directory",),
    "target.sandboxed": ("directory",),
    "target.refresh": ("directory",),
    "target.read_back": ("directory",),
    "target.delta": ("directory",),
    "target.force": ("directory",),
    "wal.dir": ("directory",),
}
_RECOVERY_POINTS = ("time", "lsn", "name", "xid", "latest")


def local_paths(job: Job) -> list[str]:
    """Return the local directories that the job writes or, if it writes none, those that it reads."""
    target = job.target
    if job.kind.writes_target and Location(target.path).is_local:
        return [target.path, *target.tablespaces.values(), *filter(None, [target.tablespace_dir, job.wal.dir])]
    return [path for path in job.source.path if Location(path).is_local]


def algorithm_of(job: Job) -> Algorithm:
    return "none" if job.source.manifest == "off" else job.source.manifest_checksums


def settle(job: Job, now_seconds: float) -> Job:
    job = _with_delta_settled(job)
    source, target, wal = job.source, job.target, job.wal
    wal = replace(wal, method=wal.method or _default_wal_method(job))
    UsageError.raise_for([*_misplaced(job), *_contradictions(replace(job, wal=wal))])
    path = with_time(target.path, now_seconds)
    target = replace(
        target,
        path=path if job.kind is JobKind.SERVER_BACKUP else absolute_location(path),
        tablespaces={os.path.normpath(old): absolute_location(new) for old, new in target.tablespaces.items()},
        tablespace_dir=target.tablespace_dir and absolute_location(target.tablespace_dir),
    )
    source = replace(
        source,
        incremental_from=_parent_asked_for(source),
        compare=source.compare and not source.full,
        mptcp=source.mptcp or ("prefer" if os.environ.get("PGMPTCP") == "1" else "off"),
        path=[absolute_location(path) for path in source.path],
    )
    return replace(job, source=source, target=target, wal=replace(wal, dir=wal.dir and absolute_location(wal.dir)))


def _parent_asked_for(source: Source) -> str | None:
    """A full backup needs no parent, and comparing does."""
    if source.full:
        return None
    return source.incremental_from or ("latest" if source.compare else None)


def _can_stream_wal(job: Job) -> bool:
    """On stdout, the WAL joins the one archive at its end, which it cannot if the server has compressed that."""
    is_stdio = Location(job.target.path).is_stdio
    return not (job.kind.ends_on_server or (is_stdio and job.source.compression))


def _default_wal_method(job: Job) -> Literal["stream", "fetch"]:
    """Only the replication source has to stream in order to take the WAL as it comes."""
    if Location(job.target.path).is_stdio and job.source.type != "replication":
        return "fetch"
    return "stream" if _can_stream_wal(job) else "fetch"


def _with_delta_settled(job: Job) -> Job:
    """From a server, a delta is a kind of refresh. A replication connection cannot compare pages, so it uses SQL."""
    source, target = job.source, job.target
    if job.kind is not JobKind.DELTA_REFRESH:
        return job
    source = replace(source, type="sql") if source.type == "replication" else source
    return replace(
        job, source=source, target=replace(target, refresh=True, standby=target.standby or bool(job.wal.slot))
    )


def _misplaced(job: Job) -> Iterator[Problem]:
    """Yield a problem for each setting that is given but does not apply to the job's type of source or target."""
    for side, given, table in (("source", job.source, ONLY_FOR_SOURCES), ("target", job.target, _ONLY_FOR_TARGETS)):
        for name, types in table.items():
            if _is_set(job, name) and given.type not in types:
                message = f'{spell(name)} does not apply to a {side} of type "{given.type}"'
                yield Problem(message, f"leave it out; it is for {' and '.join(types)}")


def _is_set(job: Job, name: str) -> bool:
    section_name, key = name.split(".")
    section = getattr(job, section_name)
    value = getattr(section, key)
    return bool(value) and value != next(field.default for field in fields(section) if field.name == key)


def _contradictions(job: Job) -> Iterator[Problem]:
    source, target, wal = job.source, job.target, job.wal
    if source.type in ONLY_FOR_SOURCES["source.path"] and not source.path:
        yield Problem("source.path is missing", "name the backup to read")
    needs_path = target.type in _ONLY_FOR_TARGETS["target.path"] and job.kind is not JobKind.MERGE
    if needs_path and target.handler == "server" and not target.path:
        yield Problem(f"{spell('target.path')} is missing", "say where the copy is to go")
    if job.kind.makes_directory and not Location(target.path).is_local:
        yield Problem(
            "a directory target must be a local path", 'for a remote store or stdout, set target.type = "tar"'
        )
    for path in [*target.tablespaces.values(), target.tablespace_dir, wal.dir, source.pgdata]:
        if path and (scheme := Location(path).scheme):
            hint = f"tablespaces, {spell('wal.dir')} and source.pgdata cannot be in {scheme.title}"
            yield Problem(f"{path} is not a local path", hint)
    if target.type == target.handler == "server" and target.path and not os.path.isabs(target.path):
        yield Problem("a path on the server must be absolute", f"start {spell('target.path')} with /")
    if job.kind.ends_on_server and source.type != "replication":
        yield Problem(f'a target of type "{target.type}" needs a replication source', "choose another target")
    if wal.method == "stream" and not _can_stream_wal(job):
        yield Problem("WAL cannot be streamed to this target", 'set wal.method to "fetch" or "none"')
    if wal.slot and Location(target.path).is_stdio:
        yield Problem(
            "a named replication slot moves on only past WAL that is durable, which stdout cannot promise",
            f"leave out {spell('wal.slot')}, or back up to a folder or a remote store",
        )
    elif wal.slot and wal.method != "stream":
        yield Problem("a replication slot is used only when WAL is streamed", spell_set("wal.method", "stream"))
    yield from slot_problems(wal.slot)
    if wal.create_slot and not wal.slot:
        yield Problem("wal.create_slot needs a name", spell_set("wal.slot"))
    if len(os.fsencode(source.label)) > MAX_LABEL_TEXT_BYTES:
        yield Problem(f"backup label too long (max {MAX_LABEL_TEXT_BYTES} bytes)", f"shorten {spell('source.label')}")
    if job.s3.as_of is not None and not (source.path and all(path.lower().startswith("s3://") for path in source.path)):
        yield Problem(
            f"{spell('s3.as_of')} applies only to a job that reads its backups from S3",
            f"leave out {spell('s3.as_of')}",
        )
    if source.compression and target.compression:
        yield Problem("the server and the client cannot both compress", "leave out one compression setting")
    for name in ("full_after_days", "compare_after_days"):
        if getattr(source, name) is not None and not source.full and _parent_asked_for(source) != "latest":
            yield Problem(f"source.{name} needs a series of backups", spell_set("source.incremental_from", "latest"))
    takes_recipients = source.type == "backup" or job.kind.makes_archives or job.kind.keeps_nothing
    if job.encryption.recipients and not (job.encryption.allow_plain or takes_recipients):
        yield Problem(
            f'a target of type "{target.type}" cannot be encrypted',
            f"back up to a tar target; if plain text is meant, {spell_set('encryption.allow_plain')}",
        )
    yield from unknown_codes(source.accept)
    yield from _in_place_contradictions(job)
    yield from _recovery_contradictions(job)
    yield from _role_contradictions(job)
    yield from _merge_contradictions(job)
    for old in target.tablespaces:
        if not os.path.isabs(old):
            yield Problem(f"the tablespace path {old} is not absolute", "give its location on the source")
    for name in target.recovery:
        if not re.fullmatch(r"recovery_\w+|\w+_command|primary_\w+", name, re.ASCII):
            yield Problem(
                f"target.recovery.{name[:80]} is not one of PostgreSQL's recovery settings",
                "use names such as restore_command, recovery_target_time and primary_conninfo",
            )


def slot_problems(name: str | None) -> list[Problem]:
    if name is None or re.fullmatch(r"[a-z0-9_]{1,63}", name):
        return []
    hint = "use up to 63 lower case letters, digits and underscores"
    return [Problem(f'replication slot name "{name[:80]}" is not valid', hint)]


def _role_contradictions(job: Job) -> Iterator[Problem]:
    """A standby may be one that never archives. No other two answers go together."""
    target = job.target
    pairs = [("replace", other) for other in ("no_archive", "standby", "refresh", "verbatim")]
    for first, second in [*pairs, ("no_archive", "verbatim")]:
        if getattr(target, first) and getattr(target, second):
            both = " and ".join(spell(f"target.{name}") for name in (first, second))
            yield Problem(f"{both} contradict each other", "say which the copy is for")


def _merge_contradictions(job: Job) -> Iterator[Problem]:
    if job.kind is not JobKind.MERGE:
        return
    for name in ("source.salvage", "target.standby", "target.recovery", "target.verbatim", "s3.as_of"):
        if _is_set(job, name):
            yield Problem(f"{spell(name)} does not apply to a merge", "leave it out")
    if any(Location(path).is_single_tar for path in job.source.path):
        yield Problem("a single tar has no chain to merge", "name a place, or the folder of an incremental backup")


def _recovery_contradictions(job: Job) -> Iterator[Problem]:
    source, target = job.source, job.target
    given = [name for name in _RECOVERY_POINTS if getattr(target, name) not in (None, False)]
    is_restore = job.kind.is_restore and not any(Location(each).is_single_tar for each in source.path)
    if not given:
        if not target.inclusive:
            yield Problem("an exclusive stop needs a target", "add --target-time, --target-lsn or --target-xid")
        if (target.timeline is not None or target.action) and not (is_restore and source.wal_archive):
            yield Problem("a timeline or an action is for a recovery from a place's WAL archive", "leave it out")
        return
    stop, *others = (spell(f"target.{name}") for name in given)
    if not source.wal_archive:
        yield Problem(f"{stop} needs the WAL archive", "leave out either that or --no-wal-archive")
    if others:
        yield Problem(f"recovery cannot stop at both {stop} and {others[0]}", "give one target")
    if not is_restore:
        yield Problem(f"{stop} is for a restore from a place with a WAL archive", "leave it out")
    if not target.inclusive and given[0] in ("name", "latest"):
        yield Problem(f"recovery cannot stop just before {stop}", "leave out --target-exclusive")
    for name in target.recovery:
        if name.lower() in TARGET_DEFAULTS:
            yield Problem(f"{stop} and target.recovery.{name} both say where recovery stops", "give just one")


def _in_place_contradictions(job: Job) -> Iterator[Problem]:
    source, target = job.source, job.target
    if target.refresh and source.type not in (("sql", "local") if target.delta else ("replication",)):
        yield Problem(
            f'a refresh cannot take a source of type "{source.type}"',
            "leave out target.refresh" if source.type == "backup" else "add --delta, or use the replication source",
        )
    if target.refresh and (_parent_asked_for(source) or job.wal.dir):
        yield Problem(
            "a refresh makes a full copy, and keeps the standby's own pg_wal",
            f"leave out {spell('source.incremental_from')} and {spell('wal.dir')}",
        )
    if (target.refresh or target.delta) and job.io.sync == "off":
        yield Problem("a refresh or a delta always syncs", "leave out io.sync")
    if target.force and not (target.delta and target.refresh):
        yield Problem(f"{spell('target.force')} is for a delta from a server", "leave it out, or use `refresh --delta`")
    if not target.delta:
        return
    if target.read_back:
        yield Problem("a delta reads every page anyway", "leave out target.read_back")
    if source.salvage:
        yield Problem(
            "a delta cannot salvage, since it would overwrite what may be the better copy", "use a new directory"
        )
    if any(Location(path).is_single_tar for path in source.path):
        yield Problem(
            "a delta cannot take a single tar, which shows only at its end which cluster it is of",
            "unpack it into a folder, and name that",
        )
    if target.refresh and any(name.lower() in TARGET_DEFAULTS for name in target.recovery):
        yield Problem(
            "a delta from a server gives a standby without a recovery target", "leave it out of target.recovery"
        )
