"""An encrypted WAL archive: what a host without the identity can do, and what stops a recovery."""

import shutil
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from harness.account import give_to_server, remove_tree, scratch_dir
from harness.archiving import (
    STOP_RECOVERY,
    archive_now,
    await_flush,
    bbpipe_wal,
    failed_recovery,
    pushing_to,
    recovered,
    service,
    stored_names,
    stored_path,
    switch_wal,
)
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marks_in, recover, refusal, restore
from harness.unreliable import unreliable

NO_IDENTITY = 4
SEGMENT_BYTES = 1 << 20


def fetch(backlog, place, name, *options):
    return bbpipe_wal("fetch", place, name, "pg_wal/RECOVERYXLOG", *options, cwd=backlog.path)


def test_second_push_is_recognised_and_other_wal_refused_without_an_identity(backlog, twins, keys, workdir):
    place = workdir / "place"
    names = backlog.drain(place, keys[0].encrypt_to)
    before = stored_path(place, names[-1]).read_bytes()
    assert backlog.push(place, names[-1], keys[1].encrypt_to).returncode == 0
    assert stored_path(place, names[-1]).read_bytes() == before
    other = twins[1].copy_to(workdir / "other")
    other.hold_back()
    assert other.push(place, names[-2], keys[0].encrypt_to).returncode == 3
    stored_path(place, names[-1]).write_bytes(before[:-20] + bytes(20))
    assert "is damaged" in backlog.push(place, names[-1], keys[0].encrypt_to, "--set=archive.parallel=2").stderr


def test_plain_wal_is_refused_after_encrypted_wal_where_no_recipient_is_known(backlog, twins, key, workdir):
    place, names, other = workdir / "place", backlog.hold_back(), twins[0].copy_to(workdir / "other")
    assert backlog.push(place, names[0], key.encrypt_to).returncode == 0
    other.hold_back()
    result = other.push(place, names[1])
    assert (result.returncode, "--allow-plain" in result.stderr, stored_names(place)) == (2, True, names[:1])
    assert other.push(place, names[1], "--allow-plain").returncode == 0


def test_archiver_that_loses_its_recipients_goes_on_with_them(backlog, key, workdir):
    place, names = workdir / "place", backlog.hold_back()
    assert backlog.push(place, names[0], key.encrypt_to).returncode == 0
    assert "age1" not in (place / "bbpipe-place.json").read_text()
    assert "as it was before" in backlog.push(place, names[1]).stderr
    assert fetch(backlog, place, names[1]).returncode == STOP_RECOVERY
    assert fetch(backlog, place, names[1], key.identity).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("store", "way"), [("folder", "push"), ("s3", "push"), ("folder", "service")])
def test_keyless_archiver_follows_the_backups_keys(store, way, postgres, new_cluster, keys, workdir, request):
    s3 = request.getfixturevalue("s3") if store == "s3" else None
    place, env = (s3.place(), s3.env) if s3 else (workdir / "place", {})
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.configure(pushing_to(place) if way == "push" else {})
    source.start(environment=env).sql("CREATE TABLE marks (number int)")
    archived = archive_now if way == "push" else await_flush
    with service(source.dsn, place) if way == "service" else nullcontext():
        # One of them has archived nothing by the first backup.
        if s3 or way == "service":
            archived(source)
        for number, key in enumerate(keys[:2]):
            bbpipe("backup", source.dsn, f"{place}/{{time}}-{number}", key.encrypt_to, env=env)
            mark(source, number)
            archived(source)
    assert source.value("SELECT failed_count FROM pg_stat_archiver") == 0, source.log()
    restore(place, workdir, keys[1].identity, env=env)
    with recovered(postgres, workdir / "copy", env) as server:
        assert marks_in(server) == [0, 1]
    last = switch_wal(source) if way == "service" else archive_now(source)
    result = bbpipe_wal("fetch", place, last, workdir / "out", keys[0].identity, cwd=source.datadir, env=env)
    assert "no identity in" in result.stderr


def opens(key, place, name):
    return subprocess.run(["age", "-d", "-i", key.path, stored_path(place, name)], capture_output=True).returncode == 0


