"""A backup holds no more WAL on its server than a replica would, and does not hold up its shutdown."""

import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from harness.account import scratch_dir
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import ONE_SHOT, Running, bbpipe
from harness.proof import assert_restores
from harness.relay import Relay
from harness.unreliable import unreliable
from harness.waiting import wait_until

MIB = 1 << 20
SLOTS = "SELECT slot_name FROM pg_replication_slots"
LOCAL, SQL, FETCH = ["--set=source.type=local"], ["--connections=2"], ["--set=wal.method=fetch"]
NAMED = ["--set=wal.slot=s1", "--set=wal.create_slot=true"]
NO_RETRY, NO_SYNC = "--set=source.retries=0", "--set=io.sync=off"


@pytest.fixture(scope="module")
def shared_source(postgres):
    """A server that keeps no WAL unless a replication slot holds it."""
    settings = {"min_wal_size": "2MB"} | ({"summarize_wal": "off"} if postgres.major >= 17 else {})
    with scratch_dir() as home, Cluster.create(postgres, home / "first", settings, SMALL_SEGMENTS) as server:
        server.sql("CREATE TABLE t (n int)")
        yield server


@pytest.fixture
def source(shared_source):
    limit_slots(shared_source, "4MB")
    yield shared_source
    if not shared_source.is_alive:
        shared_source.start()
    wait_until(lambda: not shared_source.sql(f"{SLOTS} WHERE active"), "the senders to end")
    shared_source.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


def limit_slots(server, size):
    server.sql(f"ALTER SYSTEM SET max_slot_wal_keep_size = '{size}'")
    server.sql("SELECT pg_reload_conf()")
    wait_until(lambda: server.value("SHOW max_slot_wal_keep_size") == size, "the reload")


def write_wal(server, segments):
    for _ in range(segments):
        server.sql("INSERT INTO t VALUES (1)")
        server.sql("SELECT pg_switch_wal()")


def held_bytes(server):
    now = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END"
    return server.value(f"SELECT coalesce(max({now} - restart_lsn), 1e9) FROM pg_replication_slots")


@contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def stages(running, *roles):
    pids = [pid for name, pid in running.stage_pids().items() if name.rstrip("-0123456789") in roles]
    assert pids, running.stderr
    return pids


