"""Gathers what the planner knows for a new backup's record: its label, its parent, and its order among backups."""

from functools import partial
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import BbpipeError
from bbpipe.plan.base import Plan
from bbpipe.plan.foresight import Foresight
from bbpipe.repository.location import Location
from bbpipe.stages.chain import Link
from bbpipe.stages.filters.describe import Lineage

if TYPE_CHECKING:
    from bbpipe.plan.parent import Parent


def plan_lineage(plan: Plan, parent: "Parent | None", foresight: Foresight) -> Lineage | None:
    """Return the planner's part of the record, or None if this job stores no manifest to hold a record."""
    source, target = plan.job.source, plan.job.target
    if source.manifest == "off" or target.type not in ("directory", "tar"):
        return None
    has_neighbours = target.type == "tar" and not Location(target.path).is_stdio
    return Lineage(
        label=source.label,
        parent=parent.link if parent else None,
        doubt=parent.doubt if parent else None,
        has_wal=plan.job.wal.method != "none",
        follows_seconds=_last_beside(plan, foresight) if has_neighbours else None,
        is_needed_first=Location(target.path).is_stdio,
    )


def archived_wal_links(plan: Plan) -> list[Link]:
    """Return the filter by which a backup without WAL waits for the archive in its place, if this job needs it."""
    job = plan.job
    if job.wal.method != "none" or job.target.type not in ("directory", "tar") or Location(job.target.path).is_stdio:
        return []
    from bbpipe.plan.stores import store_at
    from bbpipe.stages.filters.archived import AwaitArchivedWal

    place = store_at(job.target.path, job).parent()
    return [partial(AwaitArchivedWal, place=place, wait_seconds=job.archive.wait_seconds, accepted=job.source.accept)]


def _last_beside(plan: Plan, foresight: Foresight) -> float | None:
    """Return the latest time by which the backups beside the target are ordered, so that the new one can follow it.

    Return None if they cannot be read: the store's credentials, or this user, may have access only to the target.
    """
    # These are imported here so that a clone, which does not need them, starts sooner.
    from bbpipe.plan.stores import store_at
    from bbpipe.repository.survey import neighbours_in

    try:
        neighbours = neighbours_in(store_at(plan.job.target.path, plan.job).parent())
    except BbpipeError:
        return None
    if plan.series and (others := [each for each in neighbours if each.system_id not in (None, foresight.system_id)]):
        plan.warn(
            f"the backups beside this one are not all of this cluster: {others[-1].location} is of another",
            "check the server and the path; a restore from that place takes the latest, of whichever cluster",
        )
    return neighbours[-1].order_seconds if neighbours else 0
