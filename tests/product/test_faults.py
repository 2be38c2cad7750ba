"""Whatever goes wrong, a run leaves a copy that restores, or a prompt error and nothing that looks finished.

`--group faults` sends every signal to every process in every phase. `--group cuts` has 100 power cuts.
"""

import errno
import os
import pty
import random
import re
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from itertools import product

import pytest

from bbpipe.pgformats.tar import Kind, make_header
from harness.command import ONE_SHOT, Running, bbpipe, program_path
from harness.images import MIB, control_group, loop_image
from harness.proof import assert_restores, verifybackup
from harness.relay import Relay
from harness.seccomp import deny_syscall
from harness.streams import member
from harness.trees import is_running, listing
from harness.waiting import wait_until

JOBS = ["clone", "backup", "local", "restore"]


@pytest.fixture(scope="module")
def stored(primary):
    bbpipe("backup", primary.dsn, primary.datadir.with_name("stored"), "--compress=lz4")
    return primary.datadir.with_name("stored")


@pytest.fixture
def command(primary, stored):
    def build(job, target, dsn=primary.dsn):
        return {
            "clone": ["clone", dsn, target],
            "backup": ["backup", dsn, target, "--compress=lz4"],
            "local": ["backup", "--local", dsn, target],
            "restore": ["restore", stored, target],
        }[job]

    return build


def looks_finished(target):
    return (target / ("global/pg_control" if (target / "global").exists() else "backup_manifest")).exists()


def assert_whole(postgres, target):
    verifybackup(postgres, target) if (target / "global").exists() else bbpipe("verify", target)


def assert_whole_or_plainly_failed(result, postgres, target, pids=()):
    assert "Traceback" not in result.stderr and "internal error" not in result.stderr, result.stderr
    wait_until(lambda: not any(map(is_running, pids)), "every process to end", 15)
    if result.returncode == 0 or looks_finished(target):
        # Only a kill in the last moment can leave a finished copy without saying so.
        assert result.returncode == 0 or result.returncode < 0 or "killed" in result.stderr, result.stderr
        if result.returncode:
            (target / "bbpipe.journal").unlink(missing_ok=True)
        assert_whole(postgres, target)
    else:
        assert "error: " in result.stderr or result.returncode < 0


PHASES = {"checkpoint": ("BASE_BACKUP", 0), "copy": ("BASE_BACKUP", 9 * MIB), "last WAL": ("START_REPLICATION", 0)}
PROCESSES = ["command", "supervisor", "receive", "parse", "write", "wal", "wal-write", "finish"]
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
EVERY_SIGNAL = [
    pytest.param(*case, marks=[pytest.mark.on_demand("faults")] * bool(number % 7))
    for number, case in enumerate(product(PHASES, PROCESSES, SIGNALS))
]


@pytest.mark.parametrize(("phase", "process", "number"), EVERY_SIGNAL)
def test_signal_to_a_process_of_a_clone(phase, process, number, postgres, primary, workdir):
    only, after_bytes = PHASES[phase]
    with (
        Relay(primary.port, only=only, stall_after_bytes=after_bytes) as relay,
        Running("clone", relay.dsn, copy := workdir / "copy") as running,
    ):
        assert relay.stalled.wait(30)
        wait_until(lambda: phase != "last WAL" or (copy / "backup_manifest.unfinished").exists(), "all the data")
        pids = running.stage_pids() | {"command": running.pid}
        with suppress(KeyError, ProcessLookupError):
            os.kill(pids[process], number)
        relay.resume()
        assert_whole_or_plainly_failed(running.wait(30), postgres, copy, pids.values())
    if not looks_finished(copy):
        bbpipe("clone", primary.dsn, copy)
        verifybackup(postgres, copy)


