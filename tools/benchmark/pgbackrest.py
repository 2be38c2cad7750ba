"""pgBackRest as a peer, with lz4 and all cores."""

import os
from pathlib import Path
from typing import ClassVar

from benchmark.timing import Run, timed
from harness.account import as_server_account, make_server_dir
from harness.cluster import Cluster


class Backrest:
    SETTINGS: ClassVar[dict[str, str]] = {"archive_mode": "on", "archive_command": "true pgbackrest"}
    """It insists on archiving. None is done, which spares it the copying of WAL."""

    def __init__(self, source: Cluster) -> None:
        self._source = source

    def back_up(self, repository: Path) -> Run:
        source = self._source
        server = [f"--pg1-path={source.datadir}", f"--pg1-port={source.port}", f"--pg1-socket-path={source.socket_dir}"]
        self._run(make_server_dir(repository), "stanza-create", *server, "--pg1-user=postgres")
        options = ["--type=full", "--start-fast", "--compress-type=lz4", "--no-archive-check", "--checksum-page"]
        return self._run(repository, "backup", *server, "--pg1-user=postgres", *options, _processes())

    def restore(self, repository: Path, target: Path) -> Run:
        return self._run(repository, "restore", f"--pg1-path={target}", _processes())

    def _run(self, repository: Path, *arguments: str) -> Run:
        common = ["--no-config", "--stanza=bench", f"--repo1-path={repository}", "--log-level-file=off"]
        return timed([*as_server_account(), "pgbackrest", *common, f"--lock-path={repository}-locks", *arguments])


def _processes() -> str:
    return f"--process-max={len(os.sched_getaffinity(0))}"
