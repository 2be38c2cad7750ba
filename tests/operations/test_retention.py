"""Calendar rules keep a backup with only its own WAL, and no command takes the gaps for a loss."""

import shutil
from pathlib import Path

import pytest

import bbpipe as api
from harness.archiving import archive_now, pushing_to, recovered, stored_names, stored_path
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.marks import mark, marking_server, marks_in
from harness.nights import Nights
from harness.upgrade import pg_upgrade
from harness.waiting import wait_until
from histories.clock import find_libfaketime

pytestmark = pytest.mark.skipif(not find_libfaketime(), reason="needs libfaketime")

NO_WAL, LATEST = "--set=wal.method=none", "--incremental-from=latest"
RULES = ("--keep-days=2", "--keep-monthly=3")


@pytest.fixture
def nights(new_cluster, place, postgres):
    # A clock that jumps would otherwise expire every summary.
    settings = {"wal_summary_keep_time": 0} if postgres.major >= 17 else {}
    return Nights(marking_server(new_cluster, place, **settings), place)


@pytest.fixture
def restored_marks(nights, postgres, workdir):
    def restored_marks(*arguments):
        shutil.rmtree(workdir / "copy", ignore_errors=True)
        nights.run("restore", *arguments, workdir / "copy", "--no-archive")
        with recovered(postgres, workdir / "copy") as copy:
            return marks_in(copy)

    return restored_marks


def refusal(nights, workdir, *arguments):
    result = nights.run("restore", *arguments, workdir / "refused", "--no-archive", "--json", check=False)
    assert result.returncode == 1, result.stderr
    assert not (workdir / "refused").exists()
    [error] = result.report["errors"]
    return error


def segments(place):
    return [name for name in stored_names(place) if len(name) == 24]


def segments_of(row, *, only_last=False):
    """With 1 MiB segments, on the backup's timeline."""
    first, last = (int(row[key].split("/")[1], 16) >> 20 for key in ("start_lsn", "end_lsn"))
    return [f"{row['timeline']:08X}{number:016X}" for number in range(last if only_last else first, last + 1)]


def assert_no_alarm(nights, place):
    for command in (["verify", place], ["verify", place, "--all"]):
        report = nights.run(*command, "--json").report
        assert report["findings"] == []
        assert [each for each in report["warnings"] if not each["message"].startswith(("taking", "the chain is"))] == []
    # A backup's age goes by the oldest of its clocks, and that of its files is not faked.
    status = nights.run("status", place, "--max-age=9999w", "--json").report
    assert [each for part in (status, *status["clusters"]) for each in part["warnings"]] == []
    assert [gap for each in status["clusters"] for gap in each["archive"]["gaps"]] == []
    for archive in nights.run("list", place, "--wal", "--json").report:
        assert archive["gaps"] == archive["findings"] == []
        assert archive["problem"] is None


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), (NO_WAL,)], ids=["with WAL", "without WAL"])
def test_monthly_backup_keeps_only_its_own_wal(options, nights, place, workdir, restored_marks):
    days = ["2036-12-30", "2037-01-10", "2037-01-31", "2037-02-27", "2037-03-01", "2037-03-08", "2037-03-11"]
    later = {day: nights.back_up(day, *options) for day in days}
    before = segments(place)
    planned = nights.run("expire", place, *RULES, "--dry-run", "--json").report
    assert not list(place.glob("bbpipe-wal/*/alone"))
    assert nights.expire(*RULES) == ["2037-01-31", "2037-02-27", "2037-03-08", "2037-03-11"]
    assert planned["wal"][0]["removed_segments"] == len(before) - len(segments(place))

    rows = nights.listed()
    own = [name for day in ("2037-01-31", "2037-02-27") for name in segments_of(rows[day], only_last=not options)]
    assert segments(place) == own + [name for name in before if name >= segments_of(rows["2037-03-08"])[0]]
    assert_no_alarm(nights, place)
    [archive] = nights.run("list", place, "--wal", "--json").report
    assert [Path(each["backup"]).name for each in archive["windows"]] == ["2037-03-08"]
    assert [Path(each).name for each in archive["alone"]] == ["2037-01-31", "2037-02-27"]

    assert restored_marks(place, "2037-01-31") == nights.marks["2037-01-31"]
    assert restored_marks(place, "--at=2037-03-05 00:00 UTC") == nights.marks["2037-02-27"]
    assert restored_marks(place, f"--target-time={later['2037-03-08'].time}") == nights.marks["2037-03-11"][:-1]
    for target in (f"--target-time={later['2037-02-27'].time}", f"--target-lsn={later['2037-03-01'].lsn}"):
        error = refusal(nights, workdir, place, target)
        assert error["code"] == "unreachable"
        assert f"the WAL after {place}/2037-02-27 has expired" in error["message"]
        assert error["choices"][0]["settings"]["source.path"] == f"{place}/2037-02-27"
    assert "expire" in refusal(nights, workdir, place / "2037-01-31", "--target-latest")["hint"]

    second = workdir / "second"
    assert nights.run("copy", place, second, "--json").report["findings"] == []
    assert_no_alarm(nights, second)
    assert restored_marks(second / "2037-02-27") == nights.marks["2037-02-27"]


