"""Shows from the archive's notes that recovery from a backup reaches a point, or says how far it does get."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import NO_END, segment_start
from bbpipe.pgformats.wal.events import MICROSECONDS, Commit, format_moment
from bbpipe.pgformats.wal.walk import Commits, Outline, Walk
from bbpipe.pipeline.errors import BbpipeError, Choice, DamageError, IdentityError
from bbpipe.repository.encryption.unencrypted import unencrypted
from bbpipe.repository.findings import Blocked, Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.expired import LIST_HINT, expired_target_finding, only_parent_finding
from bbpipe.repository.recovery.fitness import Unfit, alone, lacks_wal
from bbpipe.repository.recovery.goal import LATEST, OWN_END, Point
from bbpipe.repository.recovery.passed import Passed
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.trail import Trail

_SEGMENTS_AFTER_STOP, _CLOCK_SLACK_MICROSECONDS = 20, 2 * MICROSECONDS
"""So many segments after the stop are searched for a commit whose clock is that far before the goal."""
_READ_AHEAD_SEGMENTS = 16
_PUSH_HINT = "if a server still has that WAL, `bbpipe-wal push` it, and run this again"


@dataclass
class Reach:
    """Where recovery will stop."""

    stop: Point
    """What the server is to be told. It is an LSN where the goal as it was asked would take the server elsewhere."""
    lsn: int
    commit_microseconds: int | None
    """The time of the last commit that is replayed, if the archive shows it."""
    timeline: int
    """That of the last segment which recovery needs. It is the one to pin, since it becomes the new one's parent."""
    findings: list[Finding] = field(default_factory=list)
    is_short: bool = False
    """Whether the archive goes on beyond this, though its end was asked for."""


