"""Records, from outside the product, what a run's processes send on the control socket and whether they pickle."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Frame:
    sender: str
    """The name that `ps` shows for the process."""
    body: bytes


@dataclass(frozen=True)
class Tap:
    """Run a command with `env`, and then read what it did."""

    log: Path

    @property
    def env(self) -> dict[str, str]:
        return {"PYTHONPATH": str(Path(__file__).with_name("tap_site")), "BBPIPE_TEST_TAP": str(self.log)}

    def frames(self) -> list[Frame]:
        """All that was sent through ZeroMQ, but for the addresses that a router puts first."""
        return [Frame(process, bytes.fromhex(body)) for process, body in self._records("frame")]

    def pickle_calls(self) -> list[str]:
        return [f"{call} in {process}" for process, call in self._records("pickle")]

    def _records(self, wanted: str) -> list[tuple[str, str]]:
        records = map(json.loads, self.log.read_text().splitlines())
        return [(process, detail) for kind, process, detail in records if kind == wanted]
