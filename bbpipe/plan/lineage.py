"""Gathers what the planner knows for a new backup's record: its label, its parent, and its order among backups."""

from contextlib import suppress
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import BbpipeError
from bbpipe.plan.base import Plan
from bbpipe.repository.location import Location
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
