"""The least that a client can do: ask for a backup, and read it into one buffer. Needs a trusting server."""

import os
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark.timing import Run
from harness.relay import Message

COMMAND = b"BASE_BACKUP (PROGRESS, CHECKPOINT 'fast', WAIT false, MANIFEST 'yes')"
WAKE_BYTES, WAKE_MILLISECONDS = 256 << 10, 10
"""The floor's client sleeps until this much has come, or for this long."""
_PROTOCOL_3, _TLS_REQUEST = 196608, 80877103
_READY = bytes(Message(b"Z", b"I"))


def drain(port: int, *, tls: bool = False, keep: Callable[[memoryview], object] | None = None) -> Run:
    """Its output has the bytes read, and the CPU time of the server's process."""
    sock = socket.create_connection(("127.0.0.1", port))
    if tls:
        sock.sendall(struct.pack("!II", 8, _TLS_REQUEST))
        assert sock.recv(1) == b"S"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        sock = context.wrap_socket(sock)
    with sock:
        parameters = b"user\0postgres\0replication\0true\0\0"
        sock.sendall(struct.pack("!II", 8 + len(parameters), _PROTOCOL_3) + parameters)
        greeting = b""
        while not greeting.endswith(_READY):
            greeting += sock.recv(4096)
        backend_pid = int.from_bytes(greeting.partition(b"K\0\0\0\x0c")[2][:4])
        since, cpu_since = time.monotonic(), time.thread_time()
        sock.sendall(bytes(Message(b"Q", COMMAND + b"\0")))
        total = _read_reply(sock, keep)
        seconds, cpu_seconds = time.monotonic() - since, time.thread_time() - cpu_since
        ticks = Path(f"/proc/{backend_pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        sender_cpu_seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return Run(seconds, cpu_seconds, {"bytes": total, "sender_cpu_seconds": sender_cpu_seconds})


def _read_reply(sock: socket.socket, keep: Callable[[memoryview], object] | None) -> int:
    buffer, total = memoryview(bytearray(1 << 20)), 0
    for count in _receive(sock, buffer):
        total += count
        if keep:
            keep(buffer[:count])
        if buffer[count - 1] == _READY[-1] and buffer[max(0, count - 18) : count] in (
            _READY,
            b"BASE_BACKUP\0" + _READY,
        ):
            return total
    raise ConnectionError("the server closed the connection")


def _receive(sock: socket.socket, buffer: memoryview) -> Iterator[int]:
    """Yield the number of bytes that each read has put into the buffer, until the connection is closed."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, WAKE_BYTES)
    sock.setblocking(False)
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    # A TLS read gives one record, so there a short count does not mean that the socket is empty.
    reads_all = not isinstance(sock, ssl.SSLSocket)
    while True:
        try:
            count = sock.recv_into(buffer)
        except (BlockingIOError, ssl.SSLWantReadError):
            poller.poll(WAKE_MILLISECONDS)
            continue
        if not count:
            return
        yield count
        if reads_all and count < len(buffer):
            poller.poll(WAKE_MILLISECONDS)