@pytest.mark.parametrize(
    ("job", "seed"),
    [pytest.param(*case, marks=[pytest.mark.on_demand("faults")] * (case[1] > 0)) for case in product(JOBS, range(12))],
)
def test_signal_to_any_process_at_any_moment(job, seed, command, postgres, workdir):
    generator = random.Random(f"{job} {seed}")
    with Running(*command(job, workdir / "copy")) as running:
        wait_until(lambda: len(running.descendants()) > 2 or running.process.poll() is not None, "the stages")
        time.sleep(generator.uniform(0, 0.25))
        pids = [running.pid, *running.descendants()]
        with suppress(ProcessLookupError):
            os.kill(generator.choice(pids), SIGNALS[seed % 3])
        assert_whole_or_plainly_failed(running.wait(30), postgres, workdir / "copy", pids)


@pytest.mark.parametrize(("process", "for_good"), [("parse", False), ("finish", True), ("supervisor", True)])
def test_stopped_process(process, for_good, postgres, primary, workdir):
    options = ["--set=source.max_rate=30MB/s", f"--set=source.timeout_seconds={2 if for_good else 10}"]
    with Running("clone", primary.dsn, workdir / "copy", *options) as running:
        wait_until((workdir / "copy/backup_label").exists, "the first file")
        pids = running.stage_pids()
        os.kill(pids[process], signal.SIGSTOP)
        if not for_good:
            time.sleep(2)
            os.kill(pids[process], signal.SIGCONT)
        result = running.wait(30)
        assert (result.returncode, "has been stopped" in result.stderr) == (int(for_good), for_good)
        assert_whole_or_plainly_failed(result, postgres, workdir / "copy", pids.values())


