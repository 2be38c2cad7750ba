"""Pinning and removing one backup, and naming it as `list` does."""

import json
import shutil
import time

import pytest

import bbpipe as api
from bbpipe.operations import one_backup
from bbpipe.operations.requests import PinRequest
from bbpipe.repository.expiry import Expiry
from bbpipe.repository.holding import Holding, new_hold
from bbpipe.repository.place import Place
from bbpipe.repository.removal import remove_backup
from bbpipe.repository.retention import RetentionRules
from bbpipe.repository.stores.folder import Folder
from harness.archiving import archive_now, pushing_to, recovered, stored_names
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.immutability import ImmutabilityPolicy
from harness.marks import mark, marks_in, restore, status_findings
from harness.proof import verifybackup
from harness.trees import listing
from harness.unreliable import unreliable
from harness.upgrade import pg_upgrade
from harness.waiting import wait_until

LZ4 = "--compress=lz4"


@pytest.fixture
def source(new_cluster):
    return new_cluster()


def back_up(source, place, names, *options, **how):
    for name in names:
        bbpipe("backup", source.dsn, f"{place}/{name}", *options, **how)


def left_by_expire(place, **how):
    bbpipe("expire", place, "--keep=1", **how)
    return [row["name"] for row in bbpipe("list", place, "--json", **how).report]


def refused(*arguments, code=1, **how):
    result = bbpipe(*arguments, check=False, **how)
    assert result.returncode == code, result.stderr
    return result.stderr


@pytest.mark.parametrize("kind", ["folder", "s3", "az"])
def test_pin_holds_in_every_store_and_needs_no_identity(kind, source, key, workdir, request):
    server = None if kind == "folder" else request.getfixturevalue(kind)
    place, env = (server.place(), server.env) if server else (workdir, {})
    back_up(source, place, "123", LZ4, f"--encrypt-to={key.recipient}", env=env)
    report = bbpipe("pin", place, "1", "--note=before the migration", "--json", env=env).report
    assert report == {"ok": True, "backup": f"{place}/1", "pinned": True, "changed": True}
    assert "was pinned already" in bbpipe("pin", f"{place}/1", env=env).stdout
    assert "it is pinned: before the migration" in refused("remove", place, "1", env=env)
    assert left_by_expire(place, env=env) == ["1", "3"]
    assert bbpipe("list", place, env=env).stdout.splitlines()[1].split()[-3:] == ["pinned", "unpinned", "finished"]
    assert bbpipe("unpin", place, "1", "--json", env=env).report["changed"]
    assert not bbpipe("unpin", place, "1", "--json", env=env).report["changed"]
    bbpipe("remove", place, "1", env=env)
    assert [row["name"] for row in bbpipe("list", place, "--json", env=env).report] == ["3"]


def test_pin_comes_and_goes_in_an_immutable_store(az, source):
    place, policy = az.place(), ImmutabilityPolicy(az)
    with unreliable(az, policy) as immutable:

        def is_pinned_after(*arguments):
            bbpipe(*arguments, place, "1", env=immutable.env)
            return bbpipe("list", place, "--json", env=immutable.env).report[0]["pinned"]

        back_up(source, place, "12", LZ4, env=immutable.env)
        assert "does not let" in refused("remove", place, "1", env=immutable.env)
        assert [is_pinned_after(verb) for verb in ("pin", "unpin", "pin")] == [True, False, True]
        assert is_pinned_after("pin", "--note=audit")
        policy.age()
        assert left_by_expire(place, env=immutable.env) == ["1", "2"]
        assert len([name for name in az.keys(place) if name.startswith("bbpipe-pins/")]) == 1
        assert not is_pinned_after("unpin")
        assert left_by_expire(place, env=immutable.env) == ["2"]


