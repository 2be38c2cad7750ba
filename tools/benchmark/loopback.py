"""A network of the benchmark's own, whose loopback device can be slowed to the rate of a link. Needs root."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Loopback:
    def __init__(self, bits_per_second: int) -> None:
        self._shape = ["tbf", "rate", f"{bits_per_second}bit", "burst", "256kb", "latency", "20ms"]

    def carried_bytes(self) -> int:
        """All that has crossed it so far, both ways and with the packets' headers."""
        with open("/proc/thread-self/net/dev") as table:
            return next(int(line.split()[1]) for line in table if line.split()[0] == "lo:")

    @contextmanager
    def slowed(self) -> Iterator[None]:
        """All connections and both directions share the rate. Packets are of 64 KiB, so headers take next to none."""
        subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *self._shape], check=True)
        try:
            yield
        finally:
            subprocess.run(["tc", "qdisc", "delete", "dev", "lo", "root"], check=True)


@contextmanager
def own_loopback(bits_per_second: int) -> Iterator[Loopback]:
    """Moves this thread into a new network namespace, where the programs that it starts then run too."""
    with open("/proc/thread-self/ns/net", "rb") as original:
        _check(_libc.unshare(_CLONE_NEWNET))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield Loopback(bits_per_second)
        finally:
            _check(_libc.setns(original.fileno(), _CLONE_NEWNET))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"cannot change the network namespace: {os.strerror(ctypes.get_errno())}")
