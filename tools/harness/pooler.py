"""A throwaway PgBouncer in front of a server."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from psycopg import pq

from harness.account import as_server_account, scratch_dir
from harness.cluster import Cluster
from harness.ports import reserve_port
from harness.waiting import wait_until

_CONFIG = """\
[databases]
* = host=127.0.0.1 port={server_port} user=postgres dbname=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
default_pool_size = 1
ignore_startup_parameters = replication
"""


@contextmanager
def pgbouncer(cluster: Cluster, mode: str) -> Iterator[str]:
    """Gives its DSN. The clients of a database take turns on one session, so each sees what the last has left."""
    with scratch_dir() as home, reserve_port() as reservation:
        port = reservation.getsockname()[1]
        config = home / "pgbouncer.ini"
        config.write_text(_CONFIG.format(server_port=cluster.port, port=port, mode=mode))
        config.chmod(0o644)
        dsn = f"host=127.0.0.1 port={port} user=postgres"
        command = [*as_server_account(), "setpriv", "--pdeathsig=KILL", "pgbouncer", "--quiet", str(config)]
        with subprocess.Popen(command, cwd="/") as process:
            try:
                wait_until(lambda: pq.PGconn.ping(dsn.encode()) == pq.Ping.OK, "PgBouncer to start", 20)
                yield dsn
            finally:
                process.kill()
