"""A standby that reads the archive follows failovers, and its promotion drops nothing that the archive has."""

import shlex
import socket
import time

import pytest

from bbpipe.repository.hold import live_holds
from bbpipe.repository.stores.folder import Folder
from harness.archiving import WAL_PROGRAM, archive_now, await_flush, recovered, service, stored_path, switch_wal
from harness.command import bbpipe, program_path
from harness.marks import mark, marking_server, marks_in, recover
from harness.waiting import wait_until


@pytest.fixture
def place(workdir):
    return workdir / "place"


def fetching_from(place, *options):
    return shlex.join([str(program_path(WAL_PROGRAM)), "fetch", str(place), *options]) + " %f %p"


def fed_standby(primary, place, *options):
    """A stopped standby that will read only the archive."""
    standby = primary.make_standby()
    standby.stop()
    set_on(standby, primary_conninfo="", restore_command=fetching_from(place, *options))
    return standby


def set_on(server, **settings):
    with (server.datadir / "postgresql.auto.conf").open("a") as file:
        file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())


def await_marks(server, marks):
    wait_until(lambda: marks_in(server)[-1:] >= marks[-1:], f"mark {marks[-1]}", 20)
    assert marks_in(server) == marks, server.log()


def fail_over_past_fork(first, place):
    """Both servers commit after the fork. The archive gets the new history, but no segment of its timeline."""
    second = first.make_standby()
    mark(first, 1)
    archive_now(first)
    mark(first, 2)
    second.wait_for_catchup(first)
    second.promote()
    wait_until(stored_path(place, "00000002.history").exists, "the history")
    for number in (3, 4):
        mark(first, number)
        archive_now(first)
    mark(second, 10)
    return second


@pytest.mark.parametrize("was", ["down", "paused"])
def test_standby_does_not_replay_what_the_old_primary_wrote_past_the_fork(was, place, new_cluster):
    first = marking_server(new_cluster, place, wal_keep_size="100MB")
    late = fed_standby(first, place)
    if was == "paused":
        late.start().sql("SELECT pg_wal_replay_pause()")
    second = fail_over_past_fork(first, place)
    late.sql("SELECT pg_wal_replay_resume()") if was == "paused" else late.start()
    await_marks(late, [1, 2])
    archive_now(second)
    await_marks(late, [1, 2, 10])


def test_standby_that_is_kept_on_its_timeline_gets_all_of_it(place, new_cluster):
    first = marking_server(new_cluster, place, wal_keep_size="100MB")
    late = fed_standby(first, place)
    set_on(late, recovery_target_timeline="current")
    fail_over_past_fork(first, place)
    await_marks(late.start(), [1, 2, 3, 4])


def stops_at_promotion(standby):
    """Promotes a standby that must stop instead, and gives its log."""
    standby.run("pg_ctl", "promote", "-D", standby.datadir, "--no-wait")
    wait_until(lambda: not standby.is_alive or "selected new timeline" in standby.log(), "the promotion to end")
    assert "selected new timeline" not in standby.log()
    return standby.log()


@pytest.mark.parametrize("waits_for", ["the archive", "a silent primary"])
def test_promotion_gets_the_unfinished_segment_of_the_service(waits_for, place, new_cluster):
    primary = marking_server(new_cluster, place, archive_mode="off")
    with service(primary.dsn, place), socket.create_server(("127.0.0.1", 0)) as silent:
        standby = fed_standby(primary, place)
        mark(primary, 1)
        switch_wal(primary)
        mark(primary, 2)
        await_flush(primary)
        if waits_for == "a silent primary":
            set_on(standby, primary_conninfo=f"host=127.0.0.1 port={silent.getsockname()[1]}")
        else:
            set_on(standby, wal_retrieve_retry_interval="1min")
        await_marks(standby.start(), [1])
        if waits_for == "a silent primary":
            silent.settimeout(20)
            with silent.accept()[0]:
                standby.promote()
        else:
            # A signal that comes just after an answer of the archive stops the promotion.
            waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'RecoveryRetrieveRetryInterval'"
            wait_until(lambda: standby.sql(waiting), "the standby to wait")
            standby.promote()
    assert marks_in(standby) == [1, 2]


@pytest.mark.parametrize("code", ["wal-damaged", "wal-gap", "unreachable"])
def test_promotion_that_would_drop_wal_stops_until_that_is_accepted(code, place, new_cluster, workdir):
    primary = marking_server(new_cluster, place)
    standby = fed_standby(primary, place)
    mark(primary, 1)
    archive_now(primary)
    await_marks(standby.start(), [1])
    standby.stop()
    mark(primary, 2)
    second = stored_path(place, archive_now(primary))
    mark(primary, 3)
    archive_now(primary)
    primary.stop()
    if code == "unreachable":
        place.rename(workdir / "unmounted")
    else:
        second.unlink() if code == "wal-gap" else second.write_bytes(second.read_bytes()[:-1])
    await_marks(standby.start(), [1])
    assert f"--accept {code}" in stops_at_promotion(standby)
    set_on(standby, restore_command=fetching_from(place, f"--accept={code}"), archive_mode="off")
    standby.start().promote()
    assert marks_in(standby) == [1]


@pytest.mark.parametrize("trouble", ["damage", "no store"])
def test_streaming_standby_is_promoted_whatever_the_archive_does(trouble, place, new_cluster, workdir):
    primary = marking_server(new_cluster, place)
    standby = primary.make_standby(settings={"restore_command": fetching_from(place), "archive_mode": "off"})
    mark(primary, 1)
    stored = stored_path(place, archive_now(primary))
    mark(primary, 2)
    standby.wait_for_catchup(primary)
    primary.stop("immediate")
    stored.write_bytes(b"rubbish") if trouble == "damage" else place.rename(workdir / "unmounted")
    standby.promote()
    assert marks_in(standby) == [1, 2]


