"""The directory target with a journal: it outlives a failed run, and takes the next one."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import EXIT_DAMAGED, RunError
from bbpipe.pipeline.files import exists, is_directory, sync_path
from bbpipe.pipeline.messages import Facts, Notice, Posted, RunEnded
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.repository.names import UNFINISHED
from bbpipe.stages.facts import BackupStarted, ClusterInfo, Recorded, SlotOwned, SlotSettled, Tablespace
from bbpipe.stages.records import Roots
from bbpipe.stages.targets.finish.directory import DirectoryLayout
from bbpipe.stages.targets.finish.syncer import Syncer
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import Origin, Places, State
from bbpipe.stages.workdir.tree import discard, follow_move, is_own, sweep


@dataclass(kw_only=True)
class JournaledLayout(DirectoryLayout):
    journal: Journal
    state: State
    """As the planner has settled it. It has no roots yet if the directory is to be empty."""
    can_resume: bool
    """Otherwise the journal only lets the run after a kill clear up, and take over the replication slot."""
    is_continued: bool
    """There was a journal before this run."""
    standby_control: bytes | None = None
    """The pg_control of a standby that is about to be refreshed, as the planner saw it."""
    drop_slot: Callable[[str], None] | None = None

    def check(self, context: Context) -> None:
        if not (self.is_continued or self.standby_control):
            super().check(context)

    def make_roots(self, context: Context) -> Roots:
        self._begin_journal(context)
        roots = super().make_roots(context)
        self.journal.append([Places(roots.paths, self.made, list(roots.mount_points) * (not self.state.roots))])
        if self.standby_control:
            self._take_control_away(self.standby_control)
        if not self.state.roots:
            return roots
        self._clear_out(roots)
        return msgspec.structs.replace(roots, mount_points=tuple(filter(is_directory, self.state.mount_points)))

    def commit(self, roots: Roots, syncer: Syncer) -> None:
        super().commit(roots, syncer)
        self.journal.remove()
        syncer.sync([self.path])

    def explain_kept(self, roots: Roots, context: Context) -> None:
        if not self.state.is_refresh:
            self.journal.remove()
        super().explain_kept(roots, context)

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        if self.keep_failed and not self.can_resume and facts.latest(Recorded):
            self.journal.remove()
            super().undo(facts, tell)
        elif not self.journal.exists():
            # Either it was never made, or the copy is finished.
            if facts.latest(Recorded):
                facts.add(Posted.of(SlotSettled()))
            else:
                super().undo(facts, tell)
        elif self.standby_control and exists(os.path.join(self.path, CONTROL_PATH)) and not facts.latest(Roots):
            self.journal.remove()
        elif facts.latest(Recorded) or self.is_continued or self.standby_control or self._is_free():
            self._keep_or_discard(facts, tell)

    def _keep_or_discard(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        facts.add(Posted.of(SlotSettled()))
        self.published.remove_all({})
        state, ended, roots = self.journal.read(), facts.latest(RunEnded), facts.latest(Roots)
        follow_move(state, self.path)
        if ended and ended.exit_code == EXIT_DAMAGED:
            # The damage may be in a file that was journaled before the manifest came.
            state.forget_files()
            self.journal.write(state, self.give_away)
        if not (state.kept or self.state.is_refresh or self.keep_failed):
            try:
                # Someone else may have taken the name just before this run would have.
                if state.slot and self.drop_slot and facts.latest(SlotOwned) != SlotOwned(False):
                    self.drop_slot(state.slot)
            except RunError as error:
                tell(Notice("warning", error.message, error.hint))
            else:
                discard(self.journal, state)
                self.ledger.remove_all(roots.paths if roots else {})
                return
        tell(kept_notice(self.path, state))

    def wal_place(self) -> bytes:
        return self.state.roots.get(WAL) or super().wal_place()

    def place(self, space: Tablespace) -> bytes:
        """A tablespace stays where it is, even if the source has it elsewhere by now."""
        return self.state.roots.get(space.oid) or super().place(space)

    def is_ours(self, root: int) -> bool:
        return root in self.state.roots

    def _is_free(self) -> bool:
        """A journal that this run did not announce is still its own, unless another run holds the lock."""
        try:
            self.journal.lock()
        except RunError:
            return False
        return not self.journal.read().roots

    def _begin_journal(self, context: Context) -> None:
        state = self.state
        if state.origin and state.origin.backups:
            mode = context.wait(BackupStarted).directory_mode
        else:
            cluster = context.wait(ClusterInfo)
            mode = cluster.directory_mode
            state.origin = state.origin or Origin(cluster.system_id, cluster.has_page_checksums, major=cluster.major)
        self.make_directory(self.path, mode)
        self.journal.lock()
        self.check(context)
        self.journal.write(replace(state, made=[*state.made, *self.made]), self.give_away)
        context.post(Recorded())

    def _take_control_away(self, expected: bytes) -> None:
        """From here on no server can start on the directory."""
        path = os.path.join(self.path, CONTROL_PATH)
        os.rename(path, path + UNFINISHED)
        with open(path + UNFINISHED, "rb") as file:
            is_same = file.read() == expected
        if not is_same or exists(os.path.join(self.path, b"postmaster.pid")):
            os.rename(path + UNFINISHED, path)
            raise RunError("a server was started on the standby just now", "stop it, and run again")
        sync_path(os.path.dirname(path))

    def _clear_out(self, roots: Roots) -> None:
        """All that is not kept will come again, or is out of date. That goes for the WAL too."""
        state = self.state

        def goes(path: bytes, entry: os.DirEntry[bytes]) -> bool:
            if entry.is_symlink():
                oid = path.removeprefix(b"pg_tblspc/")
                return oid.isdigit() and int(oid) not in roots.paths
            if entry.is_dir():
                # A restore skips some tasks, and with them the directories that those would make.
                is_restore = bool(state.origin and state.origin.backups)
                return not is_restore and is_own(state, path) and entry.path not in mount_points
            space = path.split(b"/")[1] if path.startswith(b"pg_tblspc/") else b"0"
            is_gone = space.isdigit() and int(space) in state.roots and int(space) not in roots.paths
            return is_own(state, path) and (is_gone or path not in state.kept)

        mount_points = {os.path.realpath(path) for path in state.mount_points}
        sweep({**state.roots, **roots.paths}, goes)
        for oid in state.roots.keys() - roots.paths.keys():
            with suppress(OSError):
                os.rmdir(os.path.join(self.path, b"pg_tblspc/%d" % oid))


def kept_notice(path: bytes, state: State) -> Notice:
    where = os.fsdecode(path)
    size = format_bytes(state.kept_bytes)
    slot = f', and so is replication slot "{state.slot}", which holds WAL on the source' if state.slot else ""
    return Notice(
        "kept",
        f"{len(state.kept):,} finished files ({size}) are kept in {where}, which cannot be started yet{slot}",
        f"run the same command to continue, or `bbpipe discard {where}{' --dsn DSN' * bool(state.slot)}` to give up",
    )
