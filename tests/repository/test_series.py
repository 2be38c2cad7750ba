"""The backups of one path with {time} in it: their place, its marker, and that only one run writes at a time."""

import json
import shlex
import subprocess
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import pytest

from bbpipe import Job, Source, Target
from bbpipe.plan import planner
from bbpipe.repository.series import as_literal, with_time
from harness.account import as_server_account
from harness.archiving import archive_now, pushing_to
from harness.command import Running, bbpipe
from harness.hosts import ON_OTHER_HOST
from harness.images import MIB
from harness.marks import marking_server
from harness.proof import assert_restores
from harness.relay import Relay
from harness.waiting import wait_until

MARKER = "bbpipe-place.json"
LATEST = "--incremental-from=latest"


@contextmanager
def stalled_backup(source, path, *options, **how):
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=8 * MIB) as relay,
        Running("backup", relay.dsn, path, *options, **how) as running,
    ):
        assert relay.stalled.wait(30), running.stderr
        yield running


def next_second():
    time.sleep(1 - time.time() % 1)


def codes(result):
    return [each["code"] for each in result.report["findings"]]


def follow_choice(result, number):
    """Runs one of the commands that a refusal has offered."""
    return bbpipe(*shlex.split(result.report["errors"][0]["choices"][number]["command"])[1:])


@pytest.mark.slow
@pytest.mark.pg(17)
@pytest.mark.parametrize("inner", ["db", "main/db"])
def test_latest_finds_its_parent_below_the_time(inner, postgres, new_cluster, workdir):
    source, place = new_cluster(), workdir / "b"
    first = bbpipe("backup", source.dsn, f"{place}/{{time}}/{inner}", LATEST, "--json").report
    bbpipe("backup", source.dsn, f"{place}/{{time}}/{inner}2", LATEST)
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 1000)")
    next_second()
    second = bbpipe("backup", source.dsn, f"{place}/{{time}}/{inner}", LATEST, "--json").report
    assert second["parent"] == first["path"]
    bbpipe("restore", second["path"], workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)

    next_second()
    bbpipe("backup", source.dsn, f"{place}/{{time}}/{inner}", "--compress=lz4")
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == [first["path"], second["path"]]
    assert all(any(each.iterdir()) for each in place.rglob("*") if each.is_dir())


@pytest.mark.parametrize("store", ["folder", "s3", "az"])
def test_run_whose_second_is_taken_waits_for_the_next(store, request, primary, workdir, monkeypatch, use_store_env):
    series = f"{workdir}/b/{{time}}"
    if store != "folder":
        server = request.getfixturevalue(store)
        series = f"{server.place()}/{{time}}"
        use_store_env(server.env)
    taken = bbpipe("backup", primary.dsn, series, "--compress=lz4", "--json").report["path"]
    started = next(second for second in count(int(time.time()), -1) if with_time(series, second) == taken)
    monkeypatch.setattr(planner, "time", SimpleNamespace(time=lambda: started + 0.75, sleep=(pauses := []).append))
    job = Job(Source(type="replication", dsn=primary.dsn), Target(type="tar", path=series))
    assert planner.make_plan(job, dry_run=True).job.target.path == with_time(series, started + 1)
    assert pauses == [0.25]


def test_killed_run_below_the_time_is_cleared_away(primary, workdir):
    with stalled_backup(primary, workdir / "b/{time}/db") as running:
        running.kill()
    next_second()
    path = bbpipe("backup", primary.dsn, workdir / "b/{time}/db", "--json").report["path"]
    assert {each.name for each in (workdir / "b").iterdir()} == {MARKER, path.split("/")[-2]}


def test_series_and_archive_mark_their_place_and_a_lone_backup_does_not(new_cluster, workdir):
    place = workdir / "place"
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, workdir / "lone")
    archive_now(source)
    assert list(workdir.rglob(MARKER)) == [place / MARKER]

    (place / MARKER).unlink()
    bbpipe("backup", source.dsn, place / "daily/{time}")
    assert list(workdir.rglob(MARKER)) == [place / MARKER]
    system_id = source.value("SELECT system_identifier::text FROM pg_control_system()")
    assert list(json.loads((place / MARKER).read_text())["clusters"]) == [system_id]


def test_failed_first_backup_leaves_no_place(primary, workdir):
    with Relay(primary.port, only="BASE_BACKUP", cut_after_bytes=8 * MIB) as relay:
        assert bbpipe("backup", relay.dsn, workdir / "b/{time}", check=False).returncode == 1
    assert not list(workdir.iterdir())


