"""Settles which server a job talks to."""

from contextlib import suppress
from dataclasses import replace

from bbpipe.config import Source
from bbpipe.pipeline.errors import RunError
from bbpipe.plan.base import Plan
from bbpipe.stages.server.commands import probe_slot
from bbpipe.stages.server.connection import Connection
from bbpipe.stages.server.endpoint import Endpoint, Route, parse_dsn
from bbpipe.stages.server.errors import OBJECT_IN_USE, ServerError
from bbpipe.stages.server.libpq import default_options, loaded_libpq, use_system_files
from bbpipe.stages.server.routes import routes_of

SERVER_SETTINGS = ("source.dsn", "source.password", "source.incremental_from", "source.manifest")
"""The settings that every source takes which backs up a running server."""


def endpoint_of(source: Source) -> Endpoint:
    """An endpoint that may lead to any of the servers that the user has named."""
    password = {} if source.password is None else {"password": source.password}
    options = parse_dsn(source.dsn, {**source.options, **password})
    use_system_files()
    return Endpoint(options, source.mptcp or "off", source.timeout_seconds, default_options(options.get("service")))


def choose_server(plan: Plan, *, sql: bool = False) -> Endpoint:
    """The endpoint for every connection of this attempt. `sql` is for a source that makes no replication connection."""
    job = plan.job
    # Found before the fork, it need not be looked for by each stage that connects.
    with suppress(LookupError, OSError):
        loaded_libpq()
    endpoint = narrow_to_one_server(endpoint_of(job.source), sql=sql, slot=job.wal.slot)
    if endpoint.is_chosen and (route := endpoint.route):
        plan.choices.append(f"server: {route.hostaddr or route.host}, port {route.port or 5432}")
    return endpoint


def narrow_to_one_server(endpoint: Endpoint, *, sql: bool, slot: str | None = None) -> Endpoint:
    """Where there is a choice, libpq makes it by its own rules, with a connection of the kind that is to be used."""
    routes = routes_of(endpoint)
    if len(routes) == 1:
        # A name may have one address now and another a moment later.
        return replace(endpoint, route=routes[0])
    scout, route = replace(endpoint, mptcp="off"), None
    if slot and endpoint.setting("load_balance_hosts") == "random":
        # An earlier attempt may have left the slot, which would be forgotten if this one went elsewhere.
        route = next((each for each in routes if _has_slot(scout, each, slot)), None)
    if not route:
        with Connection(scout, None, sql=sql) as connection:
            route = connection.route
    return replace(endpoint, route=route, is_chosen=True)


def _has_slot(endpoint: Endpoint, route: Route, slot: str) -> bool:
    with suppress(RunError), Connection(replace(endpoint, route=route), None) as connection:
        try:
            probe_slot(connection, slot)
        except ServerError as error:
            return error.sqlstate == OBJECT_IN_USE
        return True
    return False
