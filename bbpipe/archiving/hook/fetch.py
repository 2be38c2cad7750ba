"""bbpipe-wal fetch: gives recovery a file. It says "absent" only where the WAL really ends."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BufferedRandom

from bbpipe.archiving.hook.ahead import ReaderAhead, deliver, new_file, size_of
from bbpipe.archiving.hook.call import Call
from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.archiving.hook.forks import Forks, cut_at
from bbpipe.archiving.hook.standby import Standby, UnservedError
from bbpipe.config import Job
from bbpipe.pgformats.wal import history_name, parse_segment_name
from bbpipe.pgformats.wal.walk import Walk
from bbpipe.pipeline.errors import BbpipeError, DamageError, IdentityError, RunError, os_failure
from bbpipe.repository.findings import Code
from bbpipe.repository.holding import RecoveryHold, end_recovery
from bbpipe.repository.stores.base import ClosedError
from bbpipe.repository.wal.archive import StoredSegment, WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import HISTORY, SEGMENT, timeline_of
from bbpipe.repository.wal.pg_wal import own_history, walk_file

GAP_PAUSES_SECONDS = (0.2, 0.8, 2.0)
"""Segments are pushed side by side, so a gap at the archive's end may be about to close."""
HOLD_THREAD = "hold"
_STAND_IN = b"# This timeline exists, but its history cannot be read from the archive.\n"


