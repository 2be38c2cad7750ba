"""Of several hosts or addresses, all connections of a run reach the same one."""

import signal

import psycopg
import pytest

from harness.command import ONE_SHOT, Running, bbpipe, plain_run
from harness.images import with_file
from harness.proof import primary_conninfo
from harness.relay import Relay
from harness.waiting import wait_until

SLOTS = "SELECT slot_name FROM pg_replication_slots"
BACKUPS = "SELECT phase FROM pg_stat_progress_basebackup"
LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


def hosts(*servers):
    ports = ",".join(str(server.port) for server in servers)
    return f"host={','.join('127.0.0.1' for _ in servers)} port={ports} user=postgres"


def test_all_connections_reach_one_of_several_hosts(pair, workdir):
    for number in range(2):
        with Relay(pair[0].port) as first, Relay(pair[1].port) as second:
            dsn = f"{hosts(first, second)} sslmode=disable load_balance_hosts=random"
            bbpipe("clone", dsn, workdir / str(number), "--standby", "--set=io.sync=off")
        assert sorted([bool(first.links), bool(second.links)]) == [False, True]
        written = primary_conninfo(workdir / str(number))
        assert written == psycopg.conninfo.conninfo_to_dict(dsn)


def test_local_finds_the_data_directory_of_the_server_that_it_has_chosen(pair, workdir):
    for _ in range(3):
        with Relay(pair[0].port) as first, Relay(pair[1].port) as second:
            bbpipe(
                *plain_run(f"{hosts(first, second)} load_balance_hosts=random", workdir / "copy", *LOCAL, "--dry-run")
            )
        assert sorted([bool(first.links), bool(second.links)]) == [False, True]


def test_wish_for_a_standby_is_met_and_passed_on(pair, workdir):
    dsn = f"{hosts(*pair)} target_session_attrs=read-only"
    bbpipe("clone", dsn, workdir / "copy", "--standby", "--set=io.sync=off")
    assert "BACKUP FROM: standby" in (workdir / "copy/backup_label").read_text()
    assert primary_conninfo(workdir / "copy")["target_session_attrs"] == "read-only"


@pytest.mark.root
def test_all_connections_reach_one_address_of_a_name(pair, workdir):
    (names := workdir / "hosts").write_text("127.0.0.1 db.test\n127.0.0.2 db.test\n")
    with Relay(pair[0].port) as first, Relay(pair[1].port, listen_on=("127.0.0.2", first.port)) as second:
        dsn = f"host=db.test port={first.port} user=postgres load_balance_hosts=random"
        options = ["--standby", "--set=io.sync=off"]
        bbpipe("clone", dsn, workdir / "copy", *options, wrapper=with_file("/etc/hosts", names))
    assert sorted([bool(first.links), bool(second.links)]) == [False, True]
    assert primary_conninfo(workdir / "copy") == psycopg.conninfo.conninfo_to_dict(dsn)


def test_one_address_costs_no_extra_connection(pair, workdir):
    with Relay(pair[0].port) as relay:
        bbpipe("clone", relay.dsn, workdir / "copy", "--dry-run", "--set=target.resume=false")
    # A connection that only chooses the server sends no query.
    assert {bool(link.query) for link in relay.links} == {True}


@pytest.mark.slow
def test_slot_is_found_again_among_several_hosts(pair, workdir):
    dsn, slow = f"{hosts(*pair)} load_balance_hosts=random", ["--slot=s1", "--set=source.max_rate=1MB/s"]

    def slots():
        return [server.sql(SLOTS) for server in pair]

    def interrupt(number, *options):
        with Running("clone", dsn, workdir / "copy", *slow, *options) as running:
            wait_until(lambda: any(server.sql(BACKUPS) for server in pair), "the backup")
            running.send_signal(number)
            running.wait()
        wait_until(lambda: not any(server.sql(BACKUPS) for server in pair), "the backup to end")

    interrupt(signal.SIGINT, *ONE_SHOT)
    assert slots() == [[], []]

    pair[1].sql("SELECT pg_create_physical_replication_slot('s1')")
    for _ in range(3):
        plan = bbpipe("clone", dsn, workdir / "copy", "--set=wal.slot=s1", "--dry-run").stderr
        assert f"server: 127.0.0.1, port {pair[1].port}" in plan
    pair[1].sql("SELECT pg_drop_replication_slot('s1')")

    with Running("clone", pair[1].dsn, workdir / "copy", *slow):
        wait_until(lambda: pair[1].sql(BACKUPS), "the backup")
    wait_until(lambda: not pair[1].sql("TABLE pg_stat_replication"), "the senders to end")
    assert slots() == [[], [("s1",)]]
    bbpipe("discard", workdir / "copy", "--dsn", hosts(*pair))
    assert slots() == [[], []]
