"""WAL that survives a crash in the directory or on its volume is replayed or archived, and another history's never."""

import shutil

import pytest

from harness.account import as_server_account, make_server_dir
from harness.archiving import (
    archive_now,
    await_flush,
    bbpipe_wal,
    pushing_to,
    recovered,
    service,
    stored_names,
    stored_path,
    switch_wal,
)
from harness.command import Running, bbpipe
from harness.marks import mark, marking_server, marks_in, recover
from harness.trees import contents
from harness.waiting import wait_until

ARCHIVING = {"archive_mode": "on"}


@pytest.fixture
def place(workdir):
    return workdir / "place"


@pytest.fixture
def primary(place, new_cluster):
    """The place has its backup `a`, and mark 1 after that."""
    server = marking_server(new_cluster, place)
    bbpipe("backup", server.dsn, place / "a")
    mark(server, 1)
    archive_now(server)
    return server


def jam_archiver(server):
    server.sql("ALTER SYSTEM SET archive_command = ''")
    server.stop()
    server.start()


def crash(server):
    """Mark 2 is left in a segment that waits to be archived, and mark 3 in the one that was being written."""
    jam_archiver(server)
    mark(server, 2)
    switch_wal(server)
    mark(server, 3)
    server.stop("immediate")
    return server.datadir


def marks_of(postgres, directory):
    with recovered(postgres, directory) as server:
        return marks_in(server)


def to_end(place, directory, *options, **how):
    return bbpipe("restore", place, directory, *options, **how)


def test_last_segment_of_a_crashed_server_is_pushed_but_not_a_damaged_one(primary, place, postgres, workdir):
    mark(primary, 2)
    last = primary.datadir / "pg_wal" / primary.value("SELECT pg_walfile_name(pg_current_wal_lsn())")
    primary.sql("SELECT pg_logical_emit_message(true, 'x', repeat('x', 100)) FROM generate_series(1, 500)")
    assert bbpipe_wal("push", place, last).returncode == 3
    primary.stop("immediate")
    whole = last.read_bytes()
    last.write_bytes(whole[:20_000] + b"rot" + whole[20_003:])
    assert bbpipe_wal("push", place, last).returncode == 3
    last.write_bytes(whole)
    volume = shutil.move(primary.datadir / "pg_wal", workdir / "volume")
    result = bbpipe_wal("push", place, volume / last.name)
    assert result.returncode == 0, result.stderr
    assert recover(postgres, place, workdir) == ("a", [1, 2])


@pytest.mark.slow
def test_delta_that_replaces_a_crashed_primary_archives_its_wal(primary, place, postgres, workdir):
    directory, before = crash(primary), stored_names(place)
    to_end(place, directory, "--delta", "--replace", "--dry-run")
    assert stored_names(place) == before
    to_end(place, directory, "--delta", "--replace")
    assert recover(postgres, place, workdir) == ("a", [1, 2, 3])
    with recovered(postgres, directory, settings=ARCHIVING) as server:
        mark(server, 4)
        archive_now(server)
    assert recover(postgres, place, workdir) == ("a", [1, 2, 3, 4])


@pytest.mark.slow
def test_copy_replays_it_and_archives_nothing_even_after_a_kill_and_a_first_try(primary, place, postgres):
    directory, before = crash(primary), stored_names(place)
    with Running("restore", place, directory, "--delta", "--no-archive", "--set=source.max_rate=100kB/s") as running:
        wait_until(lambda: list(directory.glob("pg_wal/bbpipe-surviving-*/0*")), "the WAL to be moved")
        running.kill()
    bbpipe("restore", place, directory, "--delta", "--no-archive", "--target-name=after 2")
    assert marks_of(postgres, directory) == [1, 2]
    to_end(place, directory, "--delta", "--no-archive")
    assert marks_of(postgres, directory) == [1, 2, 3]
    assert stored_names(place) == before


@pytest.mark.parametrize("way", ["--wal-dir", "folder", "link"])
def test_wal_volume_outlives_the_data_volume(way, primary, place, postgres, workdir):
    directory = make_server_dir(workdir / "new")
    volume = directory / "pg_wal" if way == "folder" else workdir / "volume"
    options = ["--no-archive", *([f"--wal-dir={volume}"] if way == "--wal-dir" else [])]
    (crash(primary) / "pg_wal").rename(volume)
    if way == "link":
        (directory / "pg_wal").symlink_to(volume)
    [archive] = (place / "a").glob("base.tar*")
    whole = archive.read_bytes()
    archive.write_bytes(whole.replace(b"pg_catalog", b"pg_katalog", 1))
    assert to_end(place, directory, *options, check=False).returncode == 3
    archive.write_bytes(whole)
    to_end(place, directory, *options)
    assert marks_of(postgres, directory) == [1, 2, 3]


