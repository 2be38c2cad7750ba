"""`bbpipe status` exits with 0 only if all is well, and `list` tells running from dead."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from bbpipe.repository.record import find_record
from harness.archiving import archive_now, pushing_to, recovered, stored_path
from harness.checkout import CHECKOUT
from harness.command import Running, bbpipe
from harness.marks import mark, ways_on
from harness.waiting import wait_until
from histories.clock import clock_environment

LZ4 = "--compress=lz4"


def faked_clock(seconds):
    return clock_environment(1) | {"FAKETIME": f"{seconds:+}"}


def status(place, *options, **how):
    result = bbpipe("status", place, "--json", *options, check=False, **how)
    assert result.returncode == (0 if result.report["ok"] else 1)
    return result.report


def problems(report):
    return " ".join(each["message"] for part in (report, *report["clusters"]) for each in part["problems"])


def test_empty_mistyped_and_unreachable_places_are_not_well(place, s3):
    assert "no finished backup" in problems(status(place))
    assert "does not exist" in problems(status(place / "typo", "--prometheus", place / "m.prom"))
    assert f'bbpipe_status_ok{{place="{place}/typo"}} 0.0' in (place / "m.prom").read_text()
    assert "no finished backup" in problems(status(s3.place(), env=s3.env))
    assert not status("s3://no-such-bucket/db1", env=s3.env)["ok"]
    assert bbpipe("status", place, "--max-age=26", check=False).returncode == 2


@pytest.mark.slow
def test_archive_is_judged_by_its_lag_its_gaps_and_its_end(server, place, workdir):
    archive_now(server)
    assert "no good backup" in problems(status(place))
    bbpipe("backup", server.dsn, place / "first", LZ4)
    mark(server, 1)
    lost = archive_now(server)
    mark(server, 2)
    last = archive_now(server)
    report = status(place)
    [cluster] = report["clusters"]
    assert (report["ok"], cluster["last_good_backup"]["location"]) == (True, str(place / "first"))
    assert cluster["window"]["start"]["unix_seconds"] <= cluster["window"]["end"]["unix_seconds"] <= time.time() + 2
    assert "all is well" in bbpipe("status", place).stdout
    assert bbpipe("status", place, "--quiet").stdout == ""

    os.utime(stored_path(place, last), (0, time.time() - 7200))
    assert "no WAL has been archived for 2 h" in problems(status(place, "--max-lag=1h"))
    stored_path(place, lost).unlink()
    assert f"archive lacks {lost}" in problems(status(place))

    bbpipe("backup", server.dsn, place / "second", LZ4)
    os.utime(stored_path(place, archive_now(server)), (0, time.time() - 60))
    report = status(place)
    assert (report["ok"], len(report["clusters"][0]["archive"]["gaps"])) == (True, 1)

    server.sql("ALTER SYSTEM SET archive_command = 'false'")
    server.start()
    bbpipe("backup", server.dsn, place / "third", LZ4)
    assert "has not got as far" in problems(status(place, env=faked_clock(600)))


def test_old_backup_is_not_made_fresh_by_a_copy_or_by_a_clone(primary, place, workdir):
    bbpipe("backup", primary.dsn, place / "prod/a", LZ4, env=faked_clock(-3 * 86400 - 60))
    assert status(place, "--max-age=4d")["ok"]
    bbpipe("backup", primary.dsn, place / "staging/a", LZ4)
    shutil.copytree(place, workdir / "copy", copy_function=shutil.copy)
    report = status(workdir / "copy")
    assert [cluster["ok"] for cluster in report["clusters"]] == [False, True]
    assert "is 3 d old, which is over 26 h" in problems(report)
    assert "no WAL is archived" in problems(status(place / "staging", "--max-lag=1h"))

    bbpipe("backup", primary.dsn, place / "staging/b", LZ4)
    (place / "staging/b/base.tar.lz4").unlink()
    assert "staging/b cannot be used" in problems(status(place / "staging"))


@pytest.mark.slow
def test_backup_of_a_standby_that_stands_still_is_not_well(new_cluster, place):
    source = new_cluster()
    standby = source.make_standby()
    source.stop()
    wait_until(lambda: not standby.sql("TABLE pg_stat_wal_receiver"), "the standby to lose its primary")
    assert "gets WAL from nowhere" in bbpipe("backup", standby.dsn, place / "a", LZ4, check=False).stderr
    time.sleep(4)
    bbpipe("backup", standby.dsn, place / "a", LZ4, "--accept=stale-source")
    assert "is of a standby, whose last checkpoint" in problems(status(place, "--max-age=3s"))


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_failed_night_shows_until_the_next_good_backup(store, primary, new_cluster, place, s3):
    place = s3.place() if store == "s3" else place
    bbpipe("backup", primary.dsn, f"{place}/{{time}}", LZ4, env=s3.env)
    assert bbpipe("backup", new_cluster(start=False).dsn, f"{place}/{{time}}", env=s3.env, check=False).returncode == 1
    report = status(place, env=s3.env)
    assert (report["ok"], "Connection refused" in report["failed"][0]["detail"]) == (False, True)
    bbpipe("backup", primary.dsn, f"{place}/later {{time}}", LZ4, env=s3.env)
    assert status(place, env=s3.env)["ok"]


def test_running_backup_is_well_and_a_killed_one_is_not(postgres, primary, place):
    bbpipe("backup", primary.dsn, place / "good", LZ4)
    with Running("backup", primary.dsn, place / "next", "--max-rate=1MB/s") as running:
        wait_until((place / "next/base.tar.unfinished").exists, "the backup to start")
        report = status(place)
        assert (report["ok"], [run["location"] for run in report["running"]]) == (True, [str(place / "next")])
        assert bbpipe("list", place).stdout.split()[-1] == "running"
        running.kill()
    assert "left unfinished" in problems(status(place))
    good, dead = bbpipe("list", place, "--json").report
    assert (good["major"], good["age_seconds"] < 60, dead["running"]) == (postgres.major, True, False)
    header, row, last = bbpipe("list", place).stdout.splitlines()
    assert {"ended", "age", "version", "cluster", "timeline"} < set(header.split())
    assert (good["system_id"] in row, good["end_time"] in row, last.endswith("unfinished, dead")) == (True, True, True)


def test_backup_killed_in_the_second_of_the_last_good_one_comes_after_it(primary, place):
    bbpipe("backup", primary.dsn, place / "good", LZ4)
    good_seconds = find_record((place / "good/backup_manifest").read_bytes()).order_seconds
    killed_seconds = (good_seconds + int(good_seconds) + 1) / 2
    (place / "dead").mkdir()
    (left := place / "dead/base.tar.unfinished").touch()
    os.utime(left, (killed_seconds, killed_seconds))
    assert [row["finished"] for row in bbpipe("list", place, "--json").report] == [True, False]
    assert "left unfinished" in problems(status(place, "--max-age=1h", env=faked_clock(600)))


@pytest.mark.slow
def test_each_cluster_is_judged_and_one_can_be_chosen(primary, new_cluster, place, workdir):
    bbpipe("backup", new_cluster(fresh=True).dsn, place / "old", LZ4, env=faked_clock(-30 * 86400))
    assert "only backups of another cluster" in bbpipe("backup", primary.dsn, place / "{time}", "--dry-run").stderr
    bbpipe("backup", primary.dsn, place / "{time}", LZ4)
    _, new = status(place)["clusters"]
    assert [each["code"] for each in new["problems"]] == ["other-cluster"]
    assert status(place, "--cluster", new["system_id"])["ok"]
    assert not status(place, "--cluster", 1)["ok"]
    ways = ways_on(place, workdir, "other-cluster", "--dry-run")
    assert [bbpipe(*each).report["backup"] == f"{place}/old" for each in ways] == [False, True]

    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == []
    assert bbpipe("expire", place, "--keep=2", "--accept=other-cluster", "--json").report["removed"] == []
    assert status(place)["ok"]
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == [f"{place}/old"]


@pytest.mark.needs("promtool")
def test_promtool_accepts_the_metrics_and_the_rules_fire_on_them(server, place, workdir):
    odd, metrics = workdir / 'a "place" \\ with\nodd names', workdir / "bbpipe.prom"
    bbpipe("backup", server.dsn, place / "a", LZ4)
    archive_now(server)
    shutil.copytree(place, odd)
    bbpipe("status", odd, "--prometheus", metrics)
    subprocess.run(["promtool", "check", "metrics"], input=metrics.read_bytes(), check=True)

    bbpipe("status", place, "--prometheus", metrics, env=faked_clock(3 * 86400), check=False)
    samples = [line.rsplit(" ", 1) for line in metrics.read_text().splitlines() if not line.startswith("#")]
    # The test's clock starts at 0, so the check is dated to then.
    series = [
        {"series": name, "values": f"{0 if 'status_timestamp' in name else float(value)}+0x300"}
        for name, value in samples
    ]
    alerts = ["BackupsNotChecked", "BackupsNotWell", "NoRecentDrill", "WalArchiveLags"]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "9d",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    rules = CHECKOUT / "configs/bbpipe-alerts.yml"
    trial = {"interval": "1h", "input_series": series, "promql_expr_test": [firing]}
    (workdir / "trial.yml").write_text(
        json.dumps({"rule_files": [str(rules)], "evaluation_interval": "1h", "tests": [trial]})
    )
    subprocess.run(["promtool", "check", "rules", rules], check=True)
    subprocess.run(["promtool", "test", "rules", workdir / "trial.yml"], check=True)


@pytest.mark.slow
def test_emptied_segment_and_a_backup_off_the_timeline_are_not_well(postgres, server, place, workdir):
    bbpipe("backup", server.dsn, place / "a", LZ4)
    mark(server, 1)
    emptied = stored_path(place, archive_now(server))
    mark(server, 2)
    archive_now(server)
    content = emptied.read_bytes()
    emptied.write_bytes(b"")
    assert "is damaged" in problems(status(place))
    emptied.write_bytes(content)

    bbpipe("restore", place, workdir / "copy", "--replace")
    since = time.monotonic()
    with recovered(postgres, workdir / "copy", settings=pushing_to(place)) as test_restore:
        time.sleep(1)
        mark(server, 3)
        bbpipe("backup", server.dsn, place / "b", LZ4)
        mark(test_restore, -1)
        archive_now(test_restore)
    used_seconds = time.monotonic() - since
    assert "side by side" in problems(status(place))
    mark(server, 4)
    archive_now(server)
    assert "side by side" in problems(status(place))
    time.sleep(1)
    time.sleep(used_seconds)
    bbpipe("backup", server.dsn, place / "c", LZ4)
    assert status(place)["ok"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_backup_that_is_stopped_counts_as_failed_unless_by_ctrl_c(number, primary, place):
    bbpipe("backup", primary.dsn, place / "first", LZ4)
    with Running("backup", primary.dsn, place / "{time}", "--max-rate=1MB/s") as running:
        wait_until(lambda: any(place.glob("*/base.tar.unfinished")), "the backup to start")
        running.send_signal(number)
        assert running.wait().returncode == 128 + number
    assert status(place)["ok"] is (number == signal.SIGINT)
