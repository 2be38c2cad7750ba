"""What every store promises to the code above it. A new scheme fails here until `store` can make a place in it."""

import io
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from bbpipe.config import S3, Azure, Job, Source, Target
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.plan.stores import store_at
from bbpipe.repository.claim import Claim, put_claim, read_claim, remove_unfinished
from bbpipe.repository.location import SCHEMES
from bbpipe.repository.stores.base import AbsentError, ClosedError
from harness.unreliable import FALSE_ANSWERS, Answer, unreliable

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
    return store.read(Piece(name.encode(), 0, store.items()[name].size))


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
    store.put("bytes", b"0123456789")
    store.put("stream", stream)
    store.put("empty", b"")
    assert {name: item.size for name, item in store.items().items()} == {"bytes": 10, "stream": 14, "empty": 0}
    assert (store.read(Piece(b"bytes", 3, 4)), content_of(store, "stream")) == (b"3456", b"from its start")


def test_file_in_a_new_folder_is_found_and_read_without_its_size(store):
    folder = store.child("a").child("b")
    with pytest.raises(AbsentError):
        folder.get("one")
    folder.make()
    for name, content in (("one", b"0123456789"), ("one more", b""), ("two", b"x")):
        folder.put(name, content)
    assert sorted(folder.items("one")) == ["one", "one more"]
    assert [folder.get("one", count) for count in (None, 4, 99)] == [b"0123456789", b"0123", b"0123456789"]
    assert (folder.get("one more"), folder.get("one more", 4)) == (b"", b"")


def test_put_replaces_and_put_if_absent_does_not(store):
    assert store.put_if_absent("file", b"the first")
    assert not store.put_if_absent("file", b"the second")
    assert content_of(store, "file") == b"the first"
    store.put("file", io.BytesIO(b"third"))
    assert (list(store.items()), content_of(store, "file")) == (["file"], b"third")


def test_one_of_many_takes_a_name(store):
    for name in ("a", "b", "c"):
        made = at_once(lambda number, name=name: store.put_if_absent(name, b"%d" % number * 1000))
        assert made.count(True) == 1
        assert content_of(store, name) == b"%d" % made.index(True) * 1000


def test_what_is_removed_is_absent_and_can_be_removed_again(store):
    store.put("file", b"x")
    store.put("other", b"x")
    store.remove(["file", "file", "never there"])
    assert list(store.items()) == ["other"]
    with pytest.raises(AbsentError):
        store.read(Piece(b"file", 0, 1))


def test_folders_hold_their_own_files(store):
    store.put("top", b"x")
    for name in ("a", "ab"):
        store.inner(name).put(name, b"x")
    folders = sorted(store.folders(), key=lambda folder: folder.location)
    assert [list(each.items()) for each in (store, *folders)] == [["top"], ["a"], ["ab"]]
    assert {folder.parent().location for folder in folders} == {store.location}


def test_stream_gives_every_byte_of_every_piece_in_order(store, context):
    rng = random.Random(1)
    contents = {"large": rng.randbytes(9 << 20), "small": rng.randbytes(5000)}
    for name, content in contents.items():
        store.put(name, content)
    pieces = [Piece(b"large", 4097, (9 << 20) - 4097), Piece(b"small", 0, 5000), Piece(b"large", 1, 10)]
    settings = ReadSettings(engine="auto", direct="auto", read_bytes=1 << 20, memory_bytes=4 << 20, queue_depth=8)
    streamed = b"".join(bytes(view) for view in store.stream(iter(pieces), settings, context))
    assert streamed == b"".join(contents[each.name.decode()][each.offset :][: each.length] for each in pieces)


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
    store.put("notes.txt", b"x")
    with pytest.raises(RunError, match="another run has written"):
        put_claim(store, Claim.of_this_process())
    assert list(store.items()) == ["notes.txt"]


@remote_only
def test_upload_is_seen_only_once_it_is_complete(store):
    parts = [random.Random(2).randbytes(store.upload_limits().min_part_bytes), b"the end"]
    upload = store.start_upload("base.tar")
    receipts = at_once(lambda index: store.put_part("base.tar", upload, index + 1, parts[index]), 2)
    assert store.items() == {}
    # The second call is what a caller does who has lost the first answer.
    for _ in range(2):
        store.complete_upload("base.tar", upload, receipts, sum(map(len, parts)))
    assert content_of(store, "base.tar") == b"".join(parts)


