"""Sets one look at a server beside the end of its archive, and finds what is waiting, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from bbpipe.config import Job
from bbpipe.operations.status.server import ServerView, SlotState
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import history_name, parse_segment_name, segment_name, segment_start
from bbpipe.repository.findings import Code
from bbpipe.repository.wal.names import SEGMENT
from bbpipe.repository.wal.taken import OTHER_WAL_HINT

USUAL_SLOT = "bbpipe_archive"
"""The replication slot in configs/bbpipe-archive.service."""
_RETRY_SECONDS = 90
"""The server runs a failing archive_command again each minute, so a failure older than this is over."""
_SELDOM_SECONDS = 60
"""A service that stores the unfinished segment less often than this is judged only by the finished ones."""
_COMMAND_HINT = "the server's log has what archive_command said; if it says nothing, the command hangs or is too slow"
_SERVICE_HINT = "look at the log of `bbpipe archive`"
_SETUP_HINT = "set archive_mode and archive_command, or start `bbpipe archive`"


@dataclass(frozen=True, kw_only=True)
class ArchiveEnd:
    """Where a place's WAL ends, along the server's history."""

    location: str
    lsn: int | None
    """None if it has no WAL of that history."""
    has_timeline: bool
    is_unfinished: bool
    """Whether it ends inside a segment, as the service leaves it."""
    is_fresh: bool
    """Whether WAL has arrived just now."""
    last_xid: int | None
    is_past_primary: bool = False
    """Whether it has WAL that the primary has not written."""


@dataclass(frozen=True)
class Delay:
    """Something that is harmless for a moment, and trouble if it lasts."""

    subject: str
    """It tells whether a later look has found the same delay."""
    code: Code
    message: str
    hint: str
    seconds: float | None
    """How long it is known to have lasted. None if it will not pass by itself."""
    needs_watching: bool = False
    """Whether it may have lasted much longer, so that only waiting can tell."""


class Situation:
    """`end` is None for a place without an archive. It must be from after the look at the server.

    Only the WAL before `due_lsn` counts, so that a busy server is seen to catch up with an earlier look.
    """

    def __init__(self, server: ServerView, end: ArchiveEnd | None, job: Job, due_lsn: int) -> None:
        self.server = server
        self.end = end
        self._job = job
        self._due_lsn = min(due_lsn, server.lsn)
        self._finished_lsn = segment_start(self._due_lsn, server.segment_bytes)

    @cached_property
    def delays(self) -> list[Delay]:
        delays = list(self._of_command()) if self.is_command_judged else []
        delays += self._of_service() if self.is_service_judged else self._of_left_slot()
        return [*delays, *self._of_place()]

    @property
    def is_command_judged(self) -> bool:
        """Beside a place without WAL, another tool's archive_command is that tool's business."""
        return self.server.has_archiver and (self.end is not None or "bbpipe-wal" in self.server.command)

    @property
    def is_service_judged(self) -> bool:
        """Whether the service is known to be in use, or nothing else is there to feed the archive."""
        server, end = self.server, self.end
        if server.is_standby:
            return bool(self.slot and self.slot.is_active)
        if self._job.status.slot or self.slot:
            return True
        if not end or server.runs_command:
            return False
        # A standby with archive_mode = always may be doing it all.
        return end.is_unfinished or not (server.activity and server.activity.replicas) or self._has_fed_place

    @cached_property
    def slot(self) -> SlotState | None:
        """The service's replication slot: the one that is named, the usual one, or an idle one at the archive's end."""
        server, end, slots = self.server, self.end, self.server.slots or {}
        if name := self._job.status.slot:
            return slots.get(name)
        if not end or USUAL_SLOT in slots:
            return slots.get(USUAL_SLOT)
        activity = server.activity
        if server.runs_command or not activity or activity.services or (activity.replicas and not end.is_unfinished):
            return None
        return next((each for each in slots.values() if each.lsn == end.lsn and not each.is_active), None)

    @property
    def waiting_segments(self) -> int:
        """The finished segments that the place lacks, or that archive_command has yet to take."""
        ready = self.server.ready_ages if self.is_command_judged else None
        lacking = self._segments_from(self.end.lsn) if self.end and self.end.lsn is not None else 0
        return max(lacking, len(list(filter(SEGMENT.fullmatch, ready or ()))))

    @property
    def explains_silence(self) -> bool:
        """Whether it is no fault that no WAL arrives, so long as none is delayed."""
        server, activity, end = self.server, self.server.activity, self.end
        if not end or (server.is_standby and not (activity and activity.is_receiving)):
            return False
        if self.is_service_judged or (server.switches_when_quiet and not server.is_standby):
            return True
        # Even an idle server writes a few records after each switch, but no transaction ends in them.
        return server.lsn <= (end.lsn or 0) or (activity is not None and activity.last_xid == end.last_xid)

    def _of_command(self) -> Iterator[Delay]:
        server, activity = self.server, self.server.activity
        if not server.command:
            text = "archive_command is empty, so the server keeps all its WAL"
            yield self._unset("command", text, "set archive_command, or turn archive_mode off")
        elif server.ready_ages:
            name, age = max(server.ready_ages.items(), key=lambda pair: pair[1])
            text = self._failure or f"archive_command has not taken {name}"
            yield Delay("command", Code.ARCHIVER_STUCK, text, _COMMAND_HINT, self._since_start(age))
        elif activity and server.ready_ages is None:
            taken_lsn = self._taken_lsn if not server.is_standby else None
            if taken_lsn is not None and taken_lsn < self._finished_lsn:
                text = self._failure or f"archive_command has not taken {self._name_at(taken_lsn)}"
                is_fresh = (activity.archived_age or 0) < self._job.status.max_wait_seconds / 2
                yield self._of_wal("command", text, _COMMAND_HINT, taken_lsn, is_fresh=is_fresh)
            elif self._failure:
                yield Delay("command", Code.ARCHIVER_STUCK, self._failure, _COMMAND_HINT, 0, needs_watching=True)

    def _of_service(self) -> Iterator[Delay]:
        server, activity, slot, end = self.server, self.server.activity, self.slot, self.end
        if slot and slot.is_lost:
            text = f'the archive service\'s replication slot "{slot.name}" has lost its WAL'
            hint = "start `bbpipe archive`, take a new backup, and check max_slot_wal_keep_size"
            yield Delay("service", Code.ARCHIVER_DOWN, text, hint, None)
            return
        if slot and slot.is_active is False:
            text = f'the archive service is not connected to its replication slot "{slot.name}"'
            hint = "start `bbpipe archive`, or look at its log; if it is retired, drop that replication slot"
            age = slot.inactive_age
            was_just_up = end is not None and end.is_fresh and not server.runs_command
            needs_watching = age is None and not was_just_up
            yield Delay("service", Code.ARCHIVER_DOWN, text, hint, self._since_start(age or 0), needs_watching)
        elif (name := self._job.status.slot) and not slot and server.slots is not None:
            text = f'the server has no replication slot "{name}"'
            yield Delay("service", Code.ARCHIVER_DOWN, text, "start `bbpipe archive`, or correct --slot", 0, True)
        elif not (slot or server.has_archiver) and activity and not activity.services:
            text = "archive_mode is off, and no archive service is connected"
            if self._has_fed_place or not server.slots:
                yield self._unset("service", text, _SETUP_HINT)
            elif not activity.replicas:
                yield Delay("service", Code.ARCHIVER_DOWN, text, _SETUP_HINT, 0, needs_watching=True)
        stored_lsn = slot.lsn if slot else end.lsn if end and not server.runs_command else None
        due_lsn = self._due_lsn if self._job.archive.partial_seconds <= _SELDOM_SECONDS else self._finished_lsn
        if stored_lsn is not None and stored_lsn < due_lsn:
            text = f"no archive service has stored the WAL from {format_lsn(stored_lsn)} on"
            hint = _SERVICE_HINT if slot or (activity and activity.services) else _SETUP_HINT
            is_fresh = end is not None and end.is_fresh
            yield self._of_wal("stream", text, hint, stored_lsn, is_fresh=is_fresh, is_streamed=True)

    def _of_left_slot(self) -> Iterator[Delay]:
        """A primary that has become a standby keeps the service's replication slot."""
        if (slot := self.slot) and slot.lsn is not None and slot.lsn < self._finished_lsn:
            text = f'the idle replication slot "{slot.name}" makes this standby keep its WAL'
            hint = "name this host too in the connection string of `bbpipe archive`, or drop that replication slot"
            yield self._of_wal("slot", text, hint, slot.lsn, is_fresh=False)

    def _of_empty_place(self) -> Iterator[Delay]:
        hint = "check the place that the archiver names; if it is meant to be another, give --no-server"
        if self.is_command_judged and self._taken_lsn:
            text = f"archive_command has taken {self._name_at(self._taken_lsn - 1)}, but this place has no WAL"
            yield Delay("place", Code.ARCHIVER_STUCK, text, hint, None)
        elif self.slot:
            text = f'the server has the replication slot "{self.slot.name}", but this place has no WAL'
            yield Delay("place", Code.ARCHIVER_STUCK, text, hint, 0, needs_watching=True)

    def _of_place(self) -> Iterator[Delay]:
        server, end = self.server, self.end
        if not end:
            yield from self._of_empty_place()
            return
        hint = _COMMAND_HINT if server.runs_command else _SETUP_HINT
        if server.is_standby and not server.runs_command:
            hint = "this server is a standby; look at the primary's archiving"
        if end.is_past_primary:
            text = f"{end.location} has WAL up to {format_lsn(end.lsn or 0)}, which this primary has not written"
            yield Delay("place", Code.ARCHIVER_STUCK, text, OTHER_WAL_HINT, None)
        elif not end.has_timeline:
            text = f"the server is on timeline {server.timeline}, of which {end.location} has nothing"
            age = self._promoted_age
            yield Delay("timeline", Code.ARCHIVER_STUCK, text, hint, self._since_start(age or 0), age is None)
        elif end.lsn is not None and end.lsn < self._finished_lsn:
            text = f"{end.location} lacks {self._name_at(end.lsn)}, which the server has finished"
            if server.runs_command and (self._taken_lsn or 0) > end.lsn:
                text = f"archive_command has taken {self._name_at(end.lsn)}, but {end.location} does not have it"
                hint = "check that archive_command runs bbpipe-wal, and names this place"
            yield self._of_wal("place", text, hint, end.lsn, is_fresh=end.is_fresh)

    def _of_wal(
        self, subject: str, message: str, hint: str, lsn: int, *, is_fresh: bool, is_streamed: bool = False
    ) -> Delay:
        """The delay of the WAL at `lsn`, which began when its segment was finished or, if it `is_streamed`, at once.

        An archiver that has just stored something, and has no backlog, cannot have been stuck for long.
        """
        server, activity = self.server, self.server.activity
        start_lsn = segment_start(lsn, server.segment_bytes)
        ages = [age for each, age in self._segment_ages.items() if start_lsn <= each < server.lsn]
        needed_lsn = lsn + 1 if is_streamed else start_lsn + server.segment_bytes
        if activity and not server.is_standby and activity.redo_lsn >= needed_lsn:
            ages.append(activity.checkpoint_age)
        if activity and activity.archived_age and (self._taken_lsn or 0) > lsn:
            ages.append(activity.archived_age)
        is_exact = not is_streamed and self._segment_ages.get(start_lsn, -1) >= 0
        is_moving = is_fresh and self._segments_from(lsn) <= 1
        seconds = self._since_start(max(ages, default=0))
        return Delay(subject, Code.ARCHIVER_STUCK, message, hint, seconds, not (is_exact or is_moving))

    def _unset(self, subject: str, message: str, hint: str) -> Delay:
        """A setting that has been wrong at least since the server last read its configuration."""
        activity = self.server.activity
        is_known = activity is not None and (self.server.timeline == 1 or self.server.wal_ages is not None)
        seconds = self._since_start(activity.configured_age) if activity and is_known else 0
        return Delay(subject, Code.ARCHIVER_DOWN, message, hint, seconds, not is_known)

    def _since_start(self, seconds: float) -> float:
        """No archiver is to blame for the time before its server was started or promoted."""
        started_age = self.server.activity.started_age if self.server.activity else None
        return max(0, min(each for each in (seconds, started_age, self._promoted_age) if each is not None))

    @property
    def _promoted_age(self) -> float | None:
        return (self.server.wal_ages or {}).get(history_name(self.server.timeline or 0))

    @cached_property
    def _segment_ages(self) -> dict[int, float]:
        """By each segment's start. Of two timelines' files there, the one that was written last counts."""
        by_age = sorted((self.server.wal_ages or {}).items(), key=lambda pair: -pair[1])
        size = self.server.segment_bytes
        return {parse_segment_name(name, size).lsn: age for name, age in by_age if SEGMENT.fullmatch(name)}

    @cached_property
    def _taken_lsn(self) -> int | None:
        """The end of the last segment that archive_command took, if the statistics have one of this timeline."""
        server = self.server
        name = server.activity.last_archived if server.activity else None
        if not (name and SEGMENT.fullmatch(name)):
            return None
        start = parse_segment_name(name, server.segment_bytes)
        return start.lsn + server.segment_bytes if server.timeline in (None, start.timeline) else None

    @property
    def _has_fed_place(self) -> bool:
        """Whether the archive ends just where this server's archive_command left off."""
        return self.end is not None and self._taken_lsn is not None and self._taken_lsn == self.end.lsn

    @property
    def _failure(self) -> str | None:
        activity = self.server.activity
        if not activity or activity.failed_age is None:
            return None
        is_current = activity.failed_age < min(_RETRY_SECONDS, activity.archived_age or _RETRY_SECONDS)
        return f"archive_command fails for {activity.last_failed}" if is_current else None

    def _segments_from(self, lsn: int) -> int:
        return max(0, self._finished_lsn // self.server.segment_bytes - lsn // self.server.segment_bytes)

    def _name_at(self, lsn: int) -> str:
        timeline, size = self.server.timeline, self.server.segment_bytes
        return segment_name(timeline, lsn, size) if timeline else f"the segment at {format_lsn(lsn - lsn % size)}"