def test_standby_passes_a_fork_at_which_a_transaction_is_prepared(place, new_cluster):
    first = marking_server(new_cluster, place, max_prepared_transactions=2)
    late, second = fed_standby(first, place), first.make_standby()
    archive_now(first)
    first.sql("BEGIN; INSERT INTO marks VALUES (1); PREPARE TRANSACTION 'p'")
    second.wait_for_catchup(first)
    first.stop("immediate")
    second.promote()
    second.sql("CHECKPOINT")
    second.sql("COMMIT PREPARED 'p'")
    archive_now(second)
    await_marks(late.start(), [1])


def test_recovery_passes_a_fork_at_which_a_transaction_is_prepared(place, postgres, new_cluster, workdir):
    first = marking_server(new_cluster, place, max_prepared_transactions=2)
    bbpipe("backup", first.dsn, place / "a")
    first.sql("BEGIN; INSERT INTO marks VALUES (1); PREPARE TRANSACTION 'p'")
    point = mark(first, 2)
    mark(first, 3)
    archive_now(first)
    first.stop()
    # A promotion's time is stored in whole seconds, and must be seen to come after the last commit.
    time.sleep(1)
    bbpipe("restore", place, workdir / "second", f"--target-time={point.time}", "--replace")
    with recovered(postgres, workdir / "second", settings={"archive_mode": "on"}) as second:
        second.sql("COMMIT PREPARED 'p'")
        mark(second, 4)
        archive_now(second)
    assert recover(postgres, place, workdir, "--target-latest") == ("a", [1, 2, 4])


def stopped_with_hold(place, new_cluster):
    """A primary, and its stopped standby, which has fetched the first mark and holds the WAL from there."""
    primary = marking_server(new_cluster, place)
    standby = fed_standby(primary, place)
    mark(primary, 1)
    archive_now(primary)
    await_marks(standby.start(), [1])
    wait_until(lambda: live_holds(Folder(str(place))), "the hold")
    standby.stop()
    return primary, standby


def test_expire_keeps_the_wal_that_a_stopped_standby_has_yet_to_read(place, new_cluster):
    primary, standby = stopped_with_hold(place, new_cluster)
    for number in (2, 3):
        mark(primary, number)
        archive_now(primary)
    bbpipe("backup", primary.dsn, place / "a")
    archive_now(primary)
    bbpipe("expire", place, "--keep=1")
    await_marks(standby.start(), [1, 2, 3])


def test_hold_outlasts_a_stop_and_lapses_at_the_promotion(place, new_cluster):
    _, standby = stopped_with_hold(place, new_cluster)
    [hold] = live_holds(Folder(str(place)))
    assert hold.wal_start
    standby.start().promote()
    assert live_holds(Folder(str(place))) == []


@pytest.mark.root
def test_recovery_needs_no_hold_where_it_may_not_write(place, new_cluster):
    primary = marking_server(new_cluster, place)
    standby = fed_standby(primary, place, "--strict")
    mark(primary, 1)
    archive_now(primary)
    place.chmod(0o500)
    await_marks(standby.start(), [1])
    assert live_holds(Folder(str(place))) == []
    assert "bbpipe-wal: error" not in standby.log()


def test_each_side_of_a_change_of_the_segment_size_is_served_whatever_lies_on_the_other(place, new_cluster):
    primary = marking_server(new_cluster, place)
    before = fed_standby(primary, place)
    mark(primary, 1)
    oldest = stored_path(place, archive_now(primary))
    primary.stop()
    primary.run("pg_resetwal", "--wal-segsize=2", "-l", "000000010000000100000000", "-D", primary.datadir)
    after = fed_standby(primary.start(), place, "--strict")
    mark(primary, 2)
    archive_now(primary)
    await_marks(before.start(), [1])
    oldest.write_bytes(b"rubbish")
    await_marks(after.start(), [1, 2])
    after.promote()
    assert "bbpipe-wal: error" not in after.log()


def test_unreadable_history_that_recovery_does_not_follow_stops_nothing(place, new_cluster):
    first = marking_server(new_cluster, place)
    late, primary = fed_standby(first, place, "--strict"), first
    for number in (1, 2):
        heir = primary.make_standby()
        primary.stop()
        heir.promote()
        mark(primary := heir, number)
        archive_now(primary)
    stored_path(place, "00000002.history").write_bytes(b"rubbish")
    await_marks(late.start(), [1, 2])
    late.promote()
    assert (late.datadir / "pg_wal/00000004.history").exists()


@pytest.mark.slow
def test_stray_timeline_keeps_no_copy_of_the_primary_from_starting(place, postgres, new_cluster, workdir):
    primary = marking_server(new_cluster, place, wal_keep_size="200MB")
    stray = primary.make_standby()
    stray.promote()
    archive_now(stray)
    stray.stop()
    mark(primary, 1)
    archive_now(primary)
    bbpipe("clone", primary.dsn, workdir / "standby", "--standby")
    standby = new_cluster.adopt(workdir / "standby")
    primary.stop()
    wait_until((standby.datadir / "pg_wal/00000002.history").exists, "the standby to look for a new timeline")
    standby.start()
    mark(primary.start(), 2)
    await_marks(standby, [1, 2])
    bbpipe("clone", primary.dsn, workdir / "heir", "--replace")
    primary.stop()
    with recovered(postgres, workdir / "heir") as heir:
        assert marks_in(heir) == [1, 2]
    standby.start().promote()
    assert archive_now(standby).startswith("00000003")