@remote_only
def test_upload_that_was_aborted_or_has_the_wrong_size_does_not_complete(store):
    for is_aborted in (True, False):
        upload = store.start_upload("base.tar")
        receipts = [store.put_part("base.tar", upload, 1, b"four")]
        if is_aborted:
            store.abort_upload("base.tar", upload)
            store.abort_upload("base.tar", upload)
        with pytest.raises(RunError):
            store.complete_upload("base.tar", upload, receipts, 4 if is_aborted else 5)


@remote_only
def test_uploads_of_a_killed_run_are_found_and_removed_with_its_claim(store):
    killed = store.inner("killed")
    put_claim(killed, Claim.of_this_process())
    killed.put_part("base.tar", killed.start_upload("base.tar"), 1, b"x")
    assert [each.location for each in store.folders_with_uploads()] == [killed.location]
    remove_unfinished(killed)
    assert (store.folders_with_uploads(), killed.items()) == ([], {})


@pytest.fixture
def relayed(store, request):
    """`relayed(choose)` gives the place of `store` through a relay. By default, it makes each request only once."""
    scheme = request.node.callspec.params["store"]

    def relayed(*choose, retry_seconds=0, timeout_seconds=30, **how):
        server = relays.enter_context(unreliable(request.getfixturevalue(scheme), *choose, **how))
        settings = {"endpoint": server.endpoint, "retry_seconds": retry_seconds, "timeout_seconds": timeout_seconds}
        section = {"azure": Azure(**settings)} if scheme == "az" else {"s3": S3(**settings)}
        return store_at(store.location, Job(Source(type="backup"), Target(type="blackhole"), **section))

    with ExitStack() as relays:
        yield relayed


def requests_of_every_method(store):
    """Prepares the place, and gives a call of each method that makes a request."""
    store.put("file", b"0123456789")
    upload = store.start_upload("base.tar")
    receipts = [store.put_part("base.tar", upload, 1, b"four")]
    calls = {
        "items": lambda store: store.items(),
        "folders": lambda store: store.folders(),
        "get": lambda store: store.get("file"),
        "get the start": lambda store: store.get("file", 4096),
        "read": lambda store: store.read(Piece(b"file", 2, 3)),
        "put": lambda store: store.put("new", b"x"),
        "put_if_absent": lambda store: store.put_if_absent("newer", b"x"),
        "lock_on": lambda store: store.lock_on("file"),
        "remove": lambda store: store.remove(["file"]),
        "put_part": lambda store: store.put_part("base.tar", upload, 2, b"more"),
        "folders_with_uploads": lambda store: store.folders_with_uploads(),
        "complete_upload": lambda store: store.complete_upload("base.tar", upload, receipts, 4),
        "abort_upload": lambda store: store.abort_upload("base.tar", upload),
        "abort_uploads": lambda store: store.abort_uploads(),
    }
    if store.location.startswith("s3:"):
        calls["start_upload"] = lambda store: store.start_upload("other.tar")
    return calls


def assert_is_outage(call, store, cause, case=None):
    with pytest.raises(RunError) as raised:
        call(store)
    assert cause in raised.value.message, case
    assert not isinstance(raised.value, AbsentError | ClosedError), case


@remote_only
def test_no_method_believes_a_false_answer(store, relayed):
    calls, fault = requests_of_every_method(store), None
    behind_proxy = relayed(lambda method, path: fault)
    for fault in FALSE_ANSWERS:
        for name, call in calls.items():
            assert_is_outage(call, behind_proxy, "is not the store's", (fault, name))


@remote_only
@pytest.mark.parametrize("fault", ["200 tagged page", "proxy 204", "proxy 404", "proxy 412"])
def test_one_false_answer_is_made_up_for(store, relayed, fault):
    calls, faults, results = requests_of_every_method(store), [], {}
    behind_proxy = relayed(lambda method, path: faults.pop() if faults else None, retry_seconds=60)
    for name in ("items", "get", "put", "put_if_absent", "remove", "complete_upload"):
        faults.append(fault)
        results[name] = calls[name](behind_proxy)
    assert list(results["items"]) == ["file"]
    assert results["get"] == b"0123456789"
    assert results["put_if_absent"]
    assert sorted(store.items()) == ["base.tar", "new", "newer"]


