"""Settles which server a job talks to."""

from bbpipe.config import Source
from bbpipe.plan.base import Plan
from stages.server.endpoint import Endpoint, parse_dsn


def endpoint_of(source: Source) -> Endpoint:
    password = {} if source.password is None else {"password": source.password}
    return Endpoint(
        parse_dsn(source.dsn, {**source.options, **password}), source.mptcp or "off", source.timeout_seconds
    )


def choose_server(plan: Plan) -> Endpoint:
    """The endpoint for every connection of this attempt."""
    return endpoint_of(plan.job.source)
