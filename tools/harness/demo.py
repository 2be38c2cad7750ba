"""Clones a throwaway server, starts the clone, and compares the rows."""

import subprocess
import sys

from harness.account import scratch_dir
from harness.cluster import Cluster
from harness.command import program_path
from harness.postgres import find_postgres, forget_callers_servers
from harness.proof import verifybackup

PGBENCH_SCALE = 30
CONFIG = """\
[source]
type = "replication"
dsn = "{dsn}"
checkpoint = "fast"

[target]
type = "directory"
path = "{path}"
"""


def step(text: str) -> None:
    print(f"\n== {text}", flush=True)


def describe(name: str, cluster: Cluster) -> str:
    """Prints what a server holds, and returns the digest of its rows."""
    digest = cluster.digest()
    accounts = cluster.value("SELECT count(*) FROM pgbench_accounts")
    print(f"{name:6}  port {cluster.port}  {accounts:,} accounts  digest of all rows {digest[:16]}")
    return digest


def main() -> None:
    forget_callers_servers()
    postgres = find_postgres()
    step(f"Starting a throwaway PostgreSQL {postgres.version} and filling it")
    with scratch_dir() as home, Cluster.create(postgres, home / "source") as source:
        source.pgbench_init(PGBENCH_SCALE)
        config, clone_dir = home / "clone.toml", home / "clone"
        config.write_text(CONFIG.format(dsn=source.dsn, path=clone_dir))

        step(f"bbpipe run --config {config}")
        print(config.read_text(), flush=True)
        if code := subprocess.call([program_path(), "run", "--config", config]):
            sys.exit(code)

        step("Checking the clone with pg_verifybackup, and starting a server on it")
        verifybackup(postgres, clone_dir)
        with Cluster.adopt(postgres, clone_dir) as clone:
            if describe("source", source) != describe("clone", clone):
                sys.exit("The rows differ.")
    step("The rows match. Both servers are stopped, and their files are removed.")


if __name__ == "__main__":
    main()
