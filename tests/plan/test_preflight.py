"""What can be known before the checkpoint is said before it, all at once."""

import os

import pytest

from harness.account import as_server_account
from harness.cluster import SMALL_SEGMENTS
from harness.command import ONE_SHOT, bbpipe
from harness.proof import verifybackup
from harness.relay import Relay
from harness.trees import listing


def test_all_problems_are_listed_before_the_checkpoint(primary, workdir):
    for name in ("copy", "wal"):
        (workdir / name).mkdir()
        (workdir / name / ".stray").write_text("keep me")
    before = listing(workdir)
    with Relay(primary.port) as relay:
        options = [f"--wal-dir={workdir}/wal", "--set=wal.slot=absent", "--json"]
        result = bbpipe("clone", relay.dsn, workdir / "copy", *options, check=False)
    errors = result.report["errors"]
    assert (result.returncode, len(errors), listing(workdir)) == (1, 3, before)
    assert all(error["hint"] for error in errors)
    assert 'replication slot "absent" does not exist' in result.stderr
    assert not any(query.startswith("BASE_BACKUP") for query in relay.queries)


def test_one_wal_sender_is_not_enough_to_stream(new_cluster, workdir):
    source = new_cluster(settings={"max_wal_senders": 1})
    result = bbpipe("clone", source.dsn, workdir / "copy", check=False, timeout_seconds=20)
    assert result.returncode == 1
    assert "two WAL senders" in result.stderr
    bbpipe("clone", source.dsn, workdir / "copy", "--set=wal.method=fetch")


@pytest.mark.pg(17)
def test_refused_sql_connection_only_means_no_resuming(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE ROLE plain LOGIN REPLICATION; REVOKE CONNECT ON DATABASE postgres FROM PUBLIC")
    assert "must start over" in bbpipe("clone", f"{source.dsn} user=plain", workdir / "copy").stderr


def test_slot_that_exists_is_not_created_or_dropped(new_cluster, workdir):
    source = new_cluster()
    source.sql("SELECT pg_create_physical_replication_slot('s1')")
    assert "already exists" in bbpipe("clone", source.dsn, workdir / "copy", "--slot=s1", check=False).stderr
    assert source.value("SELECT slot_name FROM pg_replication_slots") == "s1"


def test_lost_and_found_and_empty_mount_points_are_allowed(postgres, primary, workdir):
    for name in ("lost+found", "pg_wal/lost+found", "base"):
        (workdir / name).mkdir(parents=True)
    before = set(listing(workdir))
    with Relay(primary.port, only="BASE_BACKUP", cut_after_bytes=20 << 20) as relay:
        assert bbpipe("clone", relay.dsn, workdir, *ONE_SHOT, check=False).returncode == 1
    assert set(listing(workdir)) == before
    bbpipe("clone", primary.dsn, workdir)
    assert before < set(listing(workdir))
    verifybackup(postgres, workdir)


@pytest.mark.parametrize(("path", "said"), [("/usr/copy", "may not write"), ("/etc/passwd/copy", "not a directory")])
def test_target_that_cannot_be_made(path, said, primary):
    result = bbpipe("clone", primary.dsn, path, wrapper=as_server_account(), check=False)
    assert (result.returncode, said in result.stderr, os.path.exists(path)) == (1, True, False)


def test_dry_run_shows_the_plan_and_changes_nothing(primary, workdir):
    with Relay(primary.port) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", "--slot=s1", "--set=io.queue_depth=7", "--dry-run")
    assert "queue depth: 7 for each writer (set by io.queue_depth)" in result.stderr
    assert listing(workdir) == {}
    assert not any(query.startswith(("BASE_BACKUP", "CREATE")) for query in relay.queries)


def test_server_that_is_down(new_cluster, workdir):
    result = bbpipe("clone", new_cluster(start=False).dsn, workdir / "copy", "--json", check=False)
    [error] = result.report["errors"]
    assert (result.returncode, "Connection refused" in error["message"]) == (1, True)


@pytest.mark.slow
def test_dry_run_finds_what_the_run_would(new_cluster, place, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.add_tablespace("space", workdir / "space")
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4")
    before = listing(place)

    def finding(*command):
        result = bbpipe(*command, "--dry-run", "--quiet", check=False)
        return result.returncode, result.stderr

    for command in (["clone", source.dsn], ["clone", source.dsn, "--connections=2"], ["restore", place]):
        code, said = finding(*command, place / "copy")
        assert (code, f'send tablespace "{workdir}/space" elsewhere with --tablespace' in said) == (1, True)
    assert finding("restore", place, place / "copy", "--tablespace-dir", place / "spaces") == (0, "")
    assert "single tablespace" in finding("backup", source.dsn, "-")[1]
    code, said = finding("backup", source.dsn, source.datadir / "backups/{time}")
    assert (code, "inside the data directory" in said) == (2, True)
    code, said = finding("backup", source.dsn, place / "{date}")
    assert (code, "write {time}" in said) == (2, True)
    said = finding("restore", place, place / "copy", "--standby", "--tablespace-dir", place / "spaces")[1]
    assert "names no server for it to follow" in said and "give --primary-conninfo" in said
    assert listing(place) == before

    bbpipe("restore", place, workdir / "old", "--tablespace-dir", workdir / "spaces")
    assert "name no server to follow" in finding("refresh", source.dsn, workdir / "old", "--delta")[1]


def test_restore_into_the_running_sources_directory_is_refused(primary, place):
    bbpipe("backup", primary.dsn, place / "a", "--compress=lz4")
    result = bbpipe("restore", place, primary.datadir / "rescue", "--dry-run", check=False)
    assert (result.returncode, "is inside the data directory" in result.stderr) == (2, True)
