"""Describes the backups under a folder or prefix, and what their WAL can recover."""

import math
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from bbpipe.operations.requests import Audience, ListRequest
from bbpipe.operations.results import (
    Listed,
    ListedArchive,
    ListedGap,
    ListedPoint,
    ListedReason,
    ListedRecovery,
    ListedWindow,
)
from bbpipe.operations.rules import rules_of, series_meant
from bbpipe.operations.settings import place_of, store_settings_of
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal.events import MICROSECONDS, format_moment
from bbpipe.pipeline.errors import BbpipeError, IdentityError, Problem, encodable
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.catalog import Catalog, format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.expiry import Expiry
from bbpipe.repository.findings import Asker, weigh
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.liveness import is_being_written
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.expired import is_only_parent, lost_own_wal, without_only_parents
from bbpipe.repository.recovery.fitness import has_wal
from bbpipe.repository.recovery.model import Route, recover
from bbpipe.repository.recovery.windows import Window, gaps_of, points_of, window_starts, windows_of
from bbpipe.repository.retention import Keep, kept_until
from bbpipe.repository.stores.base import Store, in_parallel
from bbpipe.repository.wal.archive import UNREADABLE


def list_place(
    request: ListRequest, audience: Audience, *, with_archives: bool
) -> tuple[str, list[Listed], list[ListedArchive]]:
    """Return the place's location, its backups and its archives."""
    job = store_settings_of(request)
    rules = rules_of(request, job)
    place = Place(store_at(place_of(request, request.place), job), keyring_of(job, reads=True))
    if request.identity:
        place.keyring.identities()
    catalog, backups = place.catalog, place.catalog.backups
    archives = list(_describe_archives(place)) if with_archives else []
    if place.is_one_backup and backups[0].parent:
        catalog = Place.around(place.store, place.keyring).with_neighbours(backups[0])
    for problem in (*catalog.unseen, *catalog.clock_problems(), *place.problems):
        audience.show_problem("warning", problem)
    if request.wal:
        return place.location, [], archives
    rows = _describe_all(backups, catalog, place.store)
    try:
        rows = list(_with_retention(rows, backups, Expiry(place, rules, (), series_meant(request, job, place.store))))
    except BbpipeError as error:
        audience.show_problem(
            "warning", Problem(f"why each backup is kept cannot be told: {error.message}", error.hint)
        )
    return place.location, rows, archives


def _with_retention(rows: list[Listed], backups: list[KnownBackup], expiry: Expiry) -> Iterator[Listed]:
    """Holds and locks are left out: they only put a removal off, and asking for locks takes further rights."""
    clusters, judged = expiry.place.clusters, {each.location: each for each in expiry.keeps}
    only_parents = {each for cluster in clusters for each in cluster.backups if is_only_parent(cluster, each)}
    for row, listed in zip(rows, backups, strict=True):
        backup = judged.get(listed.location, listed)
        keeps = expiry.keeps.get(backup, [])
        pins = [each for each in keeps if each.rule == "pinned"]
        is_known = backup in expiry.keeps and not (expiry.rules_of(backup).is_empty or expiry.is_one_backup)
        keeps = keeps if is_known else pins
        yield replace(
            row,
            only_parent=backup in only_parents,
            pinned=bool(pins),
            kept_for=list(map(_describe_keep, keeps)) if keeps or is_known else None,
            kept_until=_time_or_none(kept_until(keeps)),
        )


def _describe_keep(keep: Keep) -> ListedReason:
    return ListedReason(rule=keep.rule, period=keep.period, reason=keep.reason, until=_time_or_none(keep.until_seconds))


def _time_or_none(seconds: float | None) -> str | None:
    return format_time(seconds) if seconds else None


def _describe_all(backups: list[KnownBackup], catalog: Catalog, place: Store) -> list[Listed]:
    # Without a record, a backup's version takes a request. A cluster has only one, so its last sound backup is asked.
    samples = {each.system_id: each for each in backups if each.system_id and each.is_finished and not each.trouble}
    majors = dict(zip(samples, in_parallel(place, lambda backup: backup.major, list(samples.values())), strict=True))
    return [_describe(backup, catalog, place, majors.get(backup.system_id or 0)) for backup in backups]


def _describe(backup: KnownBackup, catalog: Catalog, place: Store, major: int | None) -> Listed:
    stored, parent = backup.stored, catalog.parent_of(backup)
    ended_seconds = backup.earliest_end_seconds if backup.is_finished else None
    compressions = [archive.compression for archive in stored.archives.values() if archive.compression]
    return Listed(
        location=backup.location,
        name=backup.location.removeprefix(f"{place.location.rstrip('/')}/"),
        finished=backup.is_finished,
        time=format_time(backup.started_seconds),
        running=False if backup.is_finished else is_being_written(stored),
        end_time=format_time(ended_seconds) if ended_seconds else None,
        age_seconds=max(0, int(time.time() - ended_seconds)) if ended_seconds else None,
        major=backup.record.major if backup.record else major,
        bytes=backup.stored_bytes,
        format="plain" if stored.is_plain else "+".join(["tar", *compressions[:1]]),
        label=backup.label,
        incremental=backup.parent is not None if backup.start else None,
        parent=parent.location if parent else None,
        timeline=backup.start.timeline if backup.start else None,
        start_lsn=format_lsn(backup.start.lsn) if backup.start else None,
        end_lsn=format_lsn(backup.end_lsn) if backup.end_lsn else None,
        problem=catalog.flaw(backup) if backup.is_finished else None,
        doubt=backup.doubt,
        damaged_pages=backup.damaged_pages,
        id=backup.id,
        system_id=str(backup.system_id) if backup.system_id else None,
        encrypted=stored.is_encrypted,
        recipients=backup.recipients,
    )


def _describe_archives(place: Place) -> Iterator[ListedArchive]:
    for cluster in place.clusters:
        if cluster.archive and cluster.archive in place.archives:
            successor = str(cluster.successor.system_id) if cluster.successor else None
            listed = ListedArchive(
                location=cluster.archive.store.location, system_id=str(cluster.system_id), successor=successor
            )
            try:
                recovery = recover(cluster)
                found = [*(recovery.findings if cluster.is_in_use else []), *lost_own_wal(cluster)]
                findings = weigh(found, Asker.LIST).notices
                listed = replace(listed, recovery=describe_route(recovery.route), findings=findings)
                yield _with_windows(listed, cluster)
            except (IdentityError, *UNREADABLE) as error:
                yield replace(listed, problem=error.message)


def describe_route(route: Route | None) -> ListedRecovery | None:
    if not route:
        return None
    reach = route.reach
    last_commit = format_moment(reach.commit_microseconds) if reach.commit_microseconds else None
    lsn = format_lsn(reach.lsn)
    return ListedRecovery(backup=route.backup.location, timeline=reach.timeline, lsn=lsn, last_commit=last_commit)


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
        alone=[
            encodable(each.location)
            for each in without_only_parents(cluster, backups)
            if index.alone.is_alone(each) and has_wal(cluster, each)
        ],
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
