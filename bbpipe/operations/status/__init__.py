"""Says whether a place's backups and WAL are in order."""

import os
import time

from bbpipe.config import Job
from bbpipe.config.load import Values, convert_job, merged
from bbpipe.operations.requests import Audience, StatusRequest
from bbpipe.operations.results import PlaceStatus
from bbpipe.operations.settings import place_in_config, place_of, values_of
from bbpipe.operations.status.model import Demands
from bbpipe.operations.status.place import assess_place
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, UsageError, encodable, spell
from bbpipe.pipeline.files import lies_in
from bbpipe.plan.stores import store_at
from bbpipe.repository.findings import unknown_codes
from bbpipe.repository.location import absolute_location

STORE_RETRY_SECONDS = 20
"""By default, a store that is out for longer is reported, and not waited for."""


def status(request: StatusRequest, audience: Audience) -> PlaceStatus:
    demands = Demands(request=request, now_seconds=time.time())
    location = os.fspath(request.place or "")
    try:
        UsageError.raise_for(list(unknown_codes(request.accept or ())))
        location = place_of(request, request.place)
        values = _values_of(request)
        job = convert_job(merged(values, {"source": {"type": "replication"}, "target": {"type": "blackhole"}}))
        if job.s3.as_of is not None:
            hint = f"leave out {spell('s3.as_of')}, or use `list`"
            raise UsageError("status says how a place is now, and not how it was", hint)
        if asks_server := _names_server(request, values, job, location):
            outlet.connect(audience.observe)
        return assess_place(store_at(location, job), demands, job if asks_server else None)
    except UsageError:
        raise
    except BbpipeError as error:
        return PlaceStatus(place=encodable(location), problems=error.problems)


def _values_of(request: StatusRequest) -> Values:
    flags = {
        "max_wait_seconds": request.max_wait,
        "slot": request.slot,
        "ask_server": False if request.no_server else None,
    }
    given: Values = {"status": {key: value for key, value in flags.items() if value is not None}}
    if request.dsn is not None:
        given["source"] = {"dsn": request.dsn}
    patience = {section: {"retry_seconds": STORE_RETRY_SECONDS} for section in ("s3", "azure")}
    return merged(patience, values_of(request, given))


def _names_server(request: StatusRequest, values: Values, job: Job, location: str) -> bool:
    """The server of a backup job has no say on another place, such as a copy that is brought up to date each night."""
    source = values.get("source")
    if not (job.status.ask_server and isinstance(source, dict) and source.keys() & {"dsn", "options"}):
        return False
    if request.dsn is not None or not request.place:
        return True
    try:
        own = place_in_config(request)
    except UsageError:
        return True
    return not own or lies_in(os.path.realpath(absolute_location(own)), os.path.realpath(location))
