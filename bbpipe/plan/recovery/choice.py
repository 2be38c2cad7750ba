"""Chooses the timeline and the backup for a goal, and writes the settings that take a server there."""

import os
import stat

from bbpipe.pgformats.lsn import format_lsn, parse_lsn
from bbpipe.pgformats.recovery import TARGET_DEFAULTS, RecoveryReport
from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal_events import format_moment
from bbpipe.pipeline.errors import DamageError, RunError, UsageError, encodable
from bbpipe.plan.base import Plan
from bbpipe.plan.recovery.command import restore_command
from bbpipe.plan.recovery.goal import Goal
from bbpipe.plan.recovery.reach import Reach, Way, locate
from bbpipe.plan.surviving import with_surviving_wal
from bbpipe.repository.catalog import Catalog, format_time
from bbpipe.repository.location import Location
from bbpipe.repository.member import Member
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.dispute import first_dispute
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.timelines import TimelineUse, in_use_at, rivals_of, timelines_of
from bbpipe.repository.wal.trail import Trail
from bbpipe.stages.records import Owner

MAX_NAMED_RIVALS = 5
_LIST_HINT = "`bbpipe list` shows what can be recovered"


def recover_from_place(plan: Plan, goal: Goal, catalog: Catalog, place: Store) -> Member:
    """Return the newest backup from which the goal can be reached."""
    latest = catalog.latest(before_seconds=goal.seconds) or catalog.latest()
    if not latest:
        raise RunError(f"{place.location} holds no finished backup", "see what is there with `bbpipe list`")
    own = [each for each in catalog.members if each.system_id in (latest.system_id, None)]
    candidates = [
        each for each in own if each.is_finished and each.end and not (each.backup.has_run or each.is_restored)
    ]
    if others := [each for each in catalog.members if each not in own]:
        hint = "if that is the one you want, name its backup"
        plan.warn(f"{place.location} also holds backups of another cluster, such as {others[-1].location}", hint)
    return _Choice(plan, goal, latest, candidates, catalog).make()


def recover_from_backup(plan: Plan, goal: Goal, member: Member) -> None:
    """Show that the goal can be reached from the backup that the user has chosen."""
    if not member.end:
        raise RunError(f"{member.location} does not say where it ends in the WAL", "use a backup that has a manifest")
    _Choice(plan, goal, member, [member], None).make()


def recover_to_own_end(plan: Plan, member: Member) -> None:
    """Let a backup that was taken without its WAL get that from the archive beside it, if there is one."""
    if not (member.end and (index := Index.for_backup(member))):
        return
    way = Way(Trail(index, index.history(member.end.timeline), takes_unfinished=not plan.job.target.standby), member)
    way.require_same_server()
    try:
        way.require_own_time()
    except RunError as error:
        raise DamageError(error.message, error.hint) from None
    if plan.job.target.type == "directory":
        place = index.archive.place.location
        plan.notice(f"the backup has no WAL of its own, so the server will fetch that from {place}")
    settings = {"recovery_target_timeline": "latest"}
    if not plan.job.target.standby:
        settings = {
            "recovery_target": "immediate",
            "recovery_target_action": "promote",
            "recovery_target_timeline": _pinned(way, member.end.timeline),
            **_without_reading_ahead(plan, way, member.end.lsn - 1),
        }
    _settle(plan, way, settings)


