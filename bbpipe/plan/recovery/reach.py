"""Shows from the archive's notes that recovery from a backup reaches a goal, or says how far it does get."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import NO_END, segment_start
from bbpipe.pgformats.wal_events import MICROSECONDS, format_moment
from bbpipe.pgformats.wal_walk import Outline
from bbpipe.pipeline.errors import DamageError, IdentityError, Problem, RunError
from bbpipe.plan.recovery.goal import Goal
from bbpipe.plan.recovery.passed import Passed
from bbpipe.repository.member import Member
from bbpipe.repository.wal.ownership import is_of_other_server
from bbpipe.repository.wal.trail import Trail

_SEGMENTS_AFTER_STOP, _CLOCK_SLACK_MICROSECONDS = 20, 2 * MICROSECONDS
"""So many segments after the stop are searched for a commit whose clock is that far before the goal."""
_READ_AHEAD_SEGMENTS = 16


@dataclass
class Reach:
    """Where recovery will stop."""

    goal: Goal
    """What the server is to be told. It is an LSN where the goal as it was asked would take the server elsewhere."""
    lsn: int
    commit_microseconds: int | None
    """The time of the last commit that is replayed, if the archive shows it."""
    timeline: int
    """That of the last segment which recovery needs. It is the one to pin, since it becomes the new one's parent."""
    warnings: list[Problem] = field(default_factory=list)
    is_short: bool = False
    """Whether the archive goes on beyond this, though its end was asked for. The server then needs a target to stop."""


def locate(trail: Trail, goal: Goal, lowest_lsn: int) -> int | None:
    """The LSN of the last restore point of that name, or of the last commit of that transaction, on the trail."""
    if goal.kind == "name":
        for outline in reversed(list(trail.marked())):
            if outline.end_lsn > lowest_lsn:
                trail.index.archive.require_key(outline)
            if lsns := [point.lsn for point in outline.restore_points if point.name == os.fsencode(goal.name)]:
                return max(lsns)
        return None
    for outline in trail.outlines(trail.newest_first(lowest_lsn)):
        may_have_it = outline.commits and outline.commits.lowest_xid <= goal.number <= outline.commits.highest_xid
        if may_have_it and (lsns := [commit.lsn for commit in trail.commits_in(outline) if commit.xid == goal.number]):
            return lsns[-1]
    return None


