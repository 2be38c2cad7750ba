"""Copies over several ordinary connections."""

import os
import re
import signal
import socket
import subprocess

import pytest

from bbpipe.pipeline.quantities import MIB
from bbpipe.server.endpoint import Endpoint, parse_dsn
from bbpipe.server.file_reads import _CRC32C, _INDEX_HASH, _SHA256, Chunk, FileQuery
from bbpipe.server.sql import connect_for_sql
from harness.account import give_to_server
from harness.command import Running, bbpipe, program_path
from harness.links import SERVER_ADDRESS, shaped_links
from harness.proof import assert_restores, assert_sound, combine_with_postgresql, settings_in, verifybackup
from harness.relay import Balancer, Message, Relay
from harness.streams import flip_bit
from harness.trees import listing
from harness.waiting import wait_until
from harness.workloads import Churn, fill_shrinkable, shrink_then_copy

DATA_CONNECTIONS = """
    SELECT pid FROM pg_stat_activity WHERE query ~ 'pg_read_binary_file[(]path' AND pid <> pg_backend_pid()
    AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')
"""
SLOWLY = "--set=source.max_rate=12MB/s"


def await_data_connections(source, count):
    wait_until(lambda: len(source.sql(DATA_CONNECTIONS)) >= count, "the lanes to read")
    return [pid for [pid] in source.sql(DATA_CONNECTIONS)]


def make_replicator(source, *options):
    """Gives a role exactly what the error asks for."""
    source.sql(" ".join(["CREATE ROLE replicator LOGIN REPLICATION", *options]))
    dsn = f"{source.dsn} user=replicator"
    findings = bbpipe("doctor", "--dsn", dsn, "--all", "--json", check=False).report["findings"]
    [fix] = [each["fix"] for each in findings if each["check"] == "several connections"]
    source.sql(fix[fix.index("GRANT") :])
    return dsn


@pytest.mark.slow
def test_clone_under_load_survives_two_killed_connections_and_follows_its_source(postgres, new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("space", workdir / "space")
    source.run("pgbench", "-iq", "-s3", "--tablespace=space")
    dsn = make_replicator(source)
    options = ["--connections=8", "--standby", "--slot=copy", f"-T{workdir}/space={workdir}/moved", "--json"]
    slowly = ["--set=source.max_rate=25MB/s", "--set=source.retries=0"]
    with source.pgbench_load(), Running("clone", dsn, workdir / "copy", *options, *slowly) as running:
        for pid in await_data_connections(source, 4)[:2]:
            source.sql("SELECT pg_terminate_backend(%s)", [pid])
        result = running.wait()
    assert result.returncode == 0, result.stderr
    assert (result.report["connections"], result.report["attempts"]) == (8, 1)
    assert "a data connection broke, and is being replaced" in result.stderr
    assert "fewer" not in result.stderr
    # One limit holds for all connections together.
    assert result.report["seconds"] > 0.9 * result.report["bytes"] / 25e6
    assert_restores(postgres, workdir / "copy", source, check_indexes=postgres.major >= 14)


def test_same_files_as_a_replication_backup(postgres, new_cluster, workdir):
    source = new_cluster(settings={"autovacuum": "off"}, checksums=False)
    source.add_tablespace("space", workdir / "space")
    source.add_tablespace("inside", source.datadir / "inside")
    source.sql("CREATE UNLOGGED TABLE u TABLESPACE space AS SELECT 1; CREATE TABLE t TABLESPACE inside AS SELECT 2")
    for name in ("base/pgsql_tmp/pgsql_tmp1.0", "pg_stat_tmp/x", "log/it's \\ é.log", "backup_manifest"):
        (source.datadir / name).parent.mkdir(mode=0o700, exist_ok=True)
        (source.datadir / name).write_text("x")
        (source.datadir / name).chmod(0o600)
    (source.datadir / "log/long.log").write_bytes(content := os.urandom(9 * MIB + 5))
    (source.datadir / "log/long.log").chmod(0o600)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(source.datadir / ".s.PGSQL.1"))
    give_to_server(source.datadir)
    trees = {}
    for kind in ("replication", "sql"):
        moves = [f"-T{workdir}/space={workdir}/{kind}/space", f"-T{source.datadir}/inside={workdir}/{kind}/inside"]
        report = bbpipe("clone", source.dsn, workdir / kind / "data", f"--set=source.type={kind}", *moves, "--json")
        trees[kind] = {path: mode for path, mode in listing(workdir / kind).items() if "0000000" not in path}
    assert trees["sql"] == trees["replication"]
    assert (workdir / "sql/data/log/long.log").read_bytes() == content
    assert report.report["checked_by"] == ["crc32c" if postgres.major >= 18 else "hash"]
    assert_restores(postgres, workdir / "sql/data", source)


