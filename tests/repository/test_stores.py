"""How folders and S3 tell one trouble from another, and how their locations are spelled."""

import os
import re
import stat
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from bbpipe.config import S3, Job, Source, Target
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.reads import Piece
from bbpipe.plan.stores import store_at
from bbpipe.repository.location import absolute_location
from bbpipe.repository.stores.base import AbsentError, ClosedError
from harness.account import make_server_dir
from harness.command import bbpipe
from harness.unreliable import unreliable


@pytest.fixture
def open_at(s3, monkeypatch):
    """Opens a location in this process, at the server or at a relay before it."""
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)

    def open_at(location, server=s3):
        settings = S3(endpoint=server.env["AWS_ENDPOINT_URL"], retry_seconds=0.3)
        return store_at(str(location), Job(Source(type="backup"), Target(type="blackhole"), s3=settings))

    return open_at


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_what_is_gone_is_absent_and_can_be_removed(kind, open_at, s3, workdir):
    store = open_at(s3.place() if kind == "s3" else workdir / "gone")
    with pytest.raises(AbsentError, match="file"):
        store.read(Piece(b"file", 0, 1))
    store.remove(["file"])


@pytest.mark.parametrize("first", ["new", "new/deeper"])
@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o700, 0o600), (0o2750, 0o640)], ids=["private", "shared"])
def test_folder_whose_maker_has_not_handed_it_over_yet_is_handed_over(first, folder_mode, file_mode, open_at, workdir):
    """Another thread may find the folder just after it was made, and so may the run after a kill."""
    place = make_server_dir(workdir / "place")
    place.chmod(folder_mode)
    make = os.mkdir

    def make_and_stop(path, mode):
        make(path, mode)
        if os.fsdecode(path) == str(place / first):
            raise KeyboardInterrupt

    store = open_at(place / "new/deeper")
    with patch("os.mkdir", make_and_stop), pytest.raises(KeyboardInterrupt):
        store.make()
    store.make()
    store.put("file", b"content")
    made = [path.stat() for path in sorted(place.rglob("*"))]
    assert {(each.st_uid, each.st_gid) for each in made} == {(place.stat().st_uid, place.stat().st_gid)}
    assert [stat.S_IMODE(each.st_mode) for each in made] == [folder_mode, folder_mode, file_mode]


def test_folder_that_the_user_made_keeps_its_owner_and_mode(open_at, workdir):
    (workdir / "mine").mkdir()
    (workdir / "mine").chmod(0o1777)
    open_at(workdir / "mine").make()
    status = (workdir / "mine").stat()
    assert (status.st_uid, stat.S_IMODE(status.st_mode)) == (os.geteuid(), 0o1777)


def test_folder_that_is_gone_or_closed_says_which(open_at, workdir):
    with pytest.raises(AbsentError):
        open_at(workdir / "gone").items()
    (workdir / "closed").mkdir(mode=0)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with pytest.raises(ClosedError):
            open_at(workdir / "closed").folders()
    finally:
        os.seteuid(user)
        (workdir / "closed").rmdir()


@pytest.mark.parametrize(
    ("fault", "kind"), [("absent", AbsentError), ("archived", ClosedError), ("403", ClosedError), ("502", None)]
)
def test_trouble_with_one_object_is_told_from_an_outage(fault, kind, open_at, s3):
    with unreliable(s3, lambda method, path: fault) as server, pytest.raises(RunError) as raised:
        open_at(s3.place(), server).read(Piece(b"file", 0, 1))
    assert [each for each in (AbsentError, ClosedError) if isinstance(raised.value, each)] == ([kind] if kind else [])


def test_missing_bucket_is_not_an_absent_backup(open_at):
    with pytest.raises(RunError, match="NoSuchBucket") as raised:
        open_at("s3://no-such-bucket/x").items()
    assert not isinstance(raised.value, AbsentError)


@pytest.mark.parametrize("offset", [0, 8])
def test_object_that_has_become_shorter_is_asked_for_once(offset, open_at, s3):
    place, requests = s3.place(), []
    s3.put(place, "file", b"short")
    with unreliable(s3, lambda method, path: requests.append(path)) as server, pytest.raises(RunError):
        open_at(place, server).read(Piece(b"file", offset, 10))
    assert len(requests) == 1


