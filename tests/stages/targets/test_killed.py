"""What SIGKILL leaves of a job that cannot be resumed, the next run takes over or removes."""

from contextlib import ExitStack, contextmanager

import pytest

from harness.command import Running, bbpipe
from harness.images import MIB, loop_image
from harness.proof import assert_restores
from harness.relay import Relay
from harness.streams import edit_backup, flip_bit
from harness.trees import listing
from harness.unreliable import unreliable
from harness.waiting import wait_until

SLOTS = "SELECT slot_name FROM pg_replication_slots"
WITH_SLOT = ["--set=wal.slot=s1", "--set=wal.create_slot=true"]


@contextmanager
def doomed(source, command, *arguments, env=None):
    """A run that is held in mid-transfer during the block, and then loses all its processes at once."""
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=8 * MIB) as relay,
        Running(command, relay.dsn, *arguments, env=env) as running,
    ):
        assert relay.stalled.wait(30), running.stderr
        yield
        running.kill()
    wait_until(lambda: not source.sql(f"{SLOTS} WHERE active"), "the server to notice")


def kill(source, *arguments, env=None):
    with doomed(source, *arguments, env=env):
        pass


@pytest.mark.parametrize("name", ["fixed", "{time}"])
@pytest.mark.parametrize("store", ["folder", "s3"])
@pytest.mark.slow
def test_next_backup_takes_over_the_replication_slot(store, name, s3, postgres, new_cluster, workdir):
    source, place = new_cluster(), s3.place() if store == "s3" else workdir / "backups"
    kill(source, "backup", f"{place}/{name}", *WITH_SLOT, env=s3.env)
    assert source.sql(SLOTS) == [("s1",)]
    assert "killed run" in bbpipe("backup", source.dsn, f"{place}/{name}", *WITH_SLOT, env=s3.env).stderr
    assert [row["finished"] for row in bbpipe("list", place, "--json", env=s3.env).report] == [True]
    assert source.sql(SLOTS) == [("s1",)]
    refused = bbpipe("backup", source.dsn, f"{place}/more/{name}", *WITH_SLOT, env=s3.env, check=False)
    assert ("already exists" in refused.stderr, source.sql(SLOTS)) == (True, [("s1",)])
    bbpipe("restore", place, workdir / "copy", env=s3.env)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("setting", ["target.resume=false", "io.sync=off"])
