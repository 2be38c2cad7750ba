"""Where a recovery leaves one timeline for the next.

A server asks for the segment of a fork under the new timeline's name. If that is absent, it takes the old timeline's,
and replays all of it, even what the old primary wrote after the fork. From there it can never follow the new timeline.
"""

import os
import time
from contextlib import suppress
from io import BufferedRandom
from itertools import count, takewhile
from typing import NamedTuple

from bbpipe.archiving.hook.ahead import deliver, new_file, size_of
from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.pgformats.wal import NO_END, History, done_marker, history_name, parse_segment_name, segment_name
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.files import sync_path
from bbpipe.repository.stores.base import ClosedError, RemoteStore
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.names import timeline_of
from bbpipe.repository.wal.pg_wal import own_history, walk_file

LOOK_SECONDS = 1.0
"""How often a standby that is catching up looks for a new timeline in a remote store."""
_TIMELINE_OFFSET = 4
"""Where a page's header has the timeline on which the page was begun."""


class Fork(NamedTuple):
    timeline: int
    """The timeline that the caller follows."""
    offset: int
    """Where in the segment its history leaves the segment's timeline."""
    is_followed: bool
    """Whether the caller is known to have that timeline as its target already."""
    is_reached: bool
    """Whether the caller's own copy of the segment ends just there, or there is nothing before the fork."""


class Forks:
    def __init__(self, archive: WalArchive, directory: CallersDirectory) -> None:
        self._archive = archive
        self._directory = directory
        self._asked = ""
        self._first_timeline = 0
        """The timeline under which the caller first asked for the segment that it wants now."""
        self._next_look: dict[int, float] = {}
        """When to look again for each history that the archive has lacked."""

    def note_asked(self, name: str) -> None:
        """A server asks for one segment under each timeline that may have it, from the newest down."""
        if not (name[8:] == self._asked[8:] and name < self._asked):
            self._first_timeline = timeline_of(name)
        self._asked = name

    def fork_in(self, name: str, segment_bytes: int, folder: str) -> Fork | None:
        """The fork in that segment which the caller follows, or will follow as soon as it looks for a new timeline."""
        start = parse_segment_name(name, segment_bytes)
        is_certain = self._first_timeline > start.timeline
        history = self.history(self._first_timeline, folder) if is_certain else self._aim(start.timeline, folder)
        offset = (history.ends.get(start.timeline, NO_END) if history else NO_END) - start.lsn
        if not (history and 0 <= offset < segment_bytes):
            return None
        own_bytes = self._own_bytes(name, folder)
        if own_bytes > offset and not is_certain:
            # A standby that has streamed past a fork stays on its timeline, whatever it is set to follow.
            return None
        return Fork(history.timeline, offset, is_certain, offset in (0, own_bytes))

    def hide_if_stray(self, timeline: int, folder: str) -> bool:
        """Keep a timeline from a streaming standby that is starting, if that has passed its fork and all later ones.

        A running standby ignores such a timeline, but one that starts takes the highest for its target, and fails.
        """
        directory = self._directory
        if not (directory.is_standby and directory.is_starting() and (control := directory.control())):
            return False
        if timeline <= control.redo_timeline or directory.target_timeline():
            return False
        if not (all(directory.settings("primary_conninfo")) and self._exists(timeline, folder)):
            return False
        passed = [control.redo, *([control.minimum_recovery] if control.minimum_recovery_lsn else [])]
        later = list(takewhile(lambda each: self._exists(each, folder), count(timeline)))
        for history in (self.history(each, folder) for each in later):
            if not history or all(map(history.holds, passed)):
                return False
        # The server keeps each history that it has fetched, and would fall back on that copy.
        if own := own_history(folder, timeline):
            if own != self._archive.history(timeline):
                return False
            os.unlink(os.path.join(folder, history_name(timeline)))
        return True

    def add_under_earlier_names(self, name: str, file: BufferedRandom, folder: str) -> None:
        """If a timeline begins in this segment, give pg_wal the part before the fork under the old timeline's name too.

        At the fork, a hot standby reads each prepared transaction's record again, and looks for it under that name.
        """
        start, first_timeline = parse_segment_name(name, size_of(file)), os.pread(file.fileno(), 4, _TIMELINE_OFFSET)
        if int.from_bytes(first_timeline, "little") == start.timeline:
            return
        history = self.history(start.timeline, folder)
        for timeline, end_lsn in history.ends.items() if history else ():
            earlier, offset = segment_name(timeline, start.lsn, size_of(file)), end_lsn - start.lsn
            if 0 < offset < size_of(file) and self._own_bytes(earlier, folder) < offset:
                with new_file(folder, os.pread(file.fileno(), offset, 0)) as part:
                    part.truncate(size_of(file))
                    # The archive has those records already, so the server is not to offer them.
                    with suppress(FileNotFoundError), open(os.path.join(folder, done_marker(earlier)), "ab"):
                        pass
                    deliver(part, os.path.join(folder, earlier))
                    sync_path(os.fsencode(os.path.join(folder, earlier)))

    def _own_bytes(self, name: str, folder: str) -> int:
        """Where the next record would start in the caller's copy of a segment."""
        own = walk_file(folder, name, self._archive.system_id)
        return own.wal_bytes + -own.wal_bytes % 8 if own else 0

    def history(self, timeline: int, folder: str) -> History | None:
        with suppress(ClosedError, DamageError):
            return own_history(folder, timeline) or self._archive.history(timeline)
        return None

    def _aim(self, timeline: int, folder: str) -> History | None:
        """The history of the later timeline that the caller's settings lead to, if there is one."""
        newest = timeline
        while self._exists(newest + 1, folder):
            newest += 1
        if newest == timeline:
            return None
        aim = self._directory.target_timeline() or newest
        return self.history(aim, folder) if aim > timeline else None

    def _exists(self, timeline: int, folder: str) -> bool:
        if os.path.exists(os.path.join(folder, history_name(timeline))):
            return True
        # Only a standby looks for new timelines as it goes.
        if not self._directory.is_standby or time.monotonic() < self._next_look.get(timeline, 0):
            return False
        name = history_name(timeline)
        with suppress(ClosedError):
            if name in self._archive.items_in(name):
                return True
        if isinstance(self._archive.store, RemoteStore):
            self._next_look[timeline] = time.monotonic() + LOOK_SECONDS
        return False


def cut_at(file: BufferedRandom, offset: int) -> None:
    """Put zeros in the place of all from `offset` on, which recovery takes for the end of the WAL."""
    size = size_of(file)
    file.truncate(offset)
    file.truncate(size)
    # The server may go on to stream into this file, and must not meet a full disk there.
    with suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, size)
