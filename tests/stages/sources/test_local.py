"""Backups that read the data directory on its own host."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from bbpipe.config import Io
from bbpipe.pipeline._native import first_bad_page, first_unproved_page
from bbpipe.pipeline.host.geometry import Geometry
from bbpipe.pipeline.host.limits import Core, Limits
from bbpipe.pipeline.quantities import GIB, MIB
from bbpipe.sizing.reading import polite_cpus, size_reads
from bbpipe.sizing.tuning import choose_tuning
from harness.account import as_server_account, give_to_server
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe, program_path
from harness.proof import assert_restores, assert_sound, combine_with_postgresql, verify_tars, verifybackup
from harness.seccomp import deny_syscall
from harness.streams import flip_bit
from harness.trees import listing
from harness.waiting import wait_until
from harness.workloads import Churn, fill_shrinkable, shrink_then_copy

LOCAL = "--set=source.type=local"


def test_page_checksum_matches_the_known_values():
    def page(checksum):
        return bytes(8) + checksum.to_bytes(2, "little") + bytes(number % 256 for number in range(10, 8192))

    assert first_bad_page(page(0x1640), 0, 1) == first_bad_page(page(0x163E), 131072, 1) == -1
    assert first_bad_page(bytes(8192) + page(0x1640), 0, 1) == 1
    assert first_bad_page(page(1), 0, 0) == -1
    # Neither a high LSN nor a header of zeros excuses a page here.
    assert first_unproved_page(page(0x1640) + bytes(8192), 0) == -1
    assert first_unproved_page(b"\xff" + page(0x1640)[1:], 0) == first_unproved_page(bytes(8191) + b"x", 0) == 0


def test_same_files_as_a_replication_backup(postgres, new_cluster, workdir):
    source = new_cluster(settings={"autovacuum": "off"})
    source.add_tablespace("space", workdir / "space")
    source.sql("CREATE UNLOGGED TABLE u TABLESPACE space AS SELECT 1; CREATE TABLE t TABLESPACE space AS SELECT 2")
    for name in ("base/pgsql_tmp/pgsql_tmp1.0", "pg_stat_tmp/x", "log/kept.log", "backup_manifest"):
        (source.datadir / name).parent.mkdir(exist_ok=True)
        (source.datadir / name).write_text("x")
    (source.datadir / "linked.conf").symlink_to("postgresql.conf")
    give_to_server(source.datadir)
    (workdir / "space/stranger").mkdir()
    trees = {}
    with source.connect() as session:
        session.execute("CREATE TEMP TABLE temporary AS SELECT 3")
        for kind in ("replication", "local"):
            options = [f"--set=source.type={kind}", f"-T{workdir}/space={workdir}/{kind}/space", "--json"]
            result = bbpipe("clone", source.dsn, workdir / kind / "data", *options)
            trees[kind] = {path: mode for path, mode in listing(workdir / kind).items() if "0000000" not in path}
            assert "linked.conf" in result.stderr
    assert trees["local"] == trees["replication"]
    assert result.report["direct_io"]
    assert_restores(postgres, workdir / "local/data", source)


@pytest.mark.parametrize(
    "options", [["--compress=none"], ["--compress=gzip", "--set=io.direct=off"], ["--compress=lz4"]]
)
@pytest.mark.sampled
def test_tar_target(options, postgres, primary, workdir):
    bbpipe(
        "backup",
        "--local",
        primary.dsn,
        workdir / "backup",
        *options,
        "--set=source.label=it's é",
        wrapper=deny_syscall(),
    )
    verify_tars(postgres, workdir / "backup")
    assert bbpipe("list", workdir, "--json").report[0]["label"] == "it's é"
    bbpipe("restore", workdir / "backup", workdir / "copy")
    assert_restores(postgres, workdir / "copy", primary)


def test_host_to_host_through_a_pipe_and_to_a_blackhole(postgres, primary, workdir):
    script = '"$0" backup --local "$1" - --compress=lz4 | "$0" restore - "$2"'
    subprocess.run(["bash", "-o", "pipefail", "-c", script, program_path(), primary.dsn, workdir / "copy"], check=True)
    assert_restores(postgres, workdir / "copy", primary)
    config = CHECKOUT / "configs/network-test.toml"
    (job := workdir / "job.toml").write_text(config.read_text().replace('mptcp = "prefer"', ""))
    assert bbpipe("run", "-c", job, LOCAL, f"--set=source.dsn={primary.dsn}", "--json").report["bytes"] > 30 * MIB


def test_copy_of_the_data_directory_is_refused(new_cluster, workdir):
    source = new_cluster()
    shutil.copytree(source.datadir, workdir / "stale")
    result = bbpipe("clone", source.dsn, workdir / "copy", LOCAL, f"--set=source.pgdata={workdir}/stale", check=False)
    assert (result.returncode, "is not the data directory" in result.stderr) == (1, True)
    assert bbpipe("clone", source.dsn, source.datadir / "copy", LOCAL, check=False).returncode == 2


def test_lost_session_fails_at_once(new_cluster, workdir):
    source = new_cluster()
    with Running("clone", source.dsn, workdir / "copy", LOCAL, "--set=source.max_rate=100kB/s") as running:
        wait_until((workdir / "copy").exists, "the copy to start")
        source.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
        assert (running.wait(15).returncode, listing(workdir)) == (1, {})


def test_session_timeouts_and_recycled_wal_do_no_harm(postgres, new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS, settings={"min_wal_size": "2MB", "max_wal_size": "2MB"})
    timeouts = "-cstatement_timeout=500" + " -cidle_session_timeout=500" * (postgres.major >= 14)
    with Running(
        "clone", source.dsn, workdir / "copy", LOCAL, "--set=source.max_rate=10MB/s", env={"PGOPTIONS": timeouts}
    ) as running:
        wait_until((workdir / "copy").exists, "the copy to start")
        for _ in range(4):
            source.sql("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")
            source.sql("CHECKPOINT")
        assert running.wait().returncode == 0, running.stderr
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize(("kind", "new_size"), [("local", 1000), ("local", 61 * MIB), ("sql", 1000)])
@pytest.mark.sampled
def test_files_that_vanish_grow_or_shrink_while_they_wait(postgres, new_cluster, workdir, kind, new_size):
    # At this rate each takes three seconds, so the first is still being read when its copy appears.
    source, content = new_cluster(), os.urandom(60 * MIB)
    (folder := source.datadir / "extra").mkdir()
    for name in "ab":
        (folder / name).write_bytes(content)
    slowly = ["--set=source.max_rate=20MB/s", "--set=io.read_size=64KiB", "--set=io.write_size=128KiB"]
    lanes = [LOCAL, "--set=io.readers=2"] if kind == "local" else ["--connections=2"]
    with Running("clone", source.dsn, workdir / "copy", *lanes, *slowly) as running:
        wait_until(lambda: list(workdir.glob("copy/extra/*")), "the first of them")
        for lane in ("read-1", "read-2"):
            running.signal_stage(lane, signal.SIGSTOP)
        [begun] = os.listdir(workdir / "copy/extra")
        [waiting] = set("ab") - {begun}
        os.truncate(folder / begun, new_size)
        (folder / waiting).unlink()
        for lane in ("read-1", "read-2"):
            running.signal_stage(lane, signal.SIGCONT)
        assert running.wait().returncode == 0, running.stderr
    copied = (workdir / "copy/extra" / begun).read_bytes()
    ending = content[-1000:] if new_size > len(content) else bytes(1000)
    assert (len(copied), copied[:1000], copied[-1000:]) == (len(content), content[:1000], ending)
    assert not (workdir / "copy/extra" / waiting).exists()
    verifybackup(postgres, workdir / "copy")


@pytest.mark.parametrize("heals", [False, True])
def test_bad_page_is_read_again_and_named_if_it_stays_bad(heals, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 10000)")
    name = source.value("SELECT pg_relation_filepath('t')")
    source.stop()
    good = (path := source.datadir / name).read_bytes()
    path.write_bytes(flip_bit(good, 7 * 8192 + 4000))
    source.start()
    with Running("clone", source.dsn, workdir / "copy", LOCAL) as running:
        if heals:
            # Only the second look at a page goes through the page cache, so this shows that the first has failed.
            wait_until(lambda: evicted_then_seen(path, workdir / "copy"), "the page to be read again")
            # To replace the file would truncate it first, which a reader must take for the server's doing.
            with path.open("r+b") as file:
                file.write(good)
        result = running.wait()
    assert (result.returncode, f'file "{name}", block 7' in result.stderr) == ((0, False) if heals else (3, True))
    is_good = (workdir / "copy" / name).read_bytes() == good
    assert (workdir / "copy/global/pg_control").exists() == heals == is_good


def evicted_then_seen(path, copy):
    if not copy.exists():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return False
    return int(subprocess.check_output(["fincore", "-nb", "-oRES", path])) > 0


@pytest.mark.pg(17)
@pytest.mark.parametrize("from_standby", [False, True])
@pytest.mark.on_demand("large")
def test_chain_under_a_hard_workload(from_standby, postgres, new_cluster, workdir):
    primary = new_cluster()
    churn = Churn(primary, seed=1)
    fill_shrinkable(primary)
    source = primary.make_standby() if from_standby else primary

    def back_up(name, *options):
        if from_standby:
            source.restartpoint(primary)
        return bbpipe("backup", "--local", source.dsn, workdir / name, *options, "--json").report

    with churn.running():
        full = back_up("1")
        shrink_then_copy(primary)
        back_up("2", f"--incremental-from={workdir}/1")
    shrink_then_copy(primary, 5000)
    last = back_up("3", f"--incremental-from={workdir}/2")
    assert (last["parent"], last["received_bytes"] < full["received_bytes"]) == (f"{workdir}/2", True)
    bbpipe("restore", workdir / "3", workdir / "ours")
    for copy in (workdir / "ours", combine_with_postgresql(postgres, workdir, "1", "2", "3")):
        (copy / "standby.signal").unlink(missing_ok=True)
        assert_sound(postgres, copy, primary)


@pytest.mark.pg(17)
@pytest.mark.slow
def test_local_and_replication_backups_chain(postgres, new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(2)
    for number, kind in enumerate(["replication", "local", "replication", "local"]):
        source.sql("UPDATE pgbench_accounts SET abalance = %s WHERE aid %% 9973 = 0", [number])
        options = [f"--set=source.type={kind}", "--incremental-from=latest", "--json"]
        report = bbpipe("backup", source.dsn, workdir / f"place/{number}", *options).report
        assert bool(report["parent"]) == bool(number)
    # One WAL segment, and little else.
    assert report["received_bytes"] < 22 * MIB
    bbpipe("restore", workdir / "place", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.pg(17)
@pytest.mark.parametrize("kind", ["local", "replication"])
def test_gap_in_the_summaries_means_comparing(kind, postgres, new_cluster, workdir):
    source, choice = new_cluster(), f"--set=source.type={kind}"
    for name in "12":
        bbpipe("backup", source.dsn, workdir / "place" / name, choice, "--incremental-from=latest")
    for _ in range(2):
        source.sql("SELECT pg_logical_emit_message(true, 'filler', '')")
        source.sql("CHECKPOINT")
    redo = "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()"
    wait_until(lambda: source.value(redo), "the summarizer")
    sorted((source.datadir / "pg_wal/summaries").glob("*.summary"))[-2].unlink()
    result = bbpipe("backup", source.dsn, workdir / "place/3", choice, "--incremental-from=latest", "--json")
    assert result.report["compared"]
    assert "comparing all pages: the server has no WAL summary" in result.stderr
    bbpipe("restore", workdir / "place", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("user", [pytest.param("root", marks=pytest.mark.root), "server"])
def test_stages_give_way_and_the_report_says_how(user, primary, workdir):
    options = {"wrapper": as_server_account() if user == "server" else []}
    with Running(
        "clone", primary.dsn, workdir / "copy", LOCAL, "--set=source.max_rate=40MB/s", "--json", **options
    ) as running:
        wait_until((workdir / "copy").exists, "the copy to start")
        pid = running.stage_pids()["session"]
        nice, groups = os.getpriority(os.PRIO_PROCESS, pid), Path(f"/proc/{pid}/cgroup").read_text()
        assert subprocess.check_output(["ionice", "-p", str(pid)], text=True) == "best-effort: prio 7\n"
        said = running.wait().report["priority"]
    is_moved = groups != Path("/proc/self/cgroup").read_text()
    assert said.startswith("CPU weight 25" if is_moved else f"nice {nice}")
    assert is_moved or nice == os.nice(0) + 6


def test_sizes_follow_the_hardware():
    host = Limits(cores=tuple(Core({cpu}) for cpu in range(16)), memory_bytes=64 * GIB, shm_free_bytes=32 * GIB)
    array = Geometry(chunk_bytes=MIB // 2, stripe_bytes=2 * MIB, data_members=4)
    assert size_reads(Io(), [array], host)[0].read_bytes == 4 * MIB
    assert size_reads(Io(stripe_sizing=False), [array], host)[0].read_bytes == MIB
    hosts = [host, replace(host, machine="i8ge.4xlarge"), replace(host, cores=host.cores[:2])]
    assert [polite_cpus(each) for each in hosts] == [8, 16, 2]
    small = replace(host, memory_bytes=512 * MIB)
    rings = choose_tuning(Io(), [array], small, shares_host=True).memory_bytes
    assert rings + size_reads(Io(), [array], small)[0].memory_bytes <= 0.05 * small.memory_bytes


def test_doctor_writes_a_config_that_runs(primary, workdir):
    options = [
        "--dsn",
        f"{primary.dsn} password=hush",
        "--path",
        workdir / "place",
        "--write-config",
        workdir / "job.toml",
    ]
    bbpipe("doctor", *options)
    assert "hush" not in (workdir / "job.toml").read_text()
    bbpipe("run", "--config", workdir / "job.toml")
    bbpipe("verify", workdir / "place")
    assert "File exists" in bbpipe("doctor", *options, check=False).stderr
