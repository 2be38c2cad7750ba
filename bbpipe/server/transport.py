"""Says what kind of connection carries a backup, and holds it against the job's wish for MPTCP."""

from bbpipe.contracts.facts import Transport
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.host.tcp import link_was_full
from bbpipe.server.connection import Connection
from bbpipe.server.errors import MPTCP_HINT
from bbpipe.server.sockets import borrowed, transport_of


def transport_on(connection: Connection, *, is_steady: bool = False) -> Transport:
    """Describe the connection as it is now. `is_steady` says that its data has flowed with hardly a pause.

    Only then can the link count as full, since a server that works in bursts also fills its TCP segments.
    """
    with borrowed(connection.pgconn.socket) as sock:
        kind, subflows = transport_of(sock)
        was_full = is_steady and link_was_full(sock)
    return Transport(kind=kind, tls=bool(connection.pgconn.ssl_in_use), subflows=subflows, link_was_full=was_full)


def heed_mptcp(connection: Connection, transport: Transport, context: Context) -> None:
    """If MPTCP was asked for and is not in use, say so, or raise if it was required."""
    if transport.kind == "mptcp" or connection.endpoint.mptcp == "off":
        return
    cause = connection.mptcp_refusal or "the server answered with plain TCP"
    if transport.kind == "unix":
        cause = "the connection is through a Unix socket"
    if connection.endpoint.mptcp == "require":
        raise RunError(f"MPTCP is required, but {cause}", MPTCP_HINT)
    context.notice(f"not using MPTCP: {cause}")
