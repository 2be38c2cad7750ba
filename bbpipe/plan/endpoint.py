"""Settles which server a job talks to."""

from contextlib import suppress
from dataclasses import replace

from bbpipe.config import Source
from bbpipe.pipeline.errors import RunError
from bbpipe.plan.base import Plan
from bbpipe.server.commands import probe_slot
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint, NetworkRoute, parse_dsn, routes_of
from bbpipe.server.errors import OBJECT_IN_USE, ServerError
from bbpipe.server.libpq import default_options, loaded_libpq, use_system_files


def endpoint_of(source: Source) -> Endpoint:
    """Return the source's endpoint, which may still lead to any of the servers that the user has named."""
    password = {} if source.password is None else {"password": source.password}
    options = parse_dsn(source.dsn, {**source.options, **password})
    use_system_files()
    return Endpoint(options, source.mptcp or "off", source.timeout_seconds, default_options(options.get("service")))


def choose_server(plan: Plan) -> Endpoint:
    """Return the one server that all the connections of this attempt go to. The first call chooses it."""
    if plan.endpoint:
        return plan.endpoint
    job = plan.job
    # Find libpq before the fork, so that the stages that connect need not each look for it.
    with suppress(LookupError, OSError):
        loaded_libpq()
    endpoint = plan.endpoint = narrow_to_one_server(endpoint_of(job.source), sql=plan.is_over_sql, slot=job.wal.slot)
    if endpoint.is_chosen and (route := endpoint.route):
        plan.choices.append(f"server: {route.hostaddr or route.host}, port {route.port or 5432}")
    return endpoint


def narrow_to_one_server(endpoint: Endpoint, *, sql: bool, slot: str | None = None) -> Endpoint:
    """Return an endpoint that leads to just one server.

    If there are several, libpq chooses by its own rules, in a trial connection of the kind that the job will use.
    `slot` is the name of the job's replication slot.
    """
    routes = routes_of(endpoint)
    if len(routes) == 1:
        # Fix the route even so, because a host name may resolve to another address a moment later.
        return replace(endpoint, route=routes[0])
    scout, route = replace(endpoint, mptcp="off"), None
    if slot and endpoint.setting("load_balance_hosts") == "random":
        # Prefer a server that has the replication slot. An earlier attempt may have left it there, and it would be
        # forgotten if this attempt went to another server.
        route = next((each for each in routes if _has_slot(scout, each, slot)), None)
    if not route:
        with Connection(scout, None, sql=sql) as connection:
            route = connection.route
    return replace(endpoint, route=route, is_chosen=True)


def _has_slot(endpoint: Endpoint, route: NetworkRoute, slot: str) -> bool:
    with suppress(RunError), Connection(replace(endpoint, route=route), None) as connection:
        try:
            probe_slot(connection, slot)
        except ServerError as error:
            return error.sqlstate == OBJECT_IN_USE
        return True
    return False
