"""A run holds what it needs against `expire`, from any host, and a dead run's hold lapses."""

import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.repository.hold import ALL_WAL, Hold, live_holds, stored_holds
from bbpipe.repository.holding import Holding
from bbpipe.repository.renewal import Holds
from bbpipe.repository.stores.folder import Folder
from harness.account import as_server_account, give_to_server, scratch_dir
from harness.archiving import archive_now, pushing_to, recovered
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import Running, bbpipe
from harness.hosts import ON_OTHER_HOST
from harness.marks import mark, marks_in, restore
from harness.unreliable import unreliable
from harness.waiting import wait_until

SLOWLY = "--max-rate=16M"
HOLDS = st.builds(
    Hold,
    holder=st.text(),
    system_id=st.none() | st.integers(0, 2**64 - 1),
    backups=st.none() | st.frozensets(st.text()),
    wal_start=st.none() | st.builds(WalPoint, st.integers(1, 2**32 - 1), st.integers(0, 2**64 - 1)),
    series=st.none() | st.text(),
)


@settings(max_examples=50)
@given(HOLDS, st.integers(1, 10**9 - 1), st.integers(1, 3))
def test_hold_reads_back_as_it_was_last_written(hold, lease_seconds, writes):
    with tempfile.TemporaryDirectory() as path:
        holding = Holding(place := Folder(path), hold, lease_seconds)
        for _ in range(writes):
            holding.write()
        [stored] = stored_holds(place)
        assert (stored.hold, stored.lease_seconds, len(stored.names)) == (hold, lease_seconds, 1)
        holding.release()
        assert os.listdir(path) == []


@settings(max_examples=50)
@given(st.binary() | st.just(b'{"version": 2, "holder": "a later release"}'))
def test_hold_that_cannot_be_read_holds_everything(content):
    with tempfile.TemporaryDirectory() as path:
        Holding(place := Folder(path), Hold(holder="a run")).write()
        [file] = Path(path).glob("*/*.hold")
        file.write_bytes(content)
        [hold] = live_holds(place)
        assert (hold.backups, hold.wal_start, hold.system_id) == (None, ALL_WAL, None)


def test_run_renews_its_hold_until_it_lets_go(monkeypatch, workdir):
    monkeypatch.setattr("bbpipe.repository.renewal.RENEWAL_SECONDS", 0.01)
    holds, place = Holds(), Folder(str(workdir))
    holds.take(Holding(place, Hold(holder="a run")))
    [first] = workdir.glob("*/*.hold")
    holds.start_renewing()
    wait_until(lambda: not first.exists(), "a renewal")
    holds.stop_renewing()
    assert [each.holder for each in live_holds(place)] == ["a run"]
    holds.release()
    wait_until(lambda: not list(workdir.iterdir()), "the hold to go")


@pytest.fixture(scope="module")
def past(postgres):
    """A running server, and its place with two full backups. The older one needs the archive, and so does mark 1."""
    with scratch_dir() as home:
        place = home / "place"
        with Cluster.create(postgres, home / "data", pushing_to(place), SMALL_SEGMENTS) as source:
            source.sql("CREATE TABLE marks (number int)")
            archive_now(source)
            mark(source, 0)
            bbpipe("backup", source.dsn, place / "old", "--compress=lz4", "--set=wal.method=none")
            mark(source, 1)
            archive_now(source)
            bbpipe("backup", source.dsn, place / "new", "--compress=lz4")
            archive_now(source)
            yield SimpleNamespace(source=source, place=shutil.copytree(place, home / "snapshot"))


