"""One command copies a place's chains and WAL to a second one, and the next takes only what is new."""

import shutil
from types import SimpleNamespace

import pytest

from harness.account import give_to_server, scratch_dir
from harness.archiving import archive_now, pushing_to, recovered, stored_names, stored_path
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.marks import mark, marks_in, recover, restore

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


def lineage(place, **how):
    rows = bbpipe("list", place, "--json", **how).report
    return [(row["id"], row["time"], bool(row["parent"]), row["problem"], row["doubt"]) for row in rows]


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


def test_damage_is_left_out_with_what_builds_on_it_and_the_rest_is_copied(past, workdir):
    place = shutil.copytree(past.late, workdir / "place")
    give_to_server(place)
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
