"""A job with an identity takes no plain backup or WAL, unless it is told to."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest
from psycopg.sql import SQL

from harness.account import make_server_dir, scratch_dir
from harness.archiving import archive_now, failed_recovery, pushing_to, stored_path
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marks_after, recover, restore, ways_on
from harness.trees import listing
from harness.waiting import wait_until

LZ4 = "--compress=lz4"


@pytest.fixture(scope="module")
def turned(postgres, keys):
    """A place that was plain until its second backup had ended, on a promoted server. `twin` has all WAL in plain."""
    key = keys[0]
    with scratch_dir() as home, Cluster.create(postgres, home / "old", None, SMALL_SEGMENTS) as old:
        place, twin = make_server_dir(home / "place"), make_server_dir(home / "twin")
        old.sql("CREATE TABLE marks (number int)")

        def archiving(*options):
            commands = [pushing_to(twin)["archive_command"], pushing_to(place, *options)["archive_command"]]
            return {**pushing_to(place), "archive_command": " && ".join(commands)}

        old.configure(archiving("--allow-plain"))
        server = old.make_standby()
        server.promote()
        bbpipe("backup", server.dsn, place / "plain", LZ4)
        mark(server, 1)
        bbpipe("backup", server.dsn, place / "encrypted", LZ4, key.encrypt_to, "--allow-plain")
        command = archiving(key.encrypt_to)["archive_command"]
        server.sql(SQL("ALTER SYSTEM SET archive_command = {}").format(command))
        server.sql("SELECT pg_reload_conf()")
        wait_until(lambda: server.value("SHOW archive_command") == command, "the reload")
        mark(server, 2)
        archive_now(server)
        mark(server, 3)
        last = archive_now(server)
        yield SimpleNamespace(place=place, twin=twin, server=server, key=key, last=last)


@pytest.fixture
def place(turned, workdir):
    subprocess.run(["cp", "-a", turned.place, workdir / "place"], check=True)
    return workdir / "place"


def refused(*arguments, **how):
    result = bbpipe(*arguments, check=False, **how)
    assert result.returncode in (1, 3), result.stderr
    assert "is not encrypted" in result.stderr
    assert "--allow-plain" in result.stderr
    return result.stderr


def test_newest_backup_of_a_place_that_was_plain_needs_no_flag(turned, place, postgres, workdir):
    assert not stored_path(place, "00000002.history").read_bytes().startswith(b"age")
    assert recover(postgres, place, workdir, turned.key.identity) == ("encrypted", [1, 2, 3])
    bbpipe("verify", place, turned.key.identity)


@pytest.mark.slow
def test_planted_backup_is_refused_by_each_command(turned, place, postgres, workdir):
    identity, planted = turned.key.identity, place / "planted"
    bbpipe("backup", turned.server.dsn, workdir / "elsewhere/planted", LZ4)
    shutil.move(workdir / "elsewhere/planted", planted)
    restore(place / "encrypted", workdir, identity)
    before = listing(workdir / "copy")
    assert str(planted) in refused("restore", place, workdir / "copy", "--delta", "--no-archive", identity)
    assert listing(workdir / "copy") == before

    new, scratch = workdir / "new", make_server_dir(workdir / "scratch")
    refused("verify", place, identity, "--accept=unencrypted")
    refused("drill", place, scratch, identity, "--bindir", postgres.bin("postgres").parent)
    refused("copy", place, new, identity, turned.key.encrypt_to)
    refused("copy", planted, new, identity, turned.key.encrypt_to)
    refused("restore", "-", new, "--no-archive", identity, input=(planted / "base.tar.lz4").read_bytes())
    # An encrypted object beside it does not make it pass.
    shutil.copy(place / "encrypted/backup_manifest.age", planted)
    refused("restore", planted, new, "--no-archive", identity)
    (planted / "backup_manifest.age").unlink()
    assert not new.exists()

    [way_on] = ways_on(place, workdir, "unencrypted", identity)
    assert way_on[-1] == "--allow-plain"
    assert marks_after(postgres, workdir, way_on) == [1, 2, 3]


@pytest.mark.pg(17)
def test_plain_parent_of_an_encrypted_backup_is_refused(turned, place, workdir):
    key = turned.key
    bbpipe("backup", turned.server.dsn, place / "child", f"--incremental-from={place}/plain", key.encrypt_to)
    assert f"{place}/plain is" in refused("restore", place / "child", workdir / "copy", "--no-archive", key.identity)
    restore(place / "child", workdir, key.identity, "--allow-plain")


@pytest.mark.slow
def test_planted_wal_is_refused_before_the_copy_and_stops_a_recovery(turned, place, postgres, workdir):
    identity = turned.key.identity
    restore(place, workdir, identity)
    shutil.copyfile(stored_path(turned.twin, turned.last), stored_path(place, turned.last))
    assert f"{turned.last} is not encrypted" in failed_recovery(postgres, workdir / "copy")

    assert turned.last in refused("verify", place, identity)
    shutil.rmtree(place / "plain")
    refused("copy", place, workdir / "new", identity, turned.key.encrypt_to)
    assert not (workdir / "new").exists()
    take_it, stop_before = ways_on(place, workdir, "unencrypted", identity)
    assert marks_after(postgres, workdir, take_it) == [1, 2, 3]
    assert marks_after(postgres, workdir, stop_before) == [1, 2]