def test_pin_lies_outside_the_backup_and_follows_it(source, postgres, workdir):
    place = workdir / "place"
    source.run("pg_basebackup", "-D", place / "old/plain", "-cfast", "-N")
    back_up(source, place / "old", "12", LZ4)
    before = listing(place / "old/plain")
    assert api.pin(place / "old/plain", note="first").changed
    assert not api.pin(place, "old/plain", note="second").changed
    assert listing(place / "old/plain") == before
    verifybackup(postgres, place / "old/plain")
    [file] = (place / "old/bbpipe-pins").iterdir()
    assert json.loads(file.read_text()).items() >= {"version": 1, "note": "second"}.items()

    # The place gets a marker further up, the backup a new name, and the pin's text is lost.
    bbpipe("backup", source.dsn, place / "{time}", LZ4)
    (place / "old/plain").rename(place / "old/renamed")
    file.write_text("rubbish")
    assert api.expire(place, keep=1).removed == [f"{place}/old/1"]
    assert api.expire(place / "old", keep=1).removed == []
    assert api.unpin(place / "old/renamed").changed
    assert api.remove(place, "old/renamed").backup == f"{place}/old/renamed"
    assert not (place / "old/renamed").exists()


@pytest.mark.slow
def test_pinned_backup_keeps_its_own_wal_and_no_more(server, place, postgres, workdir):
    for number in (1, 2, 3):
        mark(server, number)
        back_up(server, place, [number], LZ4, "--set=wal.method=none")
        mark(server, 10 + number)
        between = archive_now(server)
        if number == 1:
            bbpipe("pin", place, "1")
            unneeded = between
    assert left_by_expire(place) == ["1", "3"]
    assert unneeded not in stored_names(place)
    assert bbpipe("verify", place, "--all", "--json").report["warnings"] == []
    assert status_findings(place) == []
    restore(place / "1", workdir)
    with recovered(postgres, workdir / "copy") as copy:
        assert marks_in(copy) == [1]

    assert "the last backup from which the archive's end can be reached" in refused("remove", place, "3")
    bbpipe("remove", place, "3", "--accept=last-backup")
    assert status_findings(place) == ["wal-gap"]


@pytest.mark.slow
def test_pinned_backup_of_a_standby_keeps_all_the_wal_that_it_needs(server, place, postgres, workdir):
    standby = server.make_standby()
    standby.restartpoint(server)
    for number in (1, 2):
        mark(server, number)
        archive_now(server)
    standby.wait_for_catchup(server)
    with Running("backup", standby.dsn, place / "1", LZ4, "--set=wal.method=none") as running:
        wait_until(lambda: archive_now(server) and running.process.poll() is not None, "the backup")
        assert running.wait().returncode == 0
    bbpipe("pin", place, "1")
    for _ in range(3):
        unneeded = archive_now(server)
    back_up(server, place, "2", LZ4)
    assert left_by_expire(place) == ["1", "2"]
    assert unneeded not in stored_names(place)
    restore(place / "1", workdir)
    with recovered(postgres, workdir / "copy") as copy:
        assert marks_in(copy) == [1, 2]


@pytest.mark.slow
@pytest.mark.pg(15)
def test_pinned_backup_from_before_an_upgrade_is_no_rival_in_a_second_place(server, place, new_cluster, workdir):
    """Its one segment has no commit, and the copy of that is new."""
    back_up(server, place, ["old"], LZ4)
    bbpipe("pin", place, "old")
    archive_now(server)
    server.stop()
    new = new_cluster(initdb_args=SMALL_SEGMENTS, fresh=True, start=False)
    pg_upgrade(server, new)
    new.configure(pushing_to(place))
    back_up(new.start(), place, ["new"], LZ4)
    archive_now(new)
    assert left_by_expire(place) == ["old", "new"]
    time.sleep(1)
    bbpipe("copy", place, workdir / "second")
    assert status_findings(place) == status_findings(workdir / "second") == []


def test_pin_and_expiry_see_each_other(source, workdir, monkeypatch):
    back_up(source, workdir, "123", LZ4)
    expiry = Expiry(Place(Folder(str(workdir))), RetentionRules(keep=1))
    first, _ = expiry.going
    bbpipe("pin", workdir, "1")
    assert remove_backup(first.stored, lambda: expiry.held_or_pinned(first)) == "it is pinned"

    add = one_backup.Pins.add

    def add_late(*arguments):
        (workdir / "2/expired.unfinished").touch()
        return add(*arguments)

    monkeypatch.setattr(one_backup.Pins, "add", add_late)
    with pytest.raises(api.RunError, match="is being removed"):
        PinRequest(workdir, "2").perform(None)
    assert len(list((workdir / "bbpipe-pins").iterdir())) == 1
    assert left_by_expire(workdir) == ["1", "3"]


