"""Lets only one run at a time take a backup into a series, from whichever host."""

import random
import time

from bbpipe.pipeline.errors import RunError
from bbpipe.plan.base import Plan
from bbpipe.plan.place import place_of_target
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.hold import Hold, remove_holds, sort_out, stored_holds
from bbpipe.repository.holding import RUN_LEASE_SECONDS, Holding, new_hold

_MAX_TIES = 8
_MAX_PAUSE_SECONDS = 0.5


def hold_series(plan: Plan) -> None:
    """Refuse the job if another run of it is under way. A hold that cannot be written stops no backup."""
    assert plan.series
    place = place_of_target(plan).store
    series = plan.series.removeprefix(place.location).lstrip("/")
    holding, rival = Holding(place, new_hold("a backup", series=series)), None
    plan.holds.holdings.append(holding)
    # The target makes a new place, with the right owner and mode. The hold is written once it has.
    if not place.exists():
        return
    try:
        with place.hurried():
            rival = _compete(holding)
    except RunError as error:
        plan.notice(f"a second run of this job would not be noticed: {error.message}")
    if rival:
        plan.weigh(
            Finding(
                Code.ALREADY_RUNNING,
                f"{rival.holder} is already writing to {plan.series}",
                f"let it finish; if it has died, it stops counting within {RUN_LEASE_SECONDS // 60} minutes",
                if_accepted="take a second backup at the same time",
                facts={"holder": rival.holder},
            )
        )


def _compete(holding: Holding) -> Hold | None:
    """Write the hold, or return that of the run which came first.

    Each run writes and then looks, so at least one of two sees the other. Whoever does steps back, and tries again.
    """
    for _ in range(_MAX_TIES):
        if rival := _rival_of(holding):
            break
        holding.write()
        if not (rival := _rival_of(holding)):
            break
        holding.release()
        time.sleep(random.uniform(0, _MAX_PAUSE_SECONDS))
    return rival


def _rival_of(holding: Holding) -> Hold | None:
    place, series = holding.place, holding.hold.series
    others = [each for each in stored_holds(place) if each.hold.series == series and each.token != holding.token]
    live, lapsed = sort_out(place, others, dry_run=False)
    remove_holds(place, lapsed)
    return live[0].hold if live else None
