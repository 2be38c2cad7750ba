"""How a stream of archives is cut into parts and objects, and when an upload calls a mark durable."""

import os
import threading

import pytest

from bbpipe.config import S3, Job, Source, Target
from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.facts import Durable
from bbpipe.contracts.news import ObjectIsDue
from bbpipe.pgformats.archives import MAIN, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.plan.stores import store_at
from bbpipe.stages.sinks.splice import Splice, SpliceSink
from bbpipe.stages.targets.upload.objects import Completion
from bbpipe.stages.targets.upload.parts import Parts, Uploads, UploadShape
from harness.images import MIB
from harness.waiting import wait_until

PART_BYTES = 5 * MIB


@pytest.fixture
def store(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    job = Job(Source(type="backup"), Target(type="blackhole"), s3=S3(endpoint=s3.env["AWS_ENDPOINT_URL"]))
    return store_at(s3.place(), job)


def upload(store, context, give, *, senders, parts_per_object, open_seconds=1000):
    """`give` gets a sink with an open archive."""
    shape = UploadShape(parts_in_flight=2, parts_per_object=parts_per_object, open_seconds=open_seconds)
    uploads, rings = Uploads(store, shape, senders), [Ring("", 2, PART_BYTES, 4096) for _ in range(senders)]
    works = [Parts(uploads, number, Inbox([ring], context), context).send_all for number, ring in enumerate(rings)]
    works.append(lambda: Completion(store, context).follow(uploads.mailbox, senders))
    threads = [threading.Thread(target=work, daemon=True) for work in works]
    for thread in threads:
        thread.start()
    sink = SpliceSink(Splice(rings, has_several_lanes=False), context)
    sink.open(Entry(MAIN, Kind.FILE, b"pg_wal.tar", UNKNOWN_SIZE, 0o600))
    give(sink)
    sink.close()
    sink.finish()
    wait_until(lambda: not any(thread.is_alive() for thread in threads), "the uploads to end")
    uploads.manifest.close()


def test_mark_is_durable_with_its_object(store, context):
    heard = []

    def note_what_can_be_read(fact):
        if isinstance(fact, Durable):
            heard.append((fact, sum(item.size for item in store.items().values())))

    def give(sink):
        for number in range(1, 6):
            sink.write([memoryview(bytes(PART_BYTES - 1))])
            sink.milestone(Milestone("wal", number))
            sink.write([memoryview(bytes(1))])

    context.post = note_what_can_be_read
    upload(store, context, give, senders=2, parts_per_object=3)
    durable = [(fact.token, size // PART_BYTES) for fact, size in heard]
    assert durable == [(3, 3), (5, 5)]


@pytest.mark.parametrize("first_bytes", [99, PART_BYTES, 2 * PART_BYTES], ids=["short", "part", "object"])
def test_object_that_is_due_ends_where_the_archive_stands(first_bytes, s3, store, context):
    content = os.urandom(first_bytes + 99)

    def give(sink):
        sink.write([memoryview(content)[:first_bytes]])
        sink.milestone(Milestone("wal", 1))
        sink.tell(ObjectIsDue())
        wait_until(lambda: Durable("wal", 1) in context.facts, "the mark's answer")
        assert s3.get(store.location, "pg_wal.tar") == content[:first_bytes]
        sink.write([memoryview(content)[first_bytes:]])

    upload(store, context, give, senders=1, parts_per_object=2)
    assert s3.keys(store.location) == ["pg_wal.tar", "pg_wal.tar.000001"]
    assert s3.get(store.location, "pg_wal.tar.000001") == content[first_bytes:]


def test_upload_of_a_source_that_has_gone_quiet_does_not_stay_open(s3, store, context):
    content = os.urandom(2 * PART_BYTES + 99)

    def give(sink):
        sink.write([memoryview(content)[: PART_BYTES + 7]])
        wait_until(lambda: s3.keys(store.location) == ["pg_wal.tar"], "the first object")
        assert not s3.uploads(store.location)
        sink.write([memoryview(content)[PART_BYTES + 7 :]])

    upload(store, context, give, senders=2, parts_per_object=100, open_seconds=0.2)
    assert b"".join(s3.get(store.location, name) for name in s3.keys(store.location)) == content