@pytest.mark.slow
def test_upgraded_cluster_is_mentioned_once_and_recorded_as_successor(postgres, new_cluster, workdir):
    old, new, place = new_cluster(fresh=True), new_cluster(fresh=True), workdir / "place"
    bbpipe("backup", old.dsn, place / "{time}")
    old.stop()
    new.stop()
    options = ["-b", postgres.bindir, "-d", old.datadir, "-D", new.datadir, "-U", "postgres", "--no-sync"]
    options = options if postgres.major > 14 else options[:-1]
    ports = [f"--old-port={old.port}", f"--new-port={new.port}"]
    upgrade = [*as_server_account(), postgres.bindir / "pg_upgrade", *options, *ports]
    subprocess.run(upgrade, cwd=workdir, check=True)
    new.configure(pushing_to(place))
    new.start()
    archive_now(new)
    assert "another cluster" in bbpipe("backup", new.dsn, place / "{time}").stderr
    next_second()
    assert "another cluster" not in bbpipe("backup", new.dsn, place / "{time}").stderr
    successors = [each["successor"] for each in json.loads((place / MARKER).read_text())["clusters"].values()]
    assert successors == [new.value("SELECT system_identifier::text FROM pg_control_system()"), None]


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("store", ["folder", "s3"])
def test_second_run_is_refused_from_any_host_and_is_no_failure(store, s3, primary, workdir):
    place = s3.place() if store == "s3" else workdir / "b"
    arguments = ["backup", primary.dsn, f"{place}/{{time}}", "--compress=lz4", "--json"]
    bbpipe(*arguments, env=s3.env)
    next_second()
    with stalled_backup(primary, f"{place}/{{time}}", env=s3.env) as running:
        for wrapper in ([], ON_OTHER_HOST):
            second = bbpipe(*arguments, env=s3.env, wrapper=wrapper, check=False)
            assert (second.returncode, codes(second)) == (1, ["already-running"])
        bbpipe("status", place, env=s3.env)
        next_second()
        bbpipe(*arguments, "--accept=already-running", env=s3.env)
        running.kill()
    next_second()
    bbpipe(*arguments, env=s3.env)
    names = s3.keys(place) if store == "s3" else [str(each) for each in place.rglob("*")]
    assert not [name for name in names if "bbpipe-holds" in name or "bbpipe-log" in name]


def test_first_run_into_a_new_place_keeps_out_its_own_job_only(primary, workdir):
    with stalled_backup(primary, workdir / "b/one-{time}"):
        wait_until(lambda: list(workdir.glob("b/bbpipe-holds/*.hold")), "the hold")
        assert codes(bbpipe("backup", primary.dsn, workdir / "b/one-{time}", "--json", check=False)) == [
            "already-running"
        ]
        bbpipe("backup", primary.dsn, workdir / "b/two-{time}", "--compress=lz4")


def test_of_runs_that_start_together_just_one_goes_on(primary, workdir):
    with ExitStack() as stack:
        arguments = ["backup", primary.dsn, workdir / "{time}", "--max-rate=1M", "--json"]
        runs = [stack.enter_context(Running(*arguments)) for _ in range(3)]
        wait_until(lambda: sum(each.process.poll() is not None for each in runs) >= 2, "two runs to end")
        wait_until(lambda: list(workdir.glob("*/base.tar.unfinished")), "the third to copy")
        ended = [codes(each.wait()) for each in runs if each.process.poll() is not None]
    assert ended == [["already-running"]] * 2


@pytest.mark.pg(17)
def test_incremental_that_may_lack_rows_is_refused_before_it_is_taken(postgres, new_cluster, workdir):
    source = new_cluster()
    bbpipe("backup", source.dsn, workdir / "full")
    source.set_hba("host replication all 127.0.0.1/32 trust", "local replication all trust")
    # With the manifest alone, there is nothing to compare with.
    (workdir / "saved").write_bytes((workdir / "full/backup_manifest").read_bytes())
    arguments = [f"--incremental-from={workdir}/saved", "--json"]
    refused = bbpipe("backup", source.dsn, workdir / "a", *arguments, check=False)
    assert (refused.returncode, codes(refused)) == (1, ["may-lack-rows"])
    assert not (workdir / "a").exists()
    assert follow_choice(refused, 0).report["parent"] is None

    accepted = follow_choice(bbpipe("backup", source.dsn, workdir / "b", *arguments, check=False), 1)
    assert (accepted.report["parent"], codes(accepted)) == (str(workdir), ["may-lack-rows"])

    options = ["-d", source.dsn, "-D", workdir / "c", "-c", "fast", "-i", workdir / "full/backup_manifest"]
    assert "may lack rows" in bbpipe(*options, program="bbpipe-basebackup").stderr


@pytest.mark.parametrize("path", ["/a/{date}/{time}", "/{{time}}/{ Time }", "/{{{now}}}/{other}", "/{date:%Y}"])
def test_any_path_can_be_written_literally(path):
    assert with_time(as_literal(path), 0) == path