def test_only_a_regular_backup_changes_the_wals_key_once_one_has_set_it(new_cluster, keys, workdir):
    place, (first, regular, visitor) = workdir / "place", keys
    source = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS)
    for path, key, options, owner in (
        ("by hand", first, [], first),
        ("{time}", regular, ["--allow-plain"], regular),
        ("for a visitor", visitor, [], regular),
    ):
        bbpipe("backup", source.dsn, place / path, key.encrypt_to, *options)
        name = archive_now(source)
        assert [each for each in keys if opens(each, place, name)] == [owner]
    assert bbpipe("backup", f"{source.dsn} user=nobody", place / "{time}", visitor.encrypt_to, check=False).returncode
    assert opens(regular, place, archive_now(source))

    remove_tree(place)
    [memo] = source.datadir.glob("pg_wal/archive_status/*.place")
    memo.unlink()
    source.stop("immediate")
    name = archive_now(source.start())
    assert opens(regular, place, name)


@pytest.mark.parametrize(("is_shared", "first"), [(True, 0), (True, 1), (False, 1)], ids=["taken", "new", "secret"])
def test_first_archiver_to_encrypt_takes_the_second_along(is_shared, first, backlog, twins, key, workdir):
    place, names, second = workdir / "place", backlog.hold_back(), twins[0].copy_to(workdir / "second")
    second.hold_back()
    setting = f"--set=encryption.share_recipients={str(is_shared).lower()}"
    assert second.push(place, names[0]).returncode == 0
    assert backlog.push(place, names[first], key.encrypt_to, setting).returncode == 0
    assert second.push(place, names[2], "--set=archive.parallel=2").returncode == (0 if is_shared else 2)
    assert opens(key, place, names[2]) == is_shared
    assert ("age1" in (place / "bbpipe-place.json").read_text()) == is_shared


def test_archiver_mends_a_damaged_marker_and_leaves_one_alone_that_it_cannot_read(backlog, key, s3):
    place, names, marker = s3.place(), backlog.hold_back(), "bbpipe-place.json"
    assert backlog.push(place, names[0], key.encrypt_to, env=s3.env).returncode == 0
    before = s3.get(place, marker)
    with unreliable(s3, lambda method, path: "archived" if method == "GET" and marker in path else None) as relay:
        assert backlog.push(place, names[1], env=relay.env).returncode == 0
    assert s3.get(place, marker) == before
    s3.put(place, marker, b"rubbish")
    assert backlog.push(place, names[2], env=s3.env).returncode == 0
    assert key.recipient.encode() in s3.get(place, marker)


