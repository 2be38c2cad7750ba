"""One or more tests for each invariant in docs/architecture.md, in its order."""

import errno
import os
import re
import signal
import stat
from pathlib import Path

import msgspec
import pytest

from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.messages import Cancel, Failed, Posted, ToStage, ToSupervisor
from harness.command import ONE_SHOT, Running, bbpipe
from harness.images import MIB, loop_image, with_small_shm
from harness.proof import assert_restores, verifybackup
from harness.relay import Relay
from harness.seccomp import deny_syscall
from harness.streams import edit_backup, flip_bit, member
from harness.tap import Tap
from harness.trees import is_running, listing
from harness.waiting import wait_until

STAGES = {"supervisor", "receive", "parse", "write", "wal", "wal-write", "finish"}


@pytest.fixture
def midway(primary, workdir):
    """A clone into workdir/new/copy that is held in mid-transfer."""
    with (
        Relay(primary.port, only="BASE_BACKUP", stall_after_bytes=8 * MIB) as relay,
        Running("clone", relay.dsn, workdir / "new/copy", *ONE_SHOT, env={"TMPDIR": workdir}) as running,
    ):
        assert relay.stalled.wait(30)
        wait_until((workdir / "new/copy/backup_label").exists, "the first file")
        running.relay = relay
        yield running


@pytest.mark.root
@pytest.mark.needs("xfs_io")
@pytest.mark.parametrize(("filesystem", "sync"), [("ext4", "auto"), ("xfs", "auto"), ("ext4", "fsync"), ("xfs", "off")])
def test_success_survives_a_power_cut_unless_syncing_is_off(filesystem, sync, postgres, primary):
    with loop_image(filesystem) as image:
        bbpipe("clone", primary.dsn, image.path / "a/copy", f"--wal-dir={image.path}/wal", f"--set=io.sync={sync}")
        image.power_cut()
        if sync == "off":
            with pytest.raises(AssertionError, match="refuses"):
                verifybackup(postgres, image.path / "a/copy")
        else:
            assert_restores(postgres, image.path / "a/copy", primary)


@pytest.mark.parametrize("syscall", ["fsync", "syncfs"])
def test_failed_sync_fails_the_run(syscall, primary, workdir):
    # Without WAL summaries, a failed clone keeps its files for the next run to compare.
    resume, wrapper = f"--set=target.resume={primary.postgres.major >= 17}".lower(), deny_syscall(syscall, errno.ENOSPC)
    result = bbpipe("clone", primary.dsn, workdir / "copy", resume, wrapper=wrapper, check=False)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert re.search(f"{workdir}.*No space left", result.stderr)


def test_copy_has_no_control_file_until_all_else_is_done(postgres, primary, workdir):
    copy = workdir / "copy"
    with (
        Relay(primary.port, only="START_REPLICATION", stall_after_bytes=0) as relay,
        Running("clone", relay.dsn, copy) as running,
    ):
        wait_until((copy / "backup_manifest.unfinished").exists, "all the data")
        assert not (copy / "global/pg_control").exists()
        assert not (copy / "backup_manifest").exists()
        relay.resume()
        assert running.wait().returncode == 0
    assert not list(copy.rglob("*.unfinished"))


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda whole: flip_bit(whole, 512), '"PG_VERSION" does not match its checksum'),
        (lambda whole: flip_bit(whole, 3), "tar header"),
        (lambda whole: member(Kind.FILE, b"PG_VERSION", b"longer"), '"PG_VERSION" has 6 bytes'),
        (lambda whole: b"", '"PG_VERSION" is in the manifest, but did not come'),
        (lambda whole: whole + member(Kind.FILE, b"extra"), '"extra" is not in the manifest'),
        (lambda whole: whole + whole, '"PG_VERSION" came twice'),
    ],
)
def test_damage_in_flight_is_exit_3_and_leaves_nothing(edit, said, postgres, primary, workdir):
    with edit_backup(primary.port, postgres.major, b"PG_VERSION", edit) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", "--json", check=False)
    assert (result.returncode, result.report["ok"], listing(workdir)) == (3, False, {})
    assert said in result.stderr


def test_damaged_page_keeps_the_files_unfinished(postgres, new_cluster, workdir):
    source, copy = new_cluster(), workdir / "copy"
    source.sql("CREATE TABLE t AS SELECT 1; CREATE TABLE good AS SELECT 7")
    path = source.value("SELECT pg_relation_filepath('t')")
    source.stop()
    (source.datadir / path).write_bytes(flip_bit((source.datadir / path).read_bytes(), 4000))
    source.start()
    result = bbpipe("clone", source.dsn, copy, "--slot=s1", check=False)
    assert result.returncode == 3
    assert path in result.stderr
    assert 'take ".unfinished" off the names of backup_manifest and global/pg_control' in result.stderr
    assert source.sql("SELECT 1 FROM pg_replication_slots") == []
    for name in ("backup_manifest", "global/pg_control"):
        assert not (copy / name).exists()
        (copy / f"{name}.unfinished").rename(copy / name)
    assert new_cluster.adopt(copy).value("TABLE good") == 7
    bbpipe("clone", source.dsn, workdir / "unchecked", "--set=source.verify_pages=false")


