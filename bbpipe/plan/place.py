"""Finds the place into which a job writes, and gives it its marker."""

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.plan.base import Plan
from bbpipe.plan.stores import store_at
from bbpipe.repository.location import absolute_location
from bbpipe.repository.marker import mark
from bbpipe.repository.place import Place


def place_of_target(plan: Plan) -> Place:
    """All of a job's planning shares this one look at the place. The folder may not exist yet."""
    if not plan.place:
        folder = store_at(absolute_location(plan.series_folder), plan.job) if plan.series_folder else None
        plan.place = Place.around(store_at(plan.job.target.path, plan.job), series_folder=folder)
    return plan.place


def mark_place(plan: Plan, system_id: int | None) -> None:
    """Call this once the backup is finished. The folder around a lone backup does not become a place."""
    try:
        if not (planned := place_of_target(plan)).is_presumed:
            place = Place(planned.store)
            with place.store.hurried():
                mark(place.store)
                if system_id and not place.knows(system_id):
                    place.record_clusters()
    except BbpipeError as error:
        outlet.notice(f"the backup is finished, but its place's marker is not written: {error.message}")
