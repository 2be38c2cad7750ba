"""Backups in S3, on a real server."""

import random
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.command import Running, bbpipe
from harness.images import MIB, loop_image
from harness.proof import assert_restores
from harness.relay import Relay
from harness.s3 import BUCKET, SECRET_KEY
from harness.unreliable import unreliable
from harness.waiting import wait_until
from harness.workloads import fill_shrinkable, shrink_then_copy


@pytest.mark.root
@pytest.mark.pg(17)
@pytest.mark.on_demand("large")
def test_chain_under_load_restores_onto_a_striped_image(s3, postgres, new_cluster, workdir):
    source, place = new_cluster(), s3.place()
    source.add_tablespace("space", workdir / "space")
    source.pgbench_init(2)
    fill_shrinkable(source, "space")
    more = ["--incremental-from=latest", "--compress=zstd"]
    with source.pgbench_load():
        bbpipe("backup", source.dsn, f"{place}/1", "--compress=lz4", env=s3.env)
        shrink_then_copy(source)
        bbpipe("backup", source.dsn, f"{place}/2", *more, env=s3.env)
    shrink_then_copy(source, 5000)
    bbpipe("backup", source.dsn, f"{place}/3", *more, env=s3.env)
    assert [row["parent"] for row in bbpipe("list", place, "--json", env=s3.env).report] == [
        None,
        f"{place}/1",
        f"{place}/2",
    ]
    with loop_image("xfs", size_bytes=2048 * MIB, chunk_bytes=512 << 10, members=4) as image:
        mapping = f"-T{workdir}/space={image.path}/space"
        report = bbpipe("restore", place, image.path / "data", mapping, "--json", env=s3.env).report
        assert any("4 data disks" in choice for choice in report["plan"])
        assert_restores(postgres, image.path / "data", source, check_indexes=True)


@pytest.mark.slow
def test_archive_rolls_over_into_objects_that_concatenate(s3, postgres, primary, workdir):
    def cap_parts(method, path):
        return "403" if int(path.partition("partNumber=")[2].partition("&")[0] or 0) > 2 else None

    place = s3.place()
    with unreliable(s3, cap_parts) as capped:
        refused = bbpipe("backup", primary.dsn, place, env=capped.env, check=False)
        assert (refused.returncode, s3.keys(place), s3.uploads(place)) == (1, [], [])
        bbpipe("backup", primary.dsn, place, "--set=s3.max_parts=2", env=capped.env)
    names = [name for name in s3.keys(place) if name.startswith("base")]
    assert names[:3] == ["base.tar", "base.tar.000001", "base.tar.000002"]
    whole = b"".join(s3.get(place, name) for name in names)
    assert b"global/pg_control" in subprocess.check_output(["tar", "-t"], input=whole)
    bbpipe("restore", place, workdir / "copy", env=s3.env)
    assert_restores(postgres, workdir / "copy", primary)
    s3.delete(place, "base.tar.000001")
    assert "base.tar.000001 is missing" in bbpipe("verify", place, env=s3.env, check=False).stderr


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_archive_that_is_removed_during_the_backup_fails_it(store, s3, new_cluster, workdir):
    source, place = new_cluster(), s3.place() if store == "s3" else workdir / "backup"
    source.add_tablespace("space", workdir / "space")
    name = f"{source.sql('SELECT max(oid) FROM pg_tablespace')[0][0]}.tar"

    def remove_once_the_next_is_complete(method, path):
        """Any sooner, the check of the archive's own size might miss it first."""
        if method == "HEAD" and path.endswith("/base.tar"):
            s3.delete(place, name)

    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=16 * MIB) as relay,
        unreliable(s3, remove_once_the_next_is_complete) as route,
        # With syncing on, a folder's next round might miss the file first.
        Running("backup", relay.dsn, place, "--set=io.sync=off", env=route.env) as running,
    ):
        if store == "s3":
            wait_until(lambda: name in s3.keys(place), "the tablespace's archive")
        else:
            wait_until((place / "base.tar.unfinished").exists, "the next archive")
            wait_until(lambda: 0 < (place / f"{name}.unfinished").stat().st_size < 4096, "the first to get its size")
            (place / f"{name}.unfinished").unlink()
        relay.resume()
        result = running.wait()
    assert (result.returncode, f"was removed from {place}" in result.stderr) == (1, True), result.stderr
    assert not (s3.keys(place) if store == "s3" else place.exists())


def test_single_archive_without_a_manifest_is_not_stored(s3, primary, workdir):
    bbpipe("backup", primary.dsn, workdir / "backup", "--set=wal.method=fetch")
    place = s3.place()
    job = ["source.type=backup", f"source.path={workdir}/backup/base.tar", "target.type=tar", f"target.path={place}"]
    (workdir / "job.toml").touch()
    result = bbpipe("run", "-c", workdir / "job.toml", *(f"--set={each}" for each in job), env=s3.env, check=False)
    assert (result.returncode, "needs a manifest" in result.stderr, s3.keys(place)) == (2, True, [])