class Fetcher:
    def __init__(self, archive: WalArchive, job: Job, directory: CallersDirectory) -> None:
        self._archive = archive
        self._directory = directory
        self._reader = ReaderAhead(archive, job.archive.parallel)
        self._forks = Forks(archive, directory)
        self._control = directory.control()
        self._segment_bytes = self._control.wal_segment_bytes if self._control else None
        self._hold = RecoveryHold(archive.place, archive.system_id, directory.path)
        self._holder = ThreadPoolExecutor(1, HOLD_THREAD)
        self._needed_from = self._control.redo if self._control else None
        self._has_served = False
        self._caught_up_postmaster: bytes | None = None
        """The standby's postmaster, if the last segment that it asked for lay beyond the archive's end."""
        self.works_ahead = True

    def fetch(self, name: str, path: str, call: Call, standby: Standby | None) -> bool:
        """Put the file at `path`, or return False if the archive has none to give, or pg_wal has as much."""
        folder, is_recovery = os.path.dirname(path), self._directory.is_recovery_asking(path)
        try:
            if HISTORY.fullmatch(name):
                if is_recovery and self._forks.hide_if_stray(timeline_of(name), folder):
                    call.say("warning", f"{name} is left out, since this standby has passed that timeline's fork")
                    return False
                file = self._history(name, folder, is_recovery=is_recovery)
            elif not SEGMENT.fullmatch(name):
                file = self._reader.if_stored(name, folder)
                if not file:
                    self._index()
            elif is_recovery:
                file = self._segment_to_replay(name, folder, call, standby)
            else:
                file = self._segment(name, folder, standby)
            if file:
                if standby and not self._has_served:
                    # Once promoted, it will archive here, and must then miss the volume if that is away.
                    self._archive.place.remember_volume()
                self._has_served = True
                with file:
                    # By now, another recovery may be using that path.
                    if not call.is_abandoned:
                        deliver(file, path)
        except OSError as error:
            raise os_failure("write", path, error) from None
        return file is not None

    def close(self) -> None:
        self._reader.close()
        # A standby that has caught up and then asks for nothing is streaming, and needs no hold.
        if self._caught_up_postmaster and self._caught_up_postmaster == self._directory.postmaster():
            self._holder.submit(end_recovery, self._archive.place, self._directory.path)
        else:
            self._holder.submit(self._hold.close)
        self._holder.shutdown(wait=False)

    def _index(self) -> Index:
        """List the archive anew. A mistyped place, or a volume that is not mounted, must not pass for the WAL's end."""
        index = Index(self._archive, self._segment_bytes)
        if not index.folder_names:
            raise RunError(
                f"{self._archive.place.location} holds no WAL of this cluster ({self._archive.system_id})",
                "check the place in restore_command, and that its volume is mounted",
            )
        return index

    def _history(self, name: str, folder: str, *, is_recovery: bool) -> BufferedRandom | None:
        timeline = timeline_of(name)
        # A server that has just been promoted asks for a history that it has, or that of the first timeline, which has
        # none. It must not wait for the store.
        if not is_recovery and self._directory.postmaster() and (timeline == 1 or own_history(folder, timeline)):
            return None
        try:
            if file := self._reader.if_stored(name, folder):
                return file
            if timeline == 1 or timeline not in self._index().timelines:
                return None
            raise UnservedError(
                Code.WAL_GAP,
                f"the archive has WAL of timeline {timeline}, but not {name}, so recovery cannot follow it",
                "push that file from its server, or set recovery_target_timeline to an earlier timeline",
            )
        except BbpipeError as error:
            if own_history(folder, timeline):
                return None
            if not isinstance(error, UnservedError | ClosedError | DamageError | IdentityError):
                raise
            if self._can_do_without(timeline):
                return None
            if not is_recovery:
                raise
            # A server needs the content only of the history that it follows. It asks for the earlier ones to keep
            # them, and for the later ones to learn which numbers are taken.
            pinned, folders = self._directory.target_timeline(), self._index().folder_names
            if timeline < (pinned or _newest_history_in(folder)):
                return None
            is_taken = name in folders or isinstance(error, UnservedError)
            if is_taken and (timeline > pinned if pinned else history_name(timeline + 1) in folders):
                return new_file(folder, _STAND_IN)
            raise

    def _can_do_without(self, timeline: int) -> bool:
        """Whether a server is on that timeline already. It asks again when promoted, with its signal file gone."""
        return bool(self._directory.postmaster() and self._control and timeline <= self._control.redo_timeline)

    def _segment_to_replay(self, name: str, folder: str, call: Call, standby: Standby | None) -> BufferedRandom | None:
        self._forks.note_asked(name)
        self._caught_up_postmaster = None
        file = self._unless_own_will_do(name, folder, standby)
        if file and self._segment_bytes not in (None, size_of(file)):
            # pg_resetwal has changed the size, and has given that name to other WAL.
            file.close()
            file = None
        if file:
            self._needed_from = parse_segment_name(name, size_of(file))
            file = self._up_to_fork(name, file, folder, call, standby)
        if file:
            self._forks.add_under_earlier_names(name, file, folder)
        elif standby:
            self._caught_up_postmaster = self._directory.postmaster()
        if self._needed_from:
            self._holder.submit(self._hold.advance, self._needed_from)
        return file

    def _up_to_fork(
        self, name: str, file: BufferedRandom, folder: str, call: Call, standby: Standby | None
    ) -> BufferedRandom | None:
        if not (fork := self._forks.fork_in(name, size_of(file), folder)):
            return file
        if standby and standby.is_promoting and not fork.is_followed and fork.timeline in self._index().timelines:
            raise UnservedError(
                Code.WAL_GAP,
                f"the archive goes on with timeline {fork.timeline}, which this standby has not yet begun to follow",
                "start it again, and promote it once it has caught up",
            )
        if fork.is_reached:
            file.close()
            return None
        cut_at(file, fork.offset)
        call.say("notice", f"{name} is given only up to where timeline {fork.timeline} branches off")
        return file

    def _segment(self, name: str, folder: str, standby: Standby | None) -> BufferedRandom | None:
        read = self._reader.segment if self.works_ahead else self._reader.if_stored
        return read(name, folder) or self._missing_segment(name, folder, standby)

    def _unless_own_will_do(self, name: str, folder: str, standby: Standby | None) -> BufferedRandom | None:
        """On "absent", recovery reads the copy in its own pg_wal. So trouble is none if that has as much."""
        try:
            return self._segment(name, folder, standby)
        except BbpipeError as error:
            own = walk_file(folder, name, self._archive.system_id)
            if own and own.is_complete:
                return None
            is_of_object = isinstance(error, ClosedError | DamageError | IdentityError)
            if not (is_of_object and (states := self._archive.states_of(name))):
                raise
            if not self._has_more(states[-1], own):
                return None
            raise UnservedError(Code.WAL_DAMAGED, error.message, error.hint) from None

    def _missing_segment(self, name: str, folder: str, standby: Standby | None) -> BufferedRandom | None:
        """Decide between "absent", the unfinished segment, and an error for a gap."""
        has_target = self._directory.has_recovery_target()

        def will_ask_again() -> bool:
            return standby is not None and not standby.is_promoting

        pauses = [] if will_ask_again() else list(GAP_PAUSES_SECONDS)
        while True:
            index = self._index()
            is_gap = bool(index.segment_bytes) and index.goes_on_after(name)
            self._segment_bytes = index.segment_bytes or None
            stored = index.find(name)
            if stored and stored.length is None:
                return self._reader.unpack(name, folder)
            own = walk_file(folder, name, self._archive.system_id) if is_gap or stored else None
            if own and own.is_complete:
                return None
            if not is_gap or (has_target and not (standby and standby.is_promoting)):
                break
            if not pauses:
                raise UnservedError(
                    Code.WAL_GAP,
                    f"{self._archive.place.location} lacks {name}, but has later WAL, so ending here would lose that",
                    "push that segment from a server that has it",
                )
            time.sleep(pauses.pop(0))
        if standby:
            if not (stored and self._has_more(stored, own)):
                return None
            # The service may be ahead of the standby that a failover picks, and what is replayed cannot be undone.
            is_withheld = will_ask_again() and not has_target
            standby.note_unfinished(name, is_served=not is_withheld)
            if is_withheld:
                return None

        def unless_own_is_longer(stored_name: str) -> BufferedRandom | None:
            if own and stored_name != name and own.records > self._archive.outline(stored_name).records:
                return None
            return self._reader.unpack(stored_name, folder)

        return self._archive.from_fullest(name, unless_own_is_longer)

    def _has_more(self, stored: StoredSegment, own: Walk | None) -> bool:
        """Whether an object has, or may have, records that the caller's unfinished copy lacks."""
        if not own:
            return True
        if stored.length is not None and stored.length <= own.wal_bytes:
            return False
        with suppress(BbpipeError):
            return stored.length is None or self._archive.outline(stored.name).records > own.records
        return True


def _newest_history_in(folder: str) -> int:
    return max((timeline_of(name) for name in os.listdir(folder) if HISTORY.fullmatch(name)), default=1)