@pytest.mark.parametrize("route", ["absolute", "parent", "link", "tablespace link"])
def test_nothing_is_written_outside_the_target(route, postgres, primary, workdir):
    outside = bytes(workdir)
    added = {
        "absolute": member(Kind.FILE, outside + b"/stray"),
        "parent": member(Kind.FILE, b"base/../../stray"),
        "link": member(Kind.LINK, b"out", link_target=outside) + member(Kind.FILE, b"out/stray"),
        "tablespace link": member(Kind.LINK, b"pg_tblspc/1", link_target=outside) + member(Kind.FILE, b"pg_tblspc/1/x"),
    }[route]
    with edit_backup(primary.port, postgres.major, b"PG_VERSION", lambda whole: whole + added) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", "--set=target.keep_failed=true", check=False)
    assert result.returncode == 3
    assert os.listdir(workdir) in ([], ["copy"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_removes_what_the_run_made_and_only_that(number, midway, workdir):
    pids = midway.stage_pids()
    assert set(pids) == STAGES
    (workdir / "new/copy/notes.txt").write_text("someone else's")
    midway.send_signal(number)
    assert midway.wait(15).returncode == 128 + number
    assert set(listing(workdir)) == {"new", "new/copy", "new/copy/notes.txt"}
    assert not any(map(is_running, pids.values()))


@pytest.mark.parametrize("stage", sorted(STAGES - {"supervisor"}))
def test_killed_stage_is_the_one_error(stage, midway, workdir):
    midway.signal_stage(stage, signal.SIGKILL)
    result = midway.wait(15)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert re.findall("error: (.*)", result.stderr) == [f"the {stage} stage was killed by signal 9"]


@pytest.mark.parametrize("victim", ["supervisor", "command"])
def test_workers_die_with_a_killed_parent_and_leak_nothing(victim, midway, workdir):
    pids = midway.stage_pids()
    shared = re.findall(r"/dev/shm/.*", Path(f"/proc/{pids['parse']}/maps").read_text())
    assert shared
    assert all(name.endswith("(deleted)") for name in shared)
    os.kill(pids.get(victim, midway.pid), signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids.values())), "the workers to die", 15)
    assert not (workdir / "new/copy/global/pg_control").exists()
    assert os.listdir(workdir) == (["new"] if victim == "supervisor" else [])


def test_stopped_stage_does_not_hold_up_a_cancel(midway, workdir):
    midway.signal_stage("write", signal.SIGSTOP)
    midway.send_signal(signal.SIGTERM)
    assert (midway.wait(15).returncode, listing(workdir)) == (143, {})


def test_cut_connection_is_the_one_error(midway, workdir):
    midway.relay.cut()
    result = midway.wait(15)
    assert (result.returncode, listing(workdir)) == (1, {})
    [error] = re.findall("error: (.*)", result.stderr)
    assert error.startswith("lost the connection")


@pytest.mark.root
def test_full_disk_is_foreseen_and_named(primary):
    with loop_image(size_bytes=32 * MIB) as image:
        result = bbpipe("clone", primary.dsn, image.path, *ONE_SHOT, check=False)
        assert (result.returncode, os.listdir(image.path)) == (1, ["lost+found"])
    assert re.search(f"warning: {image.path} has .* free.*error: cannot .*{image.path}.*No space", result.stderr, re.S)


@pytest.mark.root
@pytest.mark.parametrize("shm_mebibytes", [64, 16])
def test_defaults_fit_a_container(shm_mebibytes, postgres, primary, workdir):
    limits = [*with_small_shm(shm_mebibytes * MIB), "prlimit", "--memlock=0", "--nofile=256"]
    bbpipe("clone", primary.dsn, workdir / "copy", wrapper=limits)
    verifybackup(postgres, workdir / "copy")


def test_shared_memory_is_allocated_up_front_within_the_setting(primary, workdir):
    with (
        Relay(primary.port, only="BASE_BACKUP", stall_after_bytes=0) as relay,
        Running("clone", relay.dsn, workdir / "copy", "--set=io.memory=20MiB") as running,
    ):
        assert relay.stalled.wait(30)
        maps = Path(f"/proc/{running.stage_pids()['parse']}/maps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) .*/dev/shm/", maps, re.MULTILINE)
        assert 10 * MIB < sum(int(end, 16) - int(start, 16) for start, end in spans) <= 20 * MIB
        running.send_signal(signal.SIGTERM)
        running.wait()
    result = bbpipe(
        "clone", primary.dsn, workdir / "copy", wrapper=deny_syscall("fallocate", errno.ENOMEM), check=False
    )
    assert "cannot allocate shared memory" in result.stderr


def test_control_socket_is_private(midway, workdir):
    supervisor = midway.stage_pids()["supervisor"]
    [directory] = [fd for fd in Path(f"/proc/{supervisor}/fd").iterdir() if f"{workdir}/bbpipe-" in os.readlink(fd)]
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert os.readlink(directory).endswith("(deleted)")


@pytest.mark.parametrize(("cut_after_bytes", "exit_code"), [(None, 0), (8 * MIB, 1)], ids=["success", "failure"])
def test_control_messages_are_typed_and_nothing_is_pickled(cut_after_bytes, exit_code, primary, workdir):
    tap = Tap(workdir / "tap")
    with Relay(primary.port, only="BASE_BACKUP", cut_after_bytes=cut_after_bytes) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", *ONE_SHOT, env=tap.env, check=False)
    assert result.returncode == exit_code, result.stderr
    assert {frame.sender for frame in tap.frames()} == STAGES, "the tap must be at work in every process"
    assert tap.pickle_calls() == []
    messages = [
        msgspec.msgpack.decode(frame.body, type=ToStage if frame.sender == "supervisor" else ToSupervisor)
        for frame in tap.frames()
    ]
    assert {Posted, *([Failed, Cancel] if exit_code else [])} <= set(map(type, messages))
    # The unions take a fact's body as mere bytes, which could hold anything.
    assert all(isinstance(msgspec.msgpack.decode(each.body), dict) for each in messages if isinstance(each, Posted))


def test_copy_needs_only_postgresql(postgres, primary, midway, workdir):
    midway.relay.resume()
    assert midway.wait().returncode == 0
    assert_restores(postgres, workdir / "new/copy", primary)
