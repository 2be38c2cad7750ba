"""One restore command recovers to a chosen point with the right rows, or refuses before it copies anything."""

import os
import re
import shutil
import time
from contextlib import ExitStack, nullcontext, suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import psycopg
import pytest

from harness.account import as_server_account, give_to_server, scratch_dir
from harness.archiving import (
    archive_now,
    await_flush,
    failed_recovery,
    now,
    pushing_to,
    recovered,
    service,
    stored_path,
)
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.lives import QUIET, fill, snapshot
from harness.marks import (
    mark,
    marking_server,
    marks_after,
    marks_in,
    recover,
    refusal,
    restore,
    status_findings,
    ways_on,
)
from harness.s3 import SECRET_KEY
from harness.unreliable import unreliable
from harness.waiting import wait_until

ODD_NAME = "it's a %f \\ point"


@pytest.fixture(scope="module")
def past(postgres):
    """Mark 0, backup a, marks 1 and 2, backup b without WAL, marks 3 and 4, backup c, and mark 5."""
    with scratch_dir() as home:
        place, marks, segments = home / "place", {}, {}
        with Cluster.create(postgres, home / "data", pushing_to(place), SMALL_SEGMENTS) as source:
            source.sql("CREATE TABLE marks (number int)")
            for number in range(6):
                marks[number] = mark(source, number)
                if number in (1, 2):
                    source.sql("SELECT pg_create_restore_point(%s)", [ODD_NAME])
                segments[number] = archive_now(source)
                if number % 2 == 0:
                    options = ["--set=wal.method=none"] if number == 2 else []
                    bbpipe("backup", source.dsn, place / "abc"[number // 2], "--compress=lz4", *options)
            source.stop()
        yield SimpleNamespace(place=place, marks=marks, segments=segments)


@pytest.fixture
def place(past, workdir):
    """A copy that a test may change."""
    shutil.copytree(past.place, workdir / "place")
    give_to_server(workdir / "place")
    return workdir / "place"


@pytest.mark.parametrize("kind", ["time", "lsn", "name", "xid"])
def test_each_kind_of_target_takes_the_newest_backup_that_ends_before_it(kind, past, postgres, workdir):
    def option(number):
        return f"--target-{kind}={getattr(past.marks[number], kind)}"

    assert recover(postgres, past.place, workdir, option(4)) == ("b", [0, 1, 2, 3, 4])
    assert restore(past.place, workdir, option(2), "--dry-run").report["recovery"]["backup"].endswith("/a")
    assert re.search("no sound backup ends before|after a backup", refusal(past.place, workdir, option(0)))


def test_latest_exclusive_and_a_name_that_was_used_twice(past, postgres, workdir):
    assert recover(postgres, past.place, workdir, "--target-latest") == ("c", [0, 1, 2, 3, 4, 5])
    with_epoch = past.marks[2].xid + (7 << 32)
    assert recover(postgres, past.place, workdir, f"--target-xid={with_epoch}", "--target-exclusive") == ("a", [0, 1])
    assert recover(postgres, past.place, workdir, f"--target-name={ODD_NAME}") == ("a", [0, 1, 2])


def test_named_backup_and_at_are_never_overridden(past, postgres, workdir):
    assert recover(postgres, past.place / "a", workdir, "--target-name=after 5") == ("a", [0, 1, 2, 3, 4, 5])
    assert "does not end before" in refusal(past.place / "c", workdir, f"--target-time={past.marks[3].time}")
    assert "/c does not end before" in refusal(
        past.place, workdir, "--at=2999-01-01", f"--target-lsn={past.marks[3].lsn}"
    )


def test_times_are_echoed_in_utc_and_one_after_the_last_commit_gets_a_choice(past, workdir):
    moment = datetime.fromisoformat(past.marks[3].time).astimezone(UTC).replace(tzinfo=None)
    for text in (f"{moment}", f"{moment.isoformat()}z", f"{moment} UTC"):
        assert f"reaches {moment}+00 " in restore(past.place, workdir, f"--target-time={text}", "--dry-run").stderr
    said = refusal(past.place, workdir, "--target-time=2999-01-01")
    assert (
        "no commit after 2999-01-01 00:00:00+00" in said and "last commit is of" in said and "--target-latest" in said
    )
    assert "no record at or after" in refusal(past.place, workdir, "--target-lsn=5/0")
    assert "pg_switch_wal" in refusal(past.place, workdir, "--target-name=never made")


@pytest.mark.slow
def test_bad_targets_are_refused(past, workdir):
    for options in (
        ["--target-time="],
        ["--target-time=yesterday"],
        ["--target-lsn=12"],
        [f"--target-name={'n' * 64}"],
        ["--target-xid=0"],
        ["--target-action=pause", "--no-wal-archive"],
        ["--target-latest", "--target-timeline=two"],
        ["--target-latest", "--set=target.name=a"],
        ["--target-latest", "--set=target.recovery.recovery_target_time=now"],
    ):
        refusal(past.place, workdir, *options, code=2)
    assert "it has: 1" in refusal(past.place, workdir, "--target-latest", "--target-timeline=7")


def test_pause_and_standby(past, new_cluster, workdir):
    assert "pg_wal_replay_resume" in restore(past.place, workdir, "--target-latest", "--target-action=pause").stderr
    with new_cluster.adopt(workdir / "copy") as server:
        wait_until(lambda: server.value("SELECT pg_is_wal_replay_paused()"), "the pause")
        assert marks_in(server) == [0, 1, 2, 3, 4, 5]
    restore(past.place, workdir, "--target-latest", "--standby")
    server = new_cluster.adopt(workdir / "copy")
    wait_until(lambda: 5 in marks_in(server), "the last mark")
    assert server.sql("SELECT pg_is_in_recovery(), pg_is_wal_replay_paused()") == [(True, False)]


def test_plain_restore_brings_back_every_commit_and_all_commands_agree(past, postgres, workdir):
    recovery = restore(past.place, workdir).report["recovery"]
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [0, 1, 2, 3, 4, 5]
        assert server.value("SELECT pg_walfile_name(pg_current_wal_lsn())").startswith("00000002")
    [judged] = bbpipe("status", past.place, "--json").report["clusters"]
    [listed] = bbpipe("list", past.place, "--wal", "--json").report
    assert judged["recovery"] == listed["recovery"] == {name: recovery[name] for name in listed["recovery"]}


@pytest.mark.parametrize("how", ["--no-wal-archive", "--at=2999-01-01", "named"])
def test_stop_at_a_backups_end_says_what_it_leaves_out(how, past, postgres, workdir):
    result = restore(past.place / "c", workdir) if how == "named" else restore(past.place, workdir, how)
    [finding] = result.report["findings"]
    assert (finding["code"], finding["message"] in result.stderr) == ("wal-left-out", True)
    assert datetime.fromisoformat(finding["facts"]["last_commit"]) > datetime.fromisoformat(past.marks[5].time)
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [0, 1, 2, 3, 4]


def test_replacement_at_a_backups_end_takes_a_timeline_that_no_other_has(place, postgres, workdir):
    for number in (2, 3):
        bbpipe("restore", place / "a", workdir / str(number), "--replace")
        with recovered(postgres, workdir / str(number), settings=pushing_to(place)) as server:
            assert marks_in(server) == [0]
            assert archive_now(server).startswith(f"0000000{number}")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wal-gap", "wal-damaged"])
def test_gap_is_refused_and_the_way_on_stops_before_it(fault, past, place, postgres, workdir):
    shutil.rmtree(place / "c")
    stored = stored_path(place, past.segments[4])
    stored.unlink() if fault == "wal-gap" else stored.write_bytes(stored.read_bytes()[:-1])
    for options in ([], ["--target-name=after 5"]):
        [short] = ways_on(place, workdir, fault, *options)
        assert marks_after(postgres, workdir, short) == [0, 1, 2, 3]
    assert status_findings(place) == [fault]
    checked = bbpipe("verify", place, "--json", check=False)
    assert (checked.returncode, [each["code"] for each in checked.report["errors"]]) == (3, [fault])
    bbpipe("verify", place, f"--accept={fault}")


def test_archive_that_lacks_the_newest_backups_end_is_refused(past, place, postgres, workdir):
    stored_path(place, f"{int(past.segments[5], 16) - 1:024X}").unlink()
    for options in ([], ["--target-timeline", "1", "--target-action=promote"]):
        [alone] = ways_on(place, workdir, "wal-gap", *options)
        assert marks_after(postgres, workdir, alone) == [0, 1, 2, 3, 4]
    assert status_findings(place) == ["wal-gap"]


def test_damaged_backup_is_passed_over_only_if_an_older_one_gets_as_far(past, place, postgres, workdir):
    (place / "c/base.tar.lz4").unlink()
    assert recover(postgres, place, workdir) == ("b", [0, 1, 2, 3, 4, 5])
    assert status_findings(place) == ["backup-passed-over"]
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == [f"{place}/a"]
    _, older = ways_on(place, workdir, "damaged-backup", "--no-wal-archive")
    assert marks_after(postgres, workdir, older) == [0, 1, 2]


def test_findings_in_a_place_whose_name_is_not_utf8_are_reported(place, workdir):
    odd = place.rename(place.with_name(os.fsdecode(b"pl\xe4tz")))
    (odd / "c/base.tar.lz4").unlink()
    assert ways_on(odd, workdir, "damaged-backup", "--no-wal-archive")
    assert status_findings(odd) == ["backup-passed-over"]


def test_trouble_in_wal_that_the_backup_has_or_that_lies_before_it_stops_nothing(past, place, postgres, workdir):
    [*_, listed] = bbpipe("list", place, "--json").report
    start = int(listed["start_lsn"].partition("/")[2], 16) >> 20
    for path in place.glob("bbpipe-wal/*/0*/*"):
        if int(path.name[16:24], 16) < start:
            path.write_bytes(path.read_bytes()[:20])
    assert recover(postgres, place, workdir) == ("c", [0, 1, 2, 3, 4, 5])
    assert status_findings(place) == []
    assert bbpipe("list", place, "--wal", "--json").report[0]["problem"] is None


def test_segment_that_is_lost_or_damaged_after_the_restore_never_causes_a_promotion(past, place, postgres, workdir):
    restore(place / "b", workdir, "--target-latest")
    stored = stored_path(place, past.segments[4])
    stored.rename(workdir / "aside")
    assert f"lacks {past.segments[4]}" in failed_recovery(postgres, workdir / "copy")
    stored.write_bytes((workdir / "aside").read_bytes()[:-1])
    assert "is damaged" in failed_recovery(postgres, workdir / "copy")
    (workdir / "aside").rename(stored)
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [0, 1, 2, 3, 4, 5]
    stored.write_bytes(stored.read_bytes()[:-1])
    assert "is damaged" in refusal(place / "b", workdir, "--target-latest", code=3)


def test_backup_without_wal_restores_to_its_end_from_the_archive(past, place, postgres, workdir):
    restore(place / "b", workdir)
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [0, 1, 2]
    stored_path(place, f"{int(past.segments[2], 16) + 1:024X}").unlink()
    assert "the archive lacks" in refusal(place / "b", workdir, code=3)


def test_shell_one_liner_serves_as_restore_command_and_its_target_steers_the_choice(past, postgres, workdir):
    [line] = re.findall(r"^restore_command = '(f=.*)'$", (CHECKOUT / "docs/archive.md").read_text(), re.MULTILINE)
    [archive] = (past.place / "bbpipe-wal").iterdir()
    settings = {
        "restore_command": line.replace("/backups/db1/bbpipe-wal/7301234567890123456", str(archive)),
        "recovery_target_lsn": past.marks[3].lsn,
        "recovery_target_action": "promote",
    }
    result = restore(
        past.place, workdir, *(f"--set=target.recovery.{name}={value}" for name, value in settings.items())
    )
    assert f"taking {past.place}/b," in result.stderr
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [0, 1, 2, 3]
    theirs = "--set=target.recovery.restore_command=false"
    assert "no backup ends" in refusal(
        past.place, workdir, theirs, "--set=target.recovery.recovery_target_time=2001-01-01 00:00+01"
    )
    by_name = restore(past.place, workdir, theirs, "--set=target.recovery.recovery_target_name=x", "--dry-run")
    assert by_name.report["backup"] == f"{past.place}/c"
    ways_on(past.place, workdir, "unchecked-target", theirs, "--set=target.recovery.recovery_target_time=2999-01-01")


@pytest.mark.root
def test_no_push_fetch_or_restore_lists_the_folders_that_it_does_not_need(postgres, workdir):
    """These would hold half a million segments of 16 MiB. Only root may list them."""
    source = Cluster.create(postgres, workdir / "data", {}, SMALL_SEGMENTS, start=False)
    source.run("pg_resetwal", "-l", "00000001000007D000000001", source.datadir)
    source.configure(pushing_to(workdir / "large"))
    with source.start():
        source.sql("CREATE TABLE marks (number int)")
        folder = stored_path(workdir / "large", archive_now(source)).parent
        for number in range(2000):
            folder.with_name(f"00000001{number:08X}").mkdir(0)
        bbpipe("backup", source.dsn, workdir / "large/base", "--set=wal.method=none", wrapper=as_server_account())
        point = mark(source, 1)
        mark(source, 2)
        archive_now(source)
    for kind in ("time", "name", "xid"):
        restore(
            workdir / "large",
            workdir,
            f"--target-{kind}={getattr(point, kind)}",
            "--dry-run",
            wrapper=as_server_account(),
        )
    restore(workdir / "large", workdir, "--target-latest", wrapper=as_server_account())
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [1, 2]


@pytest.mark.slow
def test_stray_timeline_of_a_test_restore_is_named_but_not_followed(postgres, new_cluster, workdir):
    place = workdir / "place"
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "base")
    first, second = mark(source, 1), mark(source, 2)
    archive_now(source)
    bbpipe("restore", place, workdir / "test", f"--target-time={first.time}", "--replace")
    # The WAL has this promotion's time only in whole seconds, and that must be later than the second mark.
    time.sleep(1)
    since = time.monotonic()
    with recovered(postgres, workdir / "test", settings={"archive_mode": "on"}) as stray:
        mark(stray, 100)
        archive_now(stray)
        used_seconds = time.monotonic() - since
        mark(source, 3)
        archive_now(source)
        assert "side by side" in refusal(place, workdir, "--target-latest")
        time.sleep(used_seconds + 1)
        source.sql("SELECT txid_current()")
        archive_now(source)
        assert status_findings(place) == ["rival-timeline"]
        assert bbpipe("expire", place, "--keep=1", "--json").report["findings"][0]["code"] == "rival-timeline"
        bbpipe("backup", source.dsn, place / "later")
        archive_now(source)
        assert status_findings(place) == []
        restore(place, workdir)
        with recovered(postgres, workdir / "copy") as server:
            assert marks_in(server) == [1, 2, 3]
        mark(stray, 101)
        archive_now(stray)
    assert "side by side" in refusal(place, workdir, "--target-latest")
    assert recover(postgres, place, workdir, "--target-latest", "--target-timeline=2")[1] == [1, 100, 101]
    # Only the first timeline was in use then.
    assert recover(postgres, place, workdir, f"--target-time={second.time}")[1] == [1, 2]
    assert restore(place, workdir, "--target-name=after 3", "--dry-run").report["recovery"]["timeline"] == 1


@pytest.mark.slow
def test_backup_of_a_copy_on_the_same_timeline_gets_none_of_the_originals_wal(postgres, new_cluster, workdir):
    """Both backups start and end at the same LSNs."""
    place = workdir / "place"
    source = marking_server(new_cluster, place)
    source.stop()
    twin = new_cluster.adopt(snapshot(source, workdir / "twin"), settings={"archive_mode": "off"})
    source.start()
    mark(source, 1)
    bbpipe("backup", source.dsn, place / "original")
    mark(source, 2)
    archive_now(source)
    mark(twin, 100)
    mark(twin, 101)
    bbpipe("backup", twin.dsn, place / "twin")
    ways = ways_on(place, workdir, "foreign-wal")
    assert [marks_after(postgres, workdir, each) for each in ways] == [[100, 101], [1, 2]]
    assert "another server's" in bbpipe("verify", place, check=False).stderr
    result = bbpipe(
        "backup", twin.dsn, place / "bare", "--set=wal.method=none", "--set=archive.wait_seconds=0.5", check=False
    )
    assert (result.returncode, (place / "bare").exists()) == (1, False)


@pytest.mark.parametrize("way", ["push", "service"])
@pytest.mark.slow
def test_dropped_table_comes_back_from_s3_across_a_failover_under_load(way, s3, postgres, new_cluster, workdir):
    place, settings = s3.place(), {**QUIET, "wal_keep_size": "1GB"}
    first = new_cluster(
        settings=settings | (pushing_to(place) if way == "push" else {}), initdb_args=SMALL_SEGMENTS, start=False
    )
    first.start(environment=s3.env)
    first.sql("CREATE TABLE marks (number int)")
    first.run("pgbench", "-i", "-Idtp")
    first.sql(
        "INSERT INTO pgbench_branches VALUES (1, 0); INSERT INTO pgbench_accounts SELECT generate_series(1, 5000), 1, 0"
    )
    fill(first, "precious", 2000)
    second = first.make_standby(settings={"archive_mode": "always"} if way == "push" else {})
    second.start(environment=s3.env)
    both = f"host=127.0.0.1,127.0.0.1 port={first.port},{second.port} user=postgres target_session_attrs=read-write"
    with service(both, place, env=s3.env) if way == "service" else nullcontext():
        with ExitStack() as load:
            load.enter_context(first.pgbench_load())
            bbpipe("backup", first.dsn, f"{place}/base", "--compress=lz4", "--set=wal.method=none", env=s3.env)
            fill(first, "more", 5000)
            first.stop("immediate")
            second.promote()
            with suppress(psycopg.OperationalError):
                load.close()
        with second.pgbench_load():
            second.sql("INSERT INTO precious SELECT -id, filler FROM precious")
            kept = "SELECT count(*), sum(delta) FROM pgbench_history WHERE mtime <= %s"
            settled = second.value("SELECT max(mtime) FROM pgbench_history")
            time.sleep(0.3)
            history, moment = second.sql(kept, [settled]), now(second)
            second.sql("DROP TABLE precious")
        archive_now(second) if way == "push" else await_flush(second)
    second.stop("immediate")

    is_out = False
    with unreliable(s3, lambda method, path: "500" if is_out and "/00000002" in path else None) as flaky:
        patience = "--set=s3.retry_seconds=0.5"
        report = restore(place, workdir, f"--target-time={moment}", patience, env=flaky.env).report
        assert report["recovery"]["timeline"] == 2
        assert (
            SECRET_KEY
            not in (workdir / "copy/postgresql.auto.conf").read_text() + (workdir / "copy/recovery.signal").read_text()
        )
        is_out = True
        assert "InternalError" in failed_recovery(postgres, workdir / "copy", flaky.env)
        is_out = False
        with recovered(postgres, workdir / "copy", flaky.env) as server:
            assert (server.value("SELECT count(*) FROM precious"), server.sql(kept, [settled])) == (4000, history)
            assert not server.sql("SELECT FROM pgbench_history WHERE mtime > %s::timestamptz", [moment])
