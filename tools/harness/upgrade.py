"""Runs pg_upgrade."""

import subprocess

from harness.account import as_server_account
from harness.cluster import Cluster


def pg_upgrade(old: Cluster, new: Cluster) -> None:
    """Both are stopped, and `new` is fresh from initdb. Within one version, pg_upgrade refuses tablespaces."""
    command = [
        *as_server_account(),
        str(new.postgres.bin("pg_upgrade")),
        *("-b", str(old.postgres.bindir), "-d", str(old.datadir), "-p", str(old.port), "-o", "-c archive_mode=off"),
        *("-B", str(new.postgres.bindir), "-D", str(new.datadir), "-P", str(new.port)),
        *("-U", "postgres", "-s", str(new.socket_dir), "--no-sync"),
    ]
    result = subprocess.run(command, cwd=new.socket_dir, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"pg_upgrade failed:\n{result.stdout}{result.stderr}")