def test_next_clone_takes_over_the_replication_slot(setting, postgres, new_cluster, workdir):
    source = new_cluster()
    arguments = [workdir / "copy", "--slot=s1", f"--set={setting}"]
    kill(source, "clone", *arguments)
    assert source.sql(SLOTS) == [("s1",)]
    assert bbpipe("clone", source.dsn, *arguments, "--json").report["kept_files"] == 0
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
@pytest.mark.pg(17)
def test_next_plain_incremental_takes_over_the_replication_slot(postgres, new_cluster, workdir):
    source = new_cluster()
    bbpipe("backup", source.dsn, workdir / "1")
    source.pgbench_init(1)
    arguments = [workdir / "2", "--slot=s1", f"--set=source.incremental_from={workdir}/1"]
    kill(source, "clone", *arguments)
    bbpipe("clone", source.dsn, *arguments)
    bbpipe("restore", workdir / "2", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("command", ["backup", "clone"])
def test_slot_that_was_taken_over_goes_with_a_failure(command, new_cluster, workdir):
    source = new_cluster()
    arguments = [workdir / "copy", *WITH_SLOT, "--set=source.retries=0", "--set=target.resume=false"]
    kill(source, command, *arguments)
    with Relay(source.port, only="BASE_BACKUP", cut_after_bytes=MIB) as relay:
        assert bbpipe(command, relay.dsn, *arguments, check=False).returncode == 1
    assert (source.sql(SLOTS), listing(workdir / "copy")) == ([], {})


HANGS_AFTER_MKDIR = """
import os, time
def mkdir(path, *arguments, real=os.mkdir, **options):
    real(path, *arguments, **options)
    if os.fsdecode(path) == {path!r}:
        time.sleep(60)
os.mkdir = mkdir
"""


@pytest.mark.parametrize("then", ["failure", "discard"])
@pytest.mark.parametrize("folder", ["copy/pg_wal", "disk/wal"])
def test_folder_made_just_before_a_kill_does_not_pass_for_the_users(folder, then, primary, workdir):
    (site := workdir / "site").mkdir()
    (site / "sitecustomize.py").write_text(HANGS_AFTER_MKDIR.format(path=str(workdir / folder)))
    arguments = [workdir / "copy", *([f"--wal-dir={workdir / folder}"] if folder == "disk/wal" else [])]
    with Running("clone", primary.dsn, *arguments, env={"PYTHONPATH": str(site)}) as running:
        wait_until((workdir / folder).exists, "the folder")
        running.kill()
    if then == "discard":
        bbpipe("discard", workdir / "copy")
    else:
        with Relay(primary.port, only="BASE_BACKUP", cut_after_bytes=MIB) as relay:
            once = ["--set=source.retries=0", "--set=target.resume=false", *WITH_SLOT]
            assert bbpipe("clone", relay.dsn, *arguments, *once, check=False).returncode == 1
    assert [path.name for path in workdir.iterdir()] == ["site"]


def test_slot_goes_with_the_killed_runs_claim_if_no_new_one_can_be_put(s3, new_cluster):
    source, place = new_cluster(), s3.place()
    kill(source, "backup", place, *WITH_SLOT, env=s3.env)
    with unreliable(s3, lambda method, path: "403" if method == "PUT" else None) as store:
        result = bbpipe("backup", source.dsn, place, *WITH_SLOT, env=store.env, check=False)
    assert (result.returncode, s3.keys(place), source.sql(SLOTS)) == (1, [], [])


@pytest.mark.parametrize("then", ["backup", "discard"])
@pytest.mark.parametrize("store", ["folder", "s3"])
@pytest.mark.sampled
def test_claim_stays_while_its_slot_cannot_be_dropped(store, then, s3, new_cluster, workdir):
    source, place = new_cluster(), s3.place() if store == "s3" else workdir / "backup"
    with ExitStack() as link:
        relay = link.enter_context(Relay(source.port, only="BASE_BACKUP", stall_after_bytes=8 * MIB))
        with Running("backup", relay.dsn, place, *WITH_SLOT, env=s3.env) as running:
            assert relay.stalled.wait(30), running.stderr
            link.close()
            result = running.wait()
    assert (result.returncode, 'keeps a record of replication slot "s1"' in result.stderr) == (1, True), result.stderr
    assert (s3.keys(place) if store == "s3" else list(listing(place))) == ["bbpipe.unfinished"]
    wait_until(lambda: not source.sql(f"{SLOTS} WHERE active"), "the server to notice")
    if then == "backup":
        bbpipe("backup", source.dsn, place, *WITH_SLOT, env=s3.env)
        bbpipe("verify", place, env=s3.env)
    else:
        bbpipe("discard", place, f"--dsn={source.dsn}", env=s3.env)
    assert source.sql(SLOTS) == ([("s1",)] if then == "backup" else [])


@pytest.mark.slow
def test_other_jobs_leave_the_record_of_a_slot_and_discard_drops_it(new_cluster, workdir):
    source, other = new_cluster(), new_cluster(fresh=True)
    other.sql("SELECT pg_create_physical_replication_slot('s1')")
    kill(source, "backup", workdir / "copy", *WITH_SLOT)
    before = listing(workdir)
    for arguments in ([source.dsn, workdir / "copy"], [other.dsn, workdir / "copy", *WITH_SLOT]):
        result = bbpipe("backup", *arguments, check=False)
        assert (result.returncode, 'made replication slot "s1"' in result.stderr) == (1, True)
    assert (listing(workdir), other.sql(SLOTS)) == (before, [("s1",)])
    bbpipe("discard", workdir / "copy", f"--dsn={source.dsn}")
    assert (source.sql(SLOTS), listing(workdir / "copy")) == ([], {})


def test_running_backup_is_left_alone_and_so_is_a_stranger(primary, workdir):
    with doomed(primary, "backup", workdir / "copy"):
        assert "unfinished backup" in bbpipe("backup", primary.dsn, workdir / "copy", check=False).stderr
        assert "another run" in bbpipe("discard", workdir / "copy", check=False).stderr
    assert "killed run" not in bbpipe("backup", primary.dsn, workdir / "{time}").stderr
    (workdir / "copy/mine.txt").touch()
    assert "mine.txt" in bbpipe("backup", primary.dsn, workdir / "copy", check=False).stderr
    assert (workdir / "copy/mine.txt").exists()


def test_files_that_were_kept_on_purpose_are_not_removed(postgres, primary, workdir):
    with edit_backup(primary.port, postgres.major, b"PG_VERSION", lambda member: flip_bit(member, 512)) as relay:
        bbpipe("backup", relay.dsn, workdir / "copy", "--set=target.keep_failed=true", check=False)
    before = listing(workdir / "copy")
    assert "not empty" in bbpipe("backup", primary.dsn, workdir / "copy", check=False).stderr
    assert listing(workdir / "copy") == before and "base.tar.unfinished" in before


@pytest.mark.root
@pytest.mark.needs("xfs_io")
def test_slot_is_taken_over_after_a_power_cut(new_cluster):
    source = new_cluster()
    with loop_image() as image:
        with doomed(source, "backup", image.path / "a/copy", *WITH_SLOT):
            image.shut_down()
        image.remount()
        bbpipe("backup", source.dsn, image.path / "a/copy", *WITH_SLOT)
        bbpipe("verify", image.path / "a/copy")
