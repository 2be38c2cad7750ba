"""What it takes for a copy to count."""

import subprocess
from pathlib import Path

from harness.cluster import Cluster
from harness.postgres import Postgres
from harness.waiting import wait_until


def verifybackup(postgres: Postgres, copy_dir: Path, *options: str) -> None:
    command = [str(postgres.bin("pg_verifybackup")), *options, str(copy_dir)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, f"pg_verifybackup refuses {copy_dir}:\n{result.stderr}"


def amcheck(cluster: Cluster) -> None:
    """Checks every table and index. A standby must have the amcheck extension from its primary."""
    install = [] if cluster.value("SELECT pg_is_in_recovery()") else ["--install-missing"]
    cluster.run("pg_amcheck", "--all", "--heapallindexed", *install)


def assert_restores(postgres: Postgres, copy_dir: Path, source: Cluster | str, *, check_indexes: bool = False) -> None:
    """pg_verifybackup accepts the copy, a server starts on it, and its rows match. This changes the copy.

    `source` is an idle server, or its digest at the time of the copy. A standby catches up first.
    """
    verifybackup(postgres, copy_dir)
    is_standby = (copy_dir / "standby.signal").exists()
    with Cluster.adopt(postgres, copy_dir) as copy:
        if not is_standby:
            wait_until(lambda: not copy.value("SELECT pg_is_in_recovery()"), "recovery to end")
        elif isinstance(source, Cluster):
            copy.wait_for_catchup(source)
        expected = source if isinstance(source, str) else source.digest()
        assert copy.digest() == expected, f"the rows in {copy_dir} differ from the source's"
        if check_indexes:
            if is_standby:
                copy.promote()
            amcheck(copy)
