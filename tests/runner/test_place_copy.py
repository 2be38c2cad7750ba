"""One command copies a place's chains and WAL to a second one, and the next takes only what is new."""

import shutil
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.stores.folder import Folder
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.copy import ArchiveCopy
from harness.account import give_to_server, remove_tree, scratch_dir
from harness.archiving import (
    archive_now,
    await_flush,
    pushing_to,
    recovered,
    service,
    stored_names,
    stored_path,
    switch_wal,
)
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marking_server, marks_in, recover, restore

pytestmark = pytest.mark.pg(17)


@pytest.fixture(scope="module")
def past(postgres):
    """`early` has a full backup, and `late` is that place with an incremental one and more WAL."""
    with scratch_dir() as home:
        place = home / "late"
        with Cluster.create(postgres, home / "data", pushing_to(place), SMALL_SEGMENTS) as source:
            source.sql("CREATE TABLE marks (number int)")
            for number, name in enumerate("ab"):
                bbpipe("backup", source.dsn, place / name, "--compress=lz4", "--incremental-from=latest")
                mark(source, number)
                segment = archive_now(source)
                if name == "a":
                    shutil.copytree(place, home / "early")
            source.stop()
        yield SimpleNamespace(early=home / "early", late=place, last_segment=segment)


def copy(*args, **how):
    report = bbpipe("copy", *args, "--json", **how).report
    return [each.rpartition("/")[2] for each in report["copied_backups"]], report["copied_wal_files"]


def outcome(*args):
    """The exit code, and the text of the errors and the warnings."""
    report = bbpipe("copy", *args, "--json", check=False).report
    return report["exit_code"], " ".join(each["message"] for each in report["errors"] + report["warnings"])


@pytest.fixture
def place(past, workdir):
    """A first place that a test may change."""
    give_to_server(shutil.copytree(past.late, workdir / "place"))
    return workdir / "place"


def lineage(place, **how):
    rows = bbpipe("list", place, "--json", **how).report
    return [(row["id"], row["time"], bool(row["parent"]), row["problem"], row["doubt"]) for row in rows]


@pytest.mark.slow
def test_nightly_copy_takes_what_is_new_and_keeps_lineage(past, az, postgres, workdir):
    place, counts = az.place(), [len(stored_names(each)) for each in (past.early, past.late)]
    assert copy(past.early, place, "--dry-run", env=az.env) == (["a"], counts[0]) and not az.keys(place)
    assert copy(past.early, place, env=az.env) == (["a"], counts[0])
    assert copy(past.late, place, env=az.env) == (["b"], counts[1] - counts[0])
    assert copy(past.late, place, env=az.env) == ([], 0)
    assert lineage(place, env=az.env) == lineage(past.late) and "b/base.tar.lz4" in az.keys(place)
    restore(place, workdir, "--target-name=after 1", env=az.env)
    with recovered(postgres, workdir / "copy", az.env) as server:
        assert marks_in(server) == [0, 1]


@pytest.mark.slow
def test_copies_are_encrypted_moved_without_a_key_and_encrypted_anew(past, s3, keys, postgres, workdir):
    first, second, third = workdir / "first", s3.place(), workdir / "third"
    assert copy(past.late, first, keys[0].encrypt_to)[0] == ["a", "b"]
    assert copy(first, second, env=s3.env)[0] == ["a", "b"]
    assert s3.get(second, "b/base.tar.lz4.age") == (first / "b/base.tar.lz4.age").read_bytes()
    for options, code in (([keys[1].encrypt_to], 4), ([keys[0].identity], 2)):
        assert bbpipe("copy", first, third, *options, check=False).returncode == code
        assert not [each for each in third.rglob("*") if each.is_file()]
    assert copy(second, third, keys[0].identity, keys[1].encrypt_to, env=s3.env)[0] == ["a", "b"]
    assert lineage(third) == lineage(past.late)
    assert bbpipe("verify", third, keys[0].identity, check=False).returncode == 4
    assert recover(postgres, third, workdir, "--target-latest", keys[1].identity) == ("b", [0, 1])


