"""Exit 0 from a push means that the archive durably has this very WAL."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.archiving import archive_now, bbpipe_wal, pushing_to, stored_names, stored_path, switch_wal
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.images import fuse, loop_image
from harness.lives import fill
from harness.trees import is_running
from harness.unreliable import unreliable
from harness.waiting import wait_until


def first_call(datadir, place, name, **how):
    """Pushes, and gives the process id of the worker that this has started."""
    with Running("push", place, f"pg_wal/{name}", program="bbpipe-wal", cwd=datadir, **how) as running:
        wait_until(running.descendants, "the worker")
        [worker] = running.descendants()
        assert running.wait().returncode == 0, running.stderr
    return worker


def fetched(backlog, place, name, **how):
    result = bbpipe_wal("fetch", place, name, "pg_wal/RECOVERYXLOG", cwd=backlog.path, **how)
    assert result.returncode == 0, result.stderr
    return backlog.file("RECOVERYXLOG").read_bytes()


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0xFF]))


@pytest.mark.parametrize(("store", "compression"), [("folder", "zstd:3"), ("folder", "LZ4"), ("s3", "zstd")])
def test_what_is_pushed_comes_back_also_through_the_standard_programs(store, compression, backlog, workdir, request):
    s3 = request.getfixturevalue("s3") if store == "s3" else None
    place, env = (s3.place(), s3.env) if s3 else (workdir / "new/place", {})
    names = backlog.drain(place, f"--set=archive.compression={compression}", env=env)
    for name in names:
        assert fetched(backlog, place, name, env=env) == backlog.file(name).read_bytes()
    if not s3:
        program = compression.lower().partition(":")[0]
        unpacked = subprocess.check_output([program, "-dc", stored_path(place, names[-1])])
        assert unpacked == backlog.file(names[-1]).read_bytes()
        assert stored_names(place) == names


def test_same_records_succeed_twice_whatever_the_other_bytes_and_the_compression(backlog, workdir):
    place = workdir / "place"
    last = backlog.drain(place)[-1]
    stored = stored_path(place, last).read_bytes()
    flip(backlog.file(last), (1 << 20) - 100)
    assert backlog.push(place, last, "--set=archive.compression=lz4").returncode == 0
    assert stored_path(place, last).read_bytes() == stored
    flip(stored_path(place, last), len(stored) - 50)
    result = backlog.push(place, last)
    assert (result.returncode, "is damaged" in result.stderr) == (0, True)
    assert stored_path(place, last).read_bytes() == stored


def test_two_servers_push_the_same_segments_at_once(twins, s3, workdir):
    place, copies = s3.place(), [twins[0].copy_to(workdir / name) for name in "ab"]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda each: each.drain(place, env=s3.env), copies)
    assert [key.rpartition("/")[2] for key in s3.keys(f"{place}/bbpipe-wal") if "marked" not in key] == first == second


def test_copy_that_went_its_own_way_is_refused_and_adds_nothing(backlog, twins, workdir):
    place, twin = workdir / "place", twins[1].copy_to(workdir / "twin")
    names = backlog.drain(place)
    stored = {name: stored_path(place, name).read_bytes() for name in names}
    results = {name: twin.push(place, name) for name in twin.names[: len(names) + 1]}
    codes = [result.returncode for result in results.values()]
    assert codes == sorted(codes) and set(codes) == {0, 3}
    assert "with other content" in results[names[-1]].stderr
    assert "does not go on from" in list(results.values())[-1].stderr
    assert {name: stored_path(place, name).read_bytes() for name in stored_names(place)} == stored


@pytest.mark.parametrize("damage", ["record", "page header", "cut", "recycled", "zeros", "other cluster"])
def test_damaged_segment_is_refused_with_all_that_follow(damage, backlog, workdir):
    place, names = workdir / "place", backlog.names
    path = backlog.file(names[-7])
    if damage == "cut":
        os.truncate(path, 500_000)
    elif damage == "recycled":
        shutil.copy(backlog.file(names[0]), path)
    elif damage == "zeros":
        path.write_bytes(path.read_bytes()[:500_000].ljust(1 << 20, b"\0"))
    elif damage == "record":
        path.write_bytes(path.read_bytes().replace(b"x" * 39, b"y" * 39, 5))
    else:
        flip(path, {"page header": 5 * 8192 + 9, "other cluster": 25}[damage])
    assert [backlog.push(place, name).returncode for name in names[:-7]] == [0] * len(names[:-7])
    result = backlog.push(place, names[-7])
    assert (result.returncode, names[-7] in result.stderr) == (3, True)
    assert stored_names(place) == names[:-7]


def test_damaged_object_does_not_hold_up_the_segment_after_it(backlog, workdir):
    place, (before, name) = workdir / "place", backlog.names[-2:]
    # A second place gets a new session, which has no segment in memory.
    assert backlog.push(workdir / "first", name).returncode == 0
    shutil.copytree(workdir / "first", place)
    stored_path(place, name).unlink()
    stored_path(place, before).write_bytes(b"rubbish" * 100)

    result = backlog.push(place, name)

    assert result.returncode == 0, result.stderr
    assert stored_names(place) == [before, name]


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_it_works_ahead_but_believes_no_work_that_has_been_undone(store, backlog, twins, workdir, request):
    s3 = request.getfixturevalue("s3") if store == "s3" else None
    place, env, names = *((s3.place(), s3.env) if s3 else (workdir / "place", {})), backlog.names

    def keys():
        found = s3.keys(place) if s3 else [str(each.relative_to(place)) for each in place.glob("*/*/*/*")]
        return {key.rpartition("/")[2]: key for key in found if "/0" in key and "marked" not in key}

    assert backlog.push(place, names[0], env=env).returncode == 0
    wait_until(lambda: len(keys()) == len(names), "the backlog to be stored")
    s3.delete(place, keys()[names[1]]) if s3 else (place / keys()[names[1]]).unlink()
    time.sleep(2.1 if s3 else 0)
    assert backlog.push(place, names[1], env=env).returncode == 0
    assert names[1] in keys()
    # As after a restore, the name stands for other WAL now.
    shutil.copy(twins[1].file(names[-1]), backlog.file(names[-1]))
    assert backlog.push(place, names[-1], env=env).returncode == 3


def test_store_that_fails_is_no_success_and_one_that_hiccups_is_no_failure(backlog, s3):
    place, names, faults = s3.place(), backlog.hold_back(), []

    def choose(method, path):
        return faults.pop() if faults and method == "PUT" else None

    with unreliable(s3, choose) as flaky:
        faults += ["lose answer", "500", "reset"]
        assert backlog.push(place, names[0], env=flaky.env).returncode == 0
        faults += ["403"]
        result = backlog.push(place, names[1], env=flaky.env)
        assert (result.returncode, "AccessDenied" in result.stderr, len(s3.keys(f"{place}/bbpipe-wal"))) == (1, True, 1)
        assert backlog.push(place, names[1], env=flaky.env).returncode == 0


@pytest.mark.root
@pytest.mark.needs("xfs_io", "mkfs.xfs")
@pytest.mark.parametrize("filesystem", ["ext4", "xfs"])
@pytest.mark.slow
def test_kills_and_a_power_cut_lose_no_acknowledged_segment(filesystem, backlog):
    names, originals = backlog.names, {name: backlog.file(name).read_bytes() for name in backlog.names}
    with loop_image(filesystem) as image:
        place = image.path / "new/place"
        for name in names[:3]:
            os.kill(worker := first_call(backlog.path, place, name), signal.SIGKILL)
            wait_until(lambda: not is_running(worker), "the worker to end")
        worker = first_call(backlog.path, place, names[3])
        assert [backlog.push(place, name).returncode for name in names[4:7]] == [0, 0, 0]
        image.shut_down()
        os.kill(worker, signal.SIGKILL)
        image.remount()
        assert set(names[:7]) <= set(stored_names(place))
        assert backlog.drain(place)
        assert {name: fetched(backlog, place, name) for name in names} == originals


@pytest.mark.root
@pytest.mark.needs("bindfs")
def test_filesystem_without_nameless_files_serves_for_the_place_and_for_pg_wal(twins):
    with fuse() as path:
        backlog = twins[0].copy_to(path / "data")
        names = backlog.drain(path / "place")
        assert stored_names(path / "place") == names
        assert all(fetched(backlog, path / "place", name) == backlog.file(name).read_bytes() for name in names)


def test_primary_and_standby_share_an_archive_across_a_promotion(new_cluster, workdir):
    """The standby offers the old timeline's last segment as partial, and a cascaded one under its full name."""
    place = workdir / "a place's 100%f"
    primary = new_cluster(settings=pushing_to(place, mode="always"), initdb_args=SMALL_SEGMENTS)
    bbpipe("backup", primary.dsn, place / "base")
    standby = primary.make_standby()
    cascaded = standby.make_standby()
    fill(primary, rows=10_000)
    standby.wait_for_catchup(primary)
    primary.stop("immediate")
    standby.promote()
    fill(standby, "later", rows=10_000)
    last = archive_now(standby)
    statuses = cascaded.datadir / "pg_wal/archive_status"
    wait_until(lambda: (statuses / f"{last}.done").exists() and not any(statuses.glob("*.ready")), "its pushes")
    for server in (standby, cascaded):
        assert server.value("SELECT failed_count FROM pg_stat_archiver") == 0, server.log()
    assert "00000002.history" in stored_names(place)
    assert any(name.endswith(".partial") for name in stored_names(place))
    assert bbpipe("verify", place, "--json").report["verified_segments"] > 5


