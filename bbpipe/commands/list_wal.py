"""The part of `bbpipe list` that shows what a place's WAL archive can recover."""

import math
import os
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from bbpipe.commands.output import print_table, print_text
from bbpipe.display.base import printable
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal.events import MICROSECONDS, format_moment
from bbpipe.pipeline.errors import IdentityError, Problem, Worded
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, weigh
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.model import Route, recover
from bbpipe.repository.recovery.windows import Window, gaps_of, points_of, window_starts, windows_of
from bbpipe.repository.wal.archive import UNREADABLE


class ListedRecovery(Worded, frozen=True, kw_only=True):
    """What the plain restore gives, if no finding refuses it."""

    backup: str
    timeline: int
    lsn: str
    last_commit: str | None

    @classmethod
    def of(cls, route: Route) -> "ListedRecovery":
        reach = route.reach
        last_commit = format_moment(reach.commit_microseconds) if reach.commit_microseconds else None
        lsn = format_lsn(reach.lsn)
        return cls(backup=route.backup.location, timeline=reach.timeline, lsn=lsn, last_commit=last_commit)

    def described(self, place: str) -> str:
        commit = f", the commit of {self.last_commit}" if self.last_commit else ""
        return f"from {self.backup.removeprefix(f'{place}/')} to {self.lsn} on timeline {self.timeline}{commit}"


class ListedWindow(Worded, frozen=True, kw_only=True):
    timeline: int
    backup: str
    start_time: str
    start_lsn: str
    end_time: str | None
    """That of the last commit. A --target-time must lie before it."""
    end_lsn: str


class ListedGap(Worded, frozen=True):
    first_segment: str
    last_segment: str


class ListedPoint(Worded, frozen=True, kw_only=True):
    name: str
    time: str
    timeline: int
    lsn: str


class ListedArchive(Worded, frozen=True, kw_only=True):
    location: str
    system_id: str
    successor: str | None = None
    """The cluster that has taken over from this one."""
    recovery: ListedRecovery | None = None
    findings: Sequence[Problem] = ()
    windows: Sequence[ListedWindow] = ()
    gaps: Sequence[ListedGap] = ()
    restore_points: Sequence[ListedPoint] = ()
    problem: str | None = None
    """Why the rest could not be told."""


def describe_archives(place: Place) -> Iterator[ListedArchive]:
    for cluster in place.clusters:
        if cluster.archive and cluster.archive in place.archives:
            successor = str(cluster.successor.system_id) if cluster.successor else None
            listed = ListedArchive(
                location=cluster.archive.store.location, system_id=str(cluster.system_id), successor=successor
            )
            try:
                listed = _with_recovery(listed, cluster)
                yield _with_windows(listed, cluster)
            except (IdentityError, *UNREADABLE) as error:
                yield replace(listed, problem=error.message)


def print_archive(archive: ListedArchive, place: str) -> None:
    print_text(printable(f"WAL of cluster {archive.system_id}, in {archive.location.removeprefix(f'{place}/')}"))
    if archive.successor:
        print_text(f"cluster {archive.successor} has taken over from it")
    elif archive.recovery:
        print_text(printable(f"a restore goes {archive.recovery.described(place)}"))
    for finding in archive.findings:
        print_text(printable(f"{finding.code}: {finding.message}"))
    if archive.problem:
        print_text(printable(f"damaged: {archive.problem}"))
    elif not archive.windows:
        print_text("no backup can use it yet")
    if archive.windows:
        rows = [
            [str(each.timeline), each.start_time, each.end_time or "", each.start_lsn, each.end_lsn, each.backup]
            for each in archive.windows
        ]
        header = ["timeline", "recovers from", "last commit", "from LSN", "to LSN", "first backup"]
        print_table([header, *([*row[:-1], row[-1].removeprefix(f"{place}/")] for row in rows)])
    for gap in archive.gaps:
        print_text(f"gap: {' to '.join(dict.fromkeys([gap.first_segment, gap.last_segment]))} is missing")
    if archive.restore_points:
        rows = [[each.name, each.time, str(each.timeline), each.lsn] for each in archive.restore_points]
        print_table([["restore point", "time", "timeline", "LSN"], *rows])


def _with_recovery(listed: ListedArchive, cluster: Cluster) -> ListedArchive:
    recovery = recover(cluster)
    findings = weigh(recovery.findings, Asker.LIST).notices if cluster.is_in_use else []
    return replace(listed, recovery=ListedRecovery.of(recovery.route) if recovery.route else None, findings=findings)


def _with_windows(listed: ListedArchive, cluster: Cluster) -> ListedArchive:
    if not (index := cluster.index):
        return listed
    backups = window_starts(cluster)
    points = [
        ListedPoint(
            name=os.fsdecode(point.name),
            time=format_moment(point.microseconds),
            timeline=timeline,
            lsn=format_lsn(point.lsn),
        )
        for timeline, point in points_of(index)
    ]
    return replace(
        listed,
        windows=[_describe_window(window) for window in windows_of(index, backups)],
        gaps=[ListedGap(gap.first_segment, gap.last_segment) for gap in gaps_of(index, backups)],
        restore_points=points,
    )


def _describe_window(window: Window) -> ListedWindow:
    backup, last_commit = window.backup, window.last_commit_microseconds
    return ListedWindow(
        timeline=window.timeline,
        backup=backup.location,
        start_time=format_moment(math.ceil(backup.ended_seconds) * MICROSECONDS),
        start_lsn=format_lsn(backup.reached_lsn),
        end_time=format_moment(last_commit) if last_commit else None,
        end_lsn=format_lsn(window.end_lsn),
    )
