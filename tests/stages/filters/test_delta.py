"""The filters of a delta, against a model of the directory, with bytes that come in any pieces."""

import random

import pytest

from bbpipe.contracts.news import Upcoming
from bbpipe.contracts.sink import Discard
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.relations import incremental_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.path_map import PathMap
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.stages.filters.combination import Combination
from bbpipe.stages.filters.combine import Combine
from bbpipe.stages.filters.delta import Delta
from bbpipe.workdir.delta.own_pages import DiskPages
from bbpipe.workdir.delta.present import Present
from bbpipe.workdir.journal_format import State

PAGE = 8192
PATH = b"base/5/16384"
LABEL = b"""START WAL LOCATION: 0/2000028 (file 000000010000000000000002)
CHECKPOINT LOCATION: 0/2000060
BACKUP METHOD: streamed
BACKUP FROM: primary
START TIME: 2024-01-01 00:00:00 UTC
LABEL: nightly
START TIMELINE: 1
"""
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


@pytest.mark.parametrize("seed", range(80))
@pytest.mark.parametrize("is_delta", [True, False])
def test_newest_first_gives_what_oldest_first_does_and_each_page_once(is_delta, seed, tmp_path, context):
    generator = random.Random(seed)
    base = pages(generator, 30)[: generator.randrange(30) * PAGE + (seed % 9 == 0) * 700]
    wanted, files = bytearray(base), [(PATH, base)]
    for _ in range(generator.randint(1, 4)):
        keep = generator.choice([len(wanted) // PAGE, generator.randrange(35)])
        numbers = sorted(generator.sample(range(35), generator.choice([0, generator.randrange(9)])))
        blocks = {number: pages(generator, 1) for number in numbers}
        size = max([keep, *(number + 1 for number in blocks)]) * PAGE
        wanted = wanted[: keep * PAGE].ljust(size, b"\0")
        for number, page in blocks.items():
            wanted[number * PAGE : (number + 1) * PAGE] = page
        header = encode_header(IncrementalHeader(keep, numbers))
        files.append((incremental_path(PATH), header + b"".join(blocks.values())))

    own = None if seed % 5 == 0 or not is_delta else pages(generator, generator.randrange(36))
    delta, model, present = delta_over(own, tmp_path, context)
    contents = [PathMap() for _ in files]
    for paths, (path, _) in zip(contents, files, strict=True):
        paths[path] = b""
    combination = Combination(contents, [None] * len(files), LABEL, ())
    onward, present = (delta, present) if is_delta else (model, None)
    for number, (path, content) in reversed(list(enumerate(files))):
        sink = Combine(onward, context, combination=combination, backup=number, found=pytest.fail, present=present)
        sink.open(Entry(MAIN, Kind.FILE, path, len(content), 0o600))
        give(sink, content, generator)
        sink.close()
    sink.finish()
    assert (model.content, sorted(model.pages)) == (wanted, differing(own, bytes(wanted)))
    is_whole = combination.open_pages.changed_size(0, len(base)) is None
    assert not is_whole or wanted == base
