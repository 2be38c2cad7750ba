"""Working ahead takes only room that the server can spare, and gives it back."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from harness.archiving import archive_now, bbpipe_wal, now, pushing_to, recovered, stored_names, workers_in
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.images import MIB, loop_image, tmpfs
from harness.waiting import wait_until

pytestmark = pytest.mark.root
FILL_SEGMENTS = "SELECT pg_logical_emit_message(true, 'filler', repeat('x', 1 << 20)) FROM generate_series(1, {})"


def open_files(workdir, start):
    """How many files the worker has open whose paths start so."""
    [worker], paths = workers_in(workdir), []
    for link in Path(f"/proc/{worker}/fd").iterdir():
        with suppress(OSError):
            paths.append(os.readlink(link))
    return sum(path.startswith(str(start)) for path in paths)


def leave_free(volume, free_bytes):
    subprocess.run(["mount", "-o", f"remount,size={shutil.disk_usage(volume).used + free_bytes}", volume], check=True)


@pytest.fixture
def fetch_into(backlog, workdir):
    """Gives a function that fetches the next segment, for a data directory whose pg_wal is that folder."""
    names, home = iter(backlog.drain(workdir / "place")), workdir / "restored"
    shutil.copytree(backlog.path / "global", home / "global")

    def fetch_into(volume):
        with suppress(FileExistsError):
            (home / "pg_wal").symlink_to(volume)
        result = bbpipe_wal("fetch", workdir / "place", name := next(names), "pg_wal/RECOVERYXLOG", cwd=home)
        assert result.returncode == 0, result.stderr
        assert (volume / "RECOVERYXLOG").read_bytes() == backlog.file(name).read_bytes()
        (volume / "RECOVERYXLOG").unlink()

    return fetch_into


def test_recovery_ends_on_a_volume_with_room_for_little_more_than_its_own_wal(new_cluster, postgres, workdir):
    """The server needs a dozen segments. Reading the rest of the archive ahead would fill the volume."""
    place, copy_path = workdir / "place", workdir / "copy"
    server = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS)
    bbpipe("backup", server.dsn, place / "base")
    server.sql(FILL_SEGMENTS.format(8))
    server.sql("CREATE TABLE t AS SELECT 7 AS id")
    target = f"--target-time={now(server)}"
    server.sql("DROP TABLE t")
    server.sql(FILL_SEGMENTS.format(30))
    archive_now(server)
    with tmpfs() as volume:
        settings = [f"--set=wal.dir={volume}/wal", "--set=archive.parallel=32", "--set=target.action=promote"]
        bbpipe("restore", place, copy_path, target, "--no-archive", *settings)
        leave_free(volume, 20 * MIB)
        with recovered(postgres, copy_path) as copy:
            assert copy.value("SELECT id FROM t") == 7
            assert "No space" not in copy.log()


def test_room_is_given_back_as_the_volume_fills_and_memory_serves_instead(fetch_into, workdir):
    with tmpfs(2048 * MIB) as volume:
        fetch_into(volume)
        wait_until(lambda: shutil.disk_usage(volume).used == 4 * MIB, "the reading ahead")

        leave_free(volume, 200 * MIB)

        wait_until(lambda: shutil.disk_usage(volume).used == 0, "the room to be given back")
        fetch_into(volume)
        wait_until(lambda: open_files(workdir / "restored", "/memfd:") >= 4, "the reading ahead into memory")
        fetch_into(volume)
        assert shutil.disk_usage(volume).used == 0


def test_volume_with_a_users_quota_is_left_alone(fetch_into, workdir):
    """Its free space does not say how much the server may write."""
    with loop_image(size_bytes=2048 * MIB, options="usrquota") as image:
        fetch_into(image.path)
        wait_until(lambda: open_files(workdir / "restored", "/memfd:") == 4, "the reading ahead into memory")
        assert open_files(workdir / "restored", image.path) == 0


def test_backlog_is_drained_from_a_full_volume_and_holds_none_of_its_files(twins, workdir):
    with tmpfs() as volume:
        backlog = twins[0].copy_to(volume / "data")
        leave_free(volume, 0)
        names = backlog.names
        assert {backlog.push(workdir / "place", name).returncode for name in names} == {0}
        assert stored_names(workdir / "place") == names
        assert open_files(volume, volume) == 0