class Site:
    """A copy of that place, in a folder or in S3."""

    def __init__(self, location, s3):
        self.location, self.s3, self.env = location, s3, s3.env if s3 else {}

    def holds(self):
        if self.s3:
            return [key for key in self.s3.keys(self.location) if key.endswith(".hold")]
        return [str(each.relative_to(self.location)) for each in self.location.glob("bbpipe-holds/*.hold")]

    def expire(self):
        """The names of the backups that were removed."""
        report = bbpipe("expire", self.location, "--keep=1", "--json", env=self.env).report
        return [each.rpartition("/")[2] for each in report["removed"]]

    def end_lease(self, name):
        """As if the lease had gone by."""
        if self.s3:
            self.s3.put(self.location, name.replace(".600.", ".0."), self.s3.get(self.location, name))
            self.s3.delete(self.location, name)
        else:
            os.utime(self.location / name, (0, 0))

    @contextmanager
    def paused(self, *arguments, **how):
        """A run that stands still during the block, once it has its hold. After that, it must succeed."""
        with Running(*arguments, SLOWLY, env=self.env, **how) as running:
            wait_until(lambda: self.holds() or running.process.poll() is not None, "the hold")
            os.killpg(running.pid, signal.SIGSTOP)
            yield running
            if running.process.poll() is None:
                os.killpg(running.pid, signal.SIGCONT)
                assert running.wait().returncode == 0, running.stderr


@pytest.fixture(params=["folder", "s3"])
def site(request, past, workdir):
    if request.param == "folder":
        give_to_server(shutil.copytree(past.place, workdir / "place"))
        return Site(workdir / "place", None)
    s3 = request.getfixturevalue("s3")
    place = s3.place()
    for path in past.place.rglob("*"):
        if path.is_file():
            s3.put(place, str(path.relative_to(past.place)), path.read_bytes())
    return Site(place, s3)


def test_restore_holds_its_backup_and_then_its_wal_until_it_has_recovered(site, postgres, workdir):
    with site.paused("restore", site.location, workdir / "copy", "--no-archive", "--target-name=after 1"):
        assert site.expire() == []
    assert site.expire() == ["old"]
    with recovered(postgres, workdir / "copy", site.env) as server:
        assert marks_in(server) == [0, 1]
    report = bbpipe("expire", site.location, "--keep=1", "--json", env=site.env).report
    assert report["wal"][0]["removed_segments"] > 0
    assert site.holds() == []


@pytest.mark.sampled
@pytest.mark.parametrize("command", ["verify", "copy"])
def test_command_that_reads_a_whole_place_holds_all_of_it(command, site, workdir):
    with site.paused(command, site.location, *([workdir / "second"] if command == "copy" else [])):
        assert site.expire() == []
    assert site.holds() == []
    assert site.expire() == ["old"]


@pytest.mark.pg(17)
def test_plain_incremental_holds_an_older_parent(site, past, postgres, workdir):
    parent = f"{site.location}/old"
    with site.paused(
        "clone", past.source.dsn, workdir / "more", "--no-archive", f"--set=source.incremental_from={parent}"
    ):
        assert site.expire() == []
    assert site.holds() == []
    bbpipe("restore", parent, workdir / "more", workdir / "copy", "--no-archive", env=site.env)
    with recovered(postgres, workdir / "copy", site.env) as server:
        assert marks_in(server) == [0, 1]


@pytest.mark.root
def test_hold_of_a_run_that_died_on_another_host_lapses_with_its_lease(site):
    with site.paused("verify", f"{site.location}/old", wrapper=ON_OTHER_HOST) as running:
        running.kill()
    assert site.expire() == []
    for name in site.holds():
        site.end_lease(name)
    wait_until(lambda: site.expire() == ["old"], "the store's clock to move on", 20)
    assert site.holds() == []


def test_hold_of_a_run_that_died_on_this_host_lapses_at_once(site):
    with site.paused("verify", f"{site.location}/old") as running:
        running.kill()
    assert site.holds()
    assert site.expire() == ["old"]
    assert site.holds() == []


def test_place_that_may_not_be_written_to_still_restores(site, postgres, workdir):
    def prove(env, **how):
        result = restore(site.location, workdir, "--target-name=after 1", env=env, **how)
        assert "cannot tell `bbpipe expire`" in result.stderr
        with recovered(postgres, workdir / "copy", env) as server:
            assert marks_in(server) == [0, 1]

    if site.s3:
        with unreliable(site.s3, lambda method, path: None if method in ("GET", "HEAD") else "403") as store:
            prove(store.env)
    else:
        site.location.chmod(0o500)
        prove({}, wrapper=as_server_account())
        site.location.chmod(0o700)
    assert site.holds() == []
