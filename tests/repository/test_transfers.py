"""Much data goes to a remote store and back intact, and the store checks each part."""

import random
from base64 import b64encode
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from fastcrc import crc32

from bbpipe.config import S3, Azure, Job, Source, Target
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.plan.stores import store_at
from bbpipe.repository.stores import download
from bbpipe.repository.stores.s3_trailers import TrailedPart, is_trailer_checked
from harness.certificates import make_certificates
from harness.images import MIB
from harness.relay import Relay
from harness.s3 import S3Server, find_minio, minio_server
from harness.unreliable import FALSE_ANSWERS, Answer, unreliable

CONTENT = random.Random(1).randbytes(3 * MIB + 5)
CONTEXT = SimpleNamespace(starved=None, timed=lambda meter: nullcontext(), result_of=lambda future: future.result())
READS = ReadSettings(engine="threads", direct="off", read_bytes=MIB, memory_bytes=3 * MIB, queue_depth=1)


@pytest.fixture
def open_at(monkeypatch):
    def open_at(server, place=None, **settings):
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        settings = {"endpoint": server.endpoint, "ca_file": server.ca and str(server.ca), "retry_seconds": 0} | settings
        section = {"s3": S3(**settings)} if isinstance(server, S3Server) else {"azure": Azure(**settings)}
        return store_at(place or server.place(), Job(Source(type="backup"), Target(type="blackhole"), **section))

    return open_at


def upload(store, upload_id):
    store.complete_upload("base.tar", upload_id, [store.put_part("base.tar", upload_id, 1, CONTENT)], len(CONTENT))


def streamed(store, *pieces):
    pieces = pieces or [Piece(b"base.tar", 0, len(CONTENT))]
    return b"".join(map(bytes, store.stream(iter(pieces), READS, CONTEXT)))


def takes_any_checksum(answer):
    if b"XAmzContentChecksumMismatch" not in answer.content:
        return answer
    return Answer(200, b"", [("x-amz-request-id", "1"), ("ETag", f'"{"0" * 32}"')])


@pytest.mark.parametrize(
    ("name", "edit", "settings", "refusal", "is_told"),
    [
        ("seaweedfs", None, {}, "InvalidDigest", False),
        ("minio", None, {}, "XAmzContentChecksumMismatch", False),
        ("minio", takes_any_checksum, {}, "XAmzContentSHA256Mismatch", True),
        ("minio", None, {"sign_parts": True}, "XAmzContentSHA256Mismatch", False),
    ],
)
def test_store_refuses_a_part_that_was_damaged_on_its_way(
    name, edit, settings, refusal, is_told, open_at, request, capfd
):
    server, fault = request.getfixturevalue(name), None
    place = server.place()
    with unreliable(server, lambda method, path: fault, edit_answer=edit or (lambda answer: answer)) as relay:
        store = open_at(relay, place, **settings)
        upload_id, fault = store.start_upload("base.tar"), "flip"
        with pytest.raises(RunError, match=refusal):
            upload(store, upload_id)
        fault = None
        upload(store, upload_id)
    assert server.get(place, "base.tar") == CONTENT
    assert server.uploads(place) == []
    assert ("slower SHA-256" in capfd.readouterr().err) == is_told


@pytest.mark.parametrize("fault", ["501", "500", "reset"])
def test_store_that_fails_on_a_trailer_gets_signed_parts_at_once(fault, minio, open_at, capfd):
    with unreliable(minio, lambda method, path: fault if method == "PUT" else None) as relay:
        store = open_at(relay, retry_seconds=3600)
        upload_id, fault = store.start_upload("base.tar"), None
        upload(store, upload_id)
        assert streamed(store) == CONTENT
    assert "slower SHA-256" in capfd.readouterr().err


def test_store_that_refuses_every_trailer_has_not_shown_that_it_checks_them():
    assert not is_trailer_checked(lambda part: "InvalidDigest")