@pytest.mark.slow
def test_real_gaps_are_still_noticed(nights, place, workdir):
    for day in ("2037-01-31", "2037-02-27", "2037-03-08", "2037-03-11"):
        nights.back_up(day, NO_WAL)
    nights.expire(*RULES)
    rows, window = nights.listed(), segments(place)
    window = window[window.index(segments_of(rows["2037-03-08"])[0]) :]
    # One that a monthly backup needs, the one right after the deliberate gap, and one between two backups.
    for lost in (segments_of(rows["2037-02-27"])[0], window[0], window[3]):
        stored_path(place, lost).rename(workdir / "lost")
        verified = nights.run("verify", place, "--json", check=False)
        assert verified.returncode == 3
        assert {each["code"] for each in verified.report["errors"]} == {"wal-gap"}
        [archive] = nights.run("list", place, "--wal", "--json").report
        assert archive["gaps"] or archive["findings"]
        assert nights.run("status", place, "--max-age=9999w", "--json").report["clusters"][0]["warnings"]
        assert nights.run("copy", place, workdir / lost, check=False).returncode == 1
        # The backup has lost its seat, but the month has no other.
        assert "2037-02-27" in nights.expire(*RULES, "--dry-run")
        (workdir / "lost").rename(stored_path(place, lost))
    assert_no_alarm(nights, place)


@pytest.mark.slow
def test_parents_keep_no_wal_and_are_told_apart(nights, place, workdir, restored_marks):
    for day in ("2037-01-10", "2037-01-31", "2037-02-10", "2037-02-27"):
        nights.back_up(day, NO_WAL, LATEST)
    nights.back_up("2037-03-08", NO_WAL)
    nights.back_up("2037-03-11", NO_WAL, LATEST)
    assert nights.expire(*RULES) == list(nights.marks)

    rows = nights.listed()
    assert [name for name, row in rows.items() if row["only_parent"]] == ["2037-01-10", "2037-02-10"]
    assert {name: [each["rule"] for each in row["kept_for"]] for name, row in rows.items()} == {
        "2037-01-10": ["parent"],
        "2037-01-31": ["monthly", "parent"],
        "2037-02-10": ["parent"],
        "2037-02-27": ["monthly"],
        "2037-03-08": ["days", "parent"],
        "2037-03-11": ["latest", "days", "monthly"],
    }
    assert rows["2037-01-31"]["kept_for"][0]["until"] == "2037-04-01T00:00:00Z"
    assert {rows[day]["kept_until"] for day in list(rows)[:4]} == {"2037-05-01T00:00:00Z"}
    assert rows["2037-03-08"]["kept_until"].startswith("2037-03-13T12:")
    lines = nights.run("list", place).stdout.splitlines()
    assert lines[1].split()[-5:] == ["parent", "2037-05-01", "only", "a", "parent"]
    assert "monthly 2037-02" in lines[4]
    assert not set(segments_of(rows["2037-02-10"])) & set(segments(place))
    assert_no_alarm(nights, place)

    assert restored_marks(place, "--at=2037-02-20 00:00 UTC") == nights.marks["2037-01-31"]
    assert restored_marks(place / "2037-02-27") == nights.marks["2037-02-27"]
    for arguments in ([place / "2037-02-10"], [place, "--at=2037-01-20 00:00 UTC"]):
        assert "is kept only as a parent" in refusal(nights, workdir, *arguments)["message"]
    assert "is kept only as a parent" in nights.run("pin", place, "2037-02-10", check=False).stderr
    bindir = f"--bindir={nights.server.postgres.bindir}"
    # libfaketime does not work in the sandbox.
    assert bbpipe("drill", place / "2037-01-31", workdir / "scratch", bindir, "--json").report["ok"]
    nights.run("copy", place, workdir / "second")
    assert_no_alarm(nights, workdir / "second")

    nights.run("remove", place, "2037-02-27")
    assert_no_alarm(nights, place)
    assert nights.expire(*RULES) == ["2037-01-10", "2037-01-31", "2037-03-08", "2037-03-11"]
    assert_no_alarm(nights, place)


