"""The rules for what any run keeps of an earlier one. Where a file cannot be shown to be right, it is copied again."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.errors import RunError, UsageError, spell
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.workdir.journal_format import Dropped, Origin, State
from bbpipe.workdir.tree import follow_move, locate
from bbpipe.workdir.workdir import Sequel, Workdir

Say = Callable[[str], None]
"""Gives the user a notice."""


def take_over(
    workdir: Workdir, say: Say, *, refreshes: bool, is_delta: bool, slot: str | None, wal_path: bytes
) -> bool:
    """Give the workdir the state that an earlier run has left, and lock the directory. Return False if there is none.

    The other arguments are what this job asks for. It is refused if that contradicts the earlier run.
    """
    journal, where = workdir.journal, os.fsdecode(workdir.path)
    if not journal.exists():
        return False
    journal.lock()
    if exists(os.path.join(workdir.path, CONTROL_PATH)):
        # That run was killed before it had changed anything, or just after its commit.
        if refreshes or is_delta:
            return False
        raise RunError(f"{where} holds a finished copy", f"remove the leftover {os.fsdecode(journal.path)}")
    state = journal.read(lambda cause: say(f"no file is kept on trust: {cause}"))
    if state.delta and not is_delta:
        raise UsageError(f"{where} holds a delta that has not finished", "continue with --delta")
    if state.has_own_configuration and not (refreshes or is_delta):
        raise UsageError(f"{where} is a standby that is being refreshed", "continue with `bbpipe refresh`")
    if state.slot and state.slot != slot:
        hint = f"name it again with {spell('wal.slot')}"
        raise UsageError(f'the earlier run made replication slot "{state.slot}"', hint)
    follow_move(state, workdir.path)
    if not (refreshes or is_delta) and os.path.realpath(state.roots.get(WAL, wal_path)) != os.path.realpath(wal_path):
        hint = f"give the same {spell('wal.dir')}"
        raise UsageError(f"the earlier run put the WAL in {os.fsdecode(state.roots[WAL])}", hint)
    if state.kept and workdir.sequel is Sequel.START_OVER:
        say("starting over: this job cannot be resumed")
        state.forget_files()
    _drop(state, _changed_since(state, os.stat(journal.path).st_mtime_ns))
    workdir.state = state
    return True


def settle_restore(workdir: Workdir, origin: Origin, say: Say) -> None:
    """A restore keeps the finished files that the journal lists, provided that it is of the very same backups."""
    earlier = workdir.state.origin
    if earlier and earlier.backups != origin.backups:
        raise other_origin(workdir, "backup")
    workdir.state.origin = origin
    # Earlier releases went through a chain oldest first, and also listed files that lacked the newer backups' pages.
    _drop(workdir.state, (file.path for file in workdir.state.kept.values() if file.level < len(origin.backups) - 1))
    announce(workdir.state, say)


def settle_restart(workdir: Workdir, system_id: int) -> None:
    """Forget the kept files, for a source that cannot resume. Refuse what an earlier run took from another source."""
    origin = workdir.state.origin
    if origin and (origin.backups or origin.system_id != system_id):
        raise other_origin(workdir, "cluster")
    workdir.state.forget_files()


def other_origin(workdir: Workdir, what: str) -> RunError:
    where = os.fsdecode(workdir.path)
    return RunError(
        f"{where} holds an unfinished copy of another {what}",
        f"name the same source as before, or give that copy up with `bbpipe discard {where}`",
    )


def announce(state: State, say: Say) -> None:
    if kept := state.kept:
        say(f"going on from the {len(kept):,} files ({format_bytes(kept.size_bytes)}) that are already there")


def _drop(state: State, paths: Iterator[bytes]) -> None:
    for path in paths:
        state.apply(Dropped(path))
        state.tasks.clear()


def _changed_since(state: State, journaled_nanoseconds: int) -> Iterator[bytes]:
    """The kept files that are gone, have another size, or were written after the journal.

    A patch that was cut short cannot be told from damage.
    """
    for file, _ in state.kept.with_high_waters():
        with suppress(OSError, KeyError):
            status = os.lstat(locate(state.roots, file.path))
            if status.st_size == file.size and status.st_mtime_ns <= journaled_nanoseconds:
                continue
        yield file.path
