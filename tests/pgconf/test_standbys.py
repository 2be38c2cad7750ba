"""A standby follows failovers and keeps its password to itself. What a copy needs for one recovery goes with it."""

import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import make_conninfo

from bbpipe.pgconf.conninfo import changed_conninfo, conninfo_options
from bbpipe.pgconf.wal_call import find_wal_call
from bbpipe.pgformats.recovery import PASSFILE_PATH
from harness.account import scratch_dir
from harness.archiving import archive_now, pushing_to, recovered, stored_path
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marking_server, marks_in
from harness.proof import assert_restores, settings_in
from harness.waiting import wait_until

QUICK = "--set=io.sync=off"
PASSWORD = "s3cret: \\ 'é*"


def await_marks(server, marks):
    wait_until(lambda: marks_in(server) == marks, f"the marks {marks}", 30)


@pytest.mark.slow
@pytest.mark.parametrize("second_way", ["clone", "refresh"])
def test_second_standby_follows_the_first_and_takes_the_next_timeline(second_way, postgres, new_cluster, workdir):
    place = workdir / "place"
    primary = marking_server(new_cluster, place)
    bbpipe("backup", primary.dsn, place / "full", QUICK)
    bbpipe("clone", primary.dsn, workdir / "first", "--standby", QUICK)
    if second_way == "clone":
        bbpipe("clone", primary.dsn, workdir / "second", "--standby", "--connections=2", QUICK)
    else:
        primary.make_standby(workdir / "second").stop()
        bbpipe("refresh", primary.dsn, workdir / "second", "--standby", "--delta")
    first, second = (new_cluster.adopt(workdir / name) for name in ("first", "second"))
    mark(primary, 1)
    for standby in (first, second):
        standby.wait_for_catchup(primary)
    primary.stop()
    first.promote()
    mark(first, 2)
    archive_now(first)
    first.stop("immediate")
    await_marks(second, [1, 2])
    second.promote()
    mark(second, 3)
    assert archive_now(second).startswith("00000003")
    bbpipe("restore", place, workdir / "copy", "--target-latest", "--no-archive", QUICK)
    with recovered(postgres, workdir / "copy") as copy:
        assert marks_in(copy) == [1, 2, 3]


def test_standby_reads_an_encrypted_archive_with_the_identity_that_it_is_given(key, new_cluster, workdir):
    place = workdir / "the place"
    primary = marking_server(new_cluster, place, **pushing_to(place, f"--encrypt-to={key.recipient}"))
    assert "needs --identity" in bbpipe("clone", primary.dsn, workdir / "keyless", "--standby", QUICK).stderr
    bbpipe("clone", primary.dsn, workdir / "copy", "--standby", f"--identity={key.path}", QUICK)
    mark(primary, 1)
    assert stored_path(place, archive_now(primary)).exists()
    primary.stop()
    await_marks(new_cluster.adopt(workdir / "copy"), [1])


@pytest.mark.parametrize(
    ("command", "fetch"),
    [
        ("bbpipe-wal push /b %p", "W fetch /b %f %p"),
        ("'/o p/bbpipe-wal' push 's3://b/a b' \"%p\" --encrypt-to age1x --allow-plain", "W fetch 's3://b/a b' %f %p"),
        (
            "bbpipe-wal push -c /j.toml --set='a.b=1 2' /b%%c %p 2>>/log",
            "W fetch /b%%c %f %p -c /j.toml --set 'a.b=1 2'",
        ),
        ("bbpipe-wal push '--set=a.b=1 2' /b %p > /log 2>&1", "W fetch /b %f %p --set 'a.b=1 2'"),
        ('. /keys&&A=1 bbpipe-wal push "$PLACE" %p || exit 1', '. /keys && A=1 W fetch "$PLACE" %f %p'),
        ("cp %p /old/%f && envdir /keys bbpipe-wal push /b %p", "envdir /keys W fetch /b %f %p"),
        ("bbpipe-wal push ../relative %p", None),
        ("bbpipe-wal push", None),
        ("cp %p /archive/%f", None),
    ],
)
def test_restore_command_is_made_from_the_archive_command(command, fetch):
    call = find_wal_call(command, "push")
    assert (call and call.as_fetch("W", [])) == fetch


TEXT = st.text("ab '\"\\$;&|<>=-/%é", max_size=12)


@given(TEXT, TEXT, TEXT)
def test_words_of_the_archive_command_reach_the_fetch_unchanged(place, setting, rubbish):
    if call := find_wal_call(f"bbpipe-wal push /{rubbish} --set{rubbish} %p", "push"):
        assert call.location.startswith("/")
        call.values_of("--set")
    find_wal_call(f"bbpipe-wal push {rubbish}", "push")
    command = shlex.join(["bbpipe-wal", "push", f"--set=a{setting}", f"/{place}"]).replace("%", "%%")
    fetch = find_wal_call(f"{command} %p", "push").as_fetch("W", [])
    assert shlex.split(fetch.replace("%%", "%")) == ["W", "fetch", f"/{place}", "%f", "%p", "--set", f"a{setting}"]


@given(TEXT.filter(bool), TEXT.filter(bool))
def test_changed_conninfo_keeps_its_other_options(user, password):
    changed = changed_conninfo(make_conninfo(user=user, password=password), password="", port="1")
    assert conninfo_options(changed) == {"user": user, "port": "1"}


