"""An upload calls a mark durable only when the bytes before it can be read back from the store."""

from bbpipe.config import S3, Job, Source, Target
from bbpipe.pgformats.archives import MAIN, UNKNOWN_SIZE
from bbpipe.plan.stores import store_at
from bbpipe.stages.facts import Delivered, Durable
from bbpipe.stages.records import Extent, Mark
from bbpipe.stages.targets.upload.parts import Parts, UploadShape
from harness.images import MIB

PART_BYTES = 5 * MIB


def test_mark_is_delivered_with_its_part_and_durable_with_its_object(s3, context, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    job = Job(Source(type="backup"), Target(type="blackhole"), s3=S3(endpoint=s3.env["AWS_ENDPOINT_URL"]))
    store, heard = store_at(s3.place(), job), []

    def note_what_can_be_read(fact):
        if isinstance(fact, Delivered | Durable):
            heard.append((fact, sum(item.size for item in store.items().values())))

    context.post = note_what_can_be_read
    parts = Parts(store, UploadShape(part_bytes=PART_BYTES, parts_in_flight=1, parts_per_object=3), context)
    for number in range(1, 6):
        extent = Extent(MAIN, b"pg_wal.tar", 0o600, UNKNOWN_SIZE, None, 0, 0, opens=number == 1, closes=number == 5)
        parts.take(extent, memoryview(bytes(PART_BYTES)))
        parts.mark(Mark("wal", number * PART_BYTES))

    delivered = [(fact.token // PART_BYTES, size // PART_BYTES) for fact, size in heard if type(fact) is Delivered]
    durable = [(fact.token // PART_BYTES, size // PART_BYTES) for fact, size in heard if type(fact) is Durable]
    assert delivered == [(1, 0), (2, 0), (3, 0), (4, 3)]
    assert durable == [(3, 3), (4, 5)]