def test_damage_is_left_out_with_what_builds_on_it_and_the_rest_is_copied(past, place, workdir):
    for path in (place / "a/base.tar.lz4", stored_path(place, past.last_segment)):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) - 3000] + bytes(range(99)) + data[len(data) - 2901 :])
    with (place / "a/base.tar.lz4").open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(range(99)))
    result = bbpipe("copy", place, workdir / "second", "--json", check=False)
    assert (result.returncode, result.report["copied_backups"]) == (3, [])
    assert f"{past.last_segment} is damaged" in result.stderr and "its parent was not" in result.stderr
    assert set(stored_names(place)) - set(stored_names(workdir / "second")) == {past.last_segment}


def test_what_keeps_its_keys_or_its_compression_is_named(past, keys, workdir):
    first, second = workdir / "first", workdir / "second"
    assert outcome(past.early, first, keys[0].encrypt_to) == (0, "")
    code, text = outcome(first, second, "--compress=zstd")
    assert code == 0 and "first/a keeps its compression" in text
    code, text = outcome(first, second, keys[0].identity, keys[1].encrypt_to)
    assert code == 0 and text.count("not encrypted to just these recipients") == 2


def test_damage_in_either_place_is_named_and_holds_up_nothing_else(past, place, workdir):
    second = workdir / "second"
    copy(past.early, second)
    first_name, *_, last_name = (name for name in stored_names(second) if len(name) == 24)
    for path in (stored_path(second, first_name), stored_path(place, last_name)):
        path.write_bytes(b"")
    (second / "a/base.tar.lz4").unlink()
    code, text = outcome(place, second)
    assert code == 3 and "second/a is there already, but base.tar is missing" in text
    assert all(f"{name} is damaged" in text for name in (first_name, last_name))
    assert stored_names(second) == stored_names(place)


def test_wal_that_the_first_place_has_lost_fails_the_copy_of_all_the_rest(past, place, workdir):
    lost = max(name for name in stored_names(place) if len(name) == 24 and name < past.last_segment)
    stored_path(place, lost).unlink()
    code, text = outcome(place, workdir / "second")
    assert (code, f"lacks {lost}" in text) == (1, True)
    assert stored_names(workdir / "second") == stored_names(place)
    assert copy(place, workdir / "second", "--accept=wal-gap") == ([], 0)


def test_every_chain_is_whole_in_its_own_folder(new_cluster, workdir):
    place, second, source = workdir / "place", workdir / "second", new_cluster(settings={"summarize_wal": "on"})
    bbpipe("backup", source.dsn, place / "annual/a", "--compress=lz4")
    bbpipe("restore", place / "annual/a", place / "daily/merged")
    bbpipe("backup", source.dsn, place / "daily/b", f"--incremental-from={place}/daily/merged")
    assert [sorted(copy(place, second)[0]) for _ in range(2)] == [["a", "b", "merged"], []]
    bbpipe("verify", second / "daily/b")


@pytest.mark.slow
def test_wal_of_a_twin_is_not_put_after_an_unfinished_segment(postgres, new_cluster, key, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS)
    source.sql("CREATE TABLE marks (number int)")
    source.stop()
    give_to_server(shutil.copytree(source.datadir, workdir / "twin"))
    source.start()
    with service(source.dsn, workdir / "own", key.encrypt_to):
        mark(source, 1)
        await_flush(source)
    with Cluster.adopt(postgres, workdir / "twin") as twin, service(twin.dsn, workdir / "other", key.encrypt_to):
        twin.sql("INSERT INTO marks SELECT generate_series(1, 99)")
        segment = switch_wal(twin)
        await_flush(twin)
    copy(workdir / "own", workdir / "second")
    before = stored_names(workdir / "second")
    for options in ([], [key.identity, key.encrypt_to]):
        code, text = outcome(workdir / "other", workdir / "second", *options)
        assert code == 3 and "with other content" in text and stored_names(workdir / "second") == before

    for path in workdir.glob(f"other/bbpipe-wal/*/*/{segment}*"):
        path.unlink()
    code, text = outcome(workdir / "other", workdir / "second")
    assert (code, "no segment of timeline 1 in common" in text) == (1, True)
    assert stored_names(workdir / "second") == before
    copy(workdir / "other", workdir / "second", "--accept=unproved-wal")

    with service(source.dsn, workdir / "own", key.encrypt_to):
        switch_wal(source)
        await_flush(source)
    for number, options in enumerate(([], [key.identity, key.encrypt_to])):
        third = shutil.copytree(workdir / "second", workdir / f"third{number}")
        for name in set(stored_names(third)) - set(before):
            stored_path(third, name).unlink()
        give_to_server(third)
        assert outcome(workdir / "own", third, *options) == (0, "")


