"""Gathers what the planner knows for a new backup's record: its label, its parent, and its order among backups."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import BbpipeError
from bbpipe.plan.base import Plan
from bbpipe.repository.location import Location
from bbpipe.stages.chain import Link
from bbpipe.stages.filters.describe import Lineage

if TYPE_CHECKING:
    from bbpipe.plan.parent import Parent


def plan_lineage(plan: Plan, parent: "Parent | None") -> Lineage | None:
    """Return the planner's part of the record, or None if this job stores no manifest to hold a record."""
    source, target = plan.job.source, plan.job.target
    if source.manifest == "off" or target.type not in ("directory", "tar"):
        return None
    return Lineage(
        label=source.label,
        parent=parent.link if parent else None,
        doubt=parent.doubt if parent else None,
        has_wal=plan.job.wal.method != "none",
        follows_seconds=_last_beside(plan) if target.type == "tar" and not Location(target.path).is_stdio else None,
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
    return [partial(AwaitArchivedWal, place=place, wait_seconds=job.archive.wait_seconds)]


def _last_beside(plan: Plan) -> float | None:
    """Return the latest time by which the backups beside the target are ordered, so that the new one can follow it.

    Return None if they cannot be read: the store's credentials, or this user, may have access only to the target.
    """
    # These are imported here so that a clone, which does not need them, starts sooner.
    from bbpipe.plan.stores import store_at
    from bbpipe.repository.survey import last_order_seconds

    with suppress(BbpipeError):
        return last_order_seconds(store_at(plan.job.target.path, plan.job).parent())
    return None
