"""The rules for which directories a delta takes. Nothing here changes one."""

import os
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import (
    IN_ARCHIVE_RECOVERY,
    SHUT_DOWN,
    SHUT_DOWN_IN_RECOVERY,
    ControlFile,
    parse_control,
)
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.versions import KNOWN_RANGE
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import exists, is_directory, lies_in, read_if_present
from bbpipe.workdir.delta.own_wal import has_unarchived, last_segments
from bbpipe.workdir.delta.stopped import require_stopped
from bbpipe.workdir.journal_format import DeltaBegun, Origin
from bbpipe.workdir.tree import link_of
from bbpipe.workdir.workdir import Workdir


def take_for_delta(workdir: Workdir, *, keeps_configuration: bool) -> None:
    """Give the workdir the state of a stopped data directory, unless it has that of an earlier run, and lock it."""
    if not workdir.state.origin:
        workdir.take_data_directory("check the path; into an empty directory, clone or restore without --delta")
        workdir.state.origin = replace(_identity(workdir), has_own_configuration=True)
    state = workdir.state
    assert state.origin
    _require_own_folders(workdir)
    state.forget_files()
    state.delta = state.delta or DeltaBegun()
    state.origin = replace(state.origin, has_own_configuration=keeps_configuration and state.has_own_configuration)
    workdir.stale_pid = require_stopped(workdir.path, state.roots, state.origin.major)


def settle_against_backup(workdir: Workdir, origin: Origin, locations: Iterable[str]) -> None:
    """Refuse a directory that does not fit the backup.

    `locations` are the local folders that the backups are read from.
    """
    state = workdir.state
    assert state.origin
    if not state.origin.system_id and state.origin.backups == origin.backups:
        # The journal of an earlier release's restore names only its backups.
        state.origin = origin
    adopt(workdir, origin, "the backup")
    for location in locations:
        if any(lies_in(os.path.realpath(location), os.path.realpath(root)) for root in state.roots.values()):
            raise RunError(
                f"{location}, of the backup, is a part of {os.fsdecode(workdir.path)}, which would be changed",
                "give the directory folders of its own for its tablespaces and WAL, and keep backups outside it",
            )


def may_have_unarchived(workdir: Workdir) -> bool:
    control = control_of(workdir)
    has_crashed = _was_primary(workdir) and not (control and control.state == SHUT_DOWN)
    return has_crashed or has_unarchived(workdir.state.roots[WAL])


def _identity(workdir: Workdir) -> Origin:
    """Which cluster the directory is of. If its pg_control is damaged, its WAL and PG_VERSION still tell."""
    where, control = os.fsdecode(workdir.path), control_of(workdir)
    version = (read_if_present(os.path.join(workdir.path, b"PG_VERSION"), 0, 16) or b"").strip()
    if control:
        return Origin(control.system_id, major=int(version) if version.isdigit() else control.major)
    major = int(version) if version.isdigit() else 0
    if major and (segments := last_segments(workdir.state.roots[WAL])):
        return Origin(segments[-1].header.system_id, major=major)
    raise RunError(
        f"nothing shows which cluster {where} is of: its pg_control is damaged, or not of {KNOWN_RANGE}",
        "check the path; otherwise clone or restore into an empty directory",
    )


def _require_own_folders(workdir: Workdir) -> None:
    """Refuse a wrong link or mount, which would have the run write elsewhere. Only WAL shows which cluster it is of."""
    state = workdir.state
    assert state.origin
    segments = last_segments(state.roots[WAL]) if state.roots and state.origin.system_id else []
    if any(segment.header.system_id != state.origin.system_id for segment in segments):
        raise RunError(
            f"{os.fsdecode(state.roots[WAL])} holds the WAL of another cluster than {os.fsdecode(workdir.path)}",
            "check the link pg_wal, and what is mounted there",
        )
    for root, path in state.roots.items():
        if os.path.islink(link := link_of(workdir.path, root)) and not is_directory(path):
            raise RunError(
                f"{os.fsdecode(link)} leads to {os.fsdecode(path)}, which is not there",
                "mount its disk; if the files are lost, make an empty folder there",
            )


def adopt(workdir: Workdir, origin: Origin, what: str) -> None:
    """Make `origin` that of the directory, unless it is another cluster. `what` names the source in messages."""
    own, where = workdir.state.origin, os.fsdecode(workdir.path)
    hint = "check the path and the source; --delta changes only a directory of the same cluster"
    assert own
    if own.major and origin.major and own.major != origin.major:
        raise RunError(f"{where} is of PostgreSQL {own.major}, but {what} of major version {origin.major}", hint)
    if own.system_id != origin.system_id:
        raise RunError(f"{where} has the system identifier {own.system_id}, but {what} has {origin.system_id}", hint)
    workdir.state.origin = replace(
        origin, has_own_configuration=own.has_own_configuration, major=origin.major or own.major
    )


def control_of(workdir: Workdir) -> ControlFile | None:
    with suppress(FormatError):
        return parse_control(workdir.found_control or b"")
    return None


def _was_primary(workdir: Workdir) -> bool:
    """Whether the directory may have WAL of its own making.

    pg_control is no guide for a copy that no server has started on, since it still has the source's state.
    """
    if exists(os.path.join(workdir.path, LABEL_PATH)) and workdir.stale_pid is None:
        return False
    control = control_of(workdir)
    return not control or control.state not in (SHUT_DOWN_IN_RECOVERY, IN_ARCHIVE_RECOVERY)