@pytest.mark.slow
def test_merged_backup_takes_the_seat_so_that_the_chain_can_go(nights, place, restored_marks):
    for day in ("2037-01-10", "2037-01-20", "2037-01-31", "2037-02-10"):
        nights.back_up(day, NO_WAL, LATEST)
    nights.run("merge", place)
    nights.back_up("2037-02-27", NO_WAL, LATEST)
    chains = ["2037-01-10", "2037-01-20", "2037-01-31", "2037-02-10-merged", "2037-02-27"]
    assert nights.expire("--keep-monthly=2") == chains

    # Even before the next expiry, the gap after it is known for what it is.
    nights.run("merge", place, "2037-01-31")
    assert_no_alarm(nights, place)
    assert nights.expire("--keep-monthly=2") == ["2037-01-31-merged", "2037-02-10-merged", "2037-02-27"]
    assert_no_alarm(nights, place)
    assert restored_marks(place, "--at=2037-02-20 00:00 UTC") == nights.marks["2037-01-31"]


@pytest.mark.slow
def test_without_a_calendar_rule_a_chain_keeps_all_its_wal(nights, place):
    for day in ("2037-01-10", "2037-01-31", "2037-03-08", "2037-03-11"):
        nights.back_up(day, LATEST)
    before, first = segments(place), segments_of(nights.listed()["2037-01-10"])[0]
    nights.expire("--keep-days=2")
    assert segments(place) == [name for name in before if name >= first]
    assert not list(place.glob("bbpipe-wal/*/alone"))


@pytest.mark.slow
@pytest.mark.pg(15)
def test_periods_count_across_failovers_and_upgrades(nights, new_cluster, place, restored_marks):
    def upgrade():
        old, new = nights.server, new_cluster(initdb_args=SMALL_SEGMENTS, fresh=True, start=False)
        old.stop()
        pg_upgrade(old, new)
        new.configure(pushing_to(place))
        nights.server = new

    def night(day):
        nights.back_up(day, NO_WAL)
        kept = nights.expire("--keep=1", "--keep-monthly=2", "--keep-yearly=2")
        assert_no_alarm(nights, place)
        return kept

    night("2036-11-30")
    nights.server.stop()
    (nights.server.datadir / "standby.signal").touch()
    nights.go_to("2036-12-01")
    nights.server.promote()
    assert night("2036-12-31") == ["2036-11-30", "2036-12-31"]
    upgrade()
    assert night("2037-01-31") == ["2036-12-31", "2037-01-31"]
    assert night("2037-02-15") == ["2036-12-31", "2037-01-31", "2037-02-15"]
    upgrade()
    night("2037-03-31")
    assert night("2037-04-30") == ["2036-12-31", "2037-03-31", "2037-04-30"]
    assert night("2037-05-31") == ["2036-12-31", "2037-04-30", "2037-05-31"]
    assert len(list((place / "bbpipe-wal").iterdir())) == 2
    assert restored_marks(place, "--at=2037-04-15 00:00 UTC") == nights.marks["2036-12-31"]
    assert night("2038-01-01") == ["2037-05-31", "2038-01-01"]
    assert len(list((place / "bbpipe-wal").iterdir())) == 1


@pytest.mark.slow
def test_server_that_takes_over_from_a_monthly_backup_can_be_recovered(
    nights, place, postgres, workdir, restored_marks
):
    for day in ("2037-01-31", "2037-02-27", "2037-03-11"):
        nights.back_up(day)
    nights.expire("--keep-monthly=3")
    nights.server.stop()
    nights.run("restore", place / "2037-01-31", workdir / "new", "--replace")
    with recovered(postgres, workdir / "new", settings=pushing_to(place)) as new:
        mark(new, 99)
        archive_now(new)
    assert restored_marks(place, "--target-timeline=2") == [*nights.marks["2037-01-31"], 99]


@pytest.mark.slow
def test_month_that_ends_on_an_abandoned_timeline_keeps_a_backup_of_each(
    nights, new_cluster, place, workdir, restored_marks
):
    undone = nights.back_up("2037-01-10")
    nights.back_up("2037-01-31")
    nights.server.stop()
    nights.run("restore", place, workdir / "new", "--replace", f"--target-lsn={undone.lsn}")
    nights.server = new_cluster.adopt(workdir / "new", settings=pushing_to(place), start=False)
    nights.go_to("2037-02-01")
    wait_until(lambda: not nights.server.value("SELECT pg_is_in_recovery()"), "the promotion")
    for day in ("2037-02-02", "2037-02-03", "2037-02-04"):
        nights.back_up(day)
    assert nights.expire("--keep-monthly=2") == ["2037-01-10", "2037-01-31", "2037-02-04"]
    assert_no_alarm(nights, place)
    assert restored_marks(place / "2037-01-31") == nights.marks["2037-01-31"]
    assert restored_marks(place) == [1, 2, 3, *range(7, 16)]


