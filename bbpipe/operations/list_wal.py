"""Describes what a place's WAL archive can recover."""

import math
import os
from collections.abc import Iterator

from msgspec.structs import replace

from bbpipe.operations.results import ListedArchive, ListedGap, ListedPoint, ListedRecovery, ListedWindow
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal.events import MICROSECONDS, format_moment
from bbpipe.pipeline.errors import IdentityError
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, weigh
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.model import Route, recover
from bbpipe.repository.recovery.windows import Window, gaps_of, points_of, window_starts, windows_of
from bbpipe.repository.wal.archive import UNREADABLE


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


def describe_route(route: Route) -> ListedRecovery:
    reach = route.reach
    last_commit = format_moment(reach.commit_microseconds) if reach.commit_microseconds else None
    lsn = format_lsn(reach.lsn)
    return ListedRecovery(backup=route.backup.location, timeline=reach.timeline, lsn=lsn, last_commit=last_commit)


def _with_recovery(listed: ListedArchive, cluster: Cluster) -> ListedArchive:
    recovery = recover(cluster)
    findings = weigh(recovery.findings, Asker.LIST).notices if cluster.is_in_use else []
    return replace(listed, recovery=describe_route(recovery.route) if recovery.route else None, findings=findings)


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
