"""A place that has lived for long, and through upgrades, is as quick and as sure to judge as a new one."""

import time

import pytest

from harness.account import remove_tree
from harness.archiving import archive_now, pushing_to, recovered, stored_names
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marking_server, marks_after, recover, status_findings, ways_on
from harness.postgres import find_postgres
from harness.unreliable import unreliable
from harness.upgrade import pg_upgrade

LZ4 = "--compress=lz4"


@pytest.fixture
def place(workdir):
    return workdir / "place"


def removed(place, *rules):
    return bbpipe("expire", place, *rules, "--json").report["removed"]


@pytest.mark.slow
def test_upgraded_cluster_is_missed_until_it_has_a_backup_and_the_old_one_ages_out(
    place, postgres, new_cluster, workdir
):
    old = marking_server(new_cluster, place)
    old_backup = bbpipe("backup", old.dsn, place / "{time}", LZ4, "--json").report["path"]
    early = mark(old, 1)
    mark(old, 2)
    archive_now(old)
    old.stop()
    new = new_cluster(initdb_args=SMALL_SEGMENTS, fresh=True, start=False)
    pg_upgrade(old, new)
    new.configure(pushing_to(place))
    mark(new.start(), 3)
    archive_now(new)
    [old_one] = ways_on(place, workdir, "other-cluster")
    assert marks_after(postgres, workdir, old_one) == [1, 2]
    assert "other-cluster" in status_findings(place)

    assert "warning" not in bbpipe("backup", new.dsn, place / "{time}", LZ4).stderr
    mark(new, 4)
    archive_now(new)
    assert status_findings(place) == []
    assert recover(postgres, place, workdir)[1] == [1, 2, 3, 4]
    assert recover(postgres, place, workdir, f"--target-time={early.time}")[1] == [1]
    assert removed(place, "--keep=2") == removed(place, "--keep-days=1") == []
    time.sleep(1)
    bbpipe("backup", new.dsn, place / "{time}", LZ4)
    assert removed(place, "--keep=2") == [old_backup]
    assert len(list((place / "bbpipe-wal").iterdir())) == 1
    assert status_findings(place) == []


@pytest.mark.slow
def test_upgrade_that_is_rolled_back_is_seen_behind_a_stray_timeline(place, postgres, new_cluster, workdir):
    old = marking_server(new_cluster, place)
    stray = old.make_standby()
    stray.promote()
    archive_now(stray)
    stray.stop()
    time.sleep(1)
    bbpipe("backup", old.dsn, place / "old", LZ4)
    old.stop()
    new = new_cluster(initdb_args=SMALL_SEGMENTS, fresh=True, start=False)
    pg_upgrade(old, new)
    new.configure(pushing_to(place))
    bbpipe("backup", new.start().dsn, place / "new", LZ4)
    new.stop()
    time.sleep(1)
    mark(old.start(), 1)
    archive_now(old)
    assert removed(place, "--keep=1") == []
    assert marks_after(postgres, workdir, ways_on(place, workdir, "other-cluster")[1]) == [1]


def test_backup_deep_in_a_place_is_seen_and_keeps_its_wal(place, postgres, new_cluster, workdir):
    source, deep = marking_server(new_cluster, place), place / "monthly/2027/01/first"
    mark(source, 1)
    bbpipe("backup", source.dsn, deep, LZ4, "--set=wal.method=none")
    for name in "ab":
        bbpipe("backup", source.dsn, place / name, LZ4)
    assert str(deep) in [row["location"] for row in bbpipe("list", place, "--json").report]
    assert removed(place, "--keep=1") == [f"{place}/a"]
    bbpipe("copy", place, workdir / "second")
    for each in (place, workdir / "second"):
        assert recover(postgres, each / "monthly/2027/01/first", workdir, "--target-latest")[1] == [1]


@pytest.mark.slow
def test_status_and_restore_read_only_the_recent_past(s3, place, postgres, new_cluster, workdir):
    """Each round has restore points, a backup and a new timeline. All but the last rounds then go cold."""
    server, remote = marking_server(new_cluster, place), s3.place()
    for number in range(10):
        bbpipe("backup", server.dsn, place / f"202601{number + 10}T000000Z", LZ4, "--set=wal.method=none")
        for _ in range(4):
            mark(server, number)
            archive_now(server)
        server.stop()
        (server.datadir / "standby.signal").touch()
        server.start().promote()
    mark(server, 99)
    archive_now(server)
    cold = [name for name in stored_names(place) if name < "00000006" and not name.endswith(".history")]
    for path in filter(lambda each: each.is_file(), place.rglob("*")):
        s3.put(remote, str(path.relative_to(place)), path.read_bytes())
    requests = []

    def choose(method, path):
        requests.append(path)
        return "archived" if "marked" not in path and "?" not in path and path.endswith(tuple(cold)) else None

    with unreliable(s3, choose) as store:
        assert status_findings(remote, env=store.env) == []
        assert len(requests) <= 60, "\n".join(requests)
        assert not [each for each in requests if "20260110T" in each]
        [listed] = bbpipe("list", remote, "--wal", "--json", env=store.env).report
        assert (listed["problem"], listed["findings"]) == (None, [])
        remove_tree(place)
        bbpipe("restore", remote, workdir / "copy", "--no-archive", env=store.env)
        with recovered(postgres, workdir / "copy", store.env) as copy:
            assert copy.value("SELECT count(*) FROM marks") == 41


@pytest.mark.slow
@pytest.mark.pg(19)
def test_place_goes_on_through_an_upgrade_from_the_version_before(place, postgres, new_cluster, workdir):
    before = find_postgres(postgres.major - 1)
    with Cluster.create(before, workdir / "old", pushing_to(place), SMALL_SEGMENTS, fresh=True) as old:
        old.sql("CREATE TABLE marks (number int)")
        bbpipe("backup", old.dsn, place / "old", LZ4)
        early = mark(old, 1)
        # A lock that outlives its subtransaction's update makes a multixact, whose files 19 has in a new form.
        old.sql("BEGIN; SELECT FROM marks FOR SHARE; SAVEPOINT s; UPDATE marks SET number = number; COMMIT")
        mark(old, 2)
        archive_now(old)
        old.stop()
        new = new_cluster(initdb_args=SMALL_SEGMENTS, fresh=True, start=False)
        pg_upgrade(old, new)
    new.configure(pushing_to(place))
    archive_now(new.start())
    assert "other-cluster" in status_findings(place)

    assert "warning" not in bbpipe("backup", new.dsn, place / "new", LZ4, "--incremental-from=latest").stderr
    mark(new, 3)
    archive_now(new)
    assert status_findings(place) == []
    assert recover(postgres, place, workdir) == ("new", [1, 2, 3])
    assert recover(before, place, workdir, f"--target-time={early.time}") == ("old", [1])
