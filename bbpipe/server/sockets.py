"""Operations on libpq's socket: keepalives, the way it closes, and the swap to Multipath TCP."""

import os
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal

_IPPROTO_MPTCP, _SOL_MPTCP, _MPTCP_INFO = 262, 284, 1
_KEEPALIVE_PROBES = 6
_MAX_KEEPALIVE_SECONDS = 32767
_LIBPQ_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT),
)


@contextmanager
def borrowed(fd: int) -> Iterator[socket.socket]:
    """Wrap the descriptor in a socket object for the block, and leave it open afterwards."""
    sock = socket.socket(fileno=fd)
    try:
        yield sock
    finally:
        sock.detach()


def bound_silence(sock: socket.socket, options: Mapping[str, str], timeout_seconds: float) -> None:
    """Set keepalives that notice a dead peer within the timeout, even while the server rightly has nothing to say."""
    if sock.family == socket.AF_UNIX or not timeout_seconds:
        return
    half_seconds = min(timeout_seconds / 2, _MAX_KEEPALIVE_SECONDS)
    for name, option, value in (
        ("keepalives_idle", socket.TCP_KEEPIDLE, half_seconds),
        ("keepalives_interval", socket.TCP_KEEPINTVL, half_seconds / _KEEPALIVE_PROBES),
        ("keepalives_count", socket.TCP_KEEPCNT, _KEEPALIVE_PROBES),
    ):
        if name not in options:
            sock.setsockopt(socket.IPPROTO_TCP, option, max(1, int(value)))


def reset_on_close(sock: socket.socket, *, wanted: bool) -> None:
    """Have the kernel end the connection with a reset, even if this process is killed."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1 if wanted else 0, 0))


def await_close(sock: socket.socket, timeout_seconds: float) -> None:
    """Wait until the peer has closed its end, or the timeout has passed."""
    deadline = time.monotonic() + timeout_seconds
    with suppress(OSError):
        while (left_seconds := deadline - time.monotonic()) > 0:
            sock.settimeout(left_seconds)
            if not sock.recv(1 << 16):
                return


def swap_for_mptcp(plain: socket.socket, address: str, port: int) -> None:
    """Replace a socket that has sent nothing with an MPTCP socket to the same address, under the same descriptor."""
    if plain.family == socket.AF_UNIX or plain.proto == _IPPROTO_MPTCP:
        return
    with socket.socket(plain.family, socket.SOCK_STREAM, _IPPROTO_MPTCP) as multipath:
        multipath.setblocking(False)
        for level, option in _LIBPQ_OPTIONS:
            if value := plain.getsockopt(level, option):
                multipath.setsockopt(level, option, value)
        # libpq learns of a failure when it polls, and goes on to its next address.
        multipath.connect_ex((address, port))
        os.dup2(multipath.fileno(), plain.fileno(), inheritable=False)


def transport_of(sock: socket.socket) -> tuple[Literal["tcp", "mptcp", "unix"], int]:
    """The protocol that is really in use, and its number of subflows."""
    if sock.family == socket.AF_UNIX:
        return "unix", 1
    with suppress(OSError):
        return "mptcp", 1 + sock.getsockopt(_SOL_MPTCP, _MPTCP_INFO, 1)[0]
    return "tcp", 1
