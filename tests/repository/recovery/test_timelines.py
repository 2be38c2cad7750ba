"""Recoveries, failovers and test restores follow one another, and the archive still leads to the rows in use."""

import shlex
import subprocess
import time

import pytest

from harness.account import remove_tree
from harness.archiving import archive_now, await_flush, pushing_to, recovered, service, stored_path, switch_wal
from harness.command import bbpipe
from harness.marks import mark, marking_server, marks_after, recover, refusal, restore, status_findings, ways_on
from harness.waiting import wait_until

ARCHIVING = {"archive_mode": "on"}
SEGMENT_BYTES = 1 << 20


@pytest.fixture
def place(workdir):
    return workdir / "place"


def ready_to_fail_over(new_cluster, place):
    """A primary that has a backup, and a standby that has its first mark."""
    first = marking_server(new_cluster, place, wal_keep_size="200MB")
    bbpipe("backup", first.dsn, place / "a")
    second = first.make_standby()
    mark(first, 1)
    second.wait_for_catchup(first)
    return first, second


def days_since(seconds):
    return f"--keep-days={(time.time() - seconds) / 86_400:.9f}"


@pytest.mark.parametrize("way", ["push", "service"])
@pytest.mark.slow
def test_recovery_to_before_a_failover_can_itself_be_recovered(way, place, postgres, new_cluster, workdir):
    """Left to itself, PostgreSQL names the failover's timeline as the parent, and its history then goes backwards."""
    first = marking_server(new_cluster, place, wal_keep_size="200MB")
    bbpipe("backup", first.dsn, place / "a")
    second, point = first.make_standby(), mark(first, 1)
    for number in (2, 3, 4):
        mark(first, number)
        archive_now(first)
    bbpipe("backup", first.dsn, place / "abandoned")
    second.wait_for_catchup(first)
    first.stop()
    second.promote()
    mark(second, 5)
    archive_now(second)
    second.stop()

    assert restore(place, workdir, f"--target-time={point.time}").report["recovery"]["timeline"] == 1
    settings = (workdir / "copy").rename(workdir / "third") / "postgresql.auto.conf"
    settings.write_text(f"{settings.read_text()}recovery_target_timeline = 'latest'\n")
    with recovered(postgres, workdir / "third", settings=pushing_to(place) if way == "push" else None) as third:
        assert (third.datadir / "pg_wal/00000003.history").read_text().count("\t0/") == 2
        for number in range(10, 16):
            mark(third, number)
            archive_now(third) if way == "push" else switch_wal(third)
        if way == "service":
            with service(third.dsn, place):
                await_flush(third)
    assert "warning" not in bbpipe("verify", place).stderr
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == []
    assert recover(postgres, place, workdir, "--target-latest") == ("a", [1, *range(10, 16)])


@pytest.mark.slow
def test_missing_first_segment_of_a_timeline_points_to_its_parents(place, postgres, new_cluster, workdir):
    first, second = ready_to_fail_over(new_cluster, place)
    second.promote()
    archive_now(first)
    mark(second, 2)
    stored_path(place, archive_now(second)).unlink()
    mark(second, 3)
    archive_now(second)
    ways = ways_on(place, workdir, "wal-gap")
    assert [marks_after(postgres, workdir, each) for each in ways] == [[1], []]


@pytest.mark.slow
def test_stray_timeline_is_not_followed_once_the_primary_has_failed_over(place, postgres, new_cluster, workdir):
    first = marking_server(new_cluster, place)
    bbpipe("backup", first.dsn, place / "a")
    second, early = first.make_standby(), mark(first, 1)
    mark(first, 2)
    archive_now(first)
    bbpipe("restore", place, workdir / "test", f"--target-time={early.time}", "--replace")
    with recovered(postgres, workdir / "test", settings=ARCHIVING) as stray:
        mark(stray, 100)
        point = mark(first, 3)
        mark(first, 4)
        archive_now(first)
        second.wait_for_catchup(first)
        first.stop()
        # As its restore_command would.
        (second.datadir / "pg_wal/00000002.history").hardlink_to(stray.datadir / "pg_wal/00000002.history")
        second.configure({"recovery_target_timeline": "current"})
        second.start()
        second.promote()
        mark(stray, 101)
        archive_now(stray)
        time.sleep(1.5)
        mark(second, 5)
        archive_now(second)
        assert recover(postgres, place, workdir, f"--target-time={point.time}")[1] == [1, 2, 3]
        mark(second, 6)
        mark(stray, 102)
        archive_now(second)
        archive_now(stray)
    assert "side by side" in refusal(place, workdir, "--target-latest")


@pytest.mark.slow
@pytest.mark.parametrize("trace", ["commit", "backup"])
def test_failed_primary_that_comes_back_does_not_win_by_writing_last(trace, place, postgres, new_cluster, workdir):
    first, second = ready_to_fail_over(new_cluster, place)
    first.stop()
    second.promote()
    mark(second, 2)
    archive_now(second)
    time.sleep(2)
    first.start()
    if trace == "commit":
        mark(first, -1)
        archive_now(first)
    else:
        bbpipe("backup", first.dsn, place / "b")
    newer, older = ways_on(place, workdir, "rival-timeline")
    assert marks_after(postgres, workdir, newer) == [1, 2]
    assert marks_after(postgres, workdir, older) == ([-1, 1] if trace == "commit" else [1])
    assert status_findings(place) == ["rival-timeline"]


