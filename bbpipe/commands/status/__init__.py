"""bbpipe status: says whether a place's backups and WAL are in order."""

import argparse
import os
import time
from dataclasses import replace

from bbpipe.commands.output import print_json
from bbpipe.commands.settings import place_in_config, place_of, values_of
from bbpipe.commands.status.model import Demands, PlaceStatus
from bbpipe.commands.status.place import assess_place
from bbpipe.commands.status.text import print_status
from bbpipe.config import Job
from bbpipe.config.load import Values, convert_job, merged
from bbpipe.display.base import Display
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import EXIT_FAILED, BbpipeError, UsageError, encodable, spell
from bbpipe.pipeline.files import lies_in
from bbpipe.plan.stores import store_at
from bbpipe.repository.findings import unknown_codes
from bbpipe.repository.location import absolute_location

STORE_RETRY_SECONDS = 20
"""By default, a store that is out for longer is reported, and not waited for."""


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
        values = _values_of(options)
        job = convert_job(merged(values, {"source": {"type": "replication"}, "target": {"type": "blackhole"}}))
        if job.s3.as_of is not None:
            hint = f"leave out {spell('s3.as_of')}, or use `list`"
            raise UsageError("status says how a place is now, and not how it was", hint)
        if _names_server(options, values, job, location):
            demands = replace(demands, server_job=job)
            outlet.connect(Display(verbose=False, quiet=options.quiet).observe)
        status = assess_place(store_at(location, job), demands)
    except BbpipeError as error:
        status = PlaceStatus(place=encodable(location), problems=error.problems)
        if isinstance(error, UsageError):
            # The metrics of an earlier run must not go on saying that all is well.
            _write_metrics(status, options.prometheus)
            raise
    if options.json:
        print_json(status)
    else:
        print_status(status, quiet=options.quiet)
    _write_metrics(status, options.prometheus)
    return 0 if status.ok else EXIT_FAILED


def _values_of(options: argparse.Namespace) -> Values:
    flags = {"max_wait_seconds": options.max_wait, "slot": options.slot, "ask_server": options.ask_server}
    given: Values = {"status": {key: value for key, value in flags.items() if value is not None}}
    if options.dsn is not None:
        given["source"] = {"dsn": options.dsn}
    patience = {section: {"retry_seconds": STORE_RETRY_SECONDS} for section in ("s3", "azure")}
    return merged(patience, values_of(options, given))


def _names_server(options: argparse.Namespace, values: Values, job: Job, location: str) -> bool:
    """The server of a backup job has no say on another place, such as a copy that is brought up to date each night."""
    source = values.get("source")
    if not (job.status.ask_server and isinstance(source, dict) and source.keys() & {"dsn", "options"}):
        return False
    if options.dsn is not None or not options.location:
        return True
    try:
        own = place_in_config(options)
    except UsageError:
        return True
    return not own or lies_in(os.path.realpath(absolute_location(own)), os.path.realpath(location))


def _write_metrics(status: PlaceStatus, path: str | None) -> None:
    if path is not None:
        from bbpipe.commands.status.metrics import write_metrics

        write_metrics(status, time.time(), path)
