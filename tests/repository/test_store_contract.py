"""What every store promises to the code above it. A new scheme fails here until `store` can make a place in it."""

import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bbpipe.config import S3, Azure, Job, Source, Target
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.plan.stores import store_at
from bbpipe.repository.claim import Claim, put_claim, read_claim, remove_unfinished
from bbpipe.repository.location import SCHEMES
from bbpipe.repository.stores.base import AbsentError

REMOTE = [scheme.name for scheme in SCHEMES]
remote_only = pytest.mark.parametrize("store", REMOTE, indirect=True)


@pytest.fixture(params=["folder", *REMOTE])
def store(request, workdir, monkeypatch):
    """An empty place. `store.inner(name)` gives a folder in it."""
    place, settings = str(workdir), {}
    if request.param != "folder":
        server = request.getfixturevalue(request.param)
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        place = server.place()
        if request.param == "az":
            settings = {"azure": Azure(endpoint=server.endpoint)}
        else:
            settings = {"s3": S3(endpoint=server.endpoint)}
    job = Job(Source(type="backup"), Target(type="blackhole"), **settings)

    def inner(name):
        (workdir / name).mkdir()
        return store_at(f"{place}/{name}", job)

    store = store_at(place, job)
    store.inner = inner
    return store


def content_of(store, name):
    return store.read(Piece(name, 0, store.items()[name].size))


def at_once(work, count=8):
    barrier = threading.Barrier(count)

    def when_all_are_ready(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(when_all_are_ready, range(count)))


def test_what_is_put_is_listed_and_read_back(store):
    stream = io.BytesIO(b"from its start")
    stream.seek(5)
    store.put(b"bytes", b"0123456789")
    store.put(b"stream", stream)
    store.put(b"empty", b"")
    assert {name: item.size for name, item in store.items().items()} == {b"bytes": 10, b"stream": 14, b"empty": 0}
    assert (store.read(Piece(b"bytes", 3, 4)), content_of(store, b"stream")) == (b"3456", b"from its start")


def test_file_in_a_new_folder_is_found_and_read_without_its_size(store):
    folder = store.child("a").child("b")
    with pytest.raises(AbsentError):
        folder.get(b"one")
    folder.make()
    for name, content in ((b"one", b"0123456789"), (b"one more", b""), (b"two", b"x")):
        folder.put(name, content)
    assert sorted(folder.items(b"one")) == [b"one", b"one more"]
    assert [folder.get(b"one", count) for count in (None, 4, 99)] == [b"0123456789", b"0123", b"0123456789"]
    assert (folder.get(b"one more"), folder.get(b"one more", 4)) == (b"", b"")


def test_put_replaces_and_put_if_absent_does_not(store):
    assert store.put_if_absent(b"file", b"the first")
    assert not store.put_if_absent(b"file", b"the second")
    assert content_of(store, b"file") == b"the first"
    store.put(b"file", io.BytesIO(b"third"))
    assert (list(store.items()), content_of(store, b"file")) == ([b"file"], b"third")


def test_one_of_many_takes_a_name(store):
    for name in (b"a", b"b", b"c"):
        made = at_once(lambda number, name=name: store.put_if_absent(name, b"%d" % number * 1000))
        assert made.count(True) == 1
        assert content_of(store, name) == b"%d" % made.index(True) * 1000


def test_what_is_removed_is_absent_and_can_be_removed_again(store):
    store.put(b"file", b"x")
    store.put(b"other", b"x")
    store.remove([b"file", b"file", b"never there"])
    assert list(store.items()) == [b"other"]
    with pytest.raises(AbsentError):
        store.read(Piece(b"file", 0, 1))


def test_folders_hold_their_own_files(store):
    store.put(b"top", b"x")
    for name in ("a", "ab"):
        store.inner(name).put(name.encode(), b"x")
    folders = sorted(store.folders(), key=lambda folder: folder.location)
    assert [list(each.items()) for each in (store, *folders)] == [[b"top"], [b"a"], [b"ab"]]
    assert {folder.parent().location for folder in folders} == {store.location}


def test_stream_gives_every_byte_of_every_piece_in_order(store, context):
    rng = random.Random(1)
    contents = {b"large": rng.randbytes(9 << 20), b"small": rng.randbytes(5000)}
    for name, content in contents.items():
        store.put(name, content)
    pieces = [Piece(b"large", 4097, (9 << 20) - 4097), Piece(b"small", 0, 5000), Piece(b"large", 1, 10)]
    settings = ReadSettings(engine="auto", direct="auto", read_bytes=1 << 20, memory_bytes=4 << 20, queue_depth=8)
    streamed = b"".join(bytes(view) for view in store.stream(iter(pieces), settings, context))
    assert streamed == b"".join(contents[each.name][each.offset :][: each.length] for each in pieces)


def test_at_most_one_of_many_runs_gets_the_claim(store):
    claims = [Claim.of_this_process() for _ in range(8)]

    def try_claim(number):
        try:
            put_claim(store, claims[number])
        except RunError:
            return None
        return claims[number]

    assert list(filter(None, at_once(try_claim))) == [read_claim(store)]


def test_place_that_holds_something_cannot_be_claimed_and_stays_as_it_was(store):
    store.put(b"notes.txt", b"x")
    with pytest.raises(RunError, match="another run has written"):
        put_claim(store, Claim.of_this_process())
    assert list(store.items()) == [b"notes.txt"]


@remote_only
def test_upload_is_seen_only_once_it_is_complete(store):
    parts = [random.Random(2).randbytes(store.upload_limits().min_part_bytes), b"the end"]
    upload = store.start_upload(b"base.tar")
    receipts = at_once(lambda index: store.put_part(b"base.tar", upload, index + 1, parts[index]), 2)
    assert store.items() == {}
    # The second call is what a caller does who has lost the first answer.
    for _ in range(2):
        store.complete_upload(b"base.tar", upload, receipts, sum(map(len, parts)))
    assert content_of(store, b"base.tar") == b"".join(parts)


@remote_only
def test_upload_that_was_aborted_or_has_the_wrong_size_does_not_complete(store):
    for is_aborted in (True, False):
        upload = store.start_upload(b"base.tar")
        receipts = [store.put_part(b"base.tar", upload, 1, b"four")]
        if is_aborted:
            store.abort_upload(b"base.tar", upload)
            store.abort_upload(b"base.tar", upload)
        with pytest.raises(RunError):
            store.complete_upload(b"base.tar", upload, receipts, 4 if is_aborted else 5)


@remote_only
def test_uploads_of_a_killed_run_are_found_and_removed_with_its_claim(store):
    killed = store.inner("killed")
    put_claim(killed, Claim.of_this_process())
    killed.put_part(b"base.tar", killed.start_upload(b"base.tar"), 1, b"x")
    assert [each.location for each in store.folders_with_uploads()] == [killed.location]
    remove_unfinished(killed)
    assert (store.folders_with_uploads(), killed.items()) == ([], {})
