"""The relay that caps and delays connections changes nothing that they carry."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.narrow import narrowed


def send_and_finish(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def receive_all(sock):
    with sock.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize("round_trip_seconds", [0, 0.03])
def test_bytes_arrive_whole_in_both_directions(round_trip_seconds):
    request, reply = os.urandom(1_000_003), os.urandom(5_000_011)
    with (
        ThreadPoolExecutor(3) as pool,
        socket.create_server(("127.0.0.1", 0)) as listener,
        narrowed(listener.getsockname()[1], 25e6, round_trip_seconds) as port,
        socket.create_connection(("127.0.0.1", port)) as client,
        listener.accept()[0] as server,
    ):
        pool.submit(send_and_finish, client, request)
        pool.submit(send_and_finish, server, reply)
        at_server = pool.submit(receive_all, server)
        assert (receive_all(client) == reply, at_server.result() == request) == (True, True)


def test_sender_learns_that_its_receiver_has_gone():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        narrowed(listener.getsockname()[1], 25e6) as port,
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        listener.accept()[0].close()
        with pytest.raises(ConnectionError):
            while True:
                client.sendall(bytes(1 << 20))
