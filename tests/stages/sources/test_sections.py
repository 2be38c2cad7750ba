"""A chain with maps, read in sections by readers in any order, against a model of one file in the directory."""

import gc
import random
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest

from bbpipe.contracts.sink import Discard
from bbpipe.formats.compression import Decompressor, compress_frame
from bbpipe.formats.frames import Method
from bbpipe.formats.map.encoder import Row
from bbpipe.formats.map.reader import MappedFrame
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestEncoder, ManifestFile
from bbpipe.pgformats.relations import incremental_path
from bbpipe.pgformats.tar import Kind, make_header, padding_bytes
from bbpipe.pipeline._native import array_hashes
from bbpipe.pipeline.reads import ReadSettings
from bbpipe.repository.backup import StoredArchive
from bbpipe.repository.stored_file import stored_file
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.filters.delta import Delta
from bbpipe.stages.filters.part_tally import PartTally
from bbpipe.stages.filters.verify import VerifyAtOnce
from bbpipe.stages.sources.stored import sections, selection
from bbpipe.stages.sources.stored.chain import fetcher, layers, spool
from bbpipe.stages.sources.stored.chain.combination import Bases, Combination
from bbpipe.stages.sources.stored.chain.combine import Combine
from bbpipe.stages.sources.stored.chain.contents import Contents, Numbering
from bbpipe.stages.sources.stored.chain.overlays import Overlays
from bbpipe.stages.sources.stored.chain.result import Result
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup
from bbpipe.stages.sources.stored.selection import Needs, Selector
from bbpipe.stages.sources.stored.tar_cursor import TarCursor
from bbpipe.stages.sources.stored.task_reader import TaskReader
from bbpipe.stages.sources.stored.tasks import divide_by_map, divided_paths
from bbpipe.workdir.delta.own_pages import DiskPages
from bbpipe.workdir.delta.present import Present
from bbpipe.workdir.journal_format import State
from harness.maps import StoredMap, map_body

PAGE, SEED = 8192, 7
PATH = b"base/5/16384"
READS = ReadSettings(engine="threads", direct="off", read_bytes=4 * PAGE, memory_bytes=16 * PAGE, queue_depth=4)
LABEL = b"""START WAL LOCATION: 0/2000028 (file 000000010000000000000002)
CHECKPOINT LOCATION: 0/2000060
BACKUP METHOD: streamed
BACKUP FROM: primary
START TIME: 2024-01-01 00:00:00 UTC
LABEL: nightly
START TIMELINE: 1
"""


@pytest.fixture(autouse=True)
def small_sections(monkeypatch):
    monkeypatch.setattr(sections, "MIN_SECTION_BYTES", 5 * PAGE)
    monkeypatch.setattr(sections, "HEAD_BYTES", PAGE)
    monkeypatch.setattr(selection, "GAP_PAGES", 2)
    for module in (layers, spool):
        monkeypatch.setattr(module, "PATCH_FRAME_BYTES", 2 * PAGE)
    monkeypatch.setattr(fetcher, "MIN_REQUEST_BYTES", PAGE)
    monkeypatch.setattr(fetcher, "GAP_BYTES", 100)