def test_worker_ends_with_its_server_and_adds_the_history_that_was_never_offered(new_cluster, workdir):
    server = new_cluster(initdb_args=SMALL_SEGMENTS).make_standby()
    server.promote()
    name = switch_wal(server)
    worker = first_call(server.datadir, workdir / "place", name)
    assert stored_names(workdir / "place") == sorted(["00000002.history", name]) and is_running(worker)
    server.stop("immediate")
    wait_until(lambda: not is_running(worker), "the worker to end", 10)


def test_bad_usage_is_named(backlog, workdir):
    name = backlog.names[0]
    for options, code, cause in (
        (["--set=archive.compression=gzip"], 2, "give zstd or lz4"),
        (["--set=archive.compression=pages"], 2, "give zstd or lz4"),
        (["--set=archive.paralel=2"], 2, "did you mean archive.parallel"),
        (["--config=absent.toml"], 2, f"{backlog.path}/absent.toml"),
    ):
        result = backlog.push(workdir / "place", name, *options)
        assert (result.returncode, cause in result.stderr) == (code, True), result.stderr
    assert "not the name of a WAL file" in backlog.push(workdir / "place", "../global/pg_control").stderr
    assert backlog.push(workdir / "place", "F" * 24).returncode == 1
    assert not (workdir / "place").exists()
    (backlog.path / "windows.toml").write_bytes(b'\xef\xbb\xbf[archive]\r\ncompression = "lz4"\r\n')
    assert backlog.push("relative", name, "--config=windows.toml").returncode == 0
    subprocess.run(["lz4", "-tq", stored_path(backlog.path / "relative", name)], check=True)


def test_no_segment_appears_in_a_folder_before_the_one_that_it_follows(backlog, workdir):
    """A host that dies between the two would leave a gap. Here the second cannot be stored at all."""
    place, (first, second, *_) = workdir / "place", backlog.names
    system_id = int.from_bytes(backlog.file(first).read_bytes()[24:32], "little")
    (place / "bbpipe-wal" / str(system_id) / second[:16] / second).mkdir(parents=True)
    assert backlog.push(place, first).returncode == 0
    assert backlog.push(place, second).returncode != 0
    assert stored_names(place) == [first, second]