def test_closed_terminal_ends_the_run_and_closed_stdout_is_an_error(primary, workdir):
    ours, theirs = pty.openpty()
    slow = [program_path(), "clone", primary.dsn, workdir / "copy", "--set=source.max_rate=5MB/s", *ONE_SHOT]
    with subprocess.Popen(["setsid", "--ctty", "--wait", *slow], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        wait_until((workdir / "copy/backup_label").exists, "the first file")
        os.close(theirs)
        os.close(ours)
    assert (process.returncode, listing(workdir)) == (128 + signal.SIGHUP, {})
    result = bbpipe("doctor", "--json", wrapper=["sh", "-c", 'exec "$@" >/dev/full', "sh"], cwd=workdir, check=False)
    assert (result.returncode, "No space" in result.stderr) == (1, True)


@pytest.mark.root
@pytest.mark.needs("xfs_io")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.on_demand("cuts")] * (seed >= 8)) for seed in range(104)]
)
def test_power_cut(seed, command, postgres):
    """The shutdown also shows what an I/O error does: from then on every write and sync fails with EIO."""
    generator, job, filesystem = random.Random(seed), JOBS[seed % 4], ["ext4", "xfs"][seed // 4 % 2]
    with loop_image(filesystem) as image, Running(*command(job, target := image.path / "a/copy")) as running:
        wait_until(lambda: target.exists() or running.process.poll() is not None, "the target")
        with suppress(subprocess.TimeoutExpired):
            running.wait(30 if seed % 5 == 0 else generator.uniform(0, 0.4))
        pids = running.descendants()
        image.shut_down()
        result = running.wait(30)
        wait_until(lambda: not any(map(is_running, pids)), "every process to end", 15)
        image.remount()
        assert "Traceback" not in result.stderr and "internal error" not in result.stderr, result.stderr
        assert result.returncode in (0, 1)
        if result.returncode == 0 or looks_finished(target):
            if result.returncode:
                (target / "bbpipe.journal").unlink(missing_ok=True)
            assert_whole(postgres, target)
        elif job in ("clone", "restore"):
            bbpipe(*command(job, target))
            assert_whole(postgres, target)


@pytest.mark.root
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("shortage", ["disk", "file size"])
def test_no_room(shortage, job, command, workdir):
    with ExitStack() as stack:
        place = stack.enter_context(loop_image(size_bytes=12 * MIB)).path if shortage == "disk" else workdir
        wrapper = ["prlimit", f"--fsize={10 * MIB}"] * (shortage == "file size")
        result = bbpipe(*command(job, place / "copy"), "--set=io.memory=8MiB", *ONE_SHOT, wrapper=wrapper, check=False)
        assert (result.returncode, f"{place}/copy" in result.stderr, (place / "copy").exists()) == (1, True, False)
    assert os.strerror(errno.ENOSPC if shortage == "disk" else errno.EFBIG) in result.stderr


@pytest.mark.parametrize("job", ["clone", "local", "restore"])
@pytest.mark.parametrize(
    ("syscall", "error"),
    [
        pytest.param(*case, marks=[pytest.mark.on_demand("faults")] * (case[1] != errno.EDQUOT))
        for case in product(["fallocate", "pwrite64", "fsync"], [errno.EDQUOT, errno.ENOSPC, errno.EIO])
    ],
)
def test_error_at_preallocation_write_or_sync(syscall, error, job, command, workdir):
    # The rings are preallocated too, so they are kept below the size that fails.
    wrapper = deny_syscall(syscall, error, least=8 * MIB * (syscall == "fallocate"))
    options = ["--set=io.memory=8MiB", "--set=io.engine=threads", *ONE_SHOT]
    result = bbpipe(*command(job, workdir / "copy"), *options, wrapper=wrapper, check=False)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert re.search(f"error: cannot .*{workdir}.*: {os.strerror(error)}\n.*hint: ", result.stderr), result.stderr


# With one writer, what a clone needs does not grow with the host's CPUs and disks.
ONE_WRITER = "--set=io.writers=1"
# It needs about 33 tasks. Where io_uring is denied, each of its two writing stages may start 64 threads more.
TOO_FEW_TASKS, AMPLE_TASKS = 16, 192
# It asks for 49 descriptors.
TOO_FEW_FILES, AMPLE_FILES = 28, 70


def assert_refused_for_a_limit(result, target):
    assert (result.returncode, looks_finished(target)) == (1, False), result.stderr
    assert re.search("hint: .*ulimit", result.stderr), result.stderr


@pytest.mark.root
@pytest.mark.parametrize("tasks", [1, 2, 5, 10, 11, TOO_FEW_TASKS, 24, 29, 31, 33, AMPLE_TASKS])
def test_few_processes_and_threads(tasks, postgres, primary, workdir):
    copy = workdir / "copy"
    with control_group("pids") as (group, wrapper):
        (group / "pids.max").write_text(str(tasks))
        result = bbpipe("clone", primary.dsn, copy, ONE_WRITER, wrapper=wrapper, check=False, timeout_seconds=30)
    assert_whole_or_plainly_failed(result, postgres, copy)
    assert result.returncode == 0 or "ulimit" in result.stderr, result.stderr
    if tasks <= TOO_FEW_TASKS:
        assert_refused_for_a_limit(result, copy)
    if tasks >= AMPLE_TASKS:
        assert result.returncode == 0, result.stderr
        assert_restores(postgres, copy, primary)


def test_caller_that_ignores_child_signals(postgres, primary, workdir):
    bbpipe("clone", primary.dsn, workdir / "copy", wrapper=["env", "--ignore-signal=CHLD"])
    verifybackup(postgres, workdir / "copy")


@pytest.mark.parametrize("files", [8, 16, TOO_FEW_FILES, 52, AMPLE_FILES])
def test_few_file_descriptors(files, postgres, primary, workdir):
    copy, wrapper = workdir / "copy", ["prlimit", f"--nofile={files}"]
    result = bbpipe("clone", primary.dsn, copy, ONE_WRITER, wrapper=wrapper, check=False, timeout_seconds=30)
    assert_whole_or_plainly_failed(result, postgres, copy)
    assert result.returncode == 0 or "ulimit" in result.stderr, result.stderr
    if files <= TOO_FEW_FILES:
        assert_refused_for_a_limit(result, copy)
    if files >= AMPLE_FILES:
        assert result.returncode == 0, result.stderr
        assert_restores(postgres, copy, primary)


@pytest.mark.parametrize("job", ["clone", "local"])
@pytest.mark.parametrize("event", ["promotion", "crash"])
def test_source_is_promoted_or_crashes(event, job, command, postgres, new_cluster, workdir):
    source = new_cluster().make_standby()
    with Running(*command(job, workdir / "copy", source.dsn), "--set=source.max_rate=12MB/s", *ONE_SHOT) as running:
        wait_until(lambda: any((workdir / "copy").glob("base*")), "the copy to start")
        # A promotion can take longer than the copy, so that is held up meanwhile.
        os.killpg(running.pid, signal.SIGSTOP)
        source.promote() if event == "promotion" else source.stop("immediate")
        os.killpg(running.pid, signal.SIGCONT)
        result = running.wait(30)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert ("promoted" if event == "promotion" else "connection") in result.stderr


@pytest.mark.slow
def test_short_session_timeouts_do_not_break_a_clone(postgres, new_cluster, workdir):
    names = ["statement_timeout", "wal_sender_timeout", *["idle_session_timeout"] * (postgres.major >= 14)]
    source = new_cluster()
    options = " ".join(f"-c{name}=1s" for name in names)
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=0) as relay,
        Running("clone", relay.dsn, workdir / "copy", "--set=source.retries=0", env={"PGOPTIONS": options}) as running,
    ):
        assert relay.stalled.wait(30)
        time.sleep(2.5)
        relay.resume()
        assert running.wait().returncode == 0, running.stderr
    assert_restores(postgres, workdir / "copy", source)