class File(Discard):
    """Does to `PATH` what the writers would, and notes which pages were written."""

    def __init__(self, content):
        self.content, self.pages = None if content is None else bytearray(content), []

    def open(self, entry):
        self.offset = entry.part.start if entry.part else 0
        self.is_open = entry.path == PATH
        if self.is_open:
            if entry.keep_bytes is None and not self.offset:
                assert self.content is None
                self.content = bytearray()
            self.content = self.content[: entry.size].ljust(entry.size, b"\0")

    def seek(self, offset):
        self.offset = offset

    def write(self, pieces):
        for view in pieces if self.is_open else ():
            self.pages += range(-(-self.offset // PAGE), -(-(self.offset + len(view)) // PAGE))
            self.content[self.offset : self.offset + len(view)] = view
            self.offset += len(view)


def pages(generator, count):
    return b"".join(bytes([generator.randrange(3)]) * PAGE for _ in range(count))


def stored(folder, path, content, generator, found, *, detail=b"", is_audited=False, hashed=None, listed=None):
    """A backup of the file between two others. Its map and its manifest may be those of other content."""
    files = {b"before": generator.randbytes(700), path: content, b"after": b""}
    tar = b"".join(
        make_header(Kind.FILE, name, len(data), 0o600, mtime=0, uid=0, gid=0) + data + bytes(padding_bytes(len(data)))
        for name, data in files.items()
    )
    compression, frames, packed = generator.choice([None, "lz4", "zstd"]), [], [tar]
    if compression:
        cuts = [0, *sorted(generator.sample(range(1, len(tar)), 1 + len(tar) // (3 * PAGE))), len(tar)]
        packed = [compress_frame(Method(compression, 1), memoryview(tar)[at:end]) for at, end in pairwise(cuts)]
        frames = [(len(frame), end - at) for frame, (at, end) in zip(packed, pairwise(cuts), strict=True)]
    rows = [Row(b"0", name, len(data), 0o600, detail if name == path else b"") for name, data in files.items()]
    count = len(content) // PAGE
    hashes = array_hashes((hashed or content)[: count * PAGE], count, SEED) if count else b""

    files[path], encoder = listed or content, ManifestEncoder(1)
    entries = [ManifestFile(name, len(data), "crc32c", digest_of("crc32c", data)) for name, data in files.items()]
    folder.mkdir()
    (folder / "manifest").write_bytes(b"".join(map(encoder.add, entries)) + encoder.finish([WalRange(1, 0, 1)]))
    (folder / "base.tar").write_bytes(b"".join(packed))
    store = Folder(str(folder))
    archive, manifest = (stored_file(store, store.items(), name) for name in ("base.tar", "manifest"))
    return MappedBackup(
        backup=SimpleNamespace(store=store, archives={MAIN: StoredArchive(archive, compression)}, judging=nullcontext),
        map=StoredMap(map_body({MAIN: rows}, {MAIN: frames}, hashes)).open(),
        manifest=manifest,
        is_audited=is_audited,
        found=found,
    )


def intake_of(context):
    return SimpleNamespace(context=context, count=lambda chunk: chunk, count_bytes=lambda count: None)


def read(source, onward, generator, context, needs=None, overlays=None):
    """Gives the heads first, and the other sections in any order. Returns how many of those divide a file."""
    tasks = divide_by_map(source, generator.choice([2, 3]), [], in_order=False, newer_backups=0)
    tasks = sorted(
        (task for task in tasks if isinstance(task, sections.TarSection)),
        key=lambda task: (not task.is_head, generator.random()),
    )
    parts = PartTally(divided := divided_paths(source, tasks))
    sink = VerifyAtOnce(onward, context, listing=source.listing, parts=parts, found=source.found, can_be_kept=None)
    selector, intake = Selector(source, needs, overlays, context), intake_of(context)
    for task in tasks:
        selected = selector.select(task)
        # A store's chunks never reach over two pieces, but they do reach over frames.
        chunks = (memoryview(source.backup.store.read(piece)) for piece in selected.pieces)
        TaskReader(chunks, sink, intake, source.found).read_section(selected)
        assert next(chunks, None) is None
    selector.close()
    assert not list(source.listing.unseen())
    return len(divided)


def random_chain(generator, incrementals, folder):
    """Returns the backups, each one's file, and what they add up to. A base may end inside a page."""
    base = pages(generator, generator.randrange(45)) + generator.choice([b""] * 8 + [b"x" * 700]) * bool(incrementals)
    wanted, files = bytearray(base), [base]
    chain = [stored(folder / "0", PATH, base, generator, pytest.fail)]
    for number in range(1, 1 + incrementals):
        keep = generator.choice([len(wanted) // PAGE, generator.randrange(50)])
        start = generator.randrange(45)
        run = range(start, start + generator.choice([0, 0, 15]))
        blocks = sorted({*run, *generator.sample(range(45), generator.choice([0, 6]))})
        content = pages(generator, len(blocks))
        header = IncrementalHeader(keep, blocks)
        wanted = wanted[: keep * PAGE].ljust(header.result_blocks * PAGE, b"\0")
        for index, block in enumerate(blocks):
            wanted[block * PAGE : (block + 1) * PAGE] = content[index * PAGE : (index + 1) * PAGE]
        files.append(encode_header(header) + content)
        detail = files[-1][: 12 + 4 * len(blocks)]
        path = incremental_path(PATH)
        chain.append(stored(folder / str(number), path, files[-1], generator, pytest.fail, detail=detail))
    return chain, files, wanted


def combination_of(chain, spooled, folder):
    numbering = Numbering(chain[-1].listing)
    contents = [
        Contents.of_paths(source.listing, numbering) if number in spooled else Contents.of_map(source.map, numbering)
        for number, source in enumerate(chain)
    ]
    patches = spool.PatchSpool(str(folder), encrypts=len(spooled) > 1)
    by_number = {
        number: spool.SpooledLayer(each, pytest.fail, patches)
        if number in spooled
        else layers.MappedLayer(each, source)
        for number, (each, source) in enumerate(zip(contents, chain, strict=True))
    }
    return Combination(Bases(numbering, contents), by_number, (), 0o600)


def stream(sink, path, content, generator):
    """As from a backup without a map, in any pieces."""
    sink.open(Entry(MAIN, Kind.FILE, path, len(content), 0o600))
    view = memoryview(content)
    while view:
        count = generator.choice([1, 512, PAGE, 3 * PAGE + 17, 9 * PAGE])
        sink.write([view[: count // 2], view[count // 2 : count]])
        view = view[count:]
    sink.close()


@pytest.mark.parametrize("seed", range(400))
def test_each_page_that_is_needed_is_written_once(seed, tmp_path, context):
    generator, context.wait = random.Random(seed), lambda fact: None
    chain, files, wanted = random_chain(generator, seed % 5, tmp_path)
    unmapped = {number for number in range(len(chain)) if generator.random() < 0.25}
    own = pages(generator, generator.randrange(50)) if seed % 3 else None
    (tmp_path / "own/base/5").mkdir(parents=True)
    if own is not None:
        (tmp_path / "own" / PATH.decode()).write_bytes(own)
    present = Present(State(roots={MAIN: bytes(tmp_path / "own")}), tmp_path.stat().st_uid)
    present.expect_all()

    def own_pages(context):
        return DiskPages(present, READS, context)

    file, listings = File(own), [source.listing for source in chain]
    delta = Delta(file, context, present=present, own_pages=own_pages)
    combination = combination_of(chain, unmapped, tmp_path)
    result = Result(combination, listings, LABEL, left_out=(), algorithm="crc32c", sums_all=False)
    settings = fetcher.FetchSettings(layers=len(chain), threads=2, memory_bytes=generator.choice([2, 60]) * PAGE)
    overlays = Overlays(combination, fetcher.PatchFetcher(settings, intake_of(context)))
    for number, source in reversed(list(enumerate(chain))):
        sink = Combine(delta, context, overlays=overlays, result=result, backup=number)
        if number not in unmapped:
            needs = Needs(backup=number, present=present, own_pages=own_pages if own else None)
            read(source, sink, generator, context, needs, overlays)
        elif number:
            number_of = partial(combination.bases.patch_number, number)
            sink = spool.TakePatches(sink, context, layer=combination.layers[number], number_of=number_of)
            stream(sink, incremental_path(PATH), files[number], generator)
        else:
            stream(sink, PATH, files[0], generator)
    delta.finish()

    starts = range(0, len(wanted), PAGE)
    assert file.content == wanted
    assert sorted(file.pages) == [
        at // PAGE for at in starts if not (own or b"").startswith(wanted[at : at + PAGE], at)
    ]
    manifest = b"".join(result.manifest(chain[-1].manifest))
    [listed] = (each for each in ManifestDecoder().feed(manifest) if each.path == PATH)
    assert listed.size == len(wanted)
    assert listed.digest in (digest_of("crc32c", bytes(wanted)), *([b""] if own else []))


@pytest.mark.parametrize("seed", range(10))
def test_a_divided_file_is_held_against_the_manifest_and_an_audit_against_the_map(seed, tmp_path, context):
    generator, findings = random.Random(seed), []
    other = bytearray(content := pages(generator, 40))
    other[(page := generator.randrange(40)) * PAGE + 5] ^= 4

    source = stored(tmp_path / "manifest", PATH, content, generator, findings.append, listed=other)
    assert read(source, File(None), generator, context) == 1
    assert findings == ['"base/5/16384" does not match its checksum in the manifest']

    findings.clear()
    source = stored(tmp_path / "map", PATH, content, generator, findings.append, hashed=other, is_audited=True)
    read(source, File(None), generator, context)
    assert findings == [f'base.tar: page {page} of "base/5/16384" does not match its hash in the map']


def test_an_audit_holds_an_incremental_files_blocks_against_the_map(tmp_path, context):
    generator, findings = random.Random(0), []
    content, other = (encode_header(IncrementalHeader(9, [block])) + bytes(PAGE) for block in (3, 4))
    path = incremental_path(PATH)
    source = stored(tmp_path / "0", path, content, generator, findings.append, detail=other[:16], is_audited=True)
    read(source, File(None), generator, context)
    assert findings == ['base.tar: the header of "base/5/INCREMENTAL.16384" does not match the map']


def test_a_finished_cursor_frees_its_codec_without_the_collector():
    """A reader has one for each section, and the collector may not come by for hundreds of them."""
    frame = compress_frame(Method("lz4", 1), memoryview(bytes(PAGE)))
    gc.collect()
    gc.disable()
    try:
        TarCursor([MappedFrame(0, PAGE, 0, len(frame))], "lz4", lambda size: iter([memoryview(frame)])).finish()
        assert not any(isinstance(each, Decompressor) for each in gc.get_objects(0))
    finally:
        gc.enable()