@contextmanager
def slow_backup(server, command, target, *options, user="postgres", **running_options):
    """Give a backup that has started, and a function that lets its files move. Until then, only its WAL does."""
    with ExitStack() as whole, ExitStack() as holding:

        def start(dsn):
            arguments = [command, f"{dsn} user={user} dbname=postgres", target, NO_RETRY, *options]
            return whole.enter_context(Running(*arguments, **running_options))

        if LOCAL[0] in options or SQL[0] in options:
            waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'CheckpointStart'"
            with stopped(server.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")):
                running = start(server.dsn)
                wait_until(lambda: server.sql(waiting) or running.process.poll() is not None, "the backup's start")
                holding.enter_context(stopped(*stages(running, "read")))
            wait_until(lambda: not server.sql(f"{waiting} OR wait_event = 'CheckpointDone'"), "the checkpoint")
        else:
            relay = whole.enter_context(Relay(server.port, only="BASE_BACKUP", stall_after_bytes=MIB))
            running = start(relay.dsn)
            assert relay.stalled.wait(60), running.stderr
            holding.callback(relay.resume)
        wait_until(lambda: held_bytes(server) < 2 * MIB, "the WAL to be held from the start")
        yield running, holding.close


def outgrow_limit(server, primary=None, *, rounds=3, segments=2, most_bytes=2 * MIB):
    """Write more WAL than a replication slot may hold, and see that the server can remove it as it comes."""
    for _ in range(rounds):
        write_wal(primary or server, segments)
        if primary:
            server.wait_for_catchup(primary)
        wait_until(lambda: held_bytes(server) < most_bytes, "the replication slot to keep up")
        if primary:
            server.restartpoint(primary)
        else:
            server.sql("CHECKPOINT")


def succeeds(running):
    result = running.wait()
    assert result.returncode == 0, result.stderr
    assert "slot" not in result.stderr
    return result


@pytest.fixture(scope="module")
def lone(postgres, shared_source):
    """A role with the least that the local source needs: one connection, and none for replication."""
    source = shared_source
    source.sql("CREATE ROLE lone LOGIN REPLICATION CONNECTION LIMIT 1 IN ROLE pg_read_all_settings")
    calls = ("pg_backup_start", "pg_backup_stop") if postgres.major >= 15 else ("pg_start_backup", "pg_stop_backup")
    for (function,) in source.sql("SELECT oid::regprocedure::text FROM pg_proc WHERE proname IN (%s, %s)", calls):
        source.sql(f"GRANT EXECUTE ON FUNCTION {function} TO lone")
    source.set_hba("local all all trust", "host all all all trust", "host replication postgres all trust")
    return "lone"


def test_role_that_may_not_advance_its_slot_still_gets_its_backup(postgres, source, lone, workdir):
    limit_slots(source, "-1")
    source.sql("REVOKE EXECUTE ON FUNCTION pg_replication_slot_advance FROM PUBLIC")
    try:
        dsn, slow = f"{source.dsn} user={lone} dbname=postgres", "--set=source.max_rate=15MB/s"
        result = bbpipe("clone", dsn, workdir / "copy", *LOCAL, slow, NO_SYNC)
    finally:
        source.sql("GRANT EXECUTE ON FUNCTION pg_replication_slot_advance TO PUBLIC")
    assert "grant this role EXECUTE" in result.stderr
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
def test_example_nightly_job_needs_one_ordinary_connection(postgres, source, lone, workdir):
    limit_slots(source, "-1")
    config = f"--config={Path(__file__).parents[3] / 'configs/nightly.toml'}"
    with slow_backup(source, "backup", workdir / "place/1", config, *LOCAL, user=lone) as (running, go_on):
        first = source.value("SELECT pg_walfile_name(restart_lsn + 1) FROM pg_replication_slots")
        outgrow_limit(source)
        assert not (source.datadir / "pg_wal" / first).exists()
        go_on()
        succeeds(running)
    assert (workdir / "place/1/pg_wal.tar.pages").stat().st_size < MIB
    bbpipe("restore", workdir / "place", workdir / "copy", NO_SYNC)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("options", [NAMED, [*SQL, *FETCH]], ids=["named", "sql-fetch"])
def test_slot_keeps_up_with_a_clone(options, postgres, source, workdir):
    # The stream must not wait for its next regular report.
    with slow_backup(source, "clone", workdir / "copy", "--set=wal.status_interval_seconds=0", *options) as backup:
        running, go_on = backup
        outgrow_limit(source)
        go_on()
        succeeds(running)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], LOCAL], ids=["replication", "local"])
def test_wal_for_stdout_waits_in_a_spool_that_is_encrypted_too(options, postgres, source, key, workdir):
    (spools := workdir / "spools").mkdir()
    with slow_backup(source, "backup", "-", key.encrypt_to, *options, env={"TMPDIR": spools}) as (running, go_on):
        source.sql("SELECT pg_logical_emit_message(true, 'a secret', '')")
        outgrow_limit(source)
        descriptors = filter(Path.is_file, Path(f"/proc/{stages(running, 'output')[0]}/fd").iterdir())
        spooled = b"".join(each.read_bytes() for each in descriptors if each.resolve().parent == spools)
        assert len(spooled) > 4 * MIB
        assert b"a secret" not in spooled
        go_on()
        archive = succeeds(running).stdout_bytes
    bbpipe("restore", "-", workdir / "copy", key.identity, NO_SYNC, input=archive)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
def test_slot_keeps_up_on_a_standby_that_changes_its_timeline(postgres, new_cluster, workdir):
    settings = {"min_wal_size": "2MB", "max_slot_wal_keep_size": "4MB"}
    first = new_cluster(settings=settings, initdb_args=SMALL_SEGMENTS)
    first.sql("CREATE TABLE t (n int)")
    second = first.make_standby()
    third = second.make_standby()
    third.restartpoint(first)
    with slow_backup(third, "clone", workdir / "copy", NO_SYNC, *LOCAL) as (running, go_on):
        outgrow_limit(third, first, rounds=1)
        second.promote()
        outgrow_limit(third, second, rounds=2)
        go_on()
        succeeds(running)
    (workdir / "copy/standby.signal").unlink()
    assert_restores(postgres, workdir / "copy", second)


@pytest.mark.slow
def test_temporary_slot_does_not_wait_for_compressed_wal_to_fill_a_part(postgres, source, s3, workdir):
    place = s3.place()
    with slow_backup(source, "backup", place, "--compress=gzip:1", *SQL, env=s3.env) as (running, go_on):
        outgrow_limit(source)
        go_on()
        succeeds(running)
    bbpipe("restore", place, workdir / "copy", NO_SYNC, env=s3.env)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize(("store", "is_encrypted"), [("az", False), ("s3", True)])
