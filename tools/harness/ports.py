"""Ports for servers that cannot pick a free one themselves."""

import socket


def reserve_port() -> socket.socket:
    """While this socket is open, the kernel gives its loopback port to nobody who asks for a free one.

    It never listens, so a server can bind the same port.
    """
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation
