"""Sound WAL is stored whatever state older objects are in, and no archiver keeps its server waiting."""

import os
import signal
import subprocess

import pytest

from harness.archiving import (
    archive_now,
    await_flush,
    pushing_to,
    recovered,
    service,
    stored_path,
    switch_wal,
    workers_in,
)
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.lives import QUIET, fill, forget_wal
from harness.relay import Relay
from harness.trees import is_running
from harness.unreliable import unreliable
from harness.waiting import wait_until

HISTORY = "00000002.history"
SLOT_STATUS = "SELECT wal_status FROM pg_replication_slots"


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "az"])
def test_cold_objects_hold_up_neither_way_of_archiving(store, new_cluster, request):
    server, cold = request.getfixturevalue(store), set()
    place = server.place()
    source = new_cluster(settings=QUIET, initdb_args=SMALL_SEGMENTS).make_standby()
    source.promote()
    with unreliable(server, cold=cold) as relay:
        source.configure(pushing_to(place))
        source.start(environment=relay.env)
        for _ in range(2):
            with service(source.dsn, place, env=relay.env):
                last = archive_now(source)
                await_flush(source)
            source.stop()
            cold.update(server.keys(place))
            source.start(environment=relay.env)
        source.stop()
    assert "archive command failed" not in source.log()
    assert any(key.endswith(last) for key in server.keys(place))


def test_object_that_always_fails_holds_up_neither_its_successor_nor_itself(backlog, s3):
    place, (first, second, *_), options = s3.place(), backlog.hold_back(), ["--set=s3.retry_seconds=0.2"]
    assert backlog.push(place, first, env=s3.env).returncode == 0
    with unreliable(s3, lambda method, path: "500" if method == "GET" and path.endswith(first) else None) as relay:
        assert backlog.push(place, second, *options, env=relay.env).returncode == 0
        result = backlog.push(place, first, *options, env=relay.env)
    assert (result.returncode, "stored beside it" in result.stderr) == (0, True), result.stderr
    [spare] = [key for key in s3.keys(place) if key.endswith(".spare")]
    assert subprocess.check_output(["zstd", "-dc"], input=s3.get(place, spare)) == backlog.file(first).read_bytes()


def test_damaged_object_that_is_locked_gets_a_spare(backlog, az):
    place, [first, *_] = az.place(), backlog.hold_back()
    assert backlog.push(place, first, env=az.env).returncode == 0
    [key] = [key for key in az.keys(place) if key.endswith(first)]
    az.put(place, key, az.get(place, key)[:-9])
    with unreliable(
        az, lambda method, path: "immutable" if method != "GET" and path.endswith(first) else None
    ) as relay:
        assert backlog.push(place, first, env=relay.env).returncode == 0
    assert sum(key.endswith(".spare") for key in az.keys(place)) == 1


def test_damaged_object_of_another_server_is_not_replaced(backlog, twins, workdir):
    place, twin = workdir / "place", twins[1].copy_to(workdir / "twin")
    name = backlog.hold_back()[-1]
    twin.hold_back()
    assert backlog.push(place, name).returncode == 0
    stored_path(place, name).write_bytes(cut := stored_path(place, name).read_bytes()[:-9])
    result = twin.push(place, name)
    assert (result.returncode, "a new place" in result.stderr) == (3, True)
    assert stored_path(place, name).read_bytes() == cut


def test_damaged_history_and_marker_hold_up_nothing(new_cluster, workdir):
    place, source = workdir / "place", new_cluster(initdb_args=SMALL_SEGMENTS).make_standby()
    source.promote()
    source.configure(pushing_to(place))
    archive_now(source.start())
    source.stop()
    sound = stored_path(place, HISTORY).read_bytes()
    for path in (stored_path(place, HISTORY), place / "bbpipe-place.json"):
        path.write_bytes(b"rubbish")
    archive_now(source.start())
    assert stored_path(place, HISTORY).read_bytes() == sound


@pytest.mark.slow
def test_service_makes_a_lost_slot_anew_and_names_the_gap(postgres, new_cluster, workdir):
    place = workdir / "place"
    source = new_cluster(settings={**QUIET, "max_slot_wal_keep_size": "2MB"}, initdb_args=SMALL_SEGMENTS)
    with service(source.dsn, place):
        await_flush(source)
    fill(source, "lost", 30_000)
    forget_wal(source)
    assert source.value(SLOT_STATUS) == "lost"
    source.sql("ALTER SYSTEM SET max_slot_wal_keep_size = -1")
    source.sql("SELECT pg_reload_conf()")
    with service(source.dsn, place) as running:
        await_flush(source)
        assert "which the server no longer has" in running.stderr
        assert source.value(SLOT_STATUS) == "reserved"
        bbpipe("backup", source.dsn, place / "after")
        fill(source, "kept", 100)
        await_flush(source)
    bbpipe("restore", place, workdir / "copy")
    with recovered(postgres, workdir / "copy") as server:
        assert server.digest() == source.digest()


@pytest.mark.pg(16)
def test_service_never_drops_a_logical_slot_of_its_name(new_cluster, workdir):
    source = new_cluster(settings={"wal_level": "logical"}, initdb_args=SMALL_SEGMENTS)
    source.sql("SELECT pg_create_logical_replication_slot('archive', 'pgoutput')")
    assert bbpipe("archive", source.dsn, workdir / "place", "--slot=archive", check=False).returncode == 1
    assert source.value("SELECT slot_type FROM pg_replication_slots") == "logical"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["503", "read nothing"])
