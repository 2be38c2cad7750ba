"""Decides which of the files in a target directory may be kept. Where that cannot be shown, it is copied again."""

import os
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.plan.base import Plan
from bbpipe.plan.settle import is_single_tar
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import Dropped, State
from bbpipe.stages.workdir.tree import follow_move, locate


def can_resume(plan: Plan) -> bool:
    source, target = plan.job.source, plan.job.target
    if target.refresh:
        return True
    is_stream = any(map(is_single_tar, source.path))
    is_whole = source.type == "replication" and not source.incremental_from
    is_checked = source.type == "backup" and not (source.salvage or is_stream)
    return target.resume and plan.job.io.sync != "off" and (is_whole or is_checked)


def earlier_state(plan: Plan, journal: Journal) -> State | None:
    """What an earlier run has left, if it left a journal. The directory is locked from here on."""
    if not journal.exists():
        return None
    journal.lock()
    where, target = plan.job.target.path, plan.job.target
    if exists(os.path.join(journal.directory, CONTROL_PATH)):
        # That run was killed before it had changed anything, or just after its commit.
        if target.refresh:
            return None
        raise RunError(f"{where} holds a finished copy", f"remove the leftover {os.fsdecode(journal.path)}")
    state = journal.read(lambda cause: plan.notice(f"starting over: {cause}"))
    if state.is_refresh and not target.refresh:
        raise UsageError(f"{where} is a standby that is being refreshed", "continue with `bbpipe refresh`")
    if state.slot and state.slot != plan.job.wal.slot:
        raise UsageError(f'the earlier run made replication slot "{state.slot}"', "name it again in wal.slot")
    follow_move(state, journal.directory)
    wal_path = os.fsencode(plan.job.wal.dir or os.path.join(where, "pg_wal"))
    if not target.refresh and state.roots.get(WAL, wal_path) != wal_path:
        raise UsageError(f"the earlier run put the WAL in {os.fsdecode(state.roots[WAL])}", "give the same wal.dir")
    if state.kept and not can_resume(plan):
        plan.notice("starting over: this job cannot be resumed")
        state.forget_files()
    for path in list(_changed_since(state)):
        state.apply(Dropped(path))
        state.tasks.clear()
    return state


def _changed_since(state: State) -> Iterator[bytes]:
    """In a chain, a patch that was cut short can change a size too. That cannot be told from damage."""
    for path, file in state.kept.items():
        with suppress(OSError, KeyError):
            if os.lstat(locate(state.roots, path)).st_size == file.size:
                continue
        yield path


def require_origin(plan: Plan, state: State, is_same: bool, what: str) -> None:
    if state.origin and not is_same:
        where = plan.job.target.path
        raise RunError(
            f"{where} holds an unfinished copy of another {what}",
            f"name the same source as before, or give that copy up with `bbpipe discard {where}`",
        )


def announce(plan: Plan, state: State) -> None:
    if state.kept:
        size = format_bytes(state.kept_bytes)
        plan.notice(f"going on from the {len(state.kept):,} files ({size}) that are already there")