@pytest.mark.slow
def test_named_slot_moves_on_with_each_object(store, is_encrypted, postgres, source, key, workdir, request):
    server = request.getfixturevalue(store)
    place, options = server.place(), [key.encrypt_to] if is_encrypted else ["--compress=gzip:1"]
    limit_slots(source, "48MB")
    with slow_backup(source, "backup", place, *NAMED, *options, env=server.env) as (running, go_on):
        outgrow_limit(source, rounds=2, segments=35, most_bytes=10 * MIB)
        assert len([name for name in server.keys(place) if name.startswith("pg_wal.tar")]) == 2
        go_on()
        succeeds(running)
    bbpipe("restore", place, workdir / "copy", *([key.identity] if is_encrypted else []), NO_SYNC, env=server.env)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("options", [FETCH, LOCAL], ids=["fetch", "local"])
def test_lost_slot_fails_the_backup_at_once(options, source, workdir):
    with slow_backup(source, "clone", workdir / "copy", *ONE_SHOT, *options) as (running, _):
        moved = "SELECT FROM pg_stat_activity WHERE query LIKE ANY ('{SELECT pg_replication_slot_adv%,START_REPL%}')"
        wait_until(lambda: source.sql(f"{moved} AND state = 'idle'"), "the slot to be moved to the start")
        with stopped(*stages(running, "session" if options is LOCAL else "receive")):
            write_wal(source, 6)
            source.sql("CHECKPOINT")
        result = running.wait(30)
    assert result.returncode == 1
    assert "max_slot_wal_keep_size" in result.stderr.partition("error: ")[2]


@pytest.mark.parametrize(
    ("options", "stalled"),
    [([], "wal-write"), (FETCH, "parse"), (LOCAL, "wal-write")],
    ids=["stream", "fetch", "local"],
)
@pytest.mark.sampled
def test_stalled_target_loses_its_slot(options, stalled, source, workdir):
    limit_slots(source, "1GB")
    with (
        slow_backup(source, "clone", workdir / "copy", "--set=wal.stall_seconds=1", *options) as (running, go_on),
        stopped(*stages(running, stalled)),
    ):
        write_wal(source, 12)
        go_on()
        wait_until(lambda: not source.sql(SLOTS), "the replication slot to go")
        result = running.wait()
    assert result.returncode == 1
    assert "the target has taken nothing for 1 s" in result.stderr


def test_stream_that_was_broken_off_goes_on_where_it_was(postgres, source, workdir):
    limit_slots(source, "-1")
    with slow_backup(source, "clone", workdir / "copy", NO_SYNC) as (running, go_on):
        with stopped(*stages(running, "wal-write")):
            write_wal(source, 12)
            resting = (
                "SELECT FROM pg_stat_replication, pg_replication_slots WHERE pid = active_pid AND state = 'startup'"
            )
            wait_until(lambda: source.sql(resting), "the stream to be broken off")
        go_on()
        succeeds(running)
    assert_restores(postgres, workdir / "copy", source)


def assert_stops(server):
    """The backup would wait for minutes, and keeps its WAL sender from timing out."""
    os.kill(server.pid, signal.SIGINT)
    wait_until(lambda: not server.is_alive, "the server to stop", 30)


@pytest.mark.parametrize(
    ("options", "stalled", "segments"),
    [([], ["parse"], 0), (NAMED, ["parse", "wal-write"], 30), (LOCAL, ["session"], 0)],
    ids=["files", "wal", "local"],
)
def test_stalled_backup_does_not_delay_a_shutdown(options, stalled, segments, source, workdir):
    limit_slots(source, "-1")
    with (
        slow_backup(source, "clone", workdir / "copy", *options) as (running, go_on),
        stopped(*stages(running, *stalled)),
    ):
        go_on()
        write_wal(source, segments)
        assert_stops(source)


def test_backup_whose_store_is_out_does_not_delay_a_shutdown(source, s3):
    limit_slots(source, "-1")
    faults = []
    with (
        unreliable(s3, lambda method, path: next(iter(faults), None)) as store,
        slow_backup(source, "backup", s3.place(), "--set=io.memory=24MB", env=store.env) as (_, go_on),
    ):
        faults.append("unavailable")
        write_wal(source, 40)
        go_on()
        assert_stops(source)