def test_shutdown_does_not_wait_for_a_store_that_is_out(fault, new_cluster, s3):
    """Both ways would try for five minutes, which is longer than `stop` waits."""
    place, is_out = s3.place(), False
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    settings = pushing_to(place)
    if fault != "503":
        # A wrapper may leave the data directory.
        settings["archive_command"] = "cd base && " + settings["archive_command"].replace("%p", "../%p")
    source.configure(settings)
    with (
        unreliable(s3, lambda method, path: fault if is_out else None) as relay,
        service(source.start(environment=relay.env).dsn, place, env=relay.env) as running,
    ):
        archive_now(source)
        is_out = True
        fill(source, rows=50_000)
        last = switch_wal(source)
        source.stop()
        assert "is not kept waiting" in source.log()
        assert (source.datadir / f"pg_wal/archive_status/{last}.ready").exists()
        wait_until(lambda: not workers_in(source.datadir), "the worker to end", 30)
        if fault == "503":
            is_out = False
            archive_now(source.start(environment=relay.env))
            await_flush(source)
            assert "is not kept waiting" in running.stderr
            assert bbpipe("list", place, "--wal", "--json", env=s3.env).report[0]["gaps"] == []


def test_service_behind_a_balancer_does_not_hold_up_a_shutdown(new_cluster, s3):
    source, is_out = new_cluster(initdb_args=SMALL_SEGMENTS), False
    with (
        Relay(source.port) as balancer,
        unreliable(s3, lambda method, path: "503" if is_out else None) as relay,
        service(balancer.dsn, s3.place(), env=relay.env),
    ):
        await_flush(source)
        is_out = True
        fill(source, rows=100)
        balancer.stop_accepting()
        source.stop()
    assert "database system is shut down" in source.log()


@pytest.mark.parametrize("timeline", [1, 2])
def test_promotion_waits_only_once_for_a_store_that_is_out(timeline, new_cluster, s3):
    place, is_out = s3.place(), False
    primary = new_cluster(initdb_args=SMALL_SEGMENTS)
    if timeline == 2:
        primary = primary.make_standby()
        primary.promote()
    with unreliable(s3, lambda method, path: "read nothing" if is_out else None) as relay:
        primary.configure(pushing_to(place))
        archive_now(primary.start(environment=s3.env))
        fetch = pushing_to(place)["archive_command"].replace(" push ", " fetch ").replace("%p", "%f %p")
        standby = primary.make_standby(settings={"restore_command": "", "archive_mode": "off"})
        standby.configure({"restore_command": fetch})
        standby.start(environment=relay.env)
        fill(primary, rows=100)
        standby.wait_for_catchup(primary)
        is_out = True
        standby.promote()
    assert standby.digest() == primary.digest()


def test_former_primary_archives_its_backlog_as_a_standby(postgres, new_cluster, workdir):
    place, gate = workdir / "place", workdir / "gate"
    push = pushing_to(place)["archive_command"]
    settings = {**pushing_to(place), "archive_command": f"test ! -e {gate} && {push}"}
    old = new_cluster(settings=settings, initdb_args=SMALL_SEGMENTS)
    archive_now(old)
    bbpipe("backup", old.dsn, place / "a")
    gate.touch()
    fill(old, rows=30_000)
    first = min(path.stem for path in old.datadir.glob("pg_wal/archive_status/*.ready") if len(path.stem) == 24)
    old.stop()
    (old.datadir / "standby.signal").touch()
    old.configure({"restore_command": push.replace(" push ", " fetch ").replace("%p", "%f %p")})
    old.start()
    assert not stored_path(place, first).exists()
    gate.unlink()
    wait_until(lambda: not any(old.datadir.glob("pg_wal/archive_status/*.ready")), "the backlog to be archived")
    bbpipe("restore", place, workdir / "copy", "--no-archive")
    with recovered(postgres, workdir / "copy") as server:
        assert server.digest() == old.digest()


def test_frozen_worker_is_replaced_at_a_shutdown(new_cluster, workdir):
    source = new_cluster(settings=pushing_to(workdir / "place"), initdb_args=SMALL_SEGMENTS)
    archive_now(source)
    [worker] = workers_in(source.datadir)
    os.kill(worker, signal.SIGSTOP)
    switch_wal(source)
    source.stop()
    assert "no sign of life" in source.log()
    assert not is_running(worker)


@pytest.mark.slow
def test_service_moves_its_slot_on_at_a_former_primary(new_cluster, workdir):
    place, old = workdir / "place", new_cluster(settings={**QUIET, "wal_keep_size": "1GB"}, initdb_args=SMALL_SEGMENTS)
    new = old.make_standby()
    both = f"host=127.0.0.1,127.0.0.1 port={old.port},{new.port} user=postgres target_session_attrs=primary"
    status = ["status", place, "--dsn", old.dsn, "--slot=archive", "--max-wait=0.3s"]
    with service(old.dsn, place):
        bbpipe("backup", old.dsn, place / "a")
        await_flush(old)
        old.stop()
    new.promote()
    (old.datadir / "standby.signal").touch()
    old.configure({"primary_conninfo": new.dsn})
    old.start()
    with service(new.dsn, place):
        fill(new, rows=20_000)
        await_flush(new)
        old.wait_for_catchup(new)
        assert "makes this standby keep its WAL" in bbpipe(*status, check=False).stdout
    lsn = new.value("SELECT pg_current_wal_flush_lsn()")
    with service(both, place):
        await_flush(new)
        has_passed = "SELECT restart_lsn >= %s::pg_lsn FROM pg_replication_slots"
        wait_until(lambda: old.value(has_passed, [lsn]), "the slot to move")
