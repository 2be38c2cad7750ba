"""Turns a cluster and a goal into a backup, a timeline, a stop and findings."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.errors import Choice
from bbpipe.repository.catalog import CLOCK_SLACK_SECONDS, best_copy_of_last, format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Blocked, Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery import fitness
from bbpipe.repository.recovery.course import Course
from bbpipe.repository.recovery.expired import without_only_parents
from bbpipe.repository.recovery.fitness import Unfit, doubts_about, lacks_wal, lies_on, trail_from
from bbpipe.repository.recovery.goal import LATEST, OWN_END, PLAIN_RESTORE, Goal
from bbpipe.repository.recovery.left_out import further_backups, later_wal, went_back
from bbpipe.repository.recovery.rivals import other_clusters
from bbpipe.repository.recovery.way import Reach, Way, plain_wal, unreadable_wal
from bbpipe.repository.wal.archive import UNREADABLE

ARCHIVING_SECONDS = 300
"""A primary finishes a segment at a backup's end, and has this long to archive it."""
_WITHOUT_ARCHIVE = Choice("restore the latest backup alone", {"source.wal_archive": "false"})


@dataclass(frozen=True)
class Route:
    """From a backup to a stop."""

    backup: KnownBackup
    reach: Reach
    way: Way | None = None
    """None if the archive has no part in it."""

    @property
    def end_lsn(self) -> int:
        return self.way.end_lsn if self.way and self.reach.stop != OWN_END else self.backup.reached_lsn


@dataclass
class Recovery:
    cluster: Cluster
    route: Route | None = None
    """What is done if no finding refuses it, or the user accepts those that do. None if nothing can be."""
    findings: list[Finding] = field(default_factory=list)


def recover(cluster: Cluster, goal: Goal = PLAIN_RESTORE) -> Recovery:
    """This reads only what the answer needs, and changes nothing. It raises for no fault of a backup or of the WAL."""
    recovery = Recovery(cluster, findings=list(other_clusters(cluster, goal)))
    try:
        recovery.route = _Search(cluster, goal, recovery.findings).route()
    except Blocked as blocked:
        recovery.findings.append(blocked.finding)
    except UNREADABLE as error:
        recovery.findings.append(unreadable_wal(error).with_choice(_WITHOUT_ARCHIVE))
    return recovery


