"""The directory target of a run that compares pages: it keeps what may be patched, and what is the user's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import Reused
from bbpipe.pgformats.archives import EDITABLE, MAIN, WAL, is_listed
from bbpipe.pgformats.manifest import ManifestFile
from bbpipe.pgformats.recovery import RECOVERY_SIGNAL
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import failing_to
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.stages.targets.finish.journaled import JournaledLayout
from bbpipe.stages.targets.finish.syncer import Syncer
from bbpipe.workdir.delta.own_wal import move_aside
from bbpipe.workdir.delta.present import Present
from bbpipe.workdir.delta.replaced import Replaced
from bbpipe.workdir.delta.stopped import PID_NAME
from bbpipe.workdir.journal_format import DeltaBegun, State
from bbpipe.workdir.tree import clear_out, gone_tablespaces, is_own, walk


@dataclass(kw_only=True)
class DeltaLayout(JournaledLayout):
    present: Present

    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        state, replaced = self.workdir.journal.read(), self._replaced(roots)
        with failing_to("set up", self.site.path):
            self._remove_unseen()
            if not state.has_own_configuration:
                replaced.put_back(state.others)
            elif not state.delta:
                # Whichever way a plain refresh takes, it leaves the user's files that the source lacks.
                replaced.give_back()
            self.directory.complete(roots, context, syncer)
            for folder in replaced.settle():
                context.notice(f"the directory's own files that were replaced are kept in {os.fsdecode(folder)}")
            self._list_in_manifest(_users_files(state))
        context.post(Reused(self.present.seen_files, 0))
        # After a crash, a page that was equal may be only in the cache, and so may a name.
        syncer.sync_trees(entry for _, entry in walk(roots.paths))

    def _clear(self, roots: Roots) -> None:
        workdir, state = self.workdir, self.workdir.state
        with failing_to("clear", self.site.path):
            if state.delta and state.delta.wal_aside:
                move_aside(roots.paths[WAL], state.delta.wal_aside, partial(self._make_folder, roots))
            for name in (PID_NAME, RECOVERY_SIGNAL) if state.delta and state.has_own_configuration else (PID_NAME,):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(self.site.path, name))
            self.present.drop_below(gone_tablespaces(state, roots.paths))
            clear_out(state, roots.paths, self.present, keeps_directories=False)
            self._replaced(roots).make_way(state, workdir.may_come)
        # A later run must neither move the source's WAL aside, nor look into a tablespace that is gone.
        cleared = replace(workdir.journal.read(), roots=roots.paths, delta=state.delta and DeltaBegun(), others=set())
        workdir.journal.write(cleared, self.site.give_away)

    def _replaced(self, roots: Roots) -> Replaced:
        return Replaced(roots.paths, partial(self._make_folder, roots))

    def _make_folder(self, roots: Roots, path: bytes) -> None:
        self.site.make_directory(path, roots.directory_mode)

    def _remove_unseen(self) -> None:
        """Remove the expected files that never came: the source dropped them after listing them, or had no list."""
        for location in map(self.present.location, self.present.unseen()):
            os.unlink(location)
            # A database's folder that the source has holds at least a PG_VERSION.
            if os.path.basename(folder := os.path.dirname(location)).isdigit():
                with suppress(OSError):
                    os.rmdir(folder)

    def _list_in_manifest(self, files: list[ManifestFile]) -> None:
        """Add the user's files to the manifest, since pg_verifybackup refuses a file that is not listed."""
        if files:
            self.site.rewrite_manifest(lambda file: file, files)


def _users_files(state: State) -> list[ManifestFile]:
    """The files that neither PostgreSQL nor the source has put there, with their sizes."""
    return [
        ManifestFile(path, size, "none", b"")
        for name, entry in walk(state.roots)
        if is_listed(name) and not (is_own(state, name) or name in EDITABLE or name.startswith(JOURNAL_NAME))
        for path, size in _sizes_behind(name, entry)
    ]


def _sizes_behind(path: bytes, entry: os.DirEntry[bytes]) -> Iterator[tuple[bytes, int]]:
    """The path and size of a file, or of each file behind a link, since pg_verifybackup follows links.

    What cannot be reached is left out. No server needs it, so it is no reason to fail.
    """
    with suppress(OSError):
        if entry.is_file():
            yield path, entry.stat().st_size
        elif entry.is_symlink() and entry.is_dir():
            for inner, each in walk({MAIN: entry.path}):
                if each.is_file():
                    yield path + b"/" + inner, each.stat().st_size