class Way:
    """The WAL from one backup on."""

    def __init__(self, trail: Trail, backup: KnownBackup) -> None:
        assert backup.start
        self.trail = trail
        self.backup = backup
        self.passed = Passed(backup.start.lsn)
        self.last_lsn = backup.reached_lsn
        """The start of the last record that has been seen, or else the backup's end."""
        self._start_lsn, self._end_lsn = backup.start.lsn, backup.reached_lsn
        self._first_lsn = trail.reach_back(self._start_lsn, self._end_lsn)
        self._last: Outline | None = None
        self._commits: Commits | None = None
        self._trouble: BbpipeError | None = None
        self._has_skipped = False

    @property
    def has_all_of_backup(self) -> bool:
        """Whether the archive has all the WAL of the backup's own time."""
        return self._first_lsn <= self._start_lsn and not self._has_skipped

    @property
    def joins_backup(self) -> bool:
        """Whether the archive takes over where the backup's own WAL, if it has any, ends."""
        if self._first_lsn == self._end_lsn:
            return self.backup.end is None and self.trail.stored_at(self._end_lsn) is not None
        return self.has_all_of_backup or not lacks_wal(self.backup)

    @property
    def end_lsn(self) -> int:
        """How far the backup and the WAL that has been seen lead."""
        return min(max(self._end_lsn, self._last.end_lsn if self._last else 0), self.passed.minimal_lsn)

    def require_own_time(self) -> None:
        """Show that the archive alone takes the backup to its end."""
        if not (self.has_all_of_backup and any(outline.end_lsn >= self._end_lsn for outline in self._onward())):
            raise self._lacks_own_time()

    def to_lsn(self, point: Point, lsn: int) -> Reach:
        """The server needs a whole record that starts at `lsn` or later."""
        if not self.joins_backup:
            raise self._falls_short(point)
        first_point, earlier_microseconds = None, None
        for outline in self._onward():
            named = (each for each in outline.restore_points if each.name == os.fsencode(point.name))
            first_point = first_point or next((each for each in named if each.lsn >= self._start_lsn), None)
            if outline.last_lsn is not None and outline.last_lsn >= lsn:
                replayed = [
                    commit.microseconds
                    for commit in self.trail.commits_in(outline)
                    if commit.lsn < lsn or (commit.lsn == lsn and point.is_inclusive)
                ]
                self.passed.require_full_wal(point, lsn)
                self.passed.require_database_kept(point)
                reach = Reach(point, lsn, replayed[-1] if replayed else earlier_microseconds, outline.timeline)
                # The server would stop at the first point of that name, and one may lie in the backup's own WAL.
                if point.kind == "name" and not (first_point and first_point.lsn == lsn and self.has_all_of_backup):
                    reach.stop = Point("lsn", lsn)
                return reach
            earlier_microseconds = self._commit_microseconds
        raise self._falls_short(point)

    def to_time(self, point: Point, *, pauses: bool) -> Reach | None:
        """The server stops before the first commit that is too late. None if the backup may hold such a one."""
        if not self.joins_backup:
            raise self._falls_short(point)
        outlines, last_microseconds, last_lsn = self._onward(), None, 0
        for outline in outlines:
            if outline.commits and point.is_passed_at(outline.commits.latest_microseconds):
                break
            last_microseconds = self._commit_microseconds
            last_lsn = outline.commits.last_lsn if outline.commits else last_lsn
        else:
            # A backup's start is stored in whole seconds, so the commit to stop at may lie just before it.
            if (earlier := self._commit_before()) is not None and point.is_passed_at(earlier):
                return None
            raise self._falls_short(point)
        commits = self.trail.commits_in(outline)
        position = next((number for number, each in enumerate(commits) if point.is_passed_at(each.microseconds)), None)
        if position is None:
            # It crosses over from a segment that has been removed.
            return None
        if position:
            last_microseconds, last_lsn = commits[position - 1].microseconds, commits[position - 1].lsn
        elif last_microseconds is None:
            last_microseconds = self._commit_before()
        holds_later = not self._ended_by(point) if last_microseconds is None else point.is_passed_at(last_microseconds)
        if holds_later or commits[position].lsn < self._end_lsn:
            return None
        reach = Reach(point, commits[position].lsn, last_microseconds, outline.timeline)
        with suppress(IdentityError, *UNREADABLE):
            following = list(islice(outlines, _SEGMENTS_AFTER_STOP))
            reach.findings += self._clock_set_back(point, commits[position:], following)
        # The server would replay all up to the first later commit. Neither of these waits for one, nor does the lock
        # of a DROP TABLE, which would keep a paused server from reading that table.
        if pauses or self.passed.drops_database_after(last_lsn) or last_lsn < self.passed.minimal_lsn < reach.lsn:
            reach.lsn = max(last_lsn, self._end_lsn)
            reach.stop = Point("lsn", reach.lsn, is_inclusive=reach.lsn == last_lsn)
        self.passed.require_full_wal(point, reach.lsn)
        return reach

    def to_end(self) -> Reach | None:
        """None if the archive does not take over from the backup, which has its own WAL."""
        if not (self.joins_backup or lacks_wal(self.backup)):
            return None
        for outline in self._onward():
            if (lsn := self.passed.minimal_lsn) < NO_END:
                stop = Point("lsn", lsn, is_inclusive=False)
                reach = Reach(stop, lsn, self.trail.last_commit_before(lsn), outline.timeline)
                message, hint = f"wal_level was minimal from {format_lsn(lsn)}", "only a later backup can have the rest"
                return _cut_short(reach, Finding(Code.WAL_GAP, message, hint))
        if not self._last or self._last.end_lsn < self._end_lsn:
            if lacks_wal(self.backup):
                raise self._lacks_own_time()
            return None
        reach = Reach(LATEST, self.last_lsn, self._commit_microseconds, self.trail.history.timeline)
        if obstacle := self._obstacle():
            # Without a target, the server would go on to the obstacle, and fail there.
            return _cut_short(replace(reach, stop=Point("lsn", reach.lsn), timeline=self._last.timeline), obstacle)
        return reach

    def obstacle_at_backup(self) -> Finding | None:
        """For a backup from which the archive does not take over: why not, unless the archive just ends before."""
        if self._trouble:
            return unreadable_wal(self._trouble)
        name = self.trail.name_at(self._end_lsn - 1)
        if not (self.trail.index.is_cut_off or any(self.trail.newest_first(self._end_lsn))):
            return None
        message = f"the archive lacks {name}, in which {self.backup.location} ends, and goes on after that"
        return self._gap(message, name)

    def has_commit_from(self, lsn: int) -> bool:
        """Whether the WAL that has been seen has a commit there or later."""
        return self._commits is not None and self._commits.last_lsn >= lsn

    def has_trouble_after(self, lsn: int) -> bool:
        """Whether a server that reads ahead from there would meet a segment that it cannot have."""
        try:
            ahead = islice(self.trail.forward(lsn), _READ_AHEAD_SEGMENTS)
            return any(each.is_locked or each.is_refused for each in ahead)
        except (IdentityError, *UNREADABLE):
            return True

    def _onward(self) -> Iterator[Outline]:
        """The outlines that recovery passes. One that cannot be read ends them, unless the backup has that WAL."""
        if not self.joins_backup:
            raise self._lacks_own_time()
        lsn, segment_bytes = self._first_lsn, self.trail.segment_bytes
        while True:
            try:
                for outline in self.trail.forward(lsn):
                    self._pass(outline)
                    lsn = outline.end_lsn
                    yield outline
                return
            except UNREADABLE as error:
                lsn = segment_start(lsn, segment_bytes) + segment_bytes
                if lsn >= self._end_lsn or not self.backup.has_wal:
                    self._trouble = error
                    return
                self._has_skipped = True

    def _pass(self, outline: Outline) -> None:
        self._last, self.last_lsn = outline, outline.last_lsn or self.last_lsn
        self.passed.add(outline)
        self._commits = outline.commits or self._commits

    @property
    def _commit_microseconds(self) -> int | None:
        return self._commits.latest_microseconds if self._commits else None

    def _commit_before(self) -> int | None:
        """The time of the last commit before the first segment that recovery reads."""
        return self.trail.last_commit_before(segment_start(self._first_lsn, self.trail.segment_bytes))

    def _ended_by(self, point: Point) -> bool:
        """With no commit to go by, the backup's clock must show it. Its start is stored in whole seconds."""
        backup = self.backup
        return (backup.started_seconds + 1 if self.has_all_of_backup else backup.ended_seconds) <= point.seconds

    def _clock_set_back(self, point: Point, later: list[Commit], following: Sequence[Outline]) -> list[Finding]:
        """`later` are the commits of the stop's segment that are left out."""
        limit = point.number - _CLOCK_SLACK_MICROSECONDS
        with_earlier = [each for each in following if each.commits and each.commits.earliest_microseconds < limit]
        commits = [*later, *(self.trail.commits_in(with_earlier[-1]) if with_earlier else ())]
        if all(each.microseconds >= limit for each in commits):
            return []
        last = next(each for each in reversed(commits) if not point.is_passed_at(each.microseconds))
        message = (
            f"the server's clock was set back, so it showed {point} twice: a commit of "
            f"{format_moment(later[0].microseconds)} is followed by one of {format_moment(last.microseconds)}"
        )
        choice = Choice("go on to the later of those two commits", {"target.lsn": format_lsn(last.lsn)})
        return [Finding(Code.CLOCK_SET_BACK, message, None, "stop at the first time", choices=[choice])]

    def _obstacle(self) -> Finding | None:
        """What keeps recovery from going on after the last segment, unless the archive just ends there."""
        if self._trouble:
            return unreadable_wal(self._trouble)
        assert self._last
        trail, lsn = self.trail, segment_start(self._last.end_lsn, self.trail.segment_bytes)
        name = trail.name_at(lsn)
        if self._last.is_complete and trail.stored_at(lsn):
            message = f"{name} does not go on from the segment before it"
        # Without the first segment of its timeline, a server would go on in the ancestor's WAL, past the fork.
        elif self._last.timeline != trail.history.timeline or trail.index.goes_on_after(name):
            message = f"the archive lacks {'' if self._last.is_complete else 'the rest of '}{name}"
        elif trail.index.is_cut_off:
            message = f"the size of the segments was changed after {self._last.name}"
        else:
            return None
        return self._gap(message, name)

    def _gap(self, message: str, segment: str) -> Finding:
        hint = _PUSH_HINT
        if self.trail.index.alone.is_alone(self.backup):
            hint = f"`bbpipe expire` has given up the WAL after {self.backup.location}; {LIST_HINT}"
        return Finding(Code.WAL_GAP, message, hint, facts={"segment": segment}, choices=self._way_round())

    def _ends_by_expiry(self) -> bool:
        """Whether the WAL has run out because `expire` has given it up, though the backup itself can be restored."""
        backup = self.backup
        if self._trouble or not self.trail.index.alone.is_alone(backup):
            return False
        if lacks_wal(backup) and not self.has_all_of_backup:
            return False
        # A server that was restored from the backup may have archived a timeline of its own since.
        return not (self._last and backup.end and self._last.timeline > backup.end.timeline)

    def _way_round(self) -> list[Choice]:
        """Where a timeline's first segment is missing, its parent's has the same WAL up to the fork."""
        if self._last and not self._last.is_complete:
            return []
        index, history, lsn = self.trail.index, self.trail.history, self._last.end_lsn if self._last else self._end_lsn
        timeline = history.timeline_at(lsn - 1)
        if timeline == history.timeline or not Trail(index, index.history(timeline)).stored_at(lsn):
            return []
        outcome = f"follow timeline {timeline}, which has the same WAL up to {format_lsn(history.ends[timeline])}"
        return [Choice(outcome, {"target.timeline": str(timeline)})] if lsn < history.ends[timeline] else []

    def _has_withheld_commits(self) -> bool:
        """Whether the archive goes on with commits in an unfinished segment, which a standby is not given."""
        assert self._last
        whole = Trail(self.trail.index, self.trail.history)
        outline = whole.outline_at(self._last.end_lsn) if self._last.is_complete else None
        return bool(outline and outline.commits and not outline.is_complete)

    def _falls_short(self, point: Point) -> Blocked:
        if self._ends_by_expiry():
            return Blocked(expired_target_finding(point, self.backup))
        if not self._last or self._last.end_lsn < self._end_lsn:
            return self._lacks_own_time()
        last = f"the last commit is of {format_moment(self._commit_microseconds)}" if self._commit_microseconds else ""
        reached = f"from {self.backup.location}, the WAL reaches {format_lsn(self._last.end_lsn)}{last and '; '}{last}"
        if obstacle := self._obstacle():
            message = f"{point} cannot be reached, since {obstacle.message}: {reached}"
            stop = {"target.lsn": format_lsn(self.last_lsn), "target.timeline": str(self._last.timeline)}
            choices = [Choice("stop there", {**stop, "source.path": self.backup.location}), *obstacle.choices]
            return Blocked(replace(obstacle, message=message, choices=choices))
        if self._has_withheld_commits():
            message = f"{point} cannot be reached: the last commits are in an unfinished segment"
            return Blocked(Finding(Code.UNREACHABLE, message, "a standby is not given that; leave out --standby"))
        what = "no commit after" if point.kind == "time" else "no record at or after"
        return Blocked(
            Finding(
                Code.UNREACHABLE,
                f"the archive has {what} {point}, so a server could not stop there: {reached}",
                "if the server still runs and has committed since, run SELECT pg_switch_wal() there, and restore again",
                choices=[Choice("recover all that is archived", {"target.latest": "true"})],
            )
        )

    def _lacks_own_time(self) -> Blocked:
        if self.trail.index.alone.is_only_parent(self.backup) and lacks_wal(self.backup):
            return Unfit(only_parent_finding(self.backup))
        location, name = self.backup.location, self.trail.name_at(self._first_lsn - 1)
        if self._last:
            name = self.trail.name_at(self._last.end_lsn)
        cause = self._trouble.message if self._trouble else f"the archive lacks {name}"
        message, facts = f"{cause}, which recovery from {location} needs", {"segment": name}
        if lacks_wal(self.backup):
            return Unfit(Finding(Code.DAMAGED_BACKUP, message, _PUSH_HINT, facts=facts))
        code = unreadable_wal(self._trouble).code if self._trouble else Code.WAL_GAP
        return Blocked(Finding(code, message, _PUSH_HINT, facts=facts, choices=[alone(self.backup)]))


