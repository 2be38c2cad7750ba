"""A place whose volume is away is neither empty nor new."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.stores.folder import Folder
from harness.account import make_server_dir
from harness.archiving import (
    STOP_RECOVERY,
    archive_now,
    await_flush,
    bbpipe_wal,
    service,
    stored_names,
    switch_wal,
)
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.lives import QUIET, fill
from harness.marks import mark, marking_server, recover, refusal
from harness.waiting import wait_until


class Disk:
    """A bind mount, which has the device number of the bare mount point."""

    def __init__(self, workdir):
        self.behind, self.point = make_server_dir(workdir / "disk"), make_server_dir(workdir / "mnt")
        self.place = self.point / "db1"

    def mount(self):
        subprocess.run(["mount", "--bind", self.behind, self.point], check=True)

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.point], check=True)

    @contextmanager
    def away(self):
        self.unmount()
        try:
            yield
            assert list(self.point.iterdir()) == []
        finally:
            self.mount()


@pytest.fixture
def disk(workdir):
    disk = Disk(workdir)
    disk.mount()
    yield disk
    disk.unmount()


USES = {
    "items": lambda store: store.items(),
    "folders": lambda store: store.folders(),
    "linked folders": lambda store: store.linked_folders(),
    "get": lambda store: store.get("a"),
    "read": lambda store: store.read(Piece(b"a", 0, 1)),
    "put": lambda store: store.put("b", b"b"),
    "put if absent": lambda store: store.put_if_absent("c", b"c"),
    "remove": lambda store: store.remove(["b"]),
    "exists": lambda store: store.exists(),
    "make": lambda store: store.child("new").make(),
}


def assert_no_answer(store, cause):
    for name, use in USES.items():
        with pytest.raises(RunError, match=cause) as caught:
            use(store)
        assert not isinstance(caught.value, AbsentError), name


@pytest.mark.root
@pytest.mark.parametrize("below", ["", "db1"])
def test_folder_gives_no_answer_while_its_volume_is_away(below, disk):
    (store := Folder(str(disk.point / below))).make()
    store.put("a", b"a")
    store.remember_volume()
    with disk.away():
        assert_no_answer(store, "not mounted")
        assert_no_answer(Folder(store.location), "not mounted")
    for use in USES.values():
        use(store)


def test_folder_gives_no_answer_through_a_broken_link(workdir):
    (workdir / "link").symlink_to(workdir / "away/db1")
    assert_no_answer(Folder(str(workdir / "link/inner")), "is a link to")


@pytest.mark.root
def test_volume_in_fstab_is_missed_at_the_first_use(backlog, workdir):
    point = make_server_dir(workdir / "a disk")
    (workdir / "fstab").write_text(f"# none\nLABEL=x {workdir}/a\\040disk/ ext4 nofail 0 2\n/swap none swap sw 0 0\n")
    script = f'[ -e /etc/fstab ] && mount --bind {workdir}/fstab /etc/fstab && exec "$@"'
    result = backlog.push(point / "db1", backlog.names[0], wrapper=["unshare", "-m", "sh", "-c", script, "-"])
    assert (result.returncode, "/etc/fstab" in result.stderr, list(point.iterdir())) == (1, True, []), result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("store", ["folder", "s3"])
def test_server_that_has_archived_to_a_place_never_starts_it_anew(store, backlog, workdir, request):
    s3 = request.getfixturevalue("s3") if store == "s3" else None
    place, env = (s3.place(), s3.env) if s3 else (workdir / "place", {})
    first, second, third, *_ = backlog.hold_back()
    assert backlog.push(place, first, env=env).returncode == 0
    s3.delete(place, "bbpipe-place.json") if s3 else (place / "bbpipe-place.json").unlink()
    assert backlog.push(place, second, "--set=archive.parallel=2", env=env).returncode == 0

    for key in s3.keys(place) if s3 else ():
        s3.delete(place, key)
    shutil.rmtree(place, ignore_errors=True)
    result = backlog.push(place, third, env=env)
    assert (result.returncode, bool(s3.keys(place)) if s3 else place.exists()) == (1, False)

    [memo] = backlog.file("archive_status").glob("*.place")
    assert f"remove {memo}" in result.stderr
    memo.unlink()
    assert backlog.push(place, third, env=env).returncode == 0


@pytest.mark.root
def test_archive_on_a_volume_of_its_own_is_missed_too(backlog, workdir):
    disk, (first, second, *_) = Disk(workdir), backlog.hold_back()
    disk.point = make_server_dir(workdir / "place/bbpipe-wal")
    disk.mount()
    try:
        assert backlog.push(workdir / "place", first).returncode == 0
        with disk.away():
            assert "not mounted" in backlog.push(workdir / "place", second).stderr
            assert "not mounted" in bbpipe("list", workdir / "place", check=False).stderr
        assert backlog.push(workdir / "place", second).returncode == 0
    finally:
        disk.unmount()


def test_older_archive_in_the_bare_mount_point_is_not_taken_for_the_place(backlog, twins, workdir):
    place, names, earlier = workdir / "place", backlog.hold_back(), twins[0].copy_to(workdir / "earlier")
    earlier.hold_back()
    assert earlier.push(workdir / "bare", names[0]).returncode == 0
    assert backlog.push(place, names[1]).returncode == 0
    place.rename(workdir / "away")
    (workdir / "bare").rename(place)
    assert backlog.push(place, names[2]).returncode == 1
    assert stored_names(place) == names[:1]


@pytest.mark.slow
@pytest.mark.root
def test_nothing_is_done_in_a_bare_mount_point_and_the_archiver_catches_up(disk, postgres, new_cluster, workdir):
    source = marking_server(new_cluster, disk.place)
    archive_now(source)
    bbpipe("backup", source.dsn, disk.place / "{time}")
    mark(source, 1)
    last = archive_now(source)
    with disk.away():
        for _ in range(2):
            source.sql("SELECT pg_stat_reset_shared('archiver')")
            switch_wal(source)
            wait_until(lambda: source.value("SELECT failed_count FROM pg_stat_archiver"), "a push to fail")
            source.stop("immediate")
            source.start()
        for command in (["backup", source.dsn, disk.place / "{time}"], ["expire", disk.place, "--keep=1"]):
            result = bbpipe(*command, check=False)
            assert (result.returncode, "not mounted" in result.stderr) == (1, True), result.stderr
        assert bbpipe_wal("fetch", disk.place, last, workdir / "out", cwd=source.datadir).returncode == STOP_RECOVERY
    mark(source, 2)
    archive_now(source)
    assert recover(postgres, disk.place, workdir)[1] == [1, 2]


@pytest.mark.root
def test_service_waits_for_its_volume_during_a_run_and_at_its_start(disk, new_cluster):
    source = new_cluster(settings=QUIET, initdb_args=SMALL_SEGMENTS)
    with service(source.dsn, disk.place) as running:
        await_flush(source)
        with disk.away():
            fill(source, "a", 10_000)
            wait_until(lambda: "not mounted" in running.stderr, "the service to notice")
        await_flush(source)
    disk.unmount()
    with Running("archive", source.dsn, disk.place, "--slot=archive", "--set=archive.partial_seconds=0.1") as running:
        try:
            fill(source, "b", 10_000)
            wait_until(lambda: "trying again" in running.stderr, "the service to notice")
            assert list(disk.point.iterdir()) == []
        finally:
            disk.mount()
        await_flush(source)
    [archive] = bbpipe("list", disk.place, "--wal", "--json").report
    assert archive["gaps"] == []


@pytest.mark.root
def test_backup_fails_if_its_volume_goes_meanwhile(disk, primary):
    with Running("backup", primary.dsn, disk.place / "{time}", "--set=source.max_rate=8MiB") as running:
        wait_until(lambda: list(disk.place.glob("*/base.tar*")), "the backup to begin")
        with disk.away():
            assert running.wait().returncode == 1


def test_archive_behind_a_broken_link_is_not_the_end_of_the_wal(new_cluster, workdir):
    place = workdir / "place"
    source = marking_server(new_cluster, place)
    archive_now(source)
    bbpipe("backup", source.dsn, place / "a")
    source.stop()
    (place / "bbpipe-wal").rename(workdir / "wal")
    (place / "bbpipe-wal").symlink_to(workdir / "away")
    assert "is a link to" in refusal(place, workdir)