def test_folder_that_vanishes_from_the_second_place_is_not_taken_for_expired_wal(past, workdir):
    (workdir / "second/bbpipe-wal").mkdir(parents=True)
    [system_id] = [each.name for each in (past.late / "bbpipe-wal").iterdir()]
    source, target = (WalArchive(Folder(str(each)), int(system_id)) for each in (past.late, workdir / "second"))
    with patch.object(Folder, "make"), pytest.raises(AbsentError, match="second"):
        ArchiveCopy(source, target, 1, lambda name: True).run(dry_run=False)


def test_wal_from_the_same_first_place_needs_no_segment_in_common(past, place, workdir):
    second, later = workdir / "second", workdir / "later"
    shutil.rmtree(place / "b")
    shutil.copytree(place, later)
    early = stored_names(past.early)
    for name in stored_names(place):
        stored_path(later if name in early else place, name).unlink()
    copy(place, second)
    copy(later, second)
    assert stored_names(second) == stored_names(past.late)


def test_plain_copies_are_not_left_in_a_place_that_is_to_be_encrypted(past, key, workdir):
    second = workdir / "second"
    copy(past.early, second)
    code, text = outcome(past.late, second, key.encrypt_to)
    assert (code, "in plain text" in text) == (1, True)
    assert stored_names(second) == stored_names(past.early)
    assert copy(past.late, second, key.encrypt_to, "--accept=plain-text")[0] == ["b"]


def test_backup_deep_in_a_place_is_copied_once_and_recovers(postgres, new_cluster, workdir):
    place, second = workdir / "place", workdir / "second"
    source = marking_server(new_cluster, place)
    bbpipe("backup", source.dsn, place / "monthly/2027/01/first", "--compress=lz4", "--set=wal.method=none")
    mark(source, 1)
    archive_now(source)
    assert [copy(place, second)[0] for _ in range(2)] == [["first"], []]
    assert list(second.rglob("bbpipe-place.json")) == [second / "bbpipe-place.json"]
    assert recover(postgres, second, workdir, "--target-latest") == ("first", [1])


@pytest.mark.slow
@pytest.mark.parametrize(("store", "series"), [("folder", "{time}/db"), ("s3", "{time}")])
def test_latest_is_copied_into_a_series_with_its_chain_and_its_wal(store, series, s3, postgres, new_cluster, workdir):
    place, other = workdir / "place", s3.place() if store == "s3" else workdir / "other"
    source, counts = marking_server(new_cluster, place), []
    archive_now(source)
    for number in range(3):
        mark(source, number)
        options = ["--compress=lz4", "--incremental-from=latest", "--set=wal.method=none"]
        bbpipe("backup", source.dsn, place / str(number), *options)
        if number:
            time.sleep(1 - time.time() % 1)
            counts.append(len(copy(place, f"{other}/{series}", "--compress=lz4", env=s3.env)[0]))
    assert counts == [2, 1]
    assert lineage(other, env=s3.env) == lineage(place)
    assert bbpipe("copy", place, "-", check=False).returncode == 2

    source.stop()
    remove_tree(place)
    bbpipe("verify", other, env=s3.env)
    restore(other, workdir, env=s3.env)
    with recovered(postgres, workdir / "copy", s3.env) as server:
        assert marks_in(server) == [0, 1, 2]


def test_backup_whose_wal_is_lost_is_not_copied_into_a_series(new_cluster, workdir):
    place = workdir / "place"
    source = marking_server(new_cluster, place)
    archive_now(source)
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4", "--set=wal.method=none")
    source.stop()
    [first] = [name[:24] for name in stored_names(place) if name.endswith(".backup")]
    stored_path(place, first).unlink()
    code, text = outcome(place, workdir / "other/{time}")
    assert (code, "lacks" in text) == (1, True)
    assert not (workdir / "other").exists()
