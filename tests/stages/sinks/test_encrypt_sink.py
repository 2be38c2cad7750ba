"""The lanes' sink and the reading wrapper, with every way in which pieces, chunks, slots and objects can meet."""

import random
import threading
import time

import pytest
from fastcrc import crc32

from bbpipe.contracts.directives import Milestone, decode_directives
from bbpipe.contracts.sink import write_summed
from bbpipe.formats.age.header import CHUNK_BYTES
from bbpipe.pgformats.archives import MAIN, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.checksums import Crc32c
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.store import DecryptingStore
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup
from bbpipe.stages.sinks.encrypt import EncryptedSplice, EncryptSink, ObjectRules
from bbpipe.stages.sinks.splice import Splice

SLOT_BYTES = 256 << 10
SETTINGS = ReadSettings(engine="auto", direct="auto", read_bytes=1 << 17, memory_bytes=4 << 20, queue_depth=8)


def write(key, context, give, lanes=1, **rules):
    """`give` gets the sinks, with an open archive. This returns the objects, and what each mark came after."""
    ring, objects, marks = Ring("", 4, SLOT_BYTES, 4096), {}, {}
    splice = Splice([ring], has_several_lanes=lanes > 1)
    stream = EncryptedSplice(splice, EncryptedBackup(Keyring([key.recipient]), None), ObjectRules(**rules))

    def collect():
        for slot in Inbox([ring], context).slots():
            extent, *rest = decode_directives(slot.directives)
            objects.setdefault(extent.path, bytearray()).extend(slot.data[: extent.length])
            marks.update({mark.token: sum(map(len, objects.values())) for mark in rest})

    (collector := threading.Thread(target=collect, daemon=True)).start()
    sinks = [EncryptSink(stream, context) for _ in range(lanes)]
    sinks[0].open(Entry(MAIN, Kind.FILE, b"base.tar", UNKNOWN_SIZE, 0o600))
    sinks[0].flush()
    give(sinks)
    sinks[-1].close()
    sinks[-1].finish()
    collector.join(30)
    return objects, marks


def some_size(generator):
    return max(0, generator.choice([0, 1, 1, 2, 5]) * CHUNK_BYTES + generator.choice([-1, 0, 0, 0, 1, 512, 40_000]))


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("most_bytes", [float("inf"), 2 * SLOT_BYTES])
def test_objects_decrypt_to_what_was_written(lanes, most_bytes, key, context):
    for seed in range(8):
        generator, content, written = random.Random(seed), bytearray(), {}

        def give(sinks, generator=generator, content=content, written=written):
            for token in range(seed * 2):  # noqa: B023
                sink = generator.choice(sinks)
                pieces = [generator.randbytes(some_size(generator)) for _ in range(generator.randrange(4))]
                sink.write(list(map(memoryview, pieces)))
                sink.flush()
                content += b"".join(pieces)
                if lanes == 1:
                    sink.milestone(Milestone("wal", token))
                    written[token] = len(content)

        objects, marks = write(key, context, give, lanes, most_bytes=most_bytes)
        assert b"".join(map(key.decrypt, objects.values())) == content
        assert max(map(len, objects.values())) <= most_bytes
        assert all(stored_bytes >= written[token] for token, stored_bytes in marks.items())


@pytest.mark.parametrize("lanes", [1, 3])
def test_checksum_that_the_sink_computes_is_that_of_the_content(lanes, key, context):
    generator, checksum, content = random.Random(5), Crc32c(), bytearray()

    def give(sinks):
        for _ in range(40):
            sizes = generator.choices([0, 512, 32768, CHUNK_BYTES, CHUNK_BYTES + 1], [5, 5, 30, 5, 1], k=20)
            pieces, sink = list(map(generator.randbytes, sizes)), generator.choice(sinks)
            write_summed(sink, list(map(memoryview, pieces)), checksum)
            sink.flush()
            content.extend(b"".join(pieces))

    objects, _ = write(key, context, give, lanes)
    assert key.decrypt(objects[b"base.tar.age"]) == content
    assert checksum.value == crc32.iscsi(bytes(content))


def test_object_of_a_quiet_source_ends(key, context):
    def give(sinks):
        sinks[0].write([memoryview(b"first")])
        time.sleep(0.06)
        sinks[0].pause()
        sinks[0].write([memoryview(b"second")])

    objects, _ = write(key, context, give, open_seconds=0.05)
    plain = {name: key.decrypt(each) for name, each in objects.items()}
    assert plain == {b"base.tar.age": b"first", b"base.tar.age.000001": b"second"}


def test_any_ranges_are_read_and_damage_costs_only_its_chunk(key, context, workdir):
    generator = random.Random(3)
    content = generator.randbytes(20 * CHUNK_BYTES)
    (workdir / "base.tar.age").write_bytes(stored := key.encrypt(content))

    def opened():
        folder = Folder(str(workdir))
        return DecryptingStore(folder, folder.items(), Keyring([], [str(key.path)]), None)

    store = opened()
    pieces = [Piece(b"base.tar", some_size(generator), some_size(generator)) for _ in range(60)]
    pieces += [Piece(b"base.tar", len(content) - 1, 1), Piece(b"base.tar", len(content), 0)]
    expected = [content[each.offset :][: each.length] for each in pieces]
    assert [store.read(each) for each in pieces] == expected
    assert b"".join(map(bytes, store.stream(iter(pieces), SETTINGS, context))) == b"".join(expected)

    (workdir / "base.tar.age").write_bytes(
        stored[: 5 * CHUNK_BYTES + 9000] + b"damage" + stored[5 * CHUNK_BYTES + 9006 :]
    )
    views = opened().stream(iter([Piece(b"base.tar", 7, len(content) - 7)]), SETTINGS, context)
    read = b"".join(bytes(each.length) if isinstance(each, Unreadable) else bytes(each) for each in views)
    assert read == content[7 : 5 * CHUNK_BYTES] + bytes(CHUNK_BYTES) + content[6 * CHUNK_BYTES :]