class _Choice:
    """`candidates` are oldest first. Without a catalog, the one candidate is the user's own choice."""

    def __init__(
        self, plan: Plan, goal: Goal, member: Member, candidates: list[Member], catalog: Catalog | None
    ) -> None:
        self._plan = plan
        self._goal = goal
        self._candidates = candidates
        self._catalog = catalog
        if not member.system_id:
            raise member.backup.damage(member.trouble or "its cluster cannot be told, so its WAL cannot be found")
        if not (index := Index.for_backup(member)):
            raise RunError(
                f"no WAL of the cluster of {member.location} is archived in its place",
                "restore it without a target; for another tool's archive, use target.recovery",
            )
        self._index = index = Index(with_surviving_wal(plan, index.archive))
        self._timelines = timelines_of(index, candidates)

    def make(self) -> Member:
        trail, lsn = self._trail_and_lsn()
        for member in reversed(self._candidates):
            if self._may_precede(member, trail, lsn) and self._try(Way(trail, member), lsn):
                self._name_rivals(trail)
                self._name_bare_promotions(trail, member)
                return member
        timeline = trail.history.timeline
        if not self._catalog:
            raise RunError(
                f"{self._candidates[0].location} does not end before {self._goal} on timeline {timeline}",
                "name an earlier backup, or the place, so that one is chosen",
            )
        raise RunError(f"no sound backup ends before {self._goal} on timeline {timeline}", _LIST_HINT)

    def _trail_and_lsn(self) -> tuple[Trail, int | None]:
        """The timeline to follow, and where the goal lies on it, if that does not depend on the backup."""
        goal, chosen = self._goal, self._choose_timeline()
        trail = self._trail(chosen)
        if goal.kind in ("time", "latest", "lsn"):
            return trail, goal.number if goal.kind == "lsn" else None
        lowest_lsn = min((each.reached_lsn for each in self._candidates), default=0)
        if (lsn := locate(trail, goal, lowest_lsn)) is not None:
            return trail, lsn
        # Transaction ids repeat on each timeline, but a name is the user's own.
        rivals = rivals_of(chosen, self._timelines)
        for rival in rivals if goal.kind == "name" and self._plan.job.target.timeline is None else []:
            if (lsn := locate(self._trail(rival), goal, lowest_lsn)) is not None:
                return self._trail(rival), lsn
        hint = "if it is recent, run SELECT pg_switch_wal() on the server, and restore again"
        if rivals:
            hint += f"; if it was on timeline {rivals[0].number}, give that with --target-timeline"
        what = f"the end of {goal}" if goal.kind == "xid" else goal
        raise RunError(f"{what} is not in the archived WAL of timeline {chosen.number} after a backup", hint)

    def _trail(self, timeline: TimelineUse) -> Trail:
        return Trail(self._index, timeline.history, takes_unfinished=not self._plan.job.target.standby)

    def _choose_timeline(self) -> TimelineUse:
        timelines, asked = self._timelines, self._plan.job.target.timeline
        if asked is not None:
            return self._asked_timeline(asked.strip().lower())
        if not self._catalog:
            timelines = [each for each in timelines if _lies_on(self._candidates[0], each.history)] or timelines
        chosen = in_use_at(timelines, self._goal.seconds)
        dispute = first_dispute(chosen, timelines, self._index, self._candidates)
        if dispute and self._goal.kind != "name" and dispute.since_seconds <= self._goal.seconds:
            older, newer = sorted((chosen.number, dispute.rival.number))
            raise RunError(
                str(dispute),
                f"if a failed primary came back after a failover, give --target-timeline {newer}; "
                f"if a test restore was archiving, give --target-timeline {older}",
            )
        return chosen

    def _asked_timeline(self, asked: str) -> TimelineUse:
        numbers = {each.number: each for each in self._timelines}
        ends = [each.end.timeline for each in self._candidates if each.end]
        words = {"latest": max(numbers), "current": ends[-1] if ends else 0}
        if asked not in words and not (asked.isascii() and asked.isdigit() and len(asked) <= 10):
            raise UsageError(f'"{asked[:40]}" is not a timeline', 'give its number in decimal, "latest" or "current"')
        if (number := words[asked] if asked in words else int(asked)) not in numbers:
            known = ", ".join(map(str, numbers))
            raise RunError(f"the place has no WAL of timeline {number}", f"give one of those that it has: {known}")
        return numbers[number]

    def _may_precede(self, member: Member, trail: Trail, lsn: int | None) -> bool:
        if not _lies_on(member, trail.history) or (lsn is not None and member.reached_lsn > lsn):
            return False
        if not self._catalog:
            return True
        if member.started_seconds > self._goal.seconds:
            return False
        if flaw := self._catalog.flaw(member):
            self._plan.warn(f"{member.location} is passed over: {flaw}", "an older backup needs more WAL replayed")
        return not flaw

    def _try(self, way: Way, lsn: int | None) -> bool:
        """Settle on this backup, or return False if an older one is needed."""
        plan, goal, member = self._plan, self._goal, way.member
        way.require_same_server()
        if goal.kind == "latest" and not way.joins_backup and member.has_wal:
            plan.warn(
                f"the archive has no WAL that goes on from {member.location}, so that is restored to its own end",
                f"check that the server archives, and take a new backup; {_LIST_HINT}",
            )
            return True
        if not way.joins_backup and self._catalog and self._is_before_backup_end(member):
            return False
        if goal.kind == "latest":
            reach = way.to_end()
            # With no target, the server also replays what is archived while the files are being copied.
            follows_primary = plan.job.target.standby and not plan.job.target.action
            if follows_primary or (self._action == "promote" and not reach.is_short):
                reach.goal, reach.timeline = goal, way.trail.history.timeline
        elif not (found := way.to_time(goal) if lsn is None else way.to_lsn(goal, lsn)):
            return False
        else:
            reach = found
        limits = self._provide_for(way, reach)
        self._announce(way, reach)
        stop = {**reach.goal.settings, "recovery_target_action": self._action} if reach.goal.settings else {}
        _settle(plan, way, {**limits, **stop, "recovery_target_timeline": _pinned(way, reach.timeline)})
        return True

    def _provide_for(self, way: Way, reach: Reach) -> dict[str, str]:
        """Refuse or warn of what replay would do on the way, and return the settings that it needs."""
        way.passed.require_database_kept(self._goal)
        control = way.member.backup.control
        if not self._plan.job.target.sandboxed:
            reach.warnings += way.passed.check_tablespaces(control, reach.lsn)
        limits = way.passed.raised_limits(control, reach.lsn) if control else {}
        for name, value in limits.items():
            self._plan.notice(f"setting {name} to {value}, as the server has done since the backup")
        return limits | (_without_reading_ahead(self._plan, way, reach.lsn) if reach.goal.settings else {})

    def _is_before_backup_end(self, member: Member) -> bool:
        """Whether the archive may hold the goal though it lacks this backup's end, so that an older one could do."""
        if self._goal.kind == "time":
            return self._goal.seconds < member.ended_seconds
        if self._goal.kind == "latest":
            self._plan.warn(f"{member.location} is passed over: the archive lacks its WAL", _LIST_HINT)
        return self._goal.kind == "latest"

    @property
    def _action(self) -> str:
        target = self._plan.job.target
        return target.action or ("pause" if target.standby else "promote")

    def _announce(self, way: Way, reach: Reach) -> None:
        plan, timeline = self._plan, reach.timeline
        last_commit = format_moment(reach.commit_microseconds) if reach.commit_microseconds else None
        action = self._action if reach.goal.settings or not plan.job.target.standby else None
        then = {
            "promote": "opens for writing",
            "pause": "pauses, read-only, until SELECT pg_wal_replay_resume()",
            "shutdown": "shuts down",
            None: "goes on as a standby",
        }
        plan.notice(f"taking {way.member.location}, which started at {format_time(way.member.started_seconds)}")
        point = f"{self._goal} on timeline {timeline} with no gap, at {format_lsn(reach.lsn)}"
        if reach.is_short:
            point = f"only {format_lsn(reach.lsn)} on timeline {timeline}"
        commit = f"; the last commit by then is of {last_commit}" if last_commit else ""
        plan.notice(f"the WAL reaches {point}{commit}")
        plan.notice(f"once started, the server recovers to there, and then {then[action]}")
        for problem in reach.warnings:
            plan.warn(problem.message, problem.hint)
        plan.recovery_report = RecoveryReport(
            backup=encodable(way.member.location),
            timeline=timeline,
            lsn=format_lsn(reach.lsn),
            last_commit=last_commit,
            action=action,
            stops_short=reach.is_short,
        )

    def _name_rivals(self, trail: Trail) -> None:
        chosen = next(each for each in self._timelines if each.number == trail.history.timeline)
        for rival in rivals_of(chosen, self._timelines)[:MAX_NAMED_RIVALS]:
            if not chosen.is_part_of(rival) or self._goal.kind == "latest":
                self._plan.warn(
                    f"timeline {rival.number}, last used at {format_time(rival.active_seconds)}, "
                    f"has WAL that timeline {chosen.number} lacks",
                    f"to recover that instead, give --target-timeline {rival.number}",
                )

    def _name_bare_promotions(self, trail: Trail, member: Member) -> None:
        """Warn of promotions on the way of which only the history file was archived."""
        report, known = self._plan.recovery_report, {each.number for each in self._timelines}
        if not report:
            return
        for number, history in self._index.histories.items():
            fork_lsn = history.ends.get(trail.history.timeline, 0)
            if number not in known and member.reached_lsn <= fork_lsn < parse_lsn(report.lsn):
                self._plan.warn(
                    f"a server was promoted to timeline {number} at {format_lsn(fork_lsn)}, and archived no WAL",
                    "if that was a failover, the WAL after that point is the failed primary's; "
                    f"to leave it out, give --target-lsn {format_lsn(fork_lsn)} --target-exclusive",
                )