def edited(pattern, replacement):
    return lambda answer: replace(answer, content=re.sub(pattern, replacement, answer.content))


def with_range(text):
    return lambda answer: replace(answer, headers=[*answer.without("content-range").headers, ("Content-Range", text)])


@remote_only
def test_answer_of_the_store_to_something_else_is_not_believed(store, relayed):
    calls, edit = requests_of_every_method(store), None
    cases = [
        ("items", edited(rb'(<Name>|ContainerName=")backups(?!/)', rb"\1another")),
        ("items", edited(rb"<Prefix>", b"<Prefix>another/")),
        ("items", edited(rb"<Prefix>[^<]*</Prefix>", b"")),
        ("items", edited(rb"(?s)</(Contents|Blob)>.*", rb"</\1>")),
        ("items", edited(rb"(?s).+", b"")),
        ("read", with_range("bytes 0-2/10")),
        ("get the start", with_range("bytes 0-9/20")),
        ("read", lambda answer: Answer(200, b"012", answer.without("content-range").headers)),
        ("read", lambda answer: replace(answer, content=b"23")),
        ("get", lambda answer: replace(answer, content=b"")),
        ("put", lambda answer: answer.without("etag")),
    ]
    if store.location.startswith("s3:"):
        # S3 does not ask for a range here, so a whole answer of any length could be right.
        cases[-2] = ("get", lambda answer: replace(answer, status=206))
        cases += [
            ("items", lambda answer: Answer(404, b"<Error><Code>NoSuchKey</Code></Error>")),
            ("put_part", lambda answer: answer.without("etag")),
            ("start_upload", edited(rb"<UploadId>.*</UploadId>", b"")),
            ("complete_upload", lambda answer: Answer(200, b" ", answer.headers)),
        ]
    muddled = relayed(edit_answer=lambda answer: edit(answer))
    for number, (name, edit) in enumerate(cases):  # noqa: B007
        assert_is_outage(calls[name], muddled, "is not the store's", number)


@remote_only
def test_listing_whose_pages_never_end_fails(store, relayed):
    endless = b"<IsTruncated>true</IsTruncated><NextContinuationToken>again</NextContinuationToken>"

    answers = []

    def first_page_again(answer):
        answers.append(answer)
        xml = re.sub(
            rb"<NextMarker ?/>|<NextMarker></NextMarker>", b"<NextMarker>again</NextMarker>", answers[0].content
        )
        return replace(answers[0], content=xml.replace(b"<IsTruncated>false</IsTruncated>", endless))

    with pytest.raises(RunError, match=r"cut short|the same page"):
        relayed(edit_answer=first_page_again).items()


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_error_inside_a_200_does_not_complete_an_upload(store, relayed):
    error = b'<?xml version="1.0"?>\n  <Error><Code>InternalError</Code></Error>'
    failing = relayed(edit_answer=lambda answer: replace(answer, content=error))
    assert_is_outage(requests_of_every_method(store)["complete_upload"], failing, "InternalError")


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_store_that_sends_no_request_ids_works(store, relayed):
    bare = relayed(edit_answer=lambda answer: answer.without("x-amz-request-id", "x-amz-id-2"))
    for call in requests_of_every_method(bare).values():
        call(bare)
    assert bare.lock_on("file") is None
    assert not bare.put_if_absent("new", b"y")
    with pytest.raises(AbsentError):
        bare.get("file")
    bare.abort_uploads()
    assert sorted(store.items()) == ["base.tar", "new", "newer"]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_conflict_with_another_write_does_not_mean_that_the_name_is_taken(store, relayed):
    faults = ["409", "409"]
    assert relayed(lambda *request: faults.pop() if faults else None, retry_seconds=60).put_if_absent("file", b"x")
    assert store.get("file") == b"x"
    assert_is_outage(lambda store: store.put_if_absent("other", b"x"), relayed(lambda *request: "409"), "Conflict")