@pytest.fixture(scope="module")
def guarded(postgres):
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {}, SMALL_SEGMENTS) as cluster:
        cluster.sql(f"SET password_encryption = 'scram-sha-256'; ALTER ROLE postgres PASSWORD $${PASSWORD}$$")
        cluster.set_hba(*(f"host {each} all 127.0.0.1/32 scram-sha-256" for each in ("all", "replication")))
        cluster.login = make_conninfo(cluster.dsn, password=PASSWORD)
        yield cluster


def files_with_password(folder):
    found = subprocess.run(["grep", "-rl", "s3cret", "."], cwd=folder, capture_output=True, text=True).stdout
    return [path.removeprefix("./") for path in found.split()]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["replication", "sql", "local", "restore", "refresh"])
def test_standby_has_its_password_in_a_private_file(way, postgres, guarded, workdir):
    copy = workdir / "copy"
    if way == "restore":
        bbpipe("backup", guarded.login, workdir / "backup", QUICK)
        bbpipe("restore", workdir / "backup", copy, f"--primary-conninfo={guarded.login}", QUICK)
    elif way == "refresh":
        bbpipe("-d", guarded.login, "-D", copy, "-R", "-cfast", "-N", program="bbpipe-basebackup")
        assert files_with_password(copy) == ["postgresql.auto.conf"]
        subprocess.run(["chown", "-R", guarded.owner, copy], check=True)
        with Cluster.adopt(postgres, copy) as standby:
            standby.stop()
        bbpipe("refresh", guarded.login, copy, "--standby", "--delta")
        bbpipe("refresh", guarded.login, copy, "--delta")
    else:
        bbpipe("clone", guarded.login, copy, "--standby", f"--set=source.type={way}", QUICK)
    assert files_with_password(copy) == [PASSFILE_PATH.decode()]
    assert (copy / PASSFILE_PATH.decode()).stat().st_mode & 0o777 == 0o600
    assert_restores(postgres, copy.rename(workdir / "moved"), guarded)


def test_no_backup_holds_a_standbys_password(guarded, new_cluster, workdir):
    bbpipe("clone", guarded.login, workdir / "standby", "--standby", QUICK)
    bbpipe("copy", workdir / "standby", workdir / "out/stored", QUICK)
    bbpipe("backup", guarded.login, workdir / "out/ready", "--set=target.standby=true", QUICK)
    standby = new_cluster.adopt(workdir / "standby")
    standby.wait_for_catchup(guarded)
    for source in ("replication", "sql", "local"):
        bbpipe("backup", standby.socket_dsn, workdir / "out" / source, f"--set=source.type={source}", QUICK)
    assert "which no copy takes" in bbpipe("clone", standby.socket_dsn, workdir / "out/clone", QUICK).stderr
    assert files_with_password(workdir / "out") == []


def test_recovery_settings_go_when_the_recovery_ends(postgres, new_cluster, workdir):
    source = marking_server(new_cluster, workdir / "place")
    bbpipe("backup", source.dsn, workdir / "place/full", QUICK)
    point = mark(source, 1)
    mark(source, 2)
    archive_now(source)
    bbpipe("restore", workdir / "place", copy := workdir / "copy", f"--target-name={point.name}", "--no-archive", QUICK)
    assert settings_in(copy)["recovery_target_name"] == point.name
    with recovered(postgres, copy) as server:
        assert marks_in(server) == [1]
        assert [name for name in settings_in(copy) if name.startswith(("recovery_", "restore_"))] == []
        follower = server.make_standby()
        mark(server, 3)
        server.sql("SELECT pg_create_restore_point(%s)", [point.name])
        mark(server, 4)
        await_marks(follower, [1, 3, 4])
        server.start()
        assert server.sql("SELECT name FROM pg_file_settings WHERE error IS NOT NULL") == []


def test_standbys_target_goes_at_its_promotion_and_is_not_passed_on(new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    bbpipe(
        "clone", source.dsn, workdir / "a", "--standby", "--set=target.recovery.recovery_target_timeline=current", QUICK
    )
    standby = new_cluster.adopt(workdir / "a")
    assert standby.value("SHOW recovery_target_timeline") == "current"
    standby.wait_for_catchup(source)
    bbpipe("clone", standby.dsn, workdir / "b", QUICK)
    assert new_cluster.adopt(workdir / "b").value("SHOW recovery_target_timeline") == "latest"
    standby.promote()
    assert standby.start().value("SHOW recovery_target_timeline") == "latest"


def test_standby_that_gets_no_wal_is_copied_only_if_that_is_accepted(new_cluster, workdir):
    primary = new_cluster(initdb_args=SMALL_SEGMENTS)
    standby = primary.make_standby()
    primary.stop()
    refused = bbpipe("backup", standby.dsn, workdir / "backup", "--json", check=False)
    assert refused.returncode == 1
    assert not (workdir / "backup").exists()
    [error] = refused.report["errors"]
    assert error["code"] == "stale-source"
    bbpipe(*shlex.split(error["choices"][0]["command"])[1:])
    bbpipe("verify", workdir / "backup")
    bbpipe("-d", standby.dsn, "-D", workdir / "copy", "-cfast", "-N", program="bbpipe-basebackup")


def test_refreshed_standby_gets_its_primarys_limits(new_cluster, workdir):
    primary = new_cluster(initdb_args=SMALL_SEGMENTS)
    standby = primary.make_standby()
    standby.stop()
    primary.configure({"max_connections": 123})
    bbpipe("refresh", primary.start().dsn, standby.datadir, "--delta")
    assert standby.start().value("SHOW max_connections") == "123"