@pytest.mark.slow
def test_unreliable_store_is_retried(s3, postgres, primary, workdir):
    generator, seen, injected = random.Random(4), set(), Counter()

    def first_try_fails(method, path):
        if (method, path) in seen:
            return None
        seen.add((method, path))
        faults = ["cut"] if "base.tar" in path and method == "GET" else ["503", "reset", "stall", "lose answer"]
        injected[fault := min(faults, key=lambda each: (injected[each], generator.random()))] += 1
        return fault

    place, impatient = s3.place(), "--set=s3.timeout_seconds=4"
    with unreliable(s3, first_try_fails) as flaky:
        bbpipe("backup", primary.dsn, place, impatient, env=flaky.env)
        bbpipe("restore", place, workdir / "copy", impatient, env=flaky.env)
    assert (len(injected), s3.uploads(place)) == (5, [])
    assert_restores(postgres, workdir / "copy", primary)


@contextmanager
def uploading(s3, source, place, env):
    """A backup into place/1 that is held with an upload open."""
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=30 * MIB) as relay,
        Running("backup", relay.dsn, f"{place}/1", env=env) as running,
    ):
        wait_until(lambda: s3.uploads(place), "an upload to start")
        yield running


@pytest.mark.parametrize("victim", ["command", "upload"])
def test_interrupted_upload_is_aborted_and_never_finished(victim, s3, primary):
    place = s3.place()
    with uploading(s3, primary, place, s3.env) as running:
        assert [row["finished"] for row in bbpipe("list", place, "--json", env=s3.env).report] == [False]
        assert "unfinished" in bbpipe("backup", primary.dsn, f"{place}/1", env=s3.env, check=False).stderr
        if victim == "command":
            running.send_signal(signal.SIGTERM)
        else:
            running.signal_stage(victim, signal.SIGKILL)
        assert running.wait().returncode != 0
    assert (s3.keys(place), s3.uploads(place)) == ([], [])


@pytest.mark.parametrize("next_name", ["1", "2"])
@pytest.mark.sampled
def test_next_run_removes_what_a_killed_one_left(next_name, s3, primary):
    place = s3.place()
    with uploading(s3, primary, place, s3.env) as running:
        running.signal_stage("supervisor", signal.SIGKILL)
        running.wait()
    assert "killed run" in bbpipe("backup", primary.dsn, f"{place}/{next_name}", env=s3.env).stderr
    assert (len(s3.keys(place)), s3.uploads(place)) == (3, [])
    assert bbpipe("discard", f"{place}/{next_name}", env=s3.env, check=False).returncode == 1


@pytest.mark.parametrize("fault", ["list nothing", "403"])
def test_upload_is_aborted_where_uploads_cannot_be_listed(fault, s3, primary):
    place, parts = s3.place(), []

    def choose(method, path):
        parts.extend([path] * ("partNumber" in path))
        return fault if method == "GET" and "?uploads" in path else None

    with unreliable(s3, choose) as store, uploading(s3, primary, place, store.env) as running:
        wait_until(lambda: any("base.tar" in path and "partNumber=2" in path for path in parts), "a second part")
        running.send_signal(signal.SIGTERM)
        assert running.wait().returncode == 128 + signal.SIGTERM
    assert (s3.keys(place), s3.uploads(place)) == ([], [])


def test_bucket_with_object_lock_gets_md5(s3, primary):
    place = s3.place()
    with unreliable(s3, lambda method, path: "demand MD5" if method == "PUT" else None) as locked:
        bbpipe("backup", primary.dsn, place, env=locked.env)
    assert bbpipe("verify", place, "--json", env=s3.env).report["verified_files"] > 900


@pytest.mark.on_demand("large")
def test_listing_goes_past_its_first_page(s3, primary):
    place = s3.place()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: s3.put(place, f"a{number}", b"x"), range(1001)))
    bbpipe("backup", primary.dsn, f"{place}/z", env=s3.env)
    assert [row["location"] for row in bbpipe("list", place, "--json", env=s3.env).report] == [f"{place}/z"]


def test_existing_objects_are_never_overwritten(s3, primary):
    place = s3.place()
    s3.put(place, "base.tar", b"precious")
    assert "not empty" in bbpipe("backup", primary.dsn, place, env=s3.env, check=False).stderr
    assert (s3.keys(place), s3.get(place, "base.tar")) == (["base.tar"], b"precious")


def test_server_side_encryption_covers_every_object(s3, primary):
    place = s3.place()
    bbpipe("backup", primary.dsn, place, "--compress=lz4", "--set=s3.encryption=AES256", env=s3.env)
    prefix = place.removeprefix(f"s3://{BUCKET}/")
    heads = [s3.client.head_object(Bucket=BUCKET, Key=f"{prefix}/{name}") for name in s3.keys(place)]
    assert [head.get("ServerSideEncryption") for head in heads] == ["AES256"] * 3
    bbpipe("verify", place, env=s3.env)


def test_wrong_key_is_named_and_not_shown(s3, primary):
    env = s3.env | {"AWS_SECRET_ACCESS_KEY": f"{SECRET_KEY}-not"}
    result = bbpipe("backup", primary.dsn, s3.place(), "-v", "--json", env=env, check=False)
    assert (result.returncode, "AWS_SECRET_ACCESS_KEY" in result.stderr) == (1, True)
    assert SECRET_KEY not in result.stdout + result.stderr