def test_wal_of_a_directory_that_is_still_there_is_left_alone(primary, place, workdir):
    before = contents(crash(primary))
    result = to_end(place, workdir / "new", "--replace", f"--wal-dir={primary.datadir}/pg_wal", check=False)
    assert result.returncode == 1
    assert "is the pg_wal of" in result.stderr
    assert contents(primary.datadir) == before


@pytest.mark.root
def test_server_archives_what_the_restore_may_not(primary, place, postgres, workdir):
    directory = crash(primary)
    [folder] = place.glob("bbpipe-wal/*/0*")
    folder.chmod(0o500)
    said = to_end(place, directory, "--delta", "--replace", wrapper=as_server_account()).stderr
    assert "left for the server" in said
    folder.chmod(0o700)
    with recovered(postgres, directory, settings=ARCHIVING) as server:
        archive_now(server)
    assert recover(postgres, place, workdir) == ("a", [1, 2, 3])


@pytest.mark.slow
def test_failed_primarys_wal_past_the_fork_is_only_kept(primary, place, postgres):
    heir = primary.make_standby()
    archive_now(primary)
    mark(primary, 0)
    heir.wait_for_catchup(primary)
    heir.stop()
    directory = crash(primary)
    heir.start().promote()
    mark(heir, 4)
    archive_now(heir)
    heir.stop()
    old = [name for name in stored_names(place) if name.startswith("00000001")]
    bbpipe("restore", place / "a", directory, "--delta", "--replace")
    to_end(place, directory, "--delta", "--replace")
    assert [name for name in stored_names(place) if name.startswith("00000001")] == old
    assert list(directory.glob("pg_wal/bbpipe-*/0*"))
    assert marks_of(postgres, directory) == [0, 1, 4]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wrote on", "stood still"])
def test_wal_of_a_copy_on_the_same_timeline_is_never_taken(source, primary, place, new_cluster, postgres, workdir):
    bbpipe("backup", primary.dsn, place / "b")
    wait_until(lambda: not list(primary.datadir.glob("pg_wal/archive_status/*.ready")), "the backup's WAL")
    if source == "wrote on":
        mark(primary, 2)
        archive_now(primary)
    primary.stop("immediate")
    bbpipe("restore", place / "b", workdir / "test", "--no-archive")
    copy = new_cluster.adopt(workdir / "test")
    for number in (7, 8, 9):
        switch_wal(copy)
        mark(copy, number)
    copy.stop("immediate")
    before = stored_names(place)
    result = to_end(place, copy.datadir, "--delta", "--replace", check=False)
    if source == "wrote on":
        assert "another history" in result.stderr
    else:
        assert result.returncode == 1
        to_end(place, copy.datadir, "--delta", "--replace", "--accept=unproved-wal")
    assert stored_names(place) == before
    assert marks_of(postgres, copy.datadir) == ([1, 2] if source == "wrote on" else [1])


def test_promoted_server_that_never_archived_is_taken_once_the_user_has_pushed_its_wal(primary, place, postgres):
    heir = primary.make_standby(settings={"archive_mode": "off"})
    archive_now(primary)
    heir.wait_for_catchup(primary)
    primary.stop("immediate")
    heir.promote()
    mark(heir, 2)
    heir.stop("immediate")
    result = to_end(place, heir.datadir, "--delta", "--replace", check=False)
    assert result.returncode == 1
    assert f"bbpipe-wal push {place} {heir.datadir}/pg_wal" in result.stderr
    assert "--accept unproved-wal" in result.stderr.replace("=", " ")
    assert bbpipe_wal("push", place, heir.datadir / "pg_wal").returncode == 0
    to_end(place, heir.datadir, "--delta", "--replace")
    assert marks_of(postgres, heir.datadir) == [1, 2]