def _without_reading_ahead(plan: Plan, way: Way, lsn: int) -> dict[str, str]:
    """The setting, if one is needed, that keeps a server which is to stop at `lsn` from failing on later WAL."""
    control = way.member.backup.control
    if plan.job.target.type != "directory" or not (control and control.major >= Since.RECOVERY_PREFETCH):
        return {}
    if not way.has_trouble_after(lsn):
        return {}
    plan.notice("turning recovery_prefetch off, since the WAL just after the target cannot be read")
    return {"recovery_prefetch": "off"}


def _lies_on(member: Member, history: History) -> bool:
    return member.end is not None and history.holds(member.end)


def _pinned(way: Way, timeline: int) -> str:
    """A server refuses the number of a timeline whose history file it cannot find."""
    return str(timeline) if way.trail.index.archive.history(timeline) else "current"


def _settle(plan: Plan, way: Way, settings: dict[str, str]) -> None:
    """Every recovery target is set, since configuration that lies outside the backup may have any."""
    place = way.trail.index.archive.place.location
    plan.wal_is_archived = way.has_all_of_backup
    if plan.job.target.type != "directory":
        return
    command = restore_command(plan.job, place, plan.keyring.identity_paths)
    plan.recovery_settings = {**TARGET_DEFAULTS, **settings, "restore_command": command}
    if not plan.job.target.standby:
        # A backup of a delayed standby has its delay.
        plan.recovery_settings["recovery_min_apply_delay"] = "0"
    if not plan.job.target.sandboxed:
        _say_what_server_needs(plan, place)


def _say_what_server_needs(plan: Plan, place: str) -> None:
    if "restore_command" not in plan.job.target.recovery:
        for path in plan.keyring.identity_paths:
            if not _server_may_read(path, plan.owner):
                plan.warn(
                    f"the server will not be able to read the identity in {path}, and recovery stops without it",
                    "put it into a file that the server's account may read, and name that in restore_command",
                )
    if scheme := Location(place).scheme:
        plan.notice(f"the server needs the keys for {scheme.title} in its own environment or files; none are written")


def _server_may_read(path: str, owner: Owner | None) -> bool:
    """False only where that is plain to see, as for a pipe, or for root's own file."""
    if path.startswith(("/dev/fd/", "/dev/stdin", "/proc/")) or not os.path.isfile(path):
        return False
    status = os.stat(path)
    return not owner or owner.uid == status.st_uid or bool(status.st_mode & (stat.S_IRGRP | stat.S_IROTH))
