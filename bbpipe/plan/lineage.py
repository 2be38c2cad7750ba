"""Gathers what the planner knows for a new backup's record: its label, its parent, and its order among backups."""

from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import BbpipeError
from bbpipe.plan.base import Plan
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.foresight import source_system_id
from bbpipe.repository.location import Location
from bbpipe.stages.filters.describe import Lineage
from bbpipe.stages.sinks.chain import Link

if TYPE_CHECKING:
    from bbpipe.repository.backup import Backup
    from bbpipe.server.lineage.proof import Server


def look_at_server(plan: Plan) -> "AbstractContextManager[Server]":
    """Connect to the chosen server in the way of the job's source."""
    # This is imported here so that a full backup, which does not need it, starts sooner.
    from bbpipe.server.lineage import servers

    if plan.pgdata or plan.is_over_sql:
        return servers.server_over_sql(choose_server(plan), plan.pgdata)
    return servers.server_over_replication(choose_server(plan))


def find_parent(plan: Plan) -> None:
    if plan.job.source.incremental_from:
        from bbpipe.plan.parent import choose_parent

        plan.parent = choose_parent(plan, plan.job.source.incremental_from)


def plan_lineage(plan: Plan) -> Lineage | None:
    """Return the planner's part of the record, or None if this job stores no manifest to hold a record."""
    source, target, parent = plan.job.source, plan.job.target, plan.parent
    if source.manifest == "off" or not plan.job.kind.writes_target:
        return None
    has_neighbours = plan.job.kind.makes_archives and not Location(target.path).is_stdio
    return Lineage(
        label=source.label,
        parent=parent.link if parent else None,
        doubt=parent.doubt if parent else None,
        reading=parent.reading if parent else None,
        has_wal=plan.job.wal.method != "none",
        follows_seconds=_last_in_place(plan) if has_neighbours else None,
        is_needed_first=Location(target.path).is_stdio,
    )


def archived_wal_links(plan: Plan) -> list[Link]:
    """Return the filter by which a backup without WAL waits for the archive in its place, if this job needs it."""
    job = plan.job
    if job.wal.method != "none" or not job.kind.writes_target or Location(job.target.path).is_stdio:
        return []
    from bbpipe.plan.stores import store_at
    from bbpipe.stages.filters.archived import AwaitArchivedWal

    backup, wait_seconds = store_at(job.target.path, job), job.archive.wait_seconds
    return [partial(AwaitArchivedWal, backup=backup, wait_seconds=wait_seconds, accepted=job.source.accept)]


def _last_in_place(plan: Plan) -> float | None:
    """Return the latest time by which the backups in the target's place are ordered, so that the new one can follow it.

    Return None if they cannot be read: the store's credentials, or this user, may have access only to the target.
    """
    # These are imported here so that a clone, which does not need them, starts sooner.
    from bbpipe.plan.place import place_of_target
    from bbpipe.repository.stores.base import in_parallel

    try:
        place = place_of_target(plan)
        backups = place.survey.backups if place.store.exists() else []
        found = list(filter(None, in_parallel(place.store, _order_and_cluster, backups)))
    except BbpipeError:
        return None
    system_ids = {system_id for _, system_id in found if system_id}
    if plan.series and system_ids and source_system_id(plan) not in system_ids:
        plan.notice(
            f"{place.location} has so far held only backups of another cluster",
            "that is to be expected after pg_upgrade; otherwise a restore from there must be told the cluster",
        )
    return max((order_seconds for order_seconds, _ in found), default=0)


def _order_and_cluster(backup: "Backup") -> tuple[float, int | None] | None:
    """This reads only the manifest's two ends. None if the backup is unfinished, or cannot be read."""
    with suppress(BbpipeError):
        if backup.manifest:
            return backup.order_seconds, backup.record.system_id if backup.record else backup.glimpse.system_id
    return None
