"""A copy that would start as a primary that archives must say what it is for, before anything is copied."""

import os
import pty
import shlex
import subprocess

import pytest

import bbpipe as api
from bbpipe.config.load import convert_job
from harness.account import make_server_dir, scratch_dir
from harness.archiving import archive_now, await_flush, pushing_to, recovered, service, stored_names
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe, program_path

QUICK = "--set=io.sync=off"
FLAGS = ["--replace", "--no-archive", "--standby"]


@pytest.fixture(scope="module")
def archiver(postgres):
    """A server that has archive_mode in a file that an included file includes, and a role without SQL access."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {}, SMALL_SEGMENTS, start=False) as cluster:
        (make_server_dir(cluster.datadir / "conf.d") / "site.conf").write_text("include '../wal.settings'\n")
        (cluster.datadir / "wal.settings").write_text("Archive_Mode = yes\narchive_command = 'true s3cret'\n")
        cluster.configure({"include_dir": "conf.d"})
        cluster.set_hba("host all postgres 127.0.0.1/32 trust", "host replication all 127.0.0.1/32 trust")
        cluster.sql("CREATE ROLE streamer LOGIN REPLICATION")
        yield cluster


def assert_asks(*args, **how):
    result = bbpipe(*args, "--json", check=False, **how)
    assert result.returncode == 2, result.stderr
    [error] = result.report["errors"]
    assert error["code"] == "role-needed"
    assert "s3cret" not in result.stdout + result.stderr
    return result


def tree(path):
    return {each: (each.stat().st_mtime_ns, each.stat().st_size) for each in path.rglob("*")}


@pytest.mark.parametrize(
    "way", [[], ["--dry-run"], ["--connections=2"], ["--set=source.type=local"], ["--set=source.outside_config=false"]]
)
def test_clone_is_asked_before_its_backup_starts(way, archiver, workdir):
    checkpoint = archiver.value("SELECT checkpoint_lsn FROM pg_control_checkpoint()")
    assert_asks("clone", archiver.dsn, workdir / "copy", "--slot=early", *way)
    assert not (workdir / "copy").exists()
    assert archiver.sql("SELECT FROM pg_replication_slots") == []
    assert archiver.value("SELECT checkpoint_lsn FROM pg_control_checkpoint()") == checkpoint


def test_role_without_sql_access_is_asked(archiver, workdir):
    assert_asks("clone", f"{archiver.dsn} user=streamer", workdir / "copy", "--dry-run")


def test_each_command_that_is_printed_works(archiver, workdir):
    result = assert_asks("clone", archiver.dsn, workdir / "copy", QUICK)
    commands = [choice["command"] for choice in result.report["errors"][0]["choices"]]
    assert [command.split()[-1] for command in commands] == FLAGS
    for number, command in enumerate(commands):
        assert command in result.stderr
        bbpipe(*shlex.split(command)[1:])
        (workdir / "copy").rename(workdir / str(number))


def test_api_gets_the_settings_of_each_answer(archiver, workdir):
    target = {"type": "directory", "path": str(workdir / "copy")}
    report = api.run(convert_job({"source": {"type": "replication", "dsn": archiver.dsn}, "target": target}))
    assert report.exit_code == 2
    assert [list(choice.settings) for choice in report.errors[0].choices] == [
        ["target.replace"],
        ["target.no_archive"],
        ["target.standby"],
    ]


@pytest.mark.parametrize("other", FLAGS[1:])
def test_answers_that_contradict_each_other_are_refused(other, archiver, workdir):
    result = bbpipe("clone", archiver.dsn, workdir / "copy", "--replace", other, check=False)
    assert result.returncode == 2
    assert f"--replace and {other} contradict" in result.stderr


@pytest.mark.parametrize(("typed", "code"), [(b"what\nno-archive\n", 0), (b"\n", 2)])
def test_person_at_a_terminal_is_asked(typed, code, archiver, workdir):
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    command = [program_path(), "clone", archiver.dsn, workdir / "copy", QUICK, "--progress=none"]
    assert subprocess.run(command, stdin=theirs, stderr=theirs, timeout=60).returncode == code
    assert b"Type one of replace, no-archive, standby" in os.read(ours, 1 << 16)
    assert (workdir / "copy").exists() == (code == 0)
    os.close(ours)
    os.close(theirs)


def test_restore_is_asked_and_a_delta_changes_nothing(archiver, key, workdir):
    bbpipe("backup", archiver.dsn, workdir / "place/a", "--compress=lz4", f"--encrypt-to={key.recipient}", QUICK)
    restore = ["restore", workdir / "place", workdir / "copy", f"--identity={key.path}"]
    assert_asks(*restore)
    assert not (workdir / "copy").exists()
    bbpipe(*restore, "--no-archive", QUICK)
    before = tree(workdir / "copy")
    assert_asks(*restore, "--delta")
    assert tree(workdir / "copy") == before


STOCK_FORMATS = [["-Fp"], ["-Ft"], ["-Ft", "-z", "-Z1"], ["-Ft", "--no-manifest"]]


@pytest.mark.parametrize("options", STOCK_FORMATS)
def test_backup_without_a_record_is_judged_by_its_files(options, archiver, workdir):
    archiver.run("pg_basebackup", "-D", workdir / "backup", "-cfast", "-N", *options)
    result = assert_asks("restore", workdir / "backup", workdir / "copy", "--dry-run", "--accept=no-manifest")
    assert "the source archives" in result.stderr


def test_archive_with_an_index_and_no_record_of_archiving_is_judged_by_its_files(archiver, workdir):
    archiver.run("pg_basebackup", "-D", workdir / "stock", "-cfast", "-N")
    bbpipe("copy", workdir / "stock", workdir / "packed", "--compress=pages", QUICK)
    assert "the source archives" in assert_asks("restore", workdir / "packed", workdir / "copy", "--dry-run").stderr


def test_backup_of_a_server_that_does_not_archive_needs_no_answer(new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.run("pg_basebackup", "-D", workdir / "stock", "-cfast", "-N", "-Ft")
    bbpipe("restore", workdir / "stock", workdir / "copy", QUICK)
    assert new_cluster.adopt(workdir / "copy").value("SHOW archive_mode") == "off"


def test_stock_backup_without_its_configuration_is_asked(archiver, workdir):
    archiver.run("pg_basebackup", "-D", workdir / "backup", "-cfast", "-N", "--no-manifest")
    (workdir / "backup/postgresql.conf").unlink()
    result = assert_asks("restore", workdir / "backup", workdir / "copy", "--accept=no-manifest")
    assert "does not show whether" in result.stderr


def test_archive_on_stdin_is_asked_and_leaves_nothing(archiver, workdir):
    content = bbpipe("backup", archiver.dsn, "-").stdout_bytes
    assert_asks("restore", "-", workdir / "copy", QUICK, input=content)
    assert not (workdir / "copy").exists()


def test_archive_mode_on_the_command_line_counts(new_cluster, workdir):
    place = make_server_dir(workdir / "place")
    settings = {**pushing_to(place), "archive_mode": "off"}
    stopped = new_cluster(settings=settings, initdb_args=SMALL_SEGMENTS, start=False)
    source = new_cluster.adopt(stopped.datadir, settings={"archive_mode": "on"})
    bbpipe("backup", source.dsn, place / "own", QUICK)
    source.run("pg_basebackup", "-D", place / "stock", "-cfast", "-N", "-Ft")
    archive_now(source)
    assert_asks("clone", source.dsn, workdir / "copy")
    assert_asks("restore", place / "own", workdir / "copy")
    assert_asks("restore", place / "stock", workdir / "copy")


def test_copy_of_a_server_that_only_the_service_archives_needs_no_answer(postgres, new_cluster, workdir):
    source, place = new_cluster(initdb_args=SMALL_SEGMENTS), workdir / "place"
    with service(source.dsn, place):
        bbpipe("backup", source.dsn, place / "full", QUICK)
        source.sql("CREATE TABLE t AS SELECT 1")
        await_flush(source)
    bbpipe("restore", place, workdir / "copy", QUICK)
    stored = stored_names(place)
    with recovered(postgres, workdir / "copy", settings={"fsync": "off"}) as copy:
        assert copy.value("SELECT count(*) FROM t") == 1
        assert copy.value("SHOW archive_mode") == "off"
    assert stored_names(place) == stored


def test_replacement_says_if_it_will_not_archive_where_it_recovers_from(new_cluster, workdir):
    place = workdir / "place"
    source = new_cluster(settings={"archive_mode": "on"}, initdb_args=SMALL_SEGMENTS)
    bbpipe("backup", source.dsn, place / "before", "--compress=lz4")
    source.configure(pushing_to(place))
    bbpipe("backup", source.start().dsn, place / "after", "--compress=lz4")
    archive_now(source)
    bbpipe("copy", place, workdir / "second")

    def said(location):
        return bbpipe("restore", location, workdir / f"from-{location.name}", "--replace", QUICK).stderr

    assert "archive into" not in said(place)
    assert f"does not archive into {place};" in said(place / "before")
    assert f"but will archive into {place};" in said(workdir / "second")
