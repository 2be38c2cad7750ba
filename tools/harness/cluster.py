"""Throwaway PostgreSQL servers."""

import atexit
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg.abc import Params, QueryNoTemplate
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL, Identifier, Literal

from harness.account import as_server_account, give_to_server, make_server_dir, scratch_dir, server_account
from harness.certificates import Certificates, make_certificates
from harness.ports import reserve_port
from harness.postgres import Postgres
from harness.waiting import wait_until

Settings = Mapping[str, object]

TEST_SETTINGS: Settings = {
    "fsync": "off",
    "shared_buffers": "32MB",
    "listen_addresses": "127.0.0.1",
    "wal_retrieve_retry_interval": "100ms",
}
SMALL_SEGMENTS = ("--wal-segsize=1",)
"""Arguments for initdb that many tests use, so that they share a template."""
STOP_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}
USER_TABLES = """
    SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND relpersistence = 'p' AND nspname NOT IN ('pg_catalog', 'information_schema')
    ORDER BY 1, 2
"""
# A sum does not depend on the order of the rows, so nothing has to be sorted.
TABLE_DIGEST = SQL("SELECT count(*), sum(hashtextextended(ROW(t.*)::text, 0)) FROM ONLY {} t")


class Cluster:
    """A server on a loopback port and a Unix socket that trusts everyone. `with` stops it afterwards."""

    socket_dir = Path("/tmp")

    def __init__(self, postgres: Postgres, datadir: Path, settings: Settings | None = None) -> None:
        self.postgres = postgres
        self.datadir = datadir
        self.owner = server_account().pw_name
        self._overrides = dict(settings or {})
        self._server: subprocess.Popen[bytes] | None = None
        self._standbys: list[Cluster] = []
        self._log = tempfile.NamedTemporaryFile(prefix="bbpipe-log-")  # noqa: SIM115
        self._reservation = reserve_port()
        self.port: int = self._reservation.getsockname()[1]
        self.dsn = f"host=127.0.0.1 port={self.port} user=postgres"
        self.socket_dsn = f"host={self.socket_dir} port={self.port} user=postgres"

    @classmethod
    def create(
        cls,
        postgres: Postgres,
        path: Path,
        settings: Settings | None = None,
        initdb_args: Sequence[str] = (),
        *,
        fresh: bool = False,
        checksums: bool = True,
        start: bool = True,
    ) -> Self:
        """Makes a cluster with `path` as its data directory. Only a `fresh` one has its own system id."""
        arguments = tuple(initdb_args)
        if checksums:
            arguments = ("--data-checksums", *arguments)
        elif postgres.major >= 18:
            arguments = ("--no-data-checksums", *arguments)
        make_server_dir(path)
        if fresh or initdb_args not in ((), SMALL_SEGMENTS):
            _initdb(postgres, path, arguments)
        else:
            subprocess.run(["cp", "-aT", _template(postgres, arguments), path], check=True)
        cluster = cls(postgres, path)
        summaries = {"summarize_wal": "on"} if postgres.major >= 17 else {}
        cluster.configure({**TEST_SETTINGS, **summaries, **(settings or {})})
        return cluster.start() if start else cluster

    @classmethod
    def adopt(cls, postgres: Postgres, datadir: Path, settings: Settings | None = None, *, start: bool = True) -> Self:
        """Starts a server on a copy just as it is, owner included. Settings go on the command line."""
        cluster = cls(postgres, datadir, settings)
        return cluster.start() if start else cluster

    def configure(self, settings: Settings) -> None:
        """Adds to postgresql.conf, for the next start."""
        with (self.datadir / "postgresql.conf").open("a") as conf:
            for name, value in settings.items():
                quoted = str(value).replace("\\", "\\\\").replace("'", "''")
                conf.write(f"{name} = '{quoted}'\n")

    def start(self, wrapper: Sequence[str] = (), environment: Mapping[str, str] | None = None) -> Self:
        """Starts or restarts the server.

        `wrapper` runs before root is dropped, and must exec its command. Only the server gets `environment`.
        """
        self._signal_and_wait(signal.SIGINT)
        settings = {"port": self.port, "unix_socket_directories": self.socket_dir, **self._overrides}
        command = [*wrapper, *as_server_account(), "setpriv", "--pdeathsig=QUIT"]
        if environment:
            command += ["env", *(f"{name}={value}" for name, value in environment.items())]
        command += [str(self.postgres.bin("postgres")), "-D", str(self.datadir)]
        command += [f"--{name}={value}" for name, value in settings.items()]
        self._server = server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, cwd="/", process_group=0
        )

        def ready() -> bool:
            if server.poll() is not None:
                raise RuntimeError(f"the server on {self.datadir} did not start:\n{self.log()}")
            return psycopg.pq.PGconn.ping(self.socket_dsn.encode()) == psycopg.pq.Ping.OK

        try:
            wait_until(ready, f"the server on {self.datadir} to start", 120)
        except BaseException as error:
            self._signal_and_wait(signal.SIGQUIT)
            if isinstance(error, TimeoutError):
                error.add_note(self.log())
            raise
        return self

    def stop(self, mode: str = "fast") -> None:
        """Shuts down cleanly (`fast`) or as in a crash (`immediate`). It can be started again."""
        self._signal_and_wait(STOP_SIGNALS[mode])

    def _signal_and_wait(self, number: signal.Signals) -> None:
        if self._server is not None:
            self._server.send_signal(number)
            self._server.wait(120)
            self._server = None

    def close(self) -> None:
        """Ends this server and the standbys made from it, for good. Their files stay."""
        for standby in self._standbys:
            standby.close()
        self.stop("immediate")
        self._reservation.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        assert self._server is not None, "the server is not running"
        return self._server.pid

    @property
    def is_alive(self) -> bool:
        return self._server is not None and self._server.poll() is None

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def connect(self, dbname: str = "postgres") -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.socket_dsn, dbname=dbname, autocommit=True)

    def sql(
        self, query: QueryNoTemplate, params: Params | None = None, *, dbname: str = "postgres"
    ) -> list[tuple[Any, ...]]:
        """Runs a query in a session of its own, and returns its rows, if any."""
        with self.connect(dbname) as connection:
            cursor = connection.execute(query, params)
            return cursor.fetchall() if cursor.description is not None else []

    def value(self, query: QueryNoTemplate, params: Params | None = None, *, dbname: str = "postgres") -> Any:
        """The only value of a query's only row."""
        [[value]] = self.sql(query, params, dbname=dbname)
        return value

    def command(self, tool: str, *args: object) -> list[str]:
        """The command line for one of PostgreSQL's programs, aimed at this server, under its account."""
        aim = [f"PGHOST={self.socket_dir}", f"PGPORT={self.port}", "PGUSER=postgres"]
        return [*as_server_account(), "env", "-C/", *aim, str(self.postgres.bin(tool)), *map(str, args)]

    def run(self, tool: str, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(self.command(tool, *args), capture_output=True, text=True, errors="replace")
        if check and result.returncode:
            raise RuntimeError(f"{tool} exited with {result.returncode}:\n{result.stdout}{result.stderr}")
        return result

    def pgbench_init(self, scale: int) -> None:
        """Each unit of scale adds about 15 MiB."""
        self.run("pgbench", "--initialize", "--quiet", f"--scale={scale}")

    @contextmanager
    def pgbench_load(self, clients: int = 2, rate_per_second: int = 200) -> Iterator[None]:
        """Keeps writing to the pgbench tables. No transaction is still open once the block has ended."""
        written = "SELECT count(*) FROM pgbench_history"
        before = self.value(written)
        command = self.command("pgbench", "-n", "-T3600", f"-c{clients}", f"-R{rate_per_second}")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
            try:
                wait_until(lambda: self.value(written) > before, "pgbench to write")
                yield
            finally:
                load.terminate()
        sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'"
        wait_until(lambda: not self.sql(sessions), "pgbench's sessions to end")

    def add_tablespace(self, name: str, path: Path) -> int:
        """Returns the new tablespace's OID."""
        location = Literal(str(make_server_dir(path)))
        self.sql(SQL("CREATE TABLESPACE {} LOCATION {}").format(Identifier(name), location))
        return int(self.value("SELECT oid FROM pg_tablespace WHERE spcname = %s", [name]))

    def make_standby(self, path: Path | None = None, settings: Settings | None = None) -> "Cluster":
        """A running standby, made by pg_basebackup; by default beside this cluster."""
        path = path or self.datadir.with_name(f"{self.datadir.name}-standby{len(self._standbys) + 1}")
        make_server_dir(path).chmod(self.datadir.stat().st_mode)
        locations = self.sql("SELECT oid, pg_tablespace_location(oid) FROM pg_tablespace")
        mappings = [f"-T{old}={path}-tablespace{oid}" for oid, old in locations if old.startswith("/")]
        self.run("pg_basebackup", "-D", path, "-R", "--checkpoint=fast", "--no-sync", *mappings)
        self._standbys.append(Cluster.adopt(self.postgres, path, settings))
        return self._standbys[-1]

    def wait_for_catchup(self, primary: "Cluster") -> None:
        """Waits until this standby has replayed all that `primary`, which may be a standby too, has."""
        if primary.value("SELECT pg_is_in_recovery()"):
            lsn = primary.value("SELECT pg_last_wal_replay_lsn()")
        else:
            # A commit that has written WAL flushes all before it, which is then sent at once.
            primary.sql("SELECT pg_logical_emit_message(true, 'catch up', '')")
            lsn = primary.value("SELECT pg_current_wal_flush_lsn()")
        replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: self.value(replayed, [lsn]), f"{self.datadir} to replay up to {lsn}")

    def path_of(self, relation: str) -> str:
        return str(self.value("SELECT pg_relation_filepath(%s)", [relation]))

    def restartpoint(self, primary: "Cluster") -> None:
        """Gives this standby a restartpoint after all that has happened so far."""
        primary.sql("SELECT pg_logical_emit_message(true, 'checkpoint', '')")
        primary.sql("CHECKPOINT")
        self.wait_for_catchup(primary)
        self.sql("CHECKPOINT")

    def dump(self) -> list[str]:
        """The schema and rows of every database. Unlogged tables are empty in a copy, so their rows are left out."""
        lines = self.run("pg_dumpall", "--no-unlogged-table-data", "--no-sync").stdout.splitlines()
        return [line for line in lines if not line.startswith(("\\restrict", "\\unrestrict", "CREATE TABLESPACE"))]

    def promote(self) -> None:
        assert self.value("SELECT pg_promote()"), self.log()

    def digest(self) -> str:
        """A hash of the rows of every logged user table, in every database."""
        digest = sha256()
        for (dbname,) in self.sql("SELECT datname FROM pg_database WHERE datallowconn ORDER BY 1"):
            with self.connect(dbname) as connection:
                for table in connection.execute(USER_TABLES).fetchall():
                    rows = connection.execute(TABLE_DIGEST.format(Identifier(*table))).fetchone()
                    digest.update(repr((dbname, table, rows)).encode())
        return digest.hexdigest()

    def set_hba(self, *lines: str) -> None:
        """Replaces the rules for TCP connections, and restarts. The Unix socket stays trusted."""
        rules = ["local all all trust", "local replication all trust", *lines, ""]
        (self.datadir / "pg_hba.conf").write_text("\n".join(rules))
        self.start()

    def enable_tls(self) -> Certificates:
        """Restarts with TLS on. The client's certificate names the role postgres."""
        certificates = make_certificates(self.datadir.with_name(f"{self.datadir.name}-tls"))
        for file in (certificates.ca, certificates.server_cert, certificates.server_key):
            give_to_server(Path(shutil.copy(file, self.datadir)))
        self.configure({"ssl": "on", "ssl_ca_file": certificates.ca.name})
        self.start()
        return certificates

    def tls_dsn(self, certificates: Certificates) -> str:
        return make_conninfo(self.dsn, sslmode="verify-full", sslrootcert=str(certificates.ca))


def _initdb(postgres: Postgres, datadir: Path, arguments: Sequence[str]) -> None:
    options = ["--username=postgres", "--auth=trust", "--no-sync", "--locale=C", "--encoding=UTF8"]
    command = [*as_server_account(), str(postgres.bin("initdb")), *options, *arguments, str(datadir)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd="/")


@cache
def _template(postgres: Postgres, arguments: tuple[str, ...]) -> Path:
    """The result of one initdb, kept until this process ends."""
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    datadir = cleanup.enter_context(scratch_dir()) / "template"
    _initdb(postgres, datadir, arguments)
    return datadir
