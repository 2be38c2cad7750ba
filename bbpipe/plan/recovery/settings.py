"""Writes the settings that take a server along a route, and tells the user where that ends."""

import os
import stat

from bbpipe.contracts.directives import Owner
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.recovery import TARGET_DEFAULTS, RecoveryReport
from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal.events import format_moment
from bbpipe.pipeline.errors import encodable
from bbpipe.plan.base import Plan
from bbpipe.plan.recovery.command import restore_command
from bbpipe.plan.recovery.goal import action_of
from bbpipe.plan.recovery.joint import archive_last_segment
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.location import Location
from bbpipe.repository.recovery.fitness import lacks_wal
from bbpipe.repository.recovery.goal import LATEST, OWN_END, Goal, Point
from bbpipe.repository.recovery.model import Route
from bbpipe.repository.recovery.way import Way

_AFTER_STOP = {
    "promote": "opens for writing",
    "pause": "pauses, read-only, until SELECT pg_wal_replay_resume()",
    "shutdown": "shuts down",
    None: "goes on as a standby",
}


def plan_recovery(plan: Plan, goal: Goal, cluster: Cluster, route: Route) -> None:
    target, way = plan.job.target, route.way
    plan.wal_is_archived = way is not None and way.has_all_of_backup
    plan.archived_checkpoint = way.passed.first_checkpoint if way and plan.wal_is_archived else None
    if not plan.job.kind.makes_directory or not (archive := cluster.archive):
        return
    stop = _stop_for_server(plan, goal, route)
    if goal.point != OWN_END and way:
        _announce(plan, goal, route, stop)
    place = archive.place.location
    if way and (stop != OWN_END or lacks_wal(route.backup)):
        if (locked := way.passed.first_locked) and locked.lsn <= route.reach.lsn:
            archive.require_key(locked)
        if goal.point == OWN_END:
            plan.notice(f"the backup has no WAL of its own, so the server will fetch that from {place}")
        if target.replace and stop == LATEST and route.backup.end:
            archive_last_segment(plan, way)
        settings = _settings_along(plan, goal, route, way, stop)
        command = restore_command(plan.job, place, plan.keyring.identity_paths)
    elif goal.needs_wal and (target.replace or target.action):
        # Only the history files are fetched, so that the server takes a timeline that no other has had.
        settings = {**stop.settings, "recovery_target_action": action_of(target), "recovery_target_timeline": "current"}
        fetch = restore_command(plan.job, place, plan.keyring.identity_paths)
        command = f"case %f in *.history) {fetch};; *) exit 1;; esac"
    else:
        return
    # Every recovery target is set, since configuration that lies outside the backup may have any.
    plan.recovery_settings = {**TARGET_DEFAULTS, **settings, "restore_command": command}
    if not target.standby:
        # A backup of a delayed standby has its delay.
        plan.recovery_settings["recovery_min_apply_delay"] = "0"
    if not target.sandboxed:
        _say_what_server_needs(plan, place)


def _stop_for_server(plan: Plan, goal: Goal, route: Route) -> Point:
    """With no target, the server also replays what is archived while the files are being copied."""
    target, stop = plan.job.target, route.reach.stop
    if goal.point.is_an_end and target.standby and not target.action and route.way:
        return LATEST
    if stop == LATEST and action_of(target) != "promote":
        return OWN_END if route.reach.lsn == route.backup.reached_lsn else Point("lsn", route.reach.lsn)
    return stop


def _settings_along(plan: Plan, goal: Goal, route: Route, way: Way, stop: Point) -> dict[str, str]:
    control, lsn = route.backup.stored.control, route.reach.lsn
    settings = way.passed.raised_limits(control, lsn) if control else {}
    for name, value in settings.items():
        plan.notice(f"setting {name} to {value}, as the server has done since the backup")
    if stop == LATEST:
        index, timeline = way.trail.index, way.trail.history.timeline
        is_highest = timeline >= max([*index.promoted_timelines, *index.timelines])
        follows = plan.job.target.standby and is_highest and goal.timeline in (None, "latest")
        return {**settings, "recovery_target_timeline": "latest" if follows else _pinned(way, timeline)}
    reads_ahead = control and control.major >= Since.RECOVERY_PREFETCH
    if reads_ahead and way.has_trouble_after(lsn - 1 if stop == OWN_END else lsn):
        plan.notice("turning recovery_prefetch off, since the WAL just after the target cannot be read")
        settings["recovery_prefetch"] = "off"
    return {
        **settings,
        **stop.settings,
        "recovery_target_action": action_of(plan.job.target),
        "recovery_target_timeline": _pinned(way, route.reach.timeline),
    }


def _pinned(way: Way, timeline: int) -> str:
    """A server refuses the number of a timeline whose history file it cannot find."""
    return str(timeline) if way.trail.index.known_history(timeline) else "current"


def _announce(plan: Plan, goal: Goal, route: Route, stop: Point) -> None:
    target, reach = plan.job.target, route.reach
    last_commit = format_moment(reach.commit_microseconds) if reach.commit_microseconds else None
    action = None if stop == LATEST and target.standby else action_of(target)
    point = f"{goal.point} on timeline {reach.timeline} with no gap, at {format_lsn(reach.lsn)}"
    if reach.is_short:
        point = f"only {format_lsn(reach.lsn)} on timeline {reach.timeline}"
    commit = f"; the last commit by then is of {last_commit}" if last_commit else ""
    plan.notice(f"the WAL reaches {point}{commit}")
    plan.notice(f"once started, the server recovers to there, and then {_AFTER_STOP[action]}")
    plan.recovery_report = RecoveryReport(
        backup=encodable(route.backup.location),
        timeline=reach.timeline,
        lsn=format_lsn(reach.lsn),
        last_commit=last_commit,
        action=action,
        stops_short=reach.is_short,
    )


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
