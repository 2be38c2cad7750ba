"""The servers that a connection string can lead to."""

import os
import socket
from itertools import zip_longest

from bbpipe.server.endpoint import Endpoint, NetworkRoute


def routes_of(endpoint: Endpoint) -> list[NetworkRoute]:
    """Return a route for each address of each host, in the order given. This resolves names, but does not connect."""
    if endpoint.route:
        return [endpoint.route]
    hosts, addresses, ports = (endpoint.setting(name).split(",") for name in ("host", "hostaddr", "port"))
    if len(ports) == 1:
        ports *= max(len(hosts), len(addresses))
    routes = []
    for host, address, port in zip_longest(hosts, addresses, ports, fillvalue=""):
        is_socket = not host or host.startswith(("/", "@"))
        found = [address] if address or is_socket else _addresses_of(host)
        routes += [NetworkRoute(host, each, port) for each in found]
    return list(dict.fromkeys(routes))


def _addresses_of(host: str) -> list[str]:
    """Resolve the host. If that fails, return one empty address, so that libpq looks it up and reports the error."""
    try:
        answers = socket.getaddrinfo(os.fsencode(host), None, type=socket.SOCK_STREAM)
    except OSError:
        return [""]
    return [socket.getnameinfo(answer[4], socket.NI_NUMERICHOST)[0] for answer in answers]
