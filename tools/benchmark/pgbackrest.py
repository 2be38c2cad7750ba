"""pgBackRest as a peer: on the database's host, or from another one through its TLS server."""

import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from benchmark.checks import relation_bytes
from benchmark.host_memory import take_back
from benchmark.timing import Run, timed
from harness.account import as_server_account, give_to_server, make_server_dir, scratch_dir
from harness.certificates import Certificates, make_certificates
from harness.cluster import Cluster
from harness.ports import reserve_port
from harness.postgres import tools_dir
from harness.s3 import ACCESS_KEY, BUCKET, SECRET_KEY, S3Server
from harness.waiting import wait_until

STANZA = "bench"
CORES = len(os.sched_getaffinity(0))
PROGRAM = [str(tools_dir() / "pgbackrest/bin/pgbackrest"), "--no-config", "--log-level-file=off"]
_BACKUP = ["backup", "--start-fast", "--no-archive-check", "--no-checksum-page"]
"""Not checking pages saves it a little time, though bbpipe checks them. No `buffer-size` beat its default."""


@dataclass(frozen=True)
class Backrest:
    """On the database's host. With a `store`, a repository's path is the prefix of its keys."""

    SETTINGS: ClassVar[dict[str, str]] = {"archive_mode": "on", "archive_command": "true pgbackrest"}
    """It insists on archiving. None is done, which spares it the copying of WAL."""

    source: Cluster
    method: str = "lz4:1"
    """As bbpipe spells it."""
    processes: int = CORES
    restore_processes: int | None = None
    """If it differs."""
    encrypts: bool = False
    store: S3Server | None = None
    tuning: Sequence[str] = ()

    @classmethod
    def to_store(cls, source: Cluster, method: str, store: S3Server) -> Self:
        """Many processes fill a slow link best. Chunks larger than its default bring nothing, and 64 MiB is slower."""
        return cls(source, method, 4 * CORES, store=store, tuning=["--repo1-storage-prefetch=8"])

    def back_up(self, repository: Path) -> Run:
        if not self.store:
            make_server_dir(repository)
        _run(repository, "stanza-create", *_database_options(self.source), env=self._env())
        return self._back_up(repository, "--type=full")

    def add_incremental(self, repository: Path) -> Run:
        return self._back_up(repository, "--type=incr")

    def _back_up(self, repository: Path, kind: str) -> Run:
        method, level = self.method.replace("zstd", "zst").split(":")
        options = [kind, f"--compress-type={method}", f"--compress-level={level}", "--repo1-bundle"]
        return self._copy(repository, self.processes, *_BACKUP, *_database_options(self.source), *options)

    def restore(self, repository: Path, target: Path, *options: str) -> Run:
        processes = self.restore_processes or self.processes
        return self._copy(repository, processes, "restore", f"--pg1-path={target}", *options)

    def _copy(self, repository: Path, processes: int, *arguments: str) -> Run:
        take_back(relation_bytes(self.source))
        return _run(repository, *arguments, f"--process-max={processes}", *self.tuning, env=self._env())

    def _env(self) -> dict[str, str]:
        cipher = {"PGBACKREST_REPO1_CIPHER_TYPE": "aes-256-cbc", "PGBACKREST_REPO1_CIPHER_PASS": "throwaway"}
        return (cipher if self.encrypts else {}) | (backrest_env(self.store) if self.store else {})


def backrest_env(store: S3Server) -> dict[str, str]:
    """Puts its repository into that store, which must speak TLS."""
    options = {
        "TYPE": "s3",
        "S3_BUCKET": BUCKET,
        "S3_REGION": "us-east-1",
        "S3_ENDPOINT": "localhost",
        "S3_URI_STYLE": "path",
        "S3_KEY": ACCESS_KEY,
        "S3_KEY_SECRET": SECRET_KEY,
        "STORAGE_PORT": store.port,
        "STORAGE_CA_FILE": store.ca,
    }
    return {f"PGBACKREST_REPO1_{name}": str(value) for name, value in options.items()}


@dataclass(frozen=True)
class RemoteBackrest:
    """A client of the TLS server at `port`. It compresses neither on the wire nor in the repository."""

    source: Cluster
    port: int
    certificates: Certificates

    def create_stanza(self, repository: Path) -> None:
        _run(make_server_dir(repository), "stanza-create", *self._options())

    def back_up(self, repository: Path, processes: int) -> Run:
        uncompressed = ["--compress-type=none", "--compress-level-network=0"]
        # Bundles spare it a sync for each small file, and small bundles divide evenly among its processes.
        tuning = ["--repo1-bundle", "--repo1-bundle-size=2MiB", f"--process-max={processes}"]
        take_back(relation_bytes(self.source))
        return _run(repository, *_BACKUP, "--type=full", *self._options(), *uncompressed, *tuning)

    def stored_bytes(self, repository: Path) -> int:
        """Of the cluster's files in the latest backup."""
        paths = (repository / "backup" / STANZA / "latest").glob("*/**/*")
        return sum(path.stat().st_size for path in paths if path.is_file())

    def _options(self) -> list[str]:
        return [
            *_database_options(self.source),
            "--pg1-host=localhost",
            "--pg1-host-type=tls",
            f"--pg1-host-port={self.port}",
            f"--pg1-host-ca-file={self.certificates.ca}",
            f"--pg1-host-cert-file={self.certificates.client_cert}",
            f"--pg1-host-key-file={self.certificates.client_key}",
        ]


@contextmanager
def backrest_server(source: Cluster, wrapper: Sequence[str] = ()) -> Iterator[RemoteBackrest]:
    """`wrapper` runs before root is dropped, and must exec its command."""
    with scratch_dir() as home, reserve_port() as reservation:
        certificates, port = make_certificates(home, "client"), reservation.getsockname()[1]
        give_to_server(home)
        address = ["--tls-server-address=127.0.0.1", f"--tls-server-port={port}"]
        command = [*wrapper, *as_server_account(), "setpriv", "--pdeathsig=TERM", *PROGRAM, "server", *address]
        command += [
            f"--tls-server-auth=client={STANZA}",
            f"--tls-server-ca-file={certificates.ca}",
            f"--tls-server-cert-file={certificates.server_cert}",
            f"--tls-server-key-file={certificates.server_key}",
        ]
        with subprocess.Popen(command, cwd="/", env=os.environ | {"PGBACKREST_LOCK_PATH": str(home)}) as process:

            def ready() -> bool:
                assert process.poll() is None, "pgBackRest's server did not start"
                ping = [*as_server_account(), *PROGRAM, "server-ping", *address]
                return not subprocess.run(ping, capture_output=True).returncode

            try:
                wait_until(ready, "pgBackRest's server to start")
                yield RemoteBackrest(source, port, certificates)
            finally:
                process.terminate()


def _database_options(source: Cluster) -> list[str]:
    socket = [f"--pg1-socket-path={source.socket_dir}", f"--pg1-port={source.port}"]
    return [f"--pg1-path={source.datadir}", *socket, "--pg1-user=postgres"]


def _run(repository: Path, *arguments: str, env: Mapping[str, str] | None = None) -> Run:
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    with scratch_dir() as locks:
        common = [f"--stanza={STANZA}", f"--repo1-path={repository}", f"--lock-path={locks}"]
        return timed([*as_server_account(), "env", *variables, *PROGRAM, *common, *arguments])