class Way:
    """The WAL from one backup on."""

    def __init__(self, trail: Trail, member: Member) -> None:
        assert member.start and member.end
        self.trail = trail
        self.member = member
        self._start, self._end_lsn = member.start, member.end.lsn
        self._first_lsn = trail.reach_back(self._start.lsn, self._end_lsn)
        self._last: Outline | None = None
        self._commit_microseconds: int | None = None
        self.passed = Passed(self._start.lsn)

    @property
    def has_all_of_backup(self) -> bool:
        """Whether the archive has all the WAL of the backup's own time."""
        return self._first_lsn <= self._start.lsn

    @property
    def joins_backup(self) -> bool:
        """Whether the archive takes over where the backup's own WAL, if it has any, ends."""
        return self.has_all_of_backup or (self.member.has_wal and self._first_lsn < self._end_lsn)

    def require_same_server(self) -> None:
        if is_of_other_server(self.trail, self.member):
            raise RunError(
                f"the archive's WAL at {format_lsn(self._end_lsn)} is another server's than {self.member.location}",
                "two servers have written that timeline; name a backup of the one whose WAL was archived, "
                "or restore this one without a target",
            )

    def require_own_time(self) -> None:
        """Show that the archive alone takes the backup to its end."""
        if not (self.has_all_of_backup and any(outline.end_lsn >= self._end_lsn for outline in self._onward())):
            raise self._lacks_own_time()

    def to_lsn(self, goal: Goal, lsn: int) -> Reach:
        """The server needs a whole record that starts at `lsn` or later."""
        first_point, earlier_microseconds = None, None
        for outline in self._onward():
            named = (each for each in outline.restore_points if each.name == os.fsencode(goal.name))
            first_point = first_point or next((each for each in named if each.lsn >= self._start.lsn), None)
            if outline.last_lsn is not None and outline.last_lsn >= lsn:
                replayed = [
                    commit.microseconds
                    for commit in self.trail.commits_in(outline)
                    if commit.lsn < lsn or (commit.lsn == lsn and goal.is_inclusive)
                ]
                self.passed.require_full_wal(goal, lsn)
                reach = Reach(goal, lsn, replayed[-1] if replayed else earlier_microseconds, outline.timeline)
                # The server would stop at the first point of that name, and one may lie in the backup's own WAL.
                if goal.kind == "name" and not (first_point and first_point.lsn == lsn and self.has_all_of_backup):
                    reach.goal = Goal("lsn", lsn)
                return reach
            earlier_microseconds = self._commit_microseconds
        raise self._falls_short(goal)

    def to_time(self, goal: Goal) -> Reach | None:
        """The server stops before the first commit that is too late. None if the backup may hold such a one."""
        outlines, last_microseconds, last_lsn = self._onward(), None, 0
        for outline in outlines:
            if outline.commits and goal.is_passed_at(outline.commits.latest_microseconds):
                break
            last_microseconds = self._commit_microseconds
            last_lsn = outline.commits.last_lsn if outline.commits else last_lsn
        else:
            # A backup's start is stored in whole seconds, so the commit to stop at may lie just before it.
            if (earlier := self._commit_before()) is not None and goal.is_passed_at(earlier):
                return None
            raise self._falls_short(goal)
        commits = self.trail.commits_in(outline)
        position = next((number for number, each in enumerate(commits) if goal.is_passed_at(each.microseconds)), None)
        if position is None:
            # It crosses over from a segment that has been removed.
            return None
        if position:
            last_microseconds, last_lsn = commits[position - 1].microseconds, commits[position - 1].lsn
        elif last_microseconds is None:
            last_microseconds = self._commit_before()
        holds_later = not self._ended_by(goal) if last_microseconds is None else goal.is_passed_at(last_microseconds)
        if holds_later or commits[position].lsn < self._end_lsn:
            return None
        reach = Reach(goal, commits[position].lsn, last_microseconds, outline.timeline)
        later = [each.microseconds for each in commits[position:]]
        following = islice(_until_trouble(outlines), _SEGMENTS_AFTER_STOP)
        later += [each.commits.earliest_microseconds for each in following if each.commits]
        if min(later) < goal.number - _CLOCK_SLACK_MICROSECONDS:
            reach.warnings.append(
                Problem(
                    f"the server's clock was set back: recovery stops at a commit of {format_moment(later[0])}, "
                    f"though a later one is of {format_moment(min(later))}",
                    "to go past that, give --target-lsn, --target-xid or --target-name",
                )
            )
        # The server would replay all up to the first later commit, and neither of these waits for one.
        if self.passed.drops_database_after(last_lsn) or last_lsn < self.passed.minimal_lsn < reach.lsn:
            reach.lsn = max(last_lsn, self._end_lsn)
            reach.goal = Goal("lsn", reach.lsn, is_inclusive=reach.lsn == last_lsn)
        self.passed.require_full_wal(goal, reach.lsn)
        return reach

    def to_end(self) -> Reach:
        last_lsn = 0
        for outline in self._onward():
            last_lsn = outline.last_lsn or last_lsn
            if (lsn := self.passed.minimal_lsn) < NO_END:
                text = f"recovery stops at {format_lsn(lsn)}, where wal_level was minimal, and later commits are lost"
                warning = Problem(text, "only a backup from after that can have them")
                stop = Goal("lsn", lsn, is_inclusive=False)
                return Reach(stop, lsn, self.trail.last_commit_before(lsn), outline.timeline, [warning], is_short=True)
        if not self._last or self._last.end_lsn < self._end_lsn:
            raise self._lacks_own_time()
        reach = Reach(Goal("lsn", last_lsn), last_lsn, self._commit_microseconds, self._last.timeline)
        if withheld := self._withheld():
            reach.warnings.append(withheld)
        if gap := self._gap():
            hint = f"push the missing WAL from a server that has it, and restore again{self._way_round()}"
            reach.warnings.append(Problem(f"{gap}, so recovery stops before that, and later commits are lost", hint))
            reach.is_short = True
        return reach

    def has_trouble_after(self, lsn: int) -> bool:
        """Whether a server that reads ahead from there would meet a segment that is cut, or that no identity opens."""
        try:
            return any(each.is_locked for each in islice(self.trail.forward(lsn), _READ_AHEAD_SEGMENTS))
        except (DamageError, IdentityError):
            return True

    def _onward(self) -> Iterator[Outline]:
        if not self.joins_backup:
            raise self._lacks_own_time()
        for outline in self.trail.forward(self._first_lsn):
            self.trail.index.archive.require_key(outline)
            self._last = outline
            self.passed.add(outline)
            if outline.commits:
                self._commit_microseconds = outline.commits.latest_microseconds
            yield outline

    def _commit_before(self) -> int | None:
        """The time of the last commit before the first segment that recovery reads."""
        return self.trail.last_commit_before(segment_start(self._first_lsn, self.trail.segment_bytes))

    def _ended_by(self, goal: Goal) -> bool:
        """With no commit to go by, the backup's clock must show it. Its start is stored in whole seconds."""
        member = self.member
        return (member.started_seconds + 1 if self.has_all_of_backup else member.ended_seconds) <= goal.seconds

    def _gap(self) -> str | None:
        """Say what keeps recovery from going on after the last segment, unless the archive just ends there."""
        assert self._last
        trail, lsn = self.trail, segment_start(self._last.end_lsn, self.trail.segment_bytes)
        name = trail.name_at(lsn)
        if self._last.is_complete and trail.stored_at(lsn):
            return f"{name} does not go on from the segment before it"
        # Without the first segment of its timeline, a server would go on in the ancestor's WAL, past the fork.
        is_gap = self._last.timeline != trail.history.timeline or trail.index.goes_on_after(name)
        return f"the archive lacks {'' if self._last.is_complete else 'the rest of '}{name}" if is_gap else None

    def _way_round(self) -> str:
        """For a hint. Where a timeline's first segment is missing, its parent's has the same WAL up to the fork."""
        assert self._last
        index, timeline, lsn = self.trail.index, self._last.timeline, self._last.end_lsn
        if not (self._last.is_complete and Trail(index, index.history(timeline)).stored_at(lsn)):
            return ""
        if timeline == self.trail.history.timeline or lsn >= (fork_lsn := self.trail.history.ends[timeline]):
            return ""
        return f"; or give --target-timeline {timeline}, which has the same WAL up to {format_lsn(fork_lsn)}"

    def _withheld(self) -> Problem | None:
        """Say so if the archive goes on with commits in an unfinished segment, which a standby is not given."""
        assert self._last
        whole = Trail(self.trail.index, self.trail.history)
        outline = whole.outline_at(self._last.end_lsn) if self._last.is_complete else None
        if not (outline and outline.commits and not outline.is_complete):
            return None
        until = format_moment(outline.commits.latest_microseconds)
        return Problem(
            f"the commits up to {until} are in the unfinished segment {outline.name}, which a standby is not given",
            "if it cannot stream them from a primary, restore without --standby",
        )

    def _falls_short(self, goal: Goal) -> RunError:
        assert self._last
        last = f"the last commit is of {format_moment(self._commit_microseconds)}" if self._commit_microseconds else ""
        reached = f"from {self.member.location}, the WAL reaches {format_lsn(self._last.end_lsn)}{last and '; '}{last}"
        if gap := self._gap():
            hint = f"give a target before that, or push the missing WAL from a server that has it{self._way_round()}"
            return RunError(f"{goal} cannot be reached, since {gap}: {reached}", hint)
        if withheld := self._withheld():
            return RunError(f"{goal} cannot be reached: {withheld.message}", "restore without --standby")
        what = "no commit after" if goal.kind == "time" else "no record at or after"
        return RunError(
            f"the archive has {what} {goal}, so a server could not stop there: {reached}",
            "to recover all that is archived, give --target-latest; if the server still runs and has committed since, "
            "run SELECT pg_switch_wal() there, and restore again",
        )

    def _lacks_own_time(self) -> RunError:
        name = self.trail.name_at(self._first_lsn - 1)
        if self._last:
            name = self.trail.name_at(self._last.end_lsn)
        step = "restore it without a target" if self.member.has_wal else "use another backup"
        return RunError(
            f"the archive lacks {name}, which recovery from {self.member.location} needs",
            f"push that segment from a server that has it, or {step}; `bbpipe list` shows what can be recovered",
        )


def _until_trouble(outlines: Iterator[Outline]) -> Iterator[Outline]:
    """WAL after the stop is not needed, so damage or another key there is no error."""
    with suppress(DamageError, IdentityError):
        yield from outlines
