"""Where a server is and how to reach it."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Literal

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from bbpipe.pipeline.errors import UsageError

MptcpChoice = Literal["off", "prefer", "require"]
HOST_LISTS = ("host", "hostaddr", "port")


@dataclass(frozen=True)
class NetworkRoute:
    """The libpq options that lead to one address. An empty one has libpq's default."""

    host: str
    """The host's name is kept beside its address, since certificates and password files are matched by name."""
    hostaddr: str
    port: str


@dataclass(frozen=True)
class Endpoint:
    options: dict[str, str] = field(repr=False)
    """The libpq options, as the user gave them. They may hold a password."""
    mptcp: MptcpChoice
    timeout_seconds: float
    """How long the server may stay silent when an answer is due. 0 means no limit."""
    defaults: dict[str, str] = field(default_factory=dict, repr=False)
    """What libpq adds to the options, from a service file and the environment."""
    route: NetworkRoute | None = None
    """If set, every connection goes to this address, even if the options name others."""
    is_chosen: bool = False
    """Whether the route's server has met target_session_attrs. If so, it stays in use even if it is promoted."""

    def setting(self, name: str) -> str:
        """Return an option's value from `options` or else `defaults`, or an empty string if neither has it."""
        return self.options.get(name, self.defaults.get(name, ""))

    def overrides(self) -> dict[str, str]:
        """The options that bbpipe puts in the place of the user's, to stay with one server."""
        options = asdict(self.route) if self.route else {}
        if self.is_chosen:
            options["target_session_attrs"] = "any"
        return options


def parse_dsn(dsn: str, overrides: Mapping[str, str]) -> dict[str, str]:
    if re.search(r"[^\S \t\r\n]\w+=", dsn):
        raise UsageError("the connection string has a non-breaking or other unusual space", "retype it with plain ones")
    try:
        return {name: str(value) for name, value in conninfo_to_dict(make_conninfo(dsn, **overrides)).items()}
    except (ProgrammingError, UnicodeError) as error:
        # libpq's message quotes the text that it could not read, so leave it out if that may hold a password.
        cause = "" if "password" in dsn.lower() or "@" in dsn else f": {str(error).strip()}"
        raise UsageError(
            f"the connection string is not valid{cause}",
            'write it as "host=db1 user=replicator" or "postgresql://replicator@db1"',
        ) from None


def routes_of(endpoint: Endpoint) -> list[NetworkRoute]:
    """Return a route for each address of each host, in the order given. This resolves names, but does not connect."""
    if endpoint.route:
        return [endpoint.route]
    routes = []
    for host, address, port in host_rows(endpoint.defaults | endpoint.options):
        is_socket = not host or host.startswith(("/", "@"))
        found = [address] if address or is_socket else _addresses_of(host)
        routes += [NetworkRoute(host, each, port) for each in found]
    return list(dict.fromkeys(routes))


def host_rows(options: Mapping[str, str]) -> list[tuple[str, str, str]]:
    """Pair the entries of libpq's three lists. A single port holds for all the hosts."""
    hosts, addresses, ports = (options.get(name, "").split(",") for name in HOST_LISTS)
    if len(ports) == 1:
        ports *= max(len(hosts), len(addresses))
    return list(zip_longest(hosts, addresses, ports, fillvalue=""))


def _addresses_of(host: str) -> list[str]:
    """Resolve the host. If that fails, return one empty address, so that libpq looks it up and reports the error."""
    try:
        answers = socket.getaddrinfo(os.fsencode(host), None, type=socket.SOCK_STREAM)
    except OSError:
        return [""]
    return [socket.getnameinfo(answer[4], socket.NI_NUMERICHOST)[0] for answer in answers]
