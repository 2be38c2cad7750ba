"""Two network namespaces joined by shaped links, set up for MPTCP. Needs root."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

SERVER_ADDRESS = "10.77.1.1"
_numbers = count()


@dataclass(frozen=True)
class Links:
    server: list[str]
    """A command prefix that runs the command on the server's side."""
    client: list[str]

    def go_silent(self) -> None:
        """From now on the server's side answers nothing, as after a power cut."""
        _run(*self.server, "ip", "address", "flush", "dev", "link1")


@contextmanager
def shaped_links(number: int, bits_per_second: int | None) -> Iterator[Links]:
    """The rate is that of each link, from the server to the client. The server offers all its addresses."""
    names = [f"bbpipe-{side}-{os.getpid()}-{next(_numbers)}" for side in ("server", "client")]
    server, client = (["ip", "netns", "exec", name] for name in names)
    with ExitStack() as stack:
        for name, side in zip(names, (server, client), strict=True):
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "delete", name)
            _run(*side, "ip", "link", "set", "lo", "up")
            _run(*side, "ip", "mptcp", "limits", "set", "subflows", 8, "add_addr_accepted", 8)
        for link in range(1, number + 1):
            device = f"link{link}"
            _run(*server, "ip", "link", "add", device, "type", "veth", "peer", "name", device, "netns", names[1])
            for host, side in enumerate((server, client), 1):
                _run(*side, "ip", "address", "add", f"10.77.{link}.{host}/24", "dev", device)
                _run(*side, "ip", "link", "set", device, "up")
            if bits_per_second:
                shape = ["tbf", "rate", f"{bits_per_second}bit", "burst", "256kb", "latency", "20ms"]
                _run(*server, "tc", "qdisc", "add", "dev", device, "root", *shape)
            if link > 1:
                _run(*server, "ip", "mptcp", "endpoint", "add", f"10.77.{link}.1", "dev", device, "signal")
        yield Links(server, client)


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} failed: {done.stderr}")