class _Search:
    def __init__(self, cluster: Cluster, goal: Goal, findings: list[Finding]) -> None:
        self._cluster = cluster
        self._goal = goal
        self._findings = findings
        self._may_choose = not (cluster.named_chain or goal.insists)
        self._unfit: dict[KnownBackup, Finding] = {}
        self._backups = self._eligible_backups()
        self._course: Course | None = None
        if goal.point == OWN_END:
            return
        if index := cluster.index:
            self._course = Course(cluster, index, self._backups, goal)
            findings += self._course.disputes()
        elif goal.needs_archive or goal.point != LATEST:
            message = f"no WAL of the cluster of {self._backups[-1].location} is archived in its place"
            hint = "for another tool's archive, use target.recovery"
            raise Blocked(Finding(Code.UNREACHABLE, message, hint, choices=[_WITHOUT_ARCHIVE]))

    def route(self) -> Route:
        if not (route := self._first_route(self._candidates)):
            raise Blocked(next(iter(self._unfit.values()), None) or self._no_backup())
        route = self._sounder_than(route)
        self._findings += [*route.reach.findings, *self._passed_over(route)]
        if route.way:
            self._findings += plain_wal(route.way, route.reach)
        if self._course and route.way:
            further = [each for each in self._candidates if each.reached_lsn > route.end_lsn]
            self._findings += further_backups(route.backup, self._backups, list(filter(self._is_abandoned, further)))
            last_lsn = route.reach.lsn if route.reach.stop.is_inclusive else route.reach.lsn - 1
            self._findings += route.way.passed.new_tablespaces(last_lsn)
            if not any(each.code is Code.RIVAL_TIMELINE for each in self._findings):
                self._findings += self._course.others(route.way, route.reach)
        elif self._goal.needs_wal:
            further = [each for each in self._backups if each.reached_lsn > route.backup.reached_lsn > 0]
            self._findings += further_backups(route.backup, self._backups, further)
        if self._goal.needs_wal and not self._course:
            self._findings += later_wal(self._cluster, route.backup)
        if not (route.backup.has_wal or (route.way and route.way.has_all_of_backup)):
            message = f"neither {route.backup.location} nor the archive is seen to hold the WAL that it needs"
            self._findings.append(Finding(Code.WAL_UNSEEN, message, "`bbpipe verify` reads all of it, and can tell"))
        return route

    def _eligible_backups(self) -> list[KnownBackup]:
        cluster, before_seconds = self._cluster, self._goal.before_seconds
        backups = [each for each in cluster.backups if each.started_seconds <= before_seconds]
        # The plain restore starts from one of the newest, and is spared a look at the archive's past.
        if not (cluster.named_chain or self._goal.point == LATEST):
            backups = without_only_parents(cluster, backups) or backups
        if not backups:
            what = (
                f"from before {format_time(before_seconds)}" if cluster.backups else f"of cluster {cluster.system_id}"
            )
            message = f"{cluster.home.location} holds no finished backup {what}"
            raise Blocked(Finding(Code.UNREACHABLE, message, "see what is there with `bbpipe list`"))
        return backups

    @cached_property
    def _candidates(self) -> list[KnownBackup]:
        """The backups to try, the best first."""
        backups = [best_copy_of_last(self._backups)] if self._goal.insists else self._backups[::-1]
        course, point = self._course, self._goal.point
        if not course:
            return backups

        def may_precede(backup: KnownBackup) -> bool:
            if not backup.start:
                return self._may_choose and backup.started_seconds <= point.seconds
            if not (lies_on(backup, course.history) and (backup.end or point == LATEST)):
                return False
            is_early = not self._may_choose or backup.started_seconds <= point.seconds
            return is_early and (course.lsn is None or backup.reached_lsn <= course.lsn)

        return list(filter(may_precede, backups))

    def _first_route(self, candidates: Sequence[KnownBackup]) -> Route | None:
        """A standby that lags gives the newest backup, but an older one may lie past a gap. So those are tried too."""
        route = None
        looks_further = self._course and self._goal.point.kind != "time"
        for position, backup in enumerate(candidates):
            if route and not (looks_further and self._lies_past(backup, route.end_lsn)):
                continue
            try:
                route = self._route_from(backup) or route
            except Unfit as unfit:
                self._unfit[backup] = replace(unfit.finding, facts={**unfit.finding.facts, "backup": backup.location})
            except Blocked:
                if not any(self._lies_past(each, backup.reached_lsn) for each in candidates[position:]):
                    raise
        return route

    def _lies_past(self, backup: KnownBackup, lsn: int) -> bool:
        return backup.reached_lsn > lsn and not self._is_abandoned(backup)

    def _is_abandoned(self, backup: KnownBackup) -> bool:
        """Whether a newer backup that may serve shows the cluster to have gone back to before this one."""
        newer = self._candidates[: self._candidates.index(backup)]
        return any(went_back(backup, each) for each in newer if each not in self._unfit)

    def _route_from(self, backup: KnownBackup) -> Route | None:
        """None if the goal lies before the backup's end."""
        cluster, goal, course = self._cluster, self._goal, self._course
        if self._may_choose:
            fitness.require_undamaged(cluster, backup)
        if not course:
            return self._to_own_end(backup)
        if not backup.system_id:
            message = f"nothing shows which cluster {backup.location} is of, so no WAL can be replayed on it"
            raise Unfit(Finding(Code.UNREACHABLE, message, choices=[fitness.alone(backup)]))
        assert cluster.index
        # A standby gets an unfinished segment at its promotion. So that is no gap, though it is no place to pause in.
        is_withheld = goal.is_standby and goal.point != LATEST
        way = Way(trail_from(cluster.index, backup, course.history, is_standby=is_withheld), backup)
        fitness.require_same_server(way.trail, backup)
        if course.lsn is not None:
            reach: Reach | None = way.to_lsn(goal.point, course.lsn)
        elif goal.point == LATEST:
            reach = way.to_end() or _ahead_of_archive(way, self._backups[: self._backups.index(backup)])
        elif not way.joins_backup and goal.point.seconds < backup.ended_seconds:
            reach = None
        else:
            reach = way.to_time(goal.point, pauses=goal.pauses)
        return Route(backup, reach, way) if reach else None

    def _to_own_end(self, backup: KnownBackup) -> Route:
        route = Route(backup, _own_end(backup))
        if not (self._goal.needs_wal and lacks_wal(backup)):
            return route
        if backup.end and (index := self._cluster.index):
            way = Way(trail_from(index, backup, is_standby=self._goal.is_standby), backup)
            fitness.require_same_server(way.trail, backup)
            way.require_own_time()
            return replace(route, way=way)
        if self._may_choose:
            message = f"{backup.location} was taken without its WAL, and its place has no archive"
            raise Unfit(Finding(Code.DAMAGED_BACKUP, message, "for another tool's archive, use target.recovery"))
        return route

    def _sounder_than(self, route: Route) -> Route:
        """Exchange a doubtful backup for a sound one that gets as far, or else note the doubts."""
        if not (doubts := doubts_about(self._cluster, route.backup)):
            return route
        sound = None
        others = (each for each in self._candidates if each is not route.backup and each not in self._unfit)
        with suppress(Blocked):
            sound = self._first_route([each for each in others if not doubts_about(self._cluster, each)])
        if sound and (sound.end_lsn >= route.end_lsn or not self._goal.point.is_an_end):
            self._unfit[route.backup] = doubts[0]
            return sound
        self._findings += [each.with_choice(_taking(sound)) if sound else each for each in doubts]
        return route

    def _passed_over(self, route: Route) -> Iterator[Finding]:
        """It is only worth a notice if the route has all that such a backup has."""
        for backup, finding in self._unfit.items():
            if self._backups.index(backup) < self._backups.index(route.backup) and backup.reached_lsn <= route.end_lsn:
                continue
            facts = {**finding.facts, "backup": backup.location}
            is_of_rival = finding.code in (Code.FOREIGN_WAL, Code.RIVAL_BACKUP) or went_back(route.backup, backup)
            if not is_of_rival and (not self._goal.point.is_an_end or _covers(route, backup)):
                message = f"{backup.location} is passed over: {finding.message}"
                yield Finding(Code.BACKUP_PASSED_OVER, message, "take a new backup", facts=facts)
            else:
                yield replace(finding, if_accepted=_taking(route).outcome, facts=facts)

    def _no_backup(self) -> Finding:
        assert self._course
        if self._may_choose:
            return self._course.no_backup()
        backup, point, timeline = self._backups[-1], self._goal.point, self._course.history.timeline
        if not backup.end:
            message = f"{backup.location} does not say where it ends in the WAL"
            return Finding(Code.UNREACHABLE, message, "use a backup that has a manifest")
        message = f"{backup.location} does not end before {point} on timeline {timeline}"
        return Finding(Code.UNREACHABLE, message, "name an earlier backup, or the place, so that one is chosen")