def test_recipient_stays_out_of_a_store_where_no_archiver_needs_it(new_cluster, key, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    bbpipe("backup", source.dsn, workdir / "place/{time}-a", key.encrypt_to)
    source.configure(pushing_to(workdir / "place", key.encrypt_to))
    give_to_server(workdir / "place")
    archive_now(source.start())
    bbpipe("backup", source.dsn, workdir / "place/{time}-b", key.encrypt_to)
    assert "age1" not in (workdir / "place/bbpipe-place.json").read_text()


def test_fetch_stops_at_a_wrong_identity_and_at_any_change(backlog, keys, workdir):
    place = workdir / "place"
    first, second, *_ = backlog.drain(place, keys[0].encrypt_to)
    assert fetch(backlog, place, first, keys[1].identity, keys[0].identity).returncode == 0
    assert backlog.file("RECOVERYXLOG").read_bytes() == backlog.file(first).read_bytes()
    backlog.file("RECOVERYXLOG").unlink()
    for options in ([], [keys[1].identity], [f"--identity={workdir}/absent"]):
        result = fetch(backlog, place, first, *options)
        assert (result.returncode, "identity" in result.stderr) == (STOP_RECOVERY, True), result.stderr
    data = (path := stored_path(place, first)).read_bytes()
    for changed in (data[:-1], data[:-99] + bytes(99), data[:400], stored_path(place, second).read_bytes()):
        path.write_bytes(changed)
        result = fetch(backlog, place, first, keys[0].identity)
        assert (result.returncode, f"{first} is damaged" in result.stderr) == (STOP_RECOVERY, True), result.stderr
    assert not backlog.file("RECOVERYXLOG").exists()


def cross_with_restore_point(cluster, name):
    """Makes a restore point whose record starts in one segment and ends in the next."""

    def room():
        return -int(cluster.value("SELECT pg_current_wal_insert_lsn() - '0/0'")) % SEGMENT_BYTES

    while room() > 400 or room() < 32:
        cluster.sql("SELECT pg_logical_emit_message(false, '', repeat('x', %s))", [max(0, room() * 9 // 10 - 200)])
    while room() > 96:
        cluster.sql("SELECT pg_logical_emit_message(false, '', '')")
    end = int(cluster.value("SELECT pg_create_restore_point(%s) - '0/0'", [name]))
    assert 40 < end % SEGMENT_BYTES < 140


@pytest.fixture(scope="module")
def past(postgres, keys):
    """A backup and marks 0 and 1 under the first key, and then marks 2 and 3 under the second."""
    with scratch_dir() as home:
        place, marks = home / "place", {}
        settings = pushing_to(place, keys[0].encrypt_to)
        with Cluster.create(postgres, home / "data", settings, SMALL_SEGMENTS) as source:
            source.sql("CREATE TABLE marks (number int)")
            archive_now(source)
            bbpipe("backup", source.dsn, place / "a", "--compress=lz4", "--set=wal.method=none", keys[0].encrypt_to)
            for number in range(4):
                marks[number] = mark(source, number)
                if number == 0:
                    cross_with_restore_point(source, "crossing")
                archive_now(source)
                if number == 1:
                    source.configure(pushing_to(place, keys[1].encrypt_to))
                    source.start()
            source.stop()
        yield SimpleNamespace(place=place, marks=marks)


def test_recovery_needs_every_identity_on_its_way_and_no_other(past, postgres, keys, workdir):
    old, new = keys[0].identity, keys[1].identity
    assert recover(postgres, past.place, workdir, "--target-latest", old, new) == ("a", [0, 1, 2, 3])
    assert recover(postgres, past.place, workdir, f"--target-xid={past.marks[1].xid}", old) == ("a", [0, 1])
    for options in (["--target-latest", old], [f"--target-time={past.marks[2].time}", old], ["--target-latest", new]):
        assert "no identity in" in refusal(past.place, workdir, *options, code=NO_IDENTITY)
    codes = [bbpipe("verify", past.place, *each, check=False).returncode for each in ([old, new], [old], [])]
    assert codes == [0, NO_IDENTITY, NO_IDENTITY]


def test_backup_without_wal_is_not_stopped_by_later_wal_under_another_key(past, postgres, keys, workdir):
    assert "recovery_prefetch off" in restore(past.place, workdir, keys[0].identity, "--no-wal-archive").stderr
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == []


def test_restore_point_that_crosses_segments_is_found_and_not_readable(past, postgres, keys, workdir):
    identities = [keys[0].identity, keys[1].identity]
    assert recover(postgres, past.place, workdir, "--target-name=crossing", *identities) == ("a", [0])
    assert "crossing" in bbpipe("list", past.place, *identities).stdout
    assert "crossing" not in (said := bbpipe("list", past.place).stdout) and "after 0" not in said


def test_identity_that_goes_away_stops_the_recovery_until_it_is_back(past, postgres, keys, workdir):
    give_to_server(path := shutil.copy(keys[1].path, workdir / "identity"))
    restore(past.place, workdir, "--target-latest", keys[0].identity, f"--identity={path}")
    shutil.copyfile(keys[2].path, path)
    assert "no identity in" in failed_recovery(postgres, workdir / "copy")
    shutil.copyfile(keys[1].path, path)
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [0, 1, 2, 3]


@pytest.mark.slow
def test_service_encrypts_and_a_history_file_outlives_its_key(postgres, new_cluster, keys, workdir):
    place, first = workdir / "place", new_cluster(initdb_args=SMALL_SEGMENTS)
    first.sql("CREATE TABLE marks (number int)")
    source = first.make_standby()
    source.promote()
    with service(source.dsn, place, keys[0].encrypt_to):
        await_flush(source)
    source.sql("SELECT pg_switch_wal()")
    with service(source.dsn, place, keys[1].encrypt_to):
        await_flush(source)
        bbpipe("backup", source.dsn, place / "a", "--compress=lz4", keys[1].encrypt_to)
        mark(source, 1)
        await_flush(source)
    assert any(name.endswith(".partial") for name in stored_names(place))
    assert all(stored_path(place, name).read_bytes().startswith(b"age-") for name in stored_names(place))
    assert recover(postgres, place, workdir, "--target-latest", keys[1].identity) == ("a", [1])
    elsewhere = {"XDG_STATE_HOME": workdir / "another host"}
    assert "--allow-plain" in bbpipe("archive", source.dsn, place, "--slot=archive", check=False, env=elsewhere).stderr
    last = max(place.glob("bbpipe-wal/*/*/*.partial"))
    last.write_bytes(last.read_bytes()[:-16])
    assert f"{last.name} is damaged" in refusal(place, workdir, "--target-latest", keys[1].identity, code=3)