def test_place_without_an_archive_does_not_drop_a_crashed_primarys_commits(place, new_cluster, postgres):
    server = marking_server(new_cluster, place, archive_mode="off", wal_keep_size="64MB")
    bbpipe("backup", server.dsn, place / "a")
    mark(server, 1)
    server.stop("immediate")
    result = bbpipe("restore", place, server.datadir, "--delta", check=False)
    assert result.returncode == 1
    assert "unarchived-wal" in result.stderr
    assert bbpipe_wal("push", place, server.datadir / "pg_wal").returncode == 0
    to_end(place, server.datadir, "--delta")
    assert marks_of(postgres, server.datadir) == [1]


def test_primary_that_the_service_lagged_behind_comes_back_whole(place, new_cluster, postgres):
    server = marking_server(new_cluster, place, archive_mode="off")
    with service(server.dsn, place):
        bbpipe("backup", server.dsn, place / "a")
        mark(server, 1)
        await_flush(server)
    mark(server, 2)
    switch_wal(server)
    mark(server, 3)
    server.stop("immediate")
    to_end(place, server.datadir, "--delta")
    assert marks_of(postgres, server.datadir) == [1, 2, 3]


def test_heir_that_died_in_its_first_segment_comes_back_whole(primary, place, postgres):
    heir = primary.make_standby()
    archive_now(primary)
    heir.wait_for_catchup(primary)
    primary.stop("immediate")
    heir.promote()
    wait_until(lambda: "00000002.history" in stored_names(place), "the history")
    wait_until(lambda: not list(heir.datadir.glob("pg_wal/archive_status/*.ready")), "its archiver")
    mark(heir, 2)
    heir.stop("immediate")
    to_end(place, heir.datadir, "--delta", "--no-archive")
    assert marks_of(postgres, heir.datadir) == [1, 2]


def test_encrypted_archive_gets_it_only_encrypted(place, key, new_cluster, postgres):
    server = marking_server(new_cluster, place, **pushing_to(place, key.encrypt_to))
    bbpipe("backup", server.dsn, place / "a", key.encrypt_to)
    mark(server, 1)
    archive_now(server)
    directory = crash(server)
    to_end(place, directory, "--delta", "--replace", key.identity)
    assert all(stored_path(place, name).read_bytes().startswith(b"age-") for name in stored_names(place))
    with recovered(postgres, directory, settings=ARCHIVING) as heir:
        assert marks_in(heir) == [1, 2, 3]
        archive_now(heir)
    bbpipe("verify", place, key.identity)


def test_delta_in_place_passes_a_tablespace_that_was_made_after_the_backup(primary, place, postgres, workdir):
    primary.add_tablespace("space", workdir / "space")
    primary.sql("ALTER TABLE marks SET TABLESPACE space")
    point = mark(primary, 2)
    mark(primary, 3)
    primary.stop("immediate")
    bbpipe("restore", place, primary.datadir, "--delta", "--replace", f"--target-time={point.time}")
    assert marks_of(postgres, primary.datadir) == [1, 2]


def test_damage_in_the_last_segment_is_not_taken_for_its_end(primary, place, postgres):
    mark(primary, 2)
    last = primary.datadir / "pg_wal" / primary.value("SELECT pg_walfile_name(pg_current_wal_lsn())")
    primary.sql("SELECT pg_logical_emit_message(true, 'x', repeat('x', 100)) FROM generate_series(1, 500)")
    mark(primary, 3)
    primary.stop("immediate")
    with last.open("r+b") as file:
        file.seek(30_000)
        file.write(b"rot" * 9)
    assert to_end(place, primary.datadir, "--delta", "--replace", check=False).returncode == 3
    to_end(place, primary.datadir, "--delta", "--replace", "--accept=wal-damaged")
    assert marks_of(postgres, primary.datadir) == [1, 2]


def test_old_timeline_that_the_directory_itself_has_left_raises_no_doubt(primary, place, postgres):
    heir = primary.make_standby(settings={"wal_keep_size": "64MB"})
    last = archive_now(primary)
    mark(primary, 2)
    heir.wait_for_catchup(primary)
    primary.stop("immediate")
    heir.promote()
    archive_now(heir)
    bbpipe("backup", heir.dsn, place / "b")
    mark(heir, 3)
    heir.stop("immediate")
    for name in stored_names(place):
        if last <= name < "00000002":
            stored_path(place, name).unlink()
    for partial in heir.datadir.glob("pg_wal/*.partial"):
        partial.rename(partial.with_suffix(""))
    to_end(place, heir.datadir, "--delta", "--replace")
    assert marks_of(postgres, heir.datadir) == [1, 2, 3]