def _own_end(backup: KnownBackup) -> Reach:
    point = backup.end or backup.start
    return Reach(OWN_END, backup.reached_lsn, None, point.timeline if point else 0)


def _ahead_of_archive(way: Way, earlier: Sequence[KnownBackup]) -> Reach:
    """The reach of a backup that has its own WAL, and from which the archive does not take over."""
    backup, reach = way.backup, _own_end(way.backup)
    if obstacle := way.obstacle_at_backup():
        outcome = f"stop at the end of {backup.location}, and lose all later commits"
        return replace(reach, findings=[replace(obstacle, if_accepted=outcome)], is_short=True)
    # WAL from before a backup's start has no commit from after its end, unless another server wrote it.
    commits = way.trail.index.recent_commits(way.trail.newest_first())
    slack_seconds = CLOCK_SLACK_SECONDS if backup.is_of_standby or not backup.record else 1
    if commits and commits.latest_microseconds / MICROSECONDS > backup.ended_seconds + slack_seconds:
        raise fitness.foreign_wal(backup)
    # A clone that is made for tests stays on its source's timeline, and may run its source's backup job.
    before = earlier[-1] if earlier and lies_on(earlier[-1], way.trail.history) else None
    if before and (_archives(before), _archives(backup)) == (True, False) and not backup.is_of_standby:
        message = f"{backup.location} is of a server that does not archive, unlike the backup before it"
        hint = "if that is a separate copy, give it a place of its own; if not, its next backup settles this"
        raise Unfit(Finding(Code.RIVAL_BACKUP, message, hint, choices=[fitness.alone(backup)]))
    # A standby cannot finish a segment, so its backup's end is archived only when the primary gets there.
    if not backup.is_of_standby and time.time() - backup.earliest_end_seconds > ARCHIVING_SECONDS:
        message = f"the archive has not got as far as the end of {backup.location}"
        hint = "look at pg_stat_archiver and the server's log, or at the archive service"
        reach.findings.append(Finding(Code.ARCHIVE_BEHIND, message, hint, facts={"backup": backup.location}))
    return replace(reach, stop=LATEST)


def _archives(backup: KnownBackup) -> bool | None:
    return backup.record.archives if backup.record else None


def _covers(route: Route, backup: KnownBackup) -> bool:
    if backup.end:
        return backup.end.lsn <= route.end_lsn
    return (route.reach.commit_microseconds or 0) / MICROSECONDS > backup.ended_seconds


def _taking(route: Route) -> Choice:
    backup = route.backup
    outcome = f"take {backup.location}, of {format_time(backup.started_seconds)}, which reaches only "
    settings = {"source.path": backup.location}
    if route.reach.stop != OWN_END:
        settings |= {"target.lsn": format_lsn(route.reach.lsn), "target.timeline": str(route.reach.timeline)}
    return Choice(outcome + format_lsn(route.reach.lsn), settings)
