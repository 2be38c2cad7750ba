"""A database that changes its tablespace during a backup can come out incomplete. No run may hide that."""

import subprocess

import pytest

from harness.archiving import archive_now, pushing_to
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.waiting import wait_until

MOVE = "ALTER DATABASE app SET TABLESPACE space"
DROP = "DROP DATABASE other"


def with_databases(source, workdir):
    source.add_tablespace("space", workdir / "space")
    for name in ("app", "other"):
        source.sql(f"CREATE DATABASE {name}")
    return source


def during_backup(source, statement):
    query = "SELECT FROM pg_stat_progress_basebackup WHERE phase = 'streaming database files'"
    wait_until(lambda: source.sql(query), "the backup to start")
    source.sql(statement)
    assert source.sql(query)


def back_up_without_wal(source, location, statement, *options):
    with Running("backup", source.dsn, location, "--set=wal.method=none", "--max-rate=12MB/s", *options) as running:
        during_backup(source, statement)
        return running.wait()


def test_backup_without_wal_finds_the_move_in_the_archive(new_cluster, workdir):
    place = workdir / "place"
    source = with_databases(new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS), workdir)
    archive_now(source)
    assert back_up_without_wal(source, place / "dropped", DROP).returncode == 0
    result = back_up_without_wal(source, place / "moved", MOVE)
    assert result.returncode == 1
    assert "was moved to another tablespace" in result.stderr
    assert not (place / "moved/backup_manifest").exists()


@pytest.mark.needs("age-keygen")
def test_drop_in_encrypted_wal_is_not_taken_for_harmless(new_cluster, workdir, key):
    place, encrypt = workdir / "place", f"--encrypt-to={key.recipient}"
    source = with_databases(new_cluster(settings=pushing_to(place, encrypt), initdb_args=SMALL_SEGMENTS), workdir)
    archive_now(source)
    result = back_up_without_wal(source, place / "moved", MOVE, encrypt)
    assert result.returncode == 1
    assert "dropped or moved during the backup" in result.stderr
    accepted = back_up_without_wal(source, place / "dropped", DROP, encrypt, "--set=source.accept=may-lack-rows")
    assert accepted.returncode == 0, accepted.stderr


def test_backup_of_another_tool_restores_only_if_that_is_accepted(new_cluster, workdir):
    source = with_databases(new_cluster(), workdir)
    backup = workdir / "backup"
    with subprocess.Popen(source.command("pg_basebackup", "-D", backup, "-Ft", "-cfast", "-r12M")) as running:
        during_backup(source, MOVE)
    assert running.returncode == 0

    restore = ("restore", backup, workdir / "copy", f"-T{workdir}/space={workdir}/moved", "--json")
    for command in (("verify", backup, "--json"), restore):
        [error] = bbpipe(*command, check=False).report["errors"]
        assert error["code"] == "may-lack-rows"
    assert not (workdir / "copy/global/pg_control").exists()
    assert "was moved" in bbpipe(*restore, "--accept=may-lack-rows").stderr
    assert (workdir / "copy/global/pg_control").exists()