@pytest.mark.slow
def test_no_other_timeline_is_offered_for_a_target_before_every_backup(place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    early = mark(source, 0)
    mark(source, 1)
    for name in "ab":
        bbpipe("backup", source.dsn, place / name)
    archive_now(source)
    source.stop()
    bbpipe("restore", place / "a", workdir / "second", "--replace")
    with recovered(postgres, workdir / "second", settings=ARCHIVING) as second:
        mark(second, 2)
        archive_now(second)
    for target in (f"--target-time={early.time}", f"--target-lsn={early.lsn}"):
        assert ways_on(place, workdir, "unreachable", target, "--target-timeline=2") == []


@pytest.mark.slow
def test_standby_is_restored_though_its_timeline_has_only_an_unfinished_segment(place, new_cluster, workdir):
    first = marking_server(new_cluster, place, archive_mode="off", wal_keep_size="64MB")
    bbpipe("backup", first.dsn, place / "a")
    second = first.make_standby()
    with service(first.dsn, place):
        await_flush(first)
    second.wait_for_catchup(first)
    first.stop()
    second.promote()
    mark(second, 1)
    with service(second.dsn, place):
        await_flush(second)
    bbpipe("restore", place, workdir / "standby", "--primary-conninfo", second.dsn)
    standby = new_cluster.adopt(workdir / "standby")
    standby.wait_for_catchup(second)
    assert standby.sql("TABLE marks") == [(1,)]


def test_failover_that_archived_only_its_history_file_is_refused(place, postgres, new_cluster, workdir):
    first, second = ready_to_fail_over(new_cluster, place)
    second.promote()
    wait_until(lambda: any(place.rglob("00000002.history")), "the history file to be archived")
    mark(first, -1)
    archive_now(first)
    ways = ways_on(place, workdir, "rival-timeline")
    assert [marks_after(postgres, workdir, each) for each in ways] == [[1], [-1, 1]]


@pytest.mark.slow
def test_backups_of_a_separate_copy_do_not_outdo_the_archived_timeline(place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4")
    mark(source, 1)
    archive_now(source)
    bbpipe("restore", place, workdir / "staging", "--no-archive")
    with recovered(postgres, workdir / "staging") as staging:
        mark(staging, -1)
        time.sleep(1)
        bbpipe("backup", staging.dsn, place / "b", "--compress=lz4")
    assert "rival-timeline" in status_findings(place)
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == []
    ways = ways_on(place, workdir, "rival-timeline")
    assert [marks_after(postgres, workdir, each) for each in ways] == [[-1, 1], [1]]


@pytest.mark.parametrize("history", ["never written", "damaged"])
def test_backup_is_recovered_without_the_history_of_its_timeline(history, place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    source.stop()
    if history == "damaged":
        (source.datadir / "standby.signal").touch()
        source.start().promote()
    else:
        source.run("pg_resetwal", "-l", "0000000A0000000000000020", source.datadir)
        source.start()
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4", "--set=wal.method=none")
    mark(source, 1)
    archive_now(source)
    source.stop()
    if history == "damaged":
        stored_path(place, "00000002.history").write_bytes(b"rubbish")
    assert status_findings(place) == []
    bbpipe("restore", place, workdir / "second", "--replace")
    with recovered(postgres, workdir / "second", settings=ARCHIVING) as second:
        mark(second, 2)
        archive_now(second)
    assert recover(postgres, place, workdir) == ("a", [1, 2])


@pytest.mark.slow
def test_timeline_whose_first_record_crosses_a_segments_end_is_dated_by_it(place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "a")
    mark(source, 1)

    def room():
        return SEGMENT_BYTES - int(source.value("SELECT pg_current_wal_insert_lsn() - '0/0'")) % SEGMENT_BYTES

    def write(count):
        source.sql("SELECT pg_logical_emit_message(false, 'x', repeat('x', %s))", [count])

    while room() > 4000:
        write(room() // 2)
    message_bytes, point_bytes = 55, 104
    write(room() - message_bytes - point_bytes - 64)
    source.sql("SELECT pg_create_restore_point('border')")
    assert room() < 100
    point = mark(source, 2)
    mark(source, 3)
    archive_now(source)
    source.stop()
    time.sleep(1)
    bbpipe("restore", place, workdir / "second", "--target-name=border", "--replace")
    with recovered(postgres, workdir / "second", settings=ARCHIVING) as second:
        mark(second, 20)
        archive_now(second)
    assert recover(postgres, place, workdir, f"--target-time={point.time}")[1] == [1, 2]


@pytest.mark.slow
def test_expire_keeps_the_base_of_a_quiet_timeline_in_a_folder_below_the_archive(place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "full/a")
    point = mark(source, 1)
    mark(source, 2)
    bbpipe("backup", source.dsn, place / "full/abandoned")
    source.stop()
    assert "does not end before" in refusal(place / "full/abandoned", workdir, f"--target-time={point.time}")
    bbpipe("restore", place, workdir / "second", f"--target-time={point.time}", "--replace")
    with recovered(postgres, workdir / "second", settings=ARCHIVING) as second:
        time.sleep(1)
        mark(second, 20)
        archive_now(second)
        time.sleep(1.5)
        for rule in ("--keep=1", "--keep-days=0.000001"):
            assert bbpipe("expire", place / "full", rule, "--json").report["removed"] == []
    assert recover(postgres, place, workdir, "--target-latest") == ("a", [1, 20])


@pytest.mark.slow
def test_expire_takes_no_backup_of_a_copy_for_the_base_of_its_window(place, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "a")
    restore(place, workdir, "--no-wal-archive")
    copy = new_cluster.adopt(workdir / "copy")
    mark(copy, 100)
    bbpipe("backup", copy.dsn, place / "copy's")
    for number in range(4):
        mark(source, number)
        archive_now(source)
    time.sleep(2)
    since = time.time()
    bbpipe("backup", source.dsn, place / "c")
    assert bbpipe("expire", place, days_since(since), "--json").report["removed"] == []
    time.sleep(1.5)
    assert f"{place}/a" in bbpipe("expire", place, "--keep-days=0.000001", "--json").report["removed"]


@pytest.mark.slow
def test_backup_of_a_clone_for_tests_does_not_pass_for_its_dead_source(place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "a")
    bbpipe("clone", source.dsn, workdir / "staging", "--no-archive")
    mark(source, 1)
    archive_now(source)
    source.stop("immediate")
    staging = new_cluster.adopt(workdir / "staging")
    for number in range(100, 105):
        mark(staging, number)
        switch_wal(staging)
    bbpipe("backup", staging.dsn, place / "b")
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == []
    ways = ways_on(place, workdir, "rival-backup")
    assert [marks_after(postgres, workdir, each) for each in ways] == [list(range(100, 105)), [1]]


def test_replacement_joins_the_archive_that_had_fallen_behind_its_backup(place, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, place)
    archive_now(source)
    source.configure({"archive_command": "false"})
    mark(source.start(), 1)
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4")
    source.stop("immediate")
    bbpipe("restore", place, workdir / "second", "--replace")
    with recovered(postgres, workdir / "second", settings=pushing_to(place)) as second:
        mark(second, 2)
        archive_now(second)
    assert status_findings(place) == []
    assert recover(postgres, place, workdir) == ("a", [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("has_wal", [True, False])
def test_replacement_from_a_second_place_is_refused_while_the_first_has_more(
    has_wal, place, postgres, new_cluster, workdir
):
    (hitch := workdir / "hitch").touch()
    command = f"while test -e {hitch}; do sleep 0.1; done; {pushing_to(place)['archive_command']}"
    source = marking_server(new_cluster, place, archive_command=command)
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4")
    if has_wal:
        hitch.unlink()
        archive_now(source)
    bbpipe("copy", place, workdir / "offsite")
    assert (workdir / "offsite/bbpipe-wal").exists() == has_wal
    hitch.unlink(missing_ok=True)
    mark(source, 1)
    archive_now(source)
    source.stop("immediate")
    restoring = ["restore", workdir / "offsite", workdir / "copy", "--replace", "--json"]
    [error] = bbpipe(*restoring, check=False).report["errors"]
    assert error["code"] == "wal-gap"
    assert marks_after(postgres, workdir, shlex.split(error["choices"][0]["command"])[1:]) == [1]
    remove_tree(place)
    assert marks_after(postgres, workdir, restoring) == []


@pytest.mark.parametrize("options", [[], ["--compare"]], ids=["full", "incremental"])
def test_backup_from_before_a_rollback_is_not_taken_for_the_newest(options, place, postgres, new_cluster, workdir):
    """The server goes back to a snapshot, and stays on its timeline. The archive has nothing of what it has left."""
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "a")
    archive_now(source)
    source.stop()
    subprocess.run(["cp", "-a", source.datadir, workdir / "snapshot"], check=True)
    source.configure({"archive_command": "false"})
    source.start()
    for number in range(100, 115):
        mark(source, number)
        switch_wal(source)
    bbpipe("backup", source.dsn, place / "abandoned")
    source.stop("immediate")
    revived = new_cluster.adopt(workdir / "snapshot", settings=pushing_to(place))
    mark(revived, 1)
    bbpipe("backup", revived.dsn, place / "b", *options)
    mark(revived, 2)
    archive_now(revived)

    assert status_findings(place) == ["rival-backup"]
    ways = ways_on(place, workdir, "rival-backup")
    assert [marks_after(postgres, workdir, each) for each in ways] == [[1, 2], list(range(100, 115))]
    assert "abandoned" not in str(bbpipe("expire", place, "--keep=1", "--json").report["removed"])
    bbpipe("backup", revived.dsn, place / "c")
    mark(revived, 3)
    archive_now(revived)
    assert recover(postgres, place, workdir) == ("c", [1, 2, 3])
