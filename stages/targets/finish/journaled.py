"""The directory target with a journal: it outlives a failed run, and takes the next one."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import BackupStarted, ClusterInfo, SlotIntent, TenureTaken
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import EXIT_DAMAGED, RunError, TransientError, spell
from bbpipe.pipeline.files import is_directory, read_if_present, sync_path
from bbpipe.pipeline.messages import Facts, Notice, RunEnded
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.repository.names import UNFINISHED
from bbpipe.stages.targets.finish.directory import DirectoryLayout
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.site import Site, absent_directories
from bbpipe.stages.targets.finish.syncer import Syncer
from bbpipe.workdir.delta.stopped import PID_NAME
from bbpipe.workdir.journal_format import Origin, Places, State
from bbpipe.workdir.tree import clear_out
from bbpipe.workdir.workdir import Approach, Ending, Workdir, remove_unfinished_copy


@dataclass(kw_only=True)
class JournaledLayout(Layout):
    """Wraps the directory's own layout. The journal is written before anything else, and removed after the commit."""

    directory: DirectoryLayout
    workdir: Workdir
    expects_slot: bool
    """The job names a replication slot, so a `SlotIntent` will come."""

    @property
    def site(self) -> Site:
        return self.directory.site

    def check(self, context: Context) -> None:
        if self.workdir.approach is Approach.FRESH:
            self.directory.check(context)

    def foresee(self, context: Context) -> None:
        self.directory.foresee(context)

    def make_roots(self, context: Context) -> Roots:
        workdir, state = self.workdir, self.workdir.state
        self._begin_journal(context)
        roots = self.directory.choose_roots(context)
        # The journal hears of a directory before it is made. After a kill, it would otherwise pass for the user's.
        if absent := [each for root in roots.paths.values() for each in absent_directories(root)]:
            workdir.journal.append([Places({}, absent, [])])
        self.directory.make_directories(roots)
        # In a directory that is not fresh, the folders that are there already are an earlier run's.
        mount_points = [] if state.roots else [path for path in roots.mount_points if path not in state.made]
        workdir.journal.append([Places(roots.paths, self.site.made, mount_points)])
        if workdir.found_control is not None:
            self._take_control_away()
        if not state.roots:
            return roots
        self._clear(roots)
        return msgspec.structs.replace(roots, mount_points=tuple(filter(is_directory, state.mount_points)))

    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        self.directory.complete(roots, context, syncer)

    def commit(self, context: Context, syncer: Syncer) -> None:
        self.directory.commit(context, syncer)
        self.workdir.journal.remove()
        syncer.sync([self.site.path])

    def leave_unfinished(self, context: Context) -> None:
        if not self.workdir.state.is_users:
            self.workdir.journal.remove()
        self.directory.leave_unfinished(context)

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        if facts.posted(RunEnded).keeps_files:
            return
        journal = self.workdir.journal
        match ending := self.workdir.ending(facts):
            case Ending.NOT_TAKEN if not journal.exists():
                self.directory.undo(facts, tell)
            case Ending.JOURNAL_GOES:
                journal.remove()
                self.directory.undo(facts, tell)
            case Ending.UNCHANGED:
                journal.remove()
            case Ending.KEPT | Ending.DISCARDED:
                self.site.unpublish()
                state = self.workdir.state_after(facts)
                if facts.posted(RunEnded).exit_code == EXIT_DAMAGED:
                    journal.write(state, self.site.give_away)
                if ending is Ending.KEPT:
                    tell(kept_notice(self.site.path, state))
                else:
                    remove_unfinished_copy(journal, state)
                    self.site.remove_made(facts)

    def _clear(self, roots: Roots) -> None:
        state = self.workdir.state
        # A restore skips some tasks, and with them the directories that those would make.
        clear_out(state, roots.paths, state.kept, keeps_directories=bool(state.origin and state.origin.backups))

    def _begin_journal(self, context: Context) -> None:
        journal, state = self.workdir.journal, self.workdir.state
        if state.origin and state.origin.backups:
            mode = context.wait(BackupStarted).directory_mode
        else:
            cluster = context.wait(ClusterInfo)
            mode = cluster.directory_mode
            state.origin = state.origin or Origin(cluster.system_id, cluster.has_page_checksums, major=cluster.major)
            if state.origin.system_id != cluster.system_id:
                hint = "name just one server"
                raise TransientError(f"{spell('source.dsn')} has just begun to lead to another cluster", hint)
        if self.expects_slot and (slot := context.wait(SlotIntent).slot):
            state.slot = slot.name
        self.site.make_directory(self.site.path, mode)
        journal.lock()
        self.check(context)
        journal.write(replace(state, made=[*state.made, *self.site.made]), self.site.give_away)
        context.post(TenureTaken())

    def _take_control_away(self) -> None:
        """From here on no server can start on the directory."""
        path = os.path.join(self.site.path, CONTROL_PATH)
        os.rename(path, path + UNFINISHED)
        found = read_if_present(path + UNFINISHED), read_if_present(os.path.join(self.site.path, PID_NAME))
        if found != (self.workdir.found_control, self.workdir.stale_pid):
            os.rename(path + UNFINISHED, path)
            raise RunError("a server was started on the directory just now", "stop it, and run again")
        sync_path(os.path.dirname(path))


def kept_notice(path: bytes, state: State) -> Notice:
    where = os.fsdecode(path)
    files = f"{len(state.kept):,} finished files ({format_bytes(state.kept.size_bytes)})" if state.kept else "the files"
    text = f"{files} are kept in {where}, which cannot be started yet"
    command = f"bbpipe discard {where}"
    if state.slot:
        text += f', and so is replication slot "{state.slot}", which holds WAL on the source'
        command += " --dsn DSN"
    return Notice("kept", text, f"run the same command to continue, or `{command}` to give up")