def test_part_with_a_trailer_decodes_to_its_content():
    chance = random.Random(2)
    for size in (0, 1, MIB - 1, MIB, MIB + 1, 3 * MIB):
        part, sent, decoded = TrailedPart(memoryview(CONTENT)[:size]), b"", b""
        while data := part.read(chance.choice([1, 3, 100_000, 2 * MIB])):
            sent += data
        assert len(sent) == part.seek(0, 2)
        while (line := sent.partition(b"\r\n"))[0] != b"0":
            length = int(line[0], 16)
            assert line[2][length : length + 2] == b"\r\n"
            decoded, sent = decoded + line[2][:length], line[2][length + 2 :]
        assert decoded == CONTENT[:size]
        assert line[2] == b"x-amz-checksum-crc32c:%b\r\n\r\n" % b64encode(crc32.iscsi(decoded).to_bytes(4))


@pytest.mark.parametrize("name", ["minio", "az"])
def test_stream_repeats_a_range_that_breaks_off_and_refuses_one_that_is_short(name, open_at, request):
    server, faults = request.getfixturevalue(name), ["cut", None, "cut", "503"]
    server.put(place := server.place(), "base.tar", CONTENT)
    with unreliable(server, lambda method, path: faults.pop() if faults else None) as relay:
        store = open_at(relay, place, retry_seconds=60)
        pieces = [Piece(b"base.tar", 7, 3 * MIB - 7), None, Piece(b"base.tar", 0, 7)]
        assert streamed(store, *pieces) == CONTENT[7 : 3 * MIB] + CONTENT[:7]
        with pytest.raises(RunError, match="5 bytes came instead of 6"):
            streamed(store, Piece(b"base.tar", 3 * MIB, 6))


@pytest.mark.parametrize("name", ["minio", "seaweedfs"])
def test_range_that_reuses_a_signature_is_judged_as_any_other(name, open_at, request):
    server, fault, requests = request.getfixturevalue(name), None, []
    server.put(place := server.place(), "base.tar", b"0123456789")
    with unreliable(server, lambda method, path: requests.append(path) or fault) as relay:
        store = open_at(relay, place)
        for fault_then, cause in [*((each, "is not the store's") for each in FALSE_ANSWERS), ("absent", "NoSuchKey")]:
            fault, requests[:] = None, []
            assert streamed(store, Piece(b"base.tar", 1, 2)) == b"12"
            assert streamed(store, Piece(b"base.tar", 5, 3)) == b"567"
            assert len(requests) == 2
            fault = fault_then
            with pytest.raises(RunError, match=cause):
                streamed(store, Piece(b"base.tar", 0, 4))


@pytest.mark.skipif(not find_minio(), reason="needs MinIO")
def test_bulk_over_tls_is_intact_or_fails(open_at, workdir, capfd):
    def flip_in_bulk(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if relay.sent_bytes > MIB // 2 else data

    with minio_server(make_certificates(workdir / "tls")) as server:
        store = open_at(server)
        upload(store, store.start_upload("base.tar"))
        assert streamed(store) == CONTENT
        faults = {"cut_after_bytes": MIB // 2, "stall_after_bytes": MIB // 2, "rewrite": flip_in_bulk}
        for name, value in faults.items():
            with Relay(server.port, **{name: value}) as relay:
                seconds = 0.5 if name == "stall_after_bytes" else 30
                # The words for a break depend on whether it meets a large read or a small one.
                with pytest.raises(RunError, match="timed out after" if seconds < 1 else "get object failed"):
                    streamed(open_at(S3Server(relay.port, server.ca), store.location, timeout_seconds=seconds))
    # There would be a notice if the session had not been found.
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("bytes_per_second", "range_bytes"), [(1e3, MIB), (1e12, 8 * MIB)])
def test_ranges_are_small_on_a_slow_link(bytes_per_second, range_bytes, monkeypatch):
    clock, lengths = SimpleNamespace(now=0), []
    monkeypatch.setattr(download, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(download, "LEAST_CONNECTIONS", 2)

    def read_into(piece, view):
        clock.now += piece.length / bytes_per_second
        lengths.append(piece.length)

    views = download.Downloader().stream(read_into, iter([Piece(b"x", 0, 64 * MIB)]), 24 * MIB, CONTEXT)
    assert sum(map(len, views)) == 64 * MIB
    assert max(lengths) == range_bytes