@pytest.mark.slow
def test_keys_of_the_documented_policies_suffice(minio, new_cluster, postgres, workdir):
    place = minio.place()
    server = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS, start=False)
    nights = Nights(server.start(environment=minio.env), place, minio.env)
    server.sql("CREATE TABLE marks (number int)")

    def run(job, *arguments):
        return bbpipe(*arguments, "--json", env=minio.env_for(job, place)).report

    for name in "1234":
        nights.write()
        run("backup", "backup", server.dsn, f"{place}/{name}", "--compress=lz4", NO_WAL)
    run("expire", "pin", place, "2")
    report = run("expire", "expire", place, "--keep-yearly=3")
    assert report["removed"] == [f"{place}/3"]
    assert report["warnings"] == []
    reasons = [[each["rule"] for each in row["kept_for"]] for row in run("read", "list", place)]
    assert reasons == [["yearly"], ["pinned"], ["latest", "yearly"]]
    run("read", "verify", place, "--all")
    run("read", "restore", place, "2", workdir / "copy", "--no-archive")
    with recovered(postgres, workdir / "copy", minio.env) as copy:
        assert marks_in(copy) == [1, 2]
    run("expire", "unpin", place, "2")
    run("expire", "remove", place, "2")


@pytest.mark.slow
def test_flags_config_and_last_expire_combine_so_that_no_calendar_rule_is_lost(nights, place, workdir):
    config = workdir / "nightly.toml"
    job = f'[source]\ntype = "replication"\n[target]\ntype = "tar"\npath = "{place}/{{time}}"\n'
    config.write_text(f"{job}[retention]\nkeep = 2\nkeep_yearly = 2\n")
    for day in ("2035-12-31", "2036-06-30", "2036-12-31", "2037-02-27", "2037-03-11"):
        nights.back_up(day)
    assert {row["kept_for"] for row in nights.listed().values()} == {None}
    assert "kept for" not in nights.run("list", place).stdout
    going = [name for name, row in nights.listed(f"--config={config}").items() if row["kept_for"] == []]
    assert going == ["2035-12-31", "2036-06-30"]
    assert nights.listed(f"--config={config}", "--keep-yearly=3")["2035-12-31"]["kept_for"][0]["period"] == "2035"

    removed = nights.run("expire", "--config", config, "--json").report["removed"]
    assert removed == [f"{place}/{name}" for name in going]
    assert nights.listed()["2036-12-31"]["kept_until"] == "2038-01-01T00:00:00Z"
    assert nights.expire(f"--config={config}", "--keep=1") == ["2036-12-31", "2037-03-11"]
    report = nights.run("expire", place, "--keep=1", "--json").report
    assert report["removed"] == []
    assert "was last expired with --keep-yearly 2" in report["warnings"][0]["message"]
    assert nights.expire("--keep=1", "--keep-yearly=0") == ["2037-03-11"]
    assert nights.run("expire", place, "--keep=1", "--json").report["warnings"] == []


@pytest.mark.slow
def test_each_series_has_its_periods_and_copies_count_once(nights, place):
    for day in ("2037-01-10", "2037-01-31", "2037-02-27", "2037-03-11"):
        nights.back_up(day)
    shutil.copytree(place / "2037-02-27", place / "2037-02-27 again")
    for day in ("2037-01-10", "2037-01-31", "2037-03-11"):
        shutil.copytree(place / day, place / "other" / day)
    nights.expire("--keep-monthly=2")
    assert set(nights.listed()) == {
        "2037-02-27",
        "2037-02-27 again",
        "2037-03-11",
        "other/2037-01-31",
        "other/2037-03-11",
    }


@pytest.mark.slow
def test_wrong_clock_costs_no_monthly_backup(nights):
    for day in ("2037-01-31", "2037-02-27", "2039-06-01", "2037-03-02", "2037-01-05", "2037-03-11"):
        nights.back_up(day)
    assert set(nights.expire("--keep-monthly=3")) >= {"2037-01-31", "2037-02-27", "2037-03-11"}


def test_bad_rules_are_refused_and_python_takes_the_good_ones(primary, workdir):
    for name in "123":
        bbpipe("backup", primary.dsn, workdir / name, "--compress=lz4")
    for rules in ([], ["--keep-monthly=0"], ["--keep=1", "--keep-weekly=-1"], ["--set=retention.keep_yearly=-1"]):
        assert bbpipe("expire", workdir, *rules, check=False).returncode == 2
    assert [row.kept_for[0].period for row in api.list(workdir, keep_yearly=2) if row.kept_for] == ["oldest", None]
    assert api.expire(workdir, keep_yearly=2).removed == [f"{workdir}/2"]
    with pytest.raises(api.UsageError):
        api.expire(workdir, keep_weekly="4")
