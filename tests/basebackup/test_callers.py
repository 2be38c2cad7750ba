"""Patroni, repmgr and Barman, from the distribution's packages, with bbpipe as their pg_basebackup.

They run on the distribution's PostgreSQL, which those packages are built for: tools/test --group callers
"""

import json
import os
import subprocess
from contextlib import ExitStack, suppress
from urllib.request import ProxyHandler, Request, build_opener

import psycopg
import pytest

from harness.account import as_server_account, make_server_dir, server_account
from harness.checkout import CHECKOUT
from harness.command import program_path
from harness.ports import reserve_port
from harness.postgres import installations
from harness.proof import assert_restores
from harness.waiting import wait_until

pytestmark = pytest.mark.on_demand("callers")


@pytest.fixture(scope="module")
def postgres():
    return next(each for each in installations() if each.bindir.is_relative_to("/usr/lib"))


@pytest.fixture
def bindir(postgres, workdir):
    """PostgreSQL's programs, with bbpipe in the place of one."""
    (path := workdir / "bin").mkdir()
    for program in postgres.bindir.iterdir():
        (path / program.name).symlink_to(
            program_path("bbpipe-basebackup") if program.name == "pg_basebackup" else program
        )
    return path


def run(*command):
    result = subprocess.run([*as_server_account(), *map(str, command)], capture_output=True, text=True, cwd="/")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def free_ports():
    with ExitStack() as stack:
        yield lambda count: [stack.enter_context(reserve_port()).getsockname()[1] for _ in range(count)]


@pytest.mark.needs("patroni")
@pytest.mark.parametrize("method", ["basebackup", "bbpipe"])
def test_patroni_builds_a_replica_and_builds_it_again(method, bindir, workdir, free_ports):
    ports = {name: free_ports(3) for name in ("one", "two")}

    env = os.environ | {"PATH": f"{os.environ['PATH']}:{program_path().parent}"}

    def start(name):
        database, api, raft = (f"127.0.0.1:{port}" for port in ports[name])
        partners = [f"127.0.0.1:{others[2]}" for other, others in ports.items() if other != name]
        config = {
            "scope": "test",
            "name": name,
            "restapi": {"listen": api, "connect_address": api},
            "raft": {"data_dir": f"{workdir}/{name}-raft", "self_addr": raft, "partner_addrs": partners},
            "bootstrap": {"dcs": {"loop_wait": 1}, "initdb": [{"auth": "trust"}, "data-checksums"]},
            "postgresql": {
                "listen": database,
                "connect_address": database,
                "data_dir": f"{workdir}/{name}",
                "bin_dir": str(bindir),
                "pgpass": f"{workdir}/{name}.pgpass",
                "authentication": {role: {"username": "postgres"} for role in ("superuser", "replication")},
                "parameters": {"unix_socket_directories": "/tmp", "log_replication_commands": "on"},
                "basebackup": {"checkpoint": "fast", "max-rate": "2000M"},
                "create_replica_methods": [method],
                "bbpipe": {"command": str(CHECKOUT / "configs/patroni-delta"), "keep_data": True},
            },
        }
        (workdir / f"{name}.yml").write_text(json.dumps(config))
        process = stack.enter_context(
            subprocess.Popen([*as_server_account(), "patroni", workdir / f"{name}.yml"], stderr=log, cwd="/", env=env)
        )
        stack.callback(process.terminate)

    def ask(name, query):
        with (
            suppress(psycopg.Error),
            psycopg.connect(f"host=127.0.0.1 port={ports[name][0]} user=postgres") as connection,
        ):
            return connection.execute(query).fetchall()

    with (workdir / "log").open("w") as log, ExitStack() as stack:
        start("one")
        start("two")
        streaming = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND application_name IN ('one', 'two')"
        wait_until(lambda: any(ask(name, streaming) for name in ports), "a replica to stream", 120)
        leader, replica = sorted(ports, key=lambda name: not ask(name, streaming))
        with psycopg.connect(f"host=127.0.0.1 port={ports[leader][0]} user=postgres") as connection:
            connection.execute("CREATE TABLE u AS SELECT 7")
        wait_until(lambda: ask(replica, "TABLE u") == [(7,)], "the row to reach the replica")
        request = Request(f"http://127.0.0.1:{ports[replica][1]}/reinitialize", b'{"force": true}')
        build_opener(ProxyHandler({})).open(request, timeout=30).close()
        wait_until(lambda: (workdir / "log").read_text().count("replica has been created") == 2, "the reinit", 120)
        wait_until(lambda: ask(replica, "TABLE u") == [(7,)] and ask(leader, streaming), "the replica to be back")
    said = (workdir / "log").read_text()
    assert ("CREATE_REPLICATION_SLOT bbpipe_" in said, "kept from before" in said) == (True, method == "bbpipe")


@pytest.mark.needs("repmgr")
def test_repmgr_clones_a_standby(postgres, bindir, new_cluster, workdir):
    source = new_cluster(settings={"shared_preload_libraries": "repmgr", "log_replication_commands": "on"})
    source.pgbench_init(1)
    for number, datadir in enumerate([source.datadir, workdir / "copy"], 1):
        (workdir / f"{number}.conf").write_text(
            f"node_id={number}\nnode_name='node{number}'\ndata_directory='{datadir}'\npg_bindir='{bindir}'\n"
            f"conninfo='{source.dsn} dbname=postgres'\nuse_replication_slots=yes\n"
        )
    repmgr = postgres.bin("repmgr")
    run(repmgr, "-f", workdir / "1.conf", "primary", "register")
    run(
        repmgr, "-f", workdir / "2.conf", "-d", f"{source.dsn} dbname=postgres", "standby", "clone", "--fast-checkpoint"
    )
    assert "WAIT false" in source.log()
    source.sql("CREATE TABLE later AS SELECT 1")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.needs("barman")
def test_barman_takes_and_checks_a_streaming_backup(bindir, new_cluster, workdir):
    source = new_cluster(settings={"log_replication_commands": "on"})
    source.pgbench_init(1)
    (workdir / "barman.conf").write_text(
        f"[barman]\nbarman_user = {server_account().pw_name}\nbarman_home = {workdir}/home\nlog_file = {workdir}/log\n"
        f"[db]\nconninfo = {source.dsn}\nstreaming_conninfo = {source.dsn}\nbackup_method = postgres\n"
        f"streaming_archiver = on\nslot_name = barman\ncreate_slot = auto\npath_prefix = {bindir}\n"
        "immediate_checkpoint = true\n"
    )
    make_server_dir(workdir / "home")
    barman = ["barman", "-c", str(workdir / "barman.conf")]
    with subprocess.Popen(
        [*as_server_account(), *barman, "receive-wal", "db"], cwd="/", stdout=subprocess.DEVNULL
    ) as receiver:
        try:
            wait_until(lambda: source.sql("TABLE pg_stat_replication"), "WAL to be streamed")
            run(*barman, "switch-wal", "--force", "--archive", "db")
            run(*barman, "backup", "db", "--wait")
            run(*barman, "check", "db")
            assert "successfully verified" in run(*barman, "verify-backup", "db", "latest")
            run(*barman, "recover", "db", "latest", workdir / "copy")
        finally:
            receiver.terminate()
    assert "MANIFEST_CHECKSUMS 'CRC32C'" in source.log()
    assert new_cluster.adopt(workdir / "copy").digest() == source.digest()