def test_missing_grants_are_named_before_the_checkpoint(new_cluster, workdir):
    source = new_cluster()
    source.sql('CREATE ROLE "odd role" LOGIN')
    dsn, checkpoint = f"{source.dsn} user='odd role'", "SELECT checkpoint_lsn FROM pg_control_checkpoint()"
    before = source.value(checkpoint)
    result = bbpipe("clone", dsn, workdir / "copy", "--connections=2", "--set=wal.method=fetch", check=False)
    assert (result.returncode, listing(workdir), source.value(checkpoint)) == (1, {}, before)
    statements = re.findall("run: (.*;)", result.stderr)
    assert len(statements) == 2
    for statement in statements:
        source.sql(statement)
    bbpipe("clone", dsn, workdir / "copy", "--connections=2", "--set=wal.method=fetch")
    assert not source.sql("SELECT FROM pg_replication_slots")


@pytest.mark.parametrize(("limit", "target"), [(4, "clone"), (2, "backup")])
@pytest.mark.sampled
def test_fewer_connections_than_asked_is_a_warning(limit, target, postgres, new_cluster, workdir):
    source = new_cluster()
    dsn = make_replicator(source, f"CONNECTION LIMIT {limit}")
    # At full speed, another lane may be done, and its connection free, before the refused one has given up.
    result = bbpipe(target, dsn, workdir / "copy", "--connections=4", "--set=source.max_rate=20MB/s", "--json")
    assert "going on with fewer than the 4 data connection(s)" in result.stderr
    assert result.report["connections"] < 4
    bbpipe("restore", workdir / "copy", workdir / "restored")
    assert_restores(postgres, workdir / "restored", source)