def unreadable_wal(error: BbpipeError) -> Finding:
    return Finding(Code.WAL_DAMAGED if isinstance(error, DamageError) else Code.WAL_GAP, error.message, error.hint)


def _cut_short(reach: Reach, obstacle: Finding) -> Reach:
    commit = f", after the commit of {format_moment(reach.commit_microseconds)}" if reach.commit_microseconds else ""
    finding = replace(
        obstacle,
        message=f"{obstacle.message}, so recovery cannot reach the end of the archive",
        if_accepted=f"stop at {format_lsn(reach.lsn)}{commit}, and lose all later ones",
        facts={**obstacle.facts, "lsn": format_lsn(reach.lsn)},
    )
    return replace(reach, findings=[finding], is_short=True)


def plain_wal(way: Way, reach: Reach) -> Iterator[Finding]:
    """The finding for the plain segment at which a recovery with an identity would stop.

    A plain backup is refused for itself, so nothing is said of the WAL after it.
    """
    backup = way.backup
    for outline, last_lsn in way.passed.plain if not backup.stored.has_plain_data else ():
        if reach.stop == OWN_END and outline.lsn >= backup.reached_lsn:
            return
        if reach.stop not in (LATEST, OWN_END) and last_lsn >= reach.lsn:
            return
        if _has_own_copy(backup, outline):
            continue
        finding = unencrypted(way.trail.index.archive.location_of(outline.name))
        if last_lsn >= backup.reached_lsn:
            outcome = f"stop before it, at {format_lsn(last_lsn)}, and lose all later commits"
            finding = finding.with_choice(Choice(outcome, {"target.lsn": format_lsn(last_lsn)}))
        yield finding
        return


def _has_own_copy(backup: KnownBackup, outline: Outline) -> bool:
    """Whether the backup has all of the segment, so that the server reads that in the place of the archive's."""
    if not backup.has_wal or outline.lsn >= backup.reached_lsn:
        return False
    if outline.lsn + outline.segment_bytes < backup.reached_lsn:
        return True
    with suppress(FormatError):
        if content := backup.stored.read_wal_segment(outline.name, 0, outline.segment_bytes):
            own = Walk(outline.name, memoryview(content))
            return own.is_complete or (not outline.is_complete and own.records >= outline.records)
    return False
