"""list, verify, expire and doctor know of the archive, and a backup without WAL waits for it."""

import shutil

import pytest

from harness.archiving import archive_now, pushing_to, recovered, service, stored_names, stored_path
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.lives import QUIET, fill
from harness.waiting import wait_until
from histories.clock import clock_environment, find_libfaketime

NO_WAL = "--set=wal.method=none"


@pytest.fixture
def place(workdir):
    return workdir / "place"


@pytest.fixture
def source(new_cluster, place):
    return new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS)


def back_up(source, path, *options, **how):
    report = bbpipe("backup", source.dsn, path, "--compress=lz4", "--json", *options, **how).report
    return source.value("SELECT pg_walfile_name(%s)", [report["start_lsn"]])


@pytest.mark.slow
def test_list_shows_windows_points_and_gaps_and_verify_finds_all_damage(source, place):
    back_up(source, place / "a")
    source.sql("SELECT pg_create_restore_point(E'odd\\x1b name')")
    segments = [archive_now(source) for _ in range(4)]
    back_up(source, place / "b")
    archive_now(source)
    [archive] = bbpipe("list", place, "--wal", "--json").report
    assert ([each["backup"] for each in archive["windows"]], archive["gaps"]) == ([f"{place}/a"], [])
    assert [each["name"] for each in archive["restore_points"]] == ["odd\x1b name"]
    assert [row["location"] for row in bbpipe("list", place, "--json").report] == [f"{place}/a", f"{place}/b"]
    assert bbpipe("verify", place, "--all", "--json").report["verified_segments"] >= 7

    stored_path(place, segments[1]).unlink()
    damaged = stored_path(place, segments[3])
    damaged.write_bytes(damaged.read_bytes()[:-5] + bytes(5))
    shown = bbpipe("list", place).stdout
    assert f"gap: {segments[1]} is missing" in shown and "odd\\x1b name" in shown
    assert len(bbpipe("list", place, "--wal", "--json").report[0]["windows"]) == 2
    base = place / "a/base.tar.lz4"
    base.write_bytes(base.read_bytes()[:50_000] + bytes(99) + base.read_bytes()[50_099:])
    bbpipe("verify", place, "--no-wal-archive")
    result = bbpipe("verify", place, "--all", "--json", check=False)
    messages = "\n".join(error["message"] for error in result.report["errors"])
    assert result.returncode == 3
    assert f"lacks {segments[1]}" in messages and f"{damaged} is damaged" in messages and f"{place}/a" in messages


@pytest.mark.slow
def test_expire_removes_only_wal_that_no_kept_backup_can_use(source, place, new_cluster, postgres, workdir):
    """The names of an upgraded cluster's segments begin again, below those of the old one."""
    back_up(source, place / "a")
    source.sql("SELECT pg_create_restore_point('old')")
    standby = source.make_standby()
    standby.wait_for_catchup(source)
    source.stop()
    standby.promote()
    fill(standby, rows=10_000)
    first_needed = back_up(standby, place / "b", NO_WAL)
    fill(standby, "later", rows=100)
    archive_now(standby)
    [old] = (place / "bbpipe-wal").iterdir()
    upgraded = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS, fresh=True)
    archive_now(upgraded)
    before = stored_names(place)
    assert bbpipe("expire", place, "--keep=1", "--dry-run", "--json").report["wal"] and stored_names(place) == before

    (place / "running").mkdir()
    (place / "running/base.tar.unfinished").touch()
    bbpipe("expire", place, "--keep=1")
    assert stored_names(place) == before
    shutil.rmtree(place / "running")
    report = bbpipe("expire", place, "--keep=1", "--json").report
    assert sorted(bool(each["removed_segments"]) for each in report["wal"]) == [False, True]
    assert not (place / "a").exists()
    left = sorted(path.name for path in old.glob("*/*"))
    assert left[:2] == ["00000002.history", first_needed]
    bbpipe("restore", place, workdir / "copy", "--no-archive", "--cluster", old.name)
    with recovered(postgres, workdir / "copy") as server:
        assert server.digest() == standby.digest()


@pytest.mark.slow
@pytest.mark.skipif(not find_libfaketime(), reason="needs libfaketime")
def test_keep_days_keeps_the_backup_from_before_the_window(source, place):
    starts = {}
    for name, days in (("a", -10), ("b", -5), ("c", -2), ("d", 0)):
        source.start(environment=clock_environment(days))
        starts[name] = back_up(source, place / name, NO_WAL, env=clock_environment(days))
    assert bbpipe("expire", place, "--keep-days=3", "--keep=4", "--json").report["removed"] == []
    assert bbpipe("expire", place, "--keep-days=3", "--json").report["removed"] == [f"{place}/a"]
    assert stored_names(place)[0] == starts["b"]
    for options in ([], ["--keep-days=0"], ["--keep-days=nan"]):
        assert bbpipe("expire", place, *options, check=False).returncode == 2


@pytest.mark.parametrize("reader", ["--set=source.type=replication", "--local"])
@pytest.mark.slow
def test_backup_without_wal_is_finished_only_when_its_wal_is_there(reader, new_cluster, place):
    source = new_cluster(settings=QUIET, initdb_args=SMALL_SEGMENTS)
    with service(source.dsn, place):
        wait_until(lambda: stored_names(place), "the first WAL")
    result = bbpipe(
        "backup", source.dsn, place / "deep/a", reader, NO_WAL, "--set=archive.wait_seconds=0.3", check=False
    )
    assert (result.returncode, "still lacks" in result.stderr, (place / "deep/a").exists()) == (1, True, False)
    with Running("backup", source.dsn, place / "b", reader, NO_WAL) as running:
        wait_until(lambda: "waiting for the backup's WAL" in running.stderr, "the backup to wait")
        assert not (place / "b/backup_manifest").exists()
        with service(source.dsn, place):
            assert running.wait().returncode == 0


def test_doctor_makes_a_round_trip_through_the_servers_own_command(source, place, workdir):
    def finding(*options):
        findings = bbpipe("doctor", "--dsn", source.dsn, "--path", workdir, "--json", *options, check=False).report
        [found] = [each for each in findings["findings"] if each["check"] == "WAL archive"]
        return found["status"], found["detail"]

    def set_command(command):
        source.sql(f"ALTER SYSTEM SET archive_command = '{command}'")
        source.start()

    status, detail = finding()
    assert (status, f"in {place}, from where it was read back" in detail) == ("ok", True)
    set_command("true")
    status, detail = finding("--place", place)
    assert (status, "does not have it" in detail) == ("problem", True)
    set_command("false")
    status, detail = finding("--place", place)
    assert (status, "archive_command fails" in detail) == ("problem", True)


def test_doctor_finds_a_server_that_does_not_archive_into_a_place_with_its_wal(source, place):
    archive_now(source)
    source.sql("ALTER SYSTEM SET archive_mode = off")
    source.sql("ALTER SYSTEM SET archive_command = ''")
    source.start()
    job = place.with_name("job.toml")
    job.write_text(f'source.dsn = "{source.dsn}"\ntarget = {{ type = "tar", path = "{place}/{{time}}" }}\n')
    result = bbpipe("doctor", "--config", job, "--set=archive.wait_seconds=1", check=False)
    assert (result.returncode, "set archive_mode and archive_command" in result.stdout) == (1, True), result.stdout
