"""A server whose nightly backups span months, by a faked clock."""

import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from harness.archiving import archive_now
from harness.cluster import Cluster
from harness.command import Result, bbpipe
from harness.marks import mark
from histories.clock import clock_environment


class Nights:
    """The server must have the table of marks. Its clock and that of the commands are moved together.

    Choose dates in the future. Files keep their true times, which must not be later than the faked ones.
    """

    def __init__(self, server: Cluster, place: object, env: dict[str, str] | None = None) -> None:
        self.server = server
        self.place = place
        self.marks: dict[str, list[int]] = {}
        """The marks that each backup has, by its name."""
        self._store_env = env or {}
        self._clock: dict[str, str] = {}
        self._count = 0

    def go_to(self, day: str) -> None:
        """Restart the server at noon of that day, in UTC."""
        offset_seconds = int(datetime.fromisoformat(f"{day}T12:00Z").timestamp() - time.time())
        self._clock = clock_environment(1) | {"FAKETIME": f"{offset_seconds:+}"}
        if self.server.is_alive:
            self.server.stop()
        self.server.start(environment=self._store_env | self._clock)

    def write(self) -> SimpleNamespace:
        """Commit the next mark, in a segment of its own."""
        self._count += 1
        moment = mark(self.server, self._count)
        archive_now(self.server)
        return moment

    def back_up(self, day: str, *options: str) -> SimpleNamespace:
        """Take a backup that is named for the day, between two marks. Return the second."""
        self.go_to(day)
        self.write()
        self.run("backup", self.server.dsn, f"{self.place}/{day}", "--compress=lz4", *options)
        self.marks[day] = list(range(1, self._count + 1))
        self.write()
        return self.write()

    def run(self, *arguments: object, **how: Any) -> Result:
        return bbpipe(*arguments, env=self._store_env | self._clock, **how)

    def expire(self, *options: str) -> list[str]:
        """Return the names of the backups that stay."""
        report = self.run("expire", self.place, *options, "--json").report
        return [Path(each["location"]).name for each in report["kept"]]

    def listed(self, *options: str) -> dict[str, Any]:
        return {row["name"]: row for row in self.run("list", self.place, *options, "--json").report}