@pytest.mark.slow
def test_connection_that_cannot_be_replaced_leaves_no_hole_in_an_archive(postgres, new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(1)
    dsn = make_replicator(source)
    with Running("backup", dsn, workdir / "backup", "--connections=3", "--compress=lz4", SLOWLY) as running:
        pids = await_data_connections(source, 3)
        source.sql("ALTER ROLE replicator NOLOGIN")
        source.sql("SELECT pg_terminate_backend(%s), pg_cancel_backend(%s)", pids[:2])
        result = running.wait()
    assert (result.returncode, "going on with fewer" in result.stderr) == (0, True), result.stderr
    bbpipe("restore", workdir / "backup", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


def test_lost_session_fails_at_once(primary, workdir):
    options = ["--connections=2", "--set=source.max_rate=100kB/s", "--set=source.retries=0"]
    with Running("clone", primary.dsn, workdir / "copy", *options) as running:
        await_data_connections(primary, 1)
        primary.sql("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
        assert (running.wait(15).returncode, listing(workdir)) == (1, {})


@pytest.mark.slow
def test_killed_clone_is_started_over_but_only_from_its_own_cluster(postgres, primary, new_cluster, workdir):
    options = [workdir / "copy", "--connections=2"]
    with Running("clone", primary.dsn, *options, SLOWLY) as running:
        wait_until(lambda: list(workdir.glob("copy/base/*/*")), "the first files")
        running.kill()
    left = listing(workdir)
    refused = bbpipe("clone", new_cluster(fresh=True).dsn, *options, check=False)
    assert (refused.returncode, "another cluster" in refused.stderr, listing(workdir)) == (1, True, left)
    bbpipe("clone", primary.dsn, *options)
    assert_restores(postgres, workdir / "copy", primary)


def test_no_byte_comes_from_another_server(postgres, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 300000) AS n")
    stale = source.make_standby()
    stale.sql("SELECT pg_wal_replay_pause()")
    source.sql("UPDATE t SET n = -n")
    with Balancer(source.port, stale.port) as balancer:
        bbpipe("clone", balancer.dsn, workdir / "copy", "--connections=3", "--set=wal.method=fetch")
    assert len(balancer.links) > 4
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("checksums", [False, True])
def test_bytes_that_change_in_flight_are_read_again(checksums, postgres, new_cluster, workdir):
    source = new_cluster(checksums=checksums)
    source.pgbench_init(1)
    # These are in the highest byte of a page's LSN, in its middle, and in what a row repeats of its question.
    places = [-8192 + 3, -4000, 8]

    def damage(message):
        if message.kind == b"D" and len(message.body) > 128 << 10 and places:
            return Message(b"D", flip_bit(message.body, places.pop() % len(message.body)))
        return message

    with Relay(source.port, rewrite_message=damage) as relay:
        bbpipe("clone", relay.dsn, workdir / "copy", "--connections=1")
    assert not places
    for path in (workdir / "copy/base").glob("*/*"):
        if path.stat().st_size >= 128 << 10:
            assert path.read_bytes() == (source.datadir / path.relative_to(workdir / "copy")).read_bytes(), path
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("victim", [b"pg_xact\0", b"# PostgreSQL configuration file"])
def test_names_or_bytes_that_always_change_in_flight_fail_the_run(victim, primary, workdir):
    def damage(message):
        return Message(message.kind, message.body.replace(victim, victim.swapcase()))

    with Relay(primary.port, rewrite_message=damage) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", "--connections=1", check=False)
    assert (result.returncode, "changed on its way" in result.stderr, listing(workdir)) == (3, True, {})


def test_each_digest_is_the_servers(postgres, primary):
    content = (primary.datadir / "postgresql.conf").read_bytes()
    chunks = [Chunk(b"postgresql.conf", 7, length) for length in (*range(27), 20_000)] + [Chunk(b"gone", 0, 9)]
    with connect_for_sql(Endpoint(parse_dsn(primary.dsn, {}), "off", 30), None, None) as connection:
        for digest in [_INDEX_HASH, _SHA256, *([_CRC32C] if postgres.major >= 18 else [])]:
            *found, gone = FileQuery(digest).fetch(connection, chunks)
            assert (found, gone) == ([content[7 : 7 + chunk.length] for chunk in chunks[:-1]], None)


def test_damaged_page_is_named_and_keeps_pg_control_out_of_a_stream(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 10000)")
    name = source.path_of("t")
    source.stop()
    (source.datadir / name).write_bytes(flip_bit((source.datadir / name).read_bytes(), 7 * 8192 + 4000))
    source.start()
    result = bbpipe("backup", source.dsn, "-", "--connections=2", check=False)
    assert (result.returncode, f'file "{name}", block 7' in result.stderr) == (3, True)
    members = subprocess.run(["tar", "-t"], input=result.stdout_bytes, capture_output=True, check=True).stdout.split()
    assert (name.encode() in members, b"global/pg_control" in members) == (True, False)


def test_links_are_followed_but_not_in_a_circle(postgres, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT 1")
    database = (source.datadir / source.path_of("t")).parent
    source.stop()
    database.rename(workdir / "elsewhere")
    database.symlink_to(workdir / "elsewhere")
    source.start()
    bbpipe("clone", source.dsn, workdir / "copy", "--connections=2")
    assert_restores(postgres, workdir / "copy", source)
    (source.datadir / "pg_stat/again").symlink_to(".")
    result = bbpipe("clone", source.dsn, workdir / "other", "--connections=2", check=False)
    assert (result.returncode, "leads in a circle" in result.stderr) == (1, True)
    (source.datadir / "pg_stat/again").unlink()
    (source.datadir / os.fsdecode(b"caf\xe9")).write_text("x")
    result = bbpipe("clone", source.dsn, workdir / "other", "--connections=2", check=False)
    assert (result.returncode, "caf\\xe9" in result.stderr, (workdir / "other").exists()) == (1, True, False)


def test_small_file_that_is_replaced_after_the_listing_comes_whole(postgres, new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("first", workdir / "space")
    source.sql("CREATE TABLE t TABLESPACE first AS SELECT generate_series(1, 500000)")
    options = ["--connections=2", f"-T{workdir}/space={workdir}/moved", "--set=source.max_rate=20MB/s"]
    with Running("clone", source.dsn, workdir / "copy", *options) as running:
        wait_until((workdir / "copy").exists, "the listing to end")
        source.sql("ALTER SYSTEM SET work_mem = '77MB'")
        assert running.wait().returncode == 0, running.stderr
    assert settings_in(workdir / "copy")["work_mem"] == "77MB"
    verifybackup(postgres, workdir / "copy")


@pytest.mark.slow
def test_standby_over_tls_into_a_pipe_and_by_the_other_command(postgres, new_cluster, workdir):
    primary = new_cluster()
    certificates = primary.enable_tls()
    primary.pgbench_init(1)
    source = primary.make_standby()
    source.restartpoint(primary)
    dsn = source.tls_dsn(certificates)
    script = '"$0" backup --connections 3 "$1" - --compress=zstd | "$0" restore - "$2"'
    subprocess.run(["bash", "-o", "pipefail", "-c", script, program_path(), dsn, workdir / "piped"], check=True)
    assert_restores(postgres, workdir / "piped", primary)

    (config := workdir / "job.toml").write_text('[source]\ntype = "sql"\nconnections = 2\n')
    report = bbpipe("clone", dsn, workdir / "by-config", "-c", config, "--json").report
    assert (report["connections"], report["checked_by"]) == (2, ["tls", "page checksums"])
    assert "libpq" not in str(report["warnings"])
    with Relay(source.port) as relay:
        options = ["-d", relay.dsn, "-D", workdir / "copy", "-cfast", "-R", "-P"]
        bbpipe(*options, program="bbpipe-basebackup", env={"BBPIPE_CONFIG": config})
        assert all("looks for links" in query for query in relay.queries if query.startswith("BASE_BACKUP"))
        give_to_server(workdir / "copy")
        assert_restores(postgres, workdir / "copy", source)


@pytest.mark.root
@pytest.mark.needs("ip", "tc", "mptcpize")
def test_mptcp(postgres, new_cluster, workdir):
    source = new_cluster()
    required = ["--connections=2", "--set=source.mptcp=require"]
    assert "mptcpize" in bbpipe("clone", source.dsn, workdir / "copy", *required, "--dry-run", check=False).stderr
    source.set_hba("host replication all all trust", "host all all all trust")
    source.configure({"listen_addresses": "*"})
    with shaped_links(2, 200_000_000) as links:
        source.start([*links.server, "mptcpize", "run"])
        dsn = f"host={SERVER_ADDRESS} port={source.port} user=postgres"
        report = bbpipe("clone", dsn, workdir / "copy", *required, "--json", wrapper=links.client).report
        source.stop()
    assert (report["transport"], report["subflows"], report["connections"]) == ("mptcp", 2, 2)
    verifybackup(postgres, workdir / "copy")


@pytest.mark.slow
@pytest.mark.pg(17)
def test_chain_under_a_hard_workload(postgres, new_cluster, workdir):
    source = new_cluster()
    churn = Churn(source, seed=2)
    fill_shrinkable(source)
    source.pgbench_init(1)

    def back_up(name):
        # With so little memory, even an incremental file is divided among the lanes.
        options = ["--connections=3", "--incremental-from=latest", "--set=io.memory=4MiB", "--json"]
        return bbpipe("backup", source.dsn, workdir / name, *options).report

    with churn.running():
        full = back_up("1")
        shrink_then_copy(source)
        back_up("2")
    shrink_then_copy(source, 5000)
    source.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 300 = 0")
    last = back_up("3")
    assert (last["parent"], last["received_bytes"] < full["received_bytes"] / 2) == (f"{workdir}/2", True)
    bbpipe("restore", workdir / "3", workdir / "ours")
    for copy in (workdir / "ours", combine_with_postgresql(postgres, workdir, "1", "2", "3")):
        assert_sound(postgres, copy, source)


@pytest.mark.parametrize("way", [["--connections=2"], ["--set=wal.method=fetch"]])
def test_database_that_is_moved_during_the_copy_is_not_lost(way, postgres, new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("space", workdir / "space")
    source.sql("CREATE DATABASE app")
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 100000)", dbname="app")
    options = [*way, f"-T{workdir}/space={workdir}/moved", "--set=source.max_rate=25MB/s", "--json"]
    with Running("clone", source.dsn, workdir / "copy", *options) as running:
        wait_until(lambda: list(workdir.glob("moved/PG_*")), "the copy to start")
        source.sql("ALTER DATABASE app SET TABLESPACE space")
        result = running.wait()
    assert (result.report["ok"], result.report["attempts"], "was moved" in result.stderr) == (True, 2, True)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
def test_fetched_wal_of_two_timelines_with_an_awkward_role(postgres, new_cluster, workdir):
    primary = new_cluster()
    primary.sql(
        "CREATE ROLE awkward SUPERUSER LOGIN; ALTER ROLE awkward SET default_transaction_isolation = serializable"
    )
    heir = primary.make_standby()
    source = heir.make_standby()
    primary.sql("CREATE TABLE t AS SELECT 1")
    source.restartpoint(primary)
    heir.promote()
    heir.sql("INSERT INTO t VALUES (2)")
    source.wait_for_catchup(heir)
    source.start()
    bbpipe("backup", f"{source.dsn} user=awkward", workdir / "backup", "--connections=2", "--set=wal.method=fetch")
    assert (workdir / "backup/backup_manifest").read_text().count('"Timeline"') == 2
    bbpipe("restore", workdir / "backup", workdir / "copy")
    assert_restores(postgres, workdir / "copy", heir)


def test_silent_session_ends_the_run(new_cluster, workdir):
    source, options = new_cluster(), ["--connections=2", SLOWLY, "--set=source.timeout_seconds=2"]
    with Running("backup", source.dsn, workdir / "backup", *options) as running:
        await_data_connections(source, 1)
        os.kill(pid := source.value("SELECT pid FROM pg_locks WHERE locktype = 'advisory'"), signal.SIGSTOP)
        try:
            result = running.wait(30)
        finally:
            os.kill(pid, signal.SIGCONT)
    assert (result.returncode, "sent nothing for 2 s" in result.stderr) == (1, True)
