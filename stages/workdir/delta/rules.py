"""The rules for which directories a delta takes. Nothing here changes one."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import (
    CONTROL_PATH,
    IN_ARCHIVE_RECOVERY,
    SHUT_DOWN,
    SHUT_DOWN_IN_RECOVERY,
    ControlFile,
    parse_control,
)
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import exists, is_directory, read_if_present
from bbpipe.stages.server.lineage.proof import Server
from bbpipe.stages.workdir.delta.divergence import find_parting, lead_over
from bbpipe.stages.workdir.delta.own_wal import end_of, has_unarchived, last_segment, new_aside_name
from bbpipe.stages.workdir.delta.stopped import require_stopped
from bbpipe.stages.workdir.records import DeltaBegun, Origin, State
from bbpipe.stages.workdir.tree import roots_of
from bbpipe.stages.workdir.workdir import Workdir

Warn = Callable[[str, str], None]
"""Gives the user a warning, with its hint."""

_REMOVE_HINT = "remove that folder once it is not needed; pg_waldump reads it"


def take_for_delta(workdir: Workdir, *, keeps_configuration: bool) -> None:
    """Give the workdir the state of a stopped data directory, unless it has that of an earlier run, and lock it."""
    directory, state = workdir.path, workdir.state
    if not (workdir.is_continued and state.origin):
        if not exists(control_path := os.path.join(directory, CONTROL_PATH)):
            raise RunError(
                f"{os.fsdecode(directory)} is not a data directory: it has no global/pg_control",
                "check the path; into an empty directory, clone or restore without --delta",
            )
        workdir.journal.lock()
        workdir.found_control = read_if_present(control_path)
        state = workdir.state = State(roots=roots_of(directory))
        state.mount_points = [os.path.join(directory, name) for name in os.listdir(directory)]
        state.origin = replace(_identity(workdir), is_refresh=True)
        _require_linked_folders(workdir)
    state.forget_files()
    state.delta = state.delta or DeltaBegun()
    state.origin = replace(state.origin, is_refresh=keeps_configuration and state.is_refresh)
    workdir.stale_pid = require_stopped(directory, state.roots, state.origin.major)


def settle_against_server(workdir: Workdir, server: Server, warn: Warn, *, is_forced: bool) -> None:
    cluster, state, where = server.cluster, workdir.state, os.fsdecode(workdir.path)
    _adopt(workdir, Origin(cluster.system_id, cluster.has_page_checksums, major=cluster.major), "the source")
    if workdir.found_control is None:
        return
    control, end = _control_of(workdir), _end_of_wal(workdir)
    if (lead := lead_over(server, end)) and not is_forced:
        raise RunError(
            f"{where} is ahead of the source: it {lead}",
            "check that the hosts are not swapped, and let a source that is a standby catch up; "
            "to give up what only this directory has, add --force (target.force)",
        )
    parting = find_parting(server, workdir.path, state.roots[WAL], end)
    if parting and (parting.is_certain or _was_primary(workdir, control)):
        point = f"{format_lsn(parting.point.lsn)} on timeline {parting.point.timeline}"
        finding = (
            f"has diverged from the source at {point}, and loses what it wrote from there to {format_lsn(end.lsn)}"
            if parting.is_certain
            else f"may have diverged from the source before {point}, which the source no longer has the WAL to show"
        )
        _set_wal_aside(workdir, b"diverged", finding, warn)
    elif has_unarchived(state.roots[WAL]):
        _set_wal_aside(workdir, b"unarchived", "has WAL that it has not archived", warn)


def settle_against_backup(workdir: Workdir, origin: Origin, locations: Iterable[str], warn: Warn) -> None:
    """`locations` are the local folders that the backups are read from."""
    state = workdir.state
    assert state.origin
    if not state.origin.system_id and state.origin.backups == origin.backups:
        # The journal of an earlier release's restore names only its backups.
        state.origin = origin
    _adopt(workdir, origin, "the backup")
    places = [os.path.realpath(path) + b"/" for path in state.roots.values()]
    for location in locations:
        if (os.fsencode(os.path.realpath(location)) + b"/").startswith(tuple(places)):
            raise RunError(
                f"{location}, of the backup, is a part of {os.fsdecode(workdir.path)}, which would be changed",
                "give the directory folders of its own for its tablespaces and WAL, and keep backups outside it",
            )
    if workdir.found_control is None:
        return
    control = _control_of(workdir)
    has_crashed = _was_primary(workdir, control) and not (control and control.state == SHUT_DOWN)
    if has_crashed or has_unarchived(state.roots[WAL]):
        _set_wal_aside(workdir, b"unarchived", "may have WAL that no archive has", warn)


def _identity(workdir: Workdir) -> Origin:
    """Which cluster the directory is of. If its pg_control is damaged, its WAL and PG_VERSION still tell."""
    where, control = os.fsdecode(workdir.path), _control_of(workdir)
    version = (read_if_present(os.path.join(workdir.path, b"PG_VERSION"), 0, 16) or b"").strip()
    major = int(version) if version.isdigit() else control.major if control else 0
    if control:
        return Origin(control.system_id, major=major)
    if major and (segment := last_segment(workdir.state.roots[WAL])):
        return Origin(segment.header.system_id, major=major)
    raise RunError(
        f"nothing shows which cluster {where} is of: its pg_control is damaged, or not of PostgreSQL 13 to 18",
        "check the path; otherwise clone or restore into an empty directory",
    )


def _require_linked_folders(workdir: Workdir) -> None:
    for root, path in workdir.state.roots.items():
        name = b"pg_wal" if root == WAL else b"pg_tblspc/%d" % root
        if os.path.islink(link := os.path.join(workdir.path, name)) and not is_directory(path):
            raise RunError(
                f"{os.fsdecode(link)} leads to {os.fsdecode(path)}, which is not there",
                "mount its disk; if the files are lost, make an empty folder there",
            )


def _adopt(workdir: Workdir, origin: Origin, what: str) -> None:
    own, where = workdir.state.origin, os.fsdecode(workdir.path)
    hint = "check the path and the source; --delta changes only a directory of the same cluster"
    assert own
    if own.major and origin.major and own.major != origin.major:
        raise RunError(f"{where} is of PostgreSQL {own.major}, but {what} of major version {origin.major}", hint)
    if own.system_id != origin.system_id:
        raise RunError(f"{where} has the system identifier {own.system_id}, but {what} has {origin.system_id}", hint)
    workdir.state.origin = replace(origin, is_refresh=own.is_refresh, major=origin.major or own.major)


def _control_of(workdir: Workdir) -> ControlFile | None:
    with suppress(FormatError):
        return parse_control(workdir.found_control or b"")
    return None


def _was_primary(workdir: Workdir, control: ControlFile | None) -> bool:
    """Whether it may have written WAL of its own. A copy that no server has started on has its source's state."""
    if exists(os.path.join(workdir.path, LABEL_PATH)) and workdir.stale_pid is None:
        return False
    return not control or control.state not in (SHUT_DOWN_IN_RECOVERY, IN_ARCHIVE_RECOVERY)


def _end_of_wal(workdir: Workdir) -> WalPoint:
    control, segment = _control_of(workdir), last_segment(workdir.state.roots[WAL])
    points = [control.redo, control.minimum_recovery] if control else []
    if segment:
        points.append(end_of(segment))
    return max(points, key=lambda point: (point.timeline, point.lsn))


def _set_wal_aside(workdir: Workdir, kind: bytes, finding: str, warn: Warn) -> None:
    workdir.state.delta = DeltaBegun(name := new_aside_name(kind))
    aside = os.fsdecode(os.path.join(workdir.state.roots[WAL], name))
    warn(f"{os.fsdecode(workdir.path)} {finding}; its WAL goes to {aside}", _REMOVE_HINT)