def test_stored_archive_writes_nothing_outside_and_refuses_quickly(stored, workdir):
    front = subprocess.check_output(["lz4", "-dc", stored / "base.tar.lz4"])[:1536]
    outside, huge = bytes(workdir), {"mtime": 0, "uid": 0, "gid": 0}
    endings = {
        "absolute": member(Kind.FILE, outside + b"/stray"),
        "parent": member(Kind.FILE, b"../stray"),
        "link": member(Kind.LINK, b"out", link_target=outside) + member(Kind.FILE, b"out/stray"),
        "twice": member(Kind.FILE, b"twice", b"1") + member(Kind.FILE, b"twice", b"2"),
        "huge": make_header(Kind.FILE, b"huge", 1 << 43, 0o600, **huge),
        "past the limit": make_header(Kind.FILE, b"huge", 1 << 60, 0o600, **huge),
    }
    (workdir / "backup").mkdir()
    for name, ending in endings.items():
        (workdir / "backup/base.tar").write_bytes(front + ending)
        for location in ("backup", "backup/base.tar"):
            capped = ["prlimit", f"--data={1024 * MIB}"]
            result = bbpipe(
                "restore",
                workdir / location,
                workdir / "copy",
                *ONE_SHOT,
                wrapper=capped,
                check=False,
                timeout_seconds=20,
            )
            assert (result.returncode in (1, 3), os.listdir(workdir)) == (True, ["backup"]), (name, result.stderr)
            assert "internal error" not in result.stderr


@pytest.mark.slow
def test_odd_names_survive_every_path_and_stay_text(postgres, new_cluster, workdir):
    source = new_cluster()
    names = [os.fsdecode(name) for name in (b"caf\xe9", b'q"uote\\', b"new\nline", b"<b>\x1b[2J")]
    for name in names:
        (source.datadir / name).write_bytes(b"odd")
        os.chown(source.datadir / name, source.datadir.stat().st_uid, -1)
    place = workdir / os.fsdecode(b"pl\xe4ce")
    for number, kind in enumerate(["replication", "local"]):
        bbpipe("backup", source.dsn, place / str(number), f"--set=source.type={kind}", "--json")
        bbpipe("restore", place / str(number), copy := workdir / f"{number}\udcff", "--json")
        assert [(copy / name).read_bytes() for name in names] == [b"odd"] * 4
        verifybackup(postgres, copy)
    assert len(bbpipe("list", place, "--json").report) == 2
    for name in names:
        (copy / name).unlink()
    result = bbpipe("verify", copy, "--json", check=False)
    assert (len(result.report["errors"]), "\x1b" in result.stderr, "caf\\xe9" in result.stderr) == (4, False, True)