def test_listing_shows_what_is_archived(open_at, s3):
    expiry = "<RestoreExpiryDate>2099-01-01T00:00:00Z</RestoreExpiryDate>"
    restore = "<RestoreStatus><IsRestoreInProgress>{}</IsRestoreInProgress>{}</RestoreStatus>".format
    classes = {
        "cold": ("GLACIER", ""),
        "coming": ("DEEP_ARCHIVE", restore("true", "")),
        "back": ("GLACIER", restore("false", expiry)),
        "instant": ("GLACIER_IR", ""),
    }

    def with_class(key):
        storage_class, status = classes[key[1].decode()]
        return key[0] + f"<StorageClass>{storage_class}</StorageClass>{status}".encode()

    def edit(xml):
        return re.sub(rb"/(\w+)</Key>", with_class, re.sub(rb"<StorageClass>\w*</StorageClass>", b"", xml))

    place, requests = s3.place(), []
    for name in classes:
        s3.put(place, name, b"x")
    with unreliable(s3, lambda method, path: requests.append(path), edit_listing=edit) as server:
        items = open_at(place, server).items()
    assert ({name for name, item in items.items() if item.is_archived}, len(requests)) == ({"cold", "coming"}, 1)


def test_store_that_refuses_to_list_restore_status_is_listed_without(open_at, s3):
    place, faults = s3.place(), ["501"]
    s3.put(place, "file", b"x")
    with unreliable(s3, lambda method, path: faults.pop() if faults else None) as server:
        assert list(open_at(place, server).items()) == ["file"]


def test_many_threads_share_a_store(open_at, s3):
    place = s3.place()
    for number in range(32):
        s3.put(place, f"{number}/file", b"%02d" % number)

    def look(number):
        folder = open_at(f"{place}/{number}")
        return list(folder.items()), folder.folders(), int(folder.read(Piece(b"file", 0, 2)))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(look, range(32))) == [(["file"], [], number) for number in range(32)]


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("S3://bucket/x//", "s3://bucket/x"),
        ("s3://bucket/", "s3://bucket"),
        ("//backups//a/./b/../c/", "/backups/a/c"),
        ("/backups/s3:/x", "/backups/s3:/x"),
    ],
)
def test_location_has_one_spelling(text, spelling):
    assert absolute_location(text) == spelling


@pytest.mark.parametrize("text", ["s3:bucket", "S3:/bucket", "s3://", "s3:///bucket", "s3://../x", "gs:/bucket/x"])
def test_mistyped_location_is_refused(text):
    with pytest.raises(UsageError):
        absolute_location(text)


def test_s3_with_one_slash_makes_no_local_folder(primary, workdir):
    for arguments in (["backup", primary.dsn, "s3:/bucket/x"], ["clone", primary.dsn, "x", "--set=wal.dir=s3://b/x"]):
        result = bbpipe(*arguments, cwd=workdir, check=False)
        assert (result.returncode, os.listdir(workdir)) == (2, [])


@pytest.mark.parametrize("tail", ["/a", "./a", "b/../a"])
def test_new_prefix_with_an_odd_part_is_refused(tail, open_at, s3):
    place = s3.place()
    s3.put(place, "a/file", b"x")
    with pytest.raises(UsageError) as raised:
        open_at(f"{place}/{tail}")
    assert raised.value.hint == f"write it as {place}/a"


@pytest.mark.slow
def test_backups_at_the_top_of_a_bucket_are_found_once_beside_keys_with_more_slashes(s3, new_cluster):
    source, bucket = new_cluster(), uuid.uuid4().hex[:8]
    s3.client.create_bucket(Bucket=bucket)
    top = f"s3://{bucket}"
    with unreliable(s3, keeps_slashes=True) as store:
        for key in ("/foreign", "//foreign", "db//foreign"):
            store.client.put_object(Bucket=bucket, Key=key, Body=b"x")
        # A place that has such a name already, as the last release would make it, goes on working.
        locations = [f"{top}/1", f"{top}/2", f"{top}/db//3"]
        for location in locations:
            bbpipe("backup", source.dsn, location, "--compress=lz4", env=store.env)
        assert [row["location"] for row in bbpipe("list", top, "--json", env=store.env).report] == locations
        report = bbpipe("expire", top, "--keep=3", "--json", env=store.env).report
        assert ([each["location"] for each in report["kept"]], report["removed"]) == (locations, [])
        assert bbpipe("verify", locations[2], "--json", env=store.env).report["verified_files"] > 900
