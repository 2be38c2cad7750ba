"""The filters of a delta, against a model of the directory, with bytes that come in any pieces."""

import random

import pytest

from bbpipe.contracts.news import Upcoming
from bbpipe.contracts.sink import Discard
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.stages.filters.delta import Delta
from bbpipe.workdir.delta.own_pages import DiskPages
from bbpipe.workdir.delta.present import Present
from bbpipe.workdir.journal_format import State

PAGE = 8192
PATH = b"base/5/16384"
READS = ReadSettings(engine="threads", direct="auto", read_bytes=4 * PAGE, memory_bytes=16 * PAGE, queue_depth=4)


class Model(Discard):
    """Does to one file what the writers would, and notes which pages were written."""

    def __init__(self, content):
        self.content, self.pages = None if content is None else bytearray(content), []

    def open(self, entry):
        if entry.keep_bytes is None:
            assert self.content is None
            self.content = bytearray()
        self.content = self.content[: entry.size].ljust(entry.size, b"\0")
        self.offset = entry.part.start if entry.part else 0

    def seek(self, offset):
        assert offset % PAGE == 0
        self.offset = offset

    def write(self, pieces):
        for view in pieces:
            self.pages += range(-(-self.offset // PAGE), -(-(self.offset + len(view)) // PAGE))
            self.content[self.offset : self.offset + len(view)] = view
            self.offset += len(view)


def pages(generator, count):
    """From so few kinds that many are equal, and that some differ only in their last byte."""
    return b"".join(bytes(PAGE - 1) + bytes([generator.randrange(3)]) for _ in range(count))


def give(sink, data, generator):
    view = memoryview(data)
    while view:
        count = generator.choice([1, 512, PAGE, 3 * PAGE + 17, 9 * PAGE])
        sink.write([view[: count // 2], view[count // 2 : count]])
        view = view[count:]


def delta_over(own, tmp_path, context):
    (tmp_path / "base/5").mkdir(parents=True)
    if own is not None:
        (tmp_path / PATH.decode()).write_bytes(own)
    present = Present(State(roots={MAIN: bytes(tmp_path)}), tmp_path.stat().st_uid)
    present.expect_all()
    context.wait, model = lambda fact: None, Model(own)
    return (
        Delta(model, context, present=present, own_pages=lambda _: DiskPages(present, READS, context)),
        model,
        present,
    )


def differing(own, wanted):
    starts = range(0, len(wanted), PAGE)
    return [at // PAGE for at in starts if not (own or b"").startswith(wanted[at : at + PAGE], at)]


@pytest.mark.parametrize("seed", range(60))
def test_exactly_the_pages_that_differ_are_written_whatever_was_foretold(seed, tmp_path, context):
    generator = random.Random(seed)
    own, wanted = (
        pages(generator, 40)[: generator.randrange(-3, 280) * PAGE // 7 * (generator.random() > 0.1)] for _ in "ab"
    )
    own, wanted = (each[: len(each) - len(each) % generator.choice([1, PAGE])] for each in (own, wanted))
    sink, model, _ = delta_over(own, tmp_path, context)
    parts = [range(at, min(at + 9 * PAGE, len(wanted))) for at in range(0, len(wanted), 9 * PAGE)]
    for part in generator.sample(parts, len(parts)) if len(parts) > 1 and seed % 2 else [None]:
        guesses = [Piece(PATH, PAGE * generator.randrange(40), PAGE * 12) for _ in range(generator.randrange(3))]
        sink.tell(Upcoming(guesses))
        sink.open(Entry(MAIN, Kind.FILE, PATH, len(wanted), 0o600, part=part))
        give(sink, wanted[part.start : part.stop] if part else wanted, generator)
        sink.close()
    sink.finish()
    assert (model.content, sorted(model.pages)) == (wanted, differing(own, wanted))