def test_remove_refuses_a_backup_that_is_needed(source, workdir):
    place = workdir / "place"
    back_up(source, place, ["full", "child", "grandchild"], LZ4, "--incremental-from=latest")
    bbpipe("restore", place, place / "restored")
    holding = Holding(Folder(str(place)), new_hold("a restore", backups=None))
    holding.write()
    assert "a restore on" in refused("remove", place, "grandchild")
    holding.release()
    before = listing(place)
    assert f"{place}/grandchild builds on it" in refused("remove", place, "child")
    assert "data directory" in refused("remove", place, "restored")
    assert "is no backup" in refused("remove", place)
    assert "has no backup named other" in refused("remove", place, "other")
    refused("remove", place, "", code=2)
    assert "would remove" in bbpipe("remove", place, "grandchild", "--dry-run").stdout
    assert listing(place) == before

    (place / "running").mkdir()
    (place / "running/base.tar.unfinished").touch()
    assert "discard" in refused("remove", place, "running")
    assert "is unfinished" in refused("pin", place, "running")
    shutil.rmtree(place / "restored")
    assert "running may build on it" in refused("remove", place, "grandchild")
    shutil.rmtree(place / "running")

    shutil.copytree(place / "full", place / "full again")
    (place / "grandchild/base.tar.lz4").unlink()
    for name in ("full", "grandchild"):
        bbpipe("remove", place, name)
    bbpipe("verify", place / "child")
    bbpipe("remove", place, "child")
    assert "the last backup of its cluster" in refused("remove", place, "full again")


def test_remove_refuses_a_locked_backup(minio, source):
    place = f"s3://{minio.versioned_bucket(locks=True)}/db1"
    back_up(source, place, "12", LZ4, env=minio.env)
    assert "the store holds" in refused("remove", place, "1", env=minio.env)
    assert [row["finished"] for row in bbpipe("list", place, "--json", env=minio.env).report] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_name_from_list_is_accepted_wherever_a_backup_is(kind, source, workdir, request):
    server = None if kind == "folder" else request.getfixturevalue(kind)
    place, env = (server.place(), server.env) if server else (workdir / "place", {})
    config = workdir / "nightly.toml"
    config.write_text(
        f'[source]\ntype = "replication"\ndsn = "{source.dsn}"\n[target]\ntype = "tar"\npath = "{place}/{{time}}"\n'
    )

    def run(*arguments):
        return bbpipe(*arguments, "--json", env=env, cwd=workdir).report

    run("run", "-c", config)
    back_up(source, place, ["manual/second"], LZ4, env=env)
    first, second = (row["name"] for row in run("list", "-c", config))
    assert second == "manual/second"
    assert (
        run("backup", source.dsn, f"{place}/manual/third", "--incremental-from", first)["parent"] == f"{place}/{first}"
    )
    for arguments in (
        ["verify", "-c", config, first],
        ["verify", place, first],
        ["restore", "-c", config, first, "copy1"],
        ["restore", place, first, "copy2"],
        ["copy", "-c", config, first, "copy3"],
        ["drill", "-c", config, first, "scratch", f"--bindir={source.postgres.bindir}"],
        ["pin", "-c", config, first],
        ["unpin", "-c", config, first],
    ):
        assert run(*arguments)["backup"] == f"{place}/{first}"
    assert run("verify", place, first, "manual/third")["backup"] == f"{place}/manual/third"
    # A path on this host is no name.
    assert run("verify", "-c", config, "copy3")["backup"] == f"{workdir}/copy3"
    assert f"{place} has no backup named nothing" in refused("verify", "-c", config, "nothing", env=env)
    assert run("remove", "-c", config, second)["backup"] == f"{place}/{second}"


def test_python_job_takes_a_name(source, workdir):
    back_up(source, workdir, "12", LZ4)

    def verify(name):
        return api.run(api.Job(api.Source(type="backup", path=[str(workdir), name]), api.Target(type="blackhole")))

    assert verify("1").backup == f"{workdir}/1"
    assert verify("3").errors[0].message == f"{workdir} has no backup named 3"
