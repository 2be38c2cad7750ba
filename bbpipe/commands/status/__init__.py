"""bbpipe status: says whether a place's backups and WAL are in order."""

import argparse
import time

from bbpipe.commands.output import print_json
from bbpipe.commands.settings import place_of, store_settings_of
from bbpipe.commands.status.model import Demands, PlaceStatus
from bbpipe.commands.status.place import assess_place
from bbpipe.commands.status.text import print_status
from bbpipe.pipeline.errors import EXIT_FAILED, BbpipeError, UsageError, encodable
from bbpipe.plan.stores import store_at
from bbpipe.repository.findings import unknown_codes


def main(options: argparse.Namespace) -> int:
    demands = Demands(
        now_seconds=time.time(),
        max_age_seconds=options.max_age,
        max_lag_seconds=options.max_lag,
        max_drill_age_seconds=options.max_drill_age,
        system_id=options.cluster,
        accepted=options.accept or [],
    )
    location = options.location or ""
    try:
        UsageError.raise_for(list(unknown_codes(demands.accepted)))
        location = place_of(options, options.location)
        status = assess_place(store_at(location, store_settings_of(options)), demands)
    except BbpipeError as error:
        status = PlaceStatus(place=encodable(location), problems=error.problems)
        if isinstance(error, UsageError):
            # The metrics of an earlier run must not go on saying that all is well.
            _write_metrics(status, demands, options.prometheus)
            raise
    if options.json:
        print_json(status)
    else:
        print_status(status, quiet=options.quiet)
    _write_metrics(status, demands, options.prometheus)
    return 0 if status.ok else EXIT_FAILED


def _write_metrics(status: PlaceStatus, demands: Demands, path: str | None) -> None:
    if path is not None:
        from bbpipe.commands.status.metrics import write_metrics

        write_metrics(status, demands.now_seconds, path)
