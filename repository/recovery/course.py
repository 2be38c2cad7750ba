"""Chooses the timeline that a recovery follows, and finds where its goal lies on that."""

import os
from collections.abc import Iterator, Sequence

from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import NO_END
from bbpipe.pipeline.errors import Choice
from bbpipe.repository.catalog import format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Blocked, Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.dispute import first_dispute
from bbpipe.repository.recovery.fitness import lies_on
from bbpipe.repository.recovery.goal import LATEST, Goal, Point
from bbpipe.repository.recovery.passed import stop_before
from bbpipe.repository.recovery.timelines import TimelineUse, in_use_at, rivals_of, timelines_of
from bbpipe.repository.recovery.way import Reach, Way, unreadable_wal
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.trail import Trail

MAX_NAMED_RIVALS = 5
_RIVAL_HINT = (
    "stop any failed primary or restored copy that archives into this place; a backup of the real server settles it"
)


class Course:
    def __init__(self, cluster: Cluster, index: Index, backups: Sequence[KnownBackup], goal: Goal) -> None:
        self._index = index
        self._backups = backups
        self._goal = goal
        is_recent = goal.point == LATEST and goal.timeline is None
        self._timelines = timelines_of(index, backups, only_recent=is_recent)
        self._open = self._timelines
        """The timelines that the backups leave open."""
        if cluster.named_chain:
            self._open = [each for each in self._timelines if lies_on(backups[0], each.history)] or self._open
        self._chosen = in_use_at(self._open, goal.point.seconds) if goal.timeline is None else self._asked_timeline()
        self.lsn = goal.point.number if goal.point.kind == "lsn" else None
        """Where the goal lies, if that does not depend on the backup."""
        if goal.point.kind in ("name", "xid"):
            self._chosen, self.lsn = self._locate()
        self.history = self._chosen.history

    def disputes(self) -> Iterator[Finding]:
        point = self._goal.point
        if self._goal.timeline is not None or point.kind == "name":
            return
        dispute = first_dispute(self._chosen, self._open, self._index, self._backups)
        if dispute and dispute.since_seconds <= point.seconds:
            older, newer = sorted((dispute.chosen.number, dispute.rival.number))
            outcomes = {
                newer: f"follow timeline {newer}, if that is a failover's, or a recovery's that you meant",
                older: f"follow timeline {older}, if the other is a test restore's",
            }
            yield Finding(
                Code.RIVAL_TIMELINE,
                str(dispute),
                _RIVAL_HINT,
                outcomes[self._chosen.number],
                {"older": older, "newer": newer},
                [Choice(outcome, {"target.timeline": str(number)}) for number, outcome in outcomes.items()],
            )

    def others(self, way: Way, reach: Reach) -> Iterator[Finding]:
        """What is to be said of the timelines that this recovery leaves out."""
        chosen, backup = self._chosen, way.backup
        rivals = [each for each in rivals_of(chosen, self._timelines) if not chosen.is_part_of(each)]
        recent = [each for each in rivals if each.active_seconds >= backup.started_seconds]
        for rival in recent[:MAX_NAMED_RIVALS]:
            yield Finding(
                Code.OLD_TIMELINE,
                f"timeline {rival.number}, last used at {format_time(rival.active_seconds)}, "
                f"has WAL that timeline {chosen.number} lacks",
                f"to recover that instead, give --target-timeline {rival.number}",
                facts={"timeline": rival.number},
            )
        if self._goal.timeline is None and self._goal.point.kind != "name":
            yield from self._bare_promotions(way, reach)

    def no_backup(self) -> Finding:
        """The finding for a timeline on which no backup ends before the goal."""
        timeline, newest = self.history.timeline, self._backups[-1]
        message = f"no sound backup ends before {self._goal.point} on timeline {timeline}"
        finding = Finding(Code.UNREACHABLE, message, "`bbpipe list` shows what can be recovered")
        if error := self._index.unreadable_histories.get(timeline):
            finding = unreadable_wal(error)
        precedes_goal = newest.ended_seconds <= self._goal.point.seconds and newest.reached_lsn <= (self.lsn or NO_END)
        if newest.end and precedes_goal and not lies_on(newest, self.history):
            settings = {"target.timeline": str(newest.end.timeline)}
            return finding.with_choice(Choice(f"follow the timeline of {newest.location}", settings))
        return finding

    def _bare_promotions(self, way: Way, reach: Reach) -> Iterator[Finding]:
        """The promotions on the way of which only the history file was archived, and which lack later commits."""
        index, known = self._index, {each.number for each in self._timelines}
        for number in index.promoted_timelines:
            if number <= self.history.timeline or number in known:
                continue
            shared = [end for each, end in index.history(number).ends.items() if end < self.history.ends.get(each, 0)]
            fork_lsn = min(shared, default=0)
            if way.backup.reached_lsn <= fork_lsn < reach.lsn and way.has_commit_from(fork_lsn):
                yield Finding(
                    Code.RIVAL_TIMELINE,
                    f"a server was promoted to timeline {number} at {format_lsn(fork_lsn)} and archived no WAL, "
                    f"but timeline {self.history.timeline} has commits after that",
                    _RIVAL_HINT,
                    "keep those commits",
                    {"older": self.history.timeline, "newer": number},
                    [stop_before(fork_lsn, "them, if they are a failed primary's")],
                )

    def _asked_timeline(self) -> TimelineUse:
        numbers = {each.number: each for each in self._timelines}
        ends = [each.end.timeline for each in self._backups if each.end]
        words: dict[object, int] = {"latest": max(numbers), "current": ends[-1] if ends else 0}
        asked = self._goal.timeline
        if (number := asked if isinstance(asked, int) else words[asked]) not in numbers:
            hint = f"give one of those that it has: {', '.join(map(str, numbers))}"
            raise Blocked(Finding(Code.UNREACHABLE, f"the place has no WAL of timeline {number}", hint))
        return numbers[number]

    def _locate(self) -> tuple[TimelineUse, int]:
        """Transaction ids repeat on each timeline, but a name is the user's own, so that is sought on all."""
        goal, point, rivals = self._goal, self._goal.point, rivals_of(self._chosen, self._timelines)
        lowest_lsn = min(each.reached_lsn for each in self._backups)
        search = _restore_point if point.kind == "name" else _commit
        for timeline in [self._chosen, *(rivals if point.kind == "name" and goal.timeline is None else ())]:
            for era in self._index.eras_back_to(self._backups[0].end):
                trail = Trail(era, timeline.history, takes_unfinished=not goal.is_standby)
                if (lsn := search(trail, point, lowest_lsn)) is not None:
                    return timeline, lsn
        hint = "if it is recent, run SELECT pg_switch_wal() on the server, and restore again"
        if rivals:
            hint += f"; if it was on timeline {rivals[0].number}, give that with --target-timeline"
        what = f"the end of {point}" if point.kind == "xid" else point
        message = f"{what} is not in the archived WAL of timeline {self._chosen.number} after a backup"
        raise Blocked(Finding(Code.UNREACHABLE, message, hint))


def _restore_point(trail: Trail, point: Point, lowest_lsn: int) -> int | None:
    """The LSN of the last restore point of that name."""
    for outline in trail.index.outlines(reversed(trail.marked(trail.index.archive.marked_segments(), lowest_lsn))):
        trail.index.archive.require_key(outline)
        if lsns := [each.lsn for each in outline.restore_points if each.name == os.fsencode(point.name)]:
            return max(lsns)
    return None


def _commit(trail: Trail, point: Point, lowest_lsn: int) -> int | None:
    """The LSN of the last commit of that transaction."""
    for outline in trail.index.outlines(trail.newest_first(lowest_lsn)):
        may_have_it = outline.commits and outline.commits.lowest_xid <= point.number <= outline.commits.highest_xid
        if may_have_it and (lsns := [each.lsn for each in trail.commits_in(outline) if each.xid == point.number]):
            return lsns[-1]
    return None
