"""Fuzzes one parser with inputs that atheris derives from valid samples. Any exception but FormatError is a finding."""

import io
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris
import bech32
import msgspec

with atheris.instrument_imports(include=["bbpipe"]):
    from bbpipe.formats import frames
    from bbpipe.formats.age.header import parse_header
    from bbpipe.formats.age.keys import Identity
    from bbpipe.formats.age.payload import NewFile, open_payload
    from bbpipe.formats.compression import Decompressor, compress_frame
    from bbpipe.formats.map import tables
    from bbpipe.formats.pages.frames import SPARE_BYTES
    from bbpipe.formats.pages.shapes import guess_shapes
    from bbpipe.pgformats import backup_reply, incremental, label, manifest, tar, wire
    from bbpipe.pgformats._native import regroup, ungroup
    from bbpipe.pgformats.checksums import digest_of
    from bbpipe.pgformats.errors import FormatError
    from bbpipe.pgformats.lsn import WalPoint, WalRange
    from bbpipe.pgformats.summary import summary_rows
    from bbpipe.pgformats.wal import History
    from bbpipe.pgformats.wal.events import events_of
    from bbpipe.pgformats.wal.reader import Reader, read_records, read_segment_header
    from bbpipe.pgformats.wal.records import WalRecord
    from bbpipe.pgformats.wal.scan import Scanner
    from bbpipe.pgformats.wal.walk import Walk
    from bbpipe.repository.encryption.stamp import ObjectStamp
    from bbpipe.repository.record import add_record, find_record
    from bbpipe.repository.wal import note
    from bbpipe.repository.wal.encrypted import readable_note
    from bbpipe.server.page_hashes import apply_difference
    from bbpipe.stages.filters.wal_check import wal_findings
    from bbpipe.workdir import journal_format as records
    from bbpipe.workdir import kept
    from harness.maps import StoredMap
    from harness.pages import PAGE_BYTES, made_up_relation
    from harness.spans import encode_ending
    from harness.streams import member

_POOL, _FORM = bytearray(2 << 20), bytearray(2 << 20)
_IDENTITY = Identity.parse(bech32.bech32_encode("age-secret-key-", bech32.convertbits(bytes(range(32)), 8, 5) or []))


def _pieces(data: bytes) -> list[memoryview]:
    """Split the input into pieces of equal size. Its last byte is not part of them, but chooses that size."""
    step = 1 + 7 * data[-1] if data else 1
    return [memoryview(data)[:-1][start : start + step] for start in range(0, len(data) - 1, step)]


def _wire(data: bytes) -> None:
    for major in (14, 18):
        decoder = backup_reply.ReplyDecoder(major)
        with suppress(FormatError):
            for piece in _pieces(data):
                list(decoder.feed(piece))


def _tar(data: bytes) -> None:
    # The decoder reads no further in a header whose checksum is wrong, so also try the input with checksums repaired.
    sealed = b"".join(
        tar.sealed(bytearray(data[at : at + 512]))
        if data[at + 257 : at + 262] == b"ustar" and at + 512 < len(data)
        else data[at : at + 512]
        for at in range(0, len(data), 512)
    )
    for decoder, stream in ((tar.TarDecoder(lambda error: None), sealed), (tar.TarDecoder(), data)):
        for event in decoder.feed(_pieces(stream)):
            if isinstance(event, tar.TarMember):
                assert not event.path.startswith(b"/") and b".." not in event.path.split(b"/")
        decoder.finish()


def _manifest(data: bytes) -> None:
    manifest.glimpse(data, data)
    decoder = manifest.ManifestDecoder()
    for piece in _pieces(data):
        decoder.feed(piece)
    decoder.finish()


def _lineage(data: bytes) -> None:
    list(read_records(data, 0))
    with suppress(FormatError):
        WalRecord(0, 0, bytes(24) + data).blocks()
    with suppress(FormatError):
        list(summary_rows(data + digest_of("crc32c", data)))
    find_record(data)
    add_record(io.BytesIO(data), None, {})


def _incremental(data: bytes) -> None:
    # The decoder refuses a file whose size does not fit its header. So pad the input to a whole page, and add as many
    # pages as the header declares, modulo 5.
    block_count = data[4] if len(data) > 13 else 0
    data = data[:-1] + bytes(-len(data[:-1]) % 8192 + 8192 * (block_count % 5)) + b"\xff"
    decoder = incremental.IncrementalDecoder(len(data) - 1)
    for piece in _pieces(data):
        list(decoder.feed(piece))


def _index(data: bytes) -> None:
    for compression in frames.SUFFIXES:
        with suppress(FormatError):
            if size := frames.measure_index(compression, data[-frames.TAIL_BYTES :]):
                frames.decode_index(compression, data[-size:], len(data) + 9)


def _map_body(frame_table: bytes, member_table: bytes, bucket: bytes, root: bytes | None) -> tuple[bytes, bytes]:
    """A map's body with these tables, and its root. Without `root`, that is one which fits them."""
    body, refs = bytes(8), []
    for table in (frame_table, member_table, bucket):
        stored = zlib.compress(table, 0)
        refs.append([tables.TableRef(len(body), len(stored))])
        body += stored
    root = root or msgspec.msgpack.encode(tables.Root(7, [tables.MappedArchive(0, 9728, *refs[:2])], refs[2]))
    return body + (stored := zlib.compress(root)) + tables.ROOT_SIZE.pack(len(stored)), root


def _map(data: bytes) -> None:
    """The input is a map's four kinds of table, as they are before compression and checksums, with bars between."""
    frame_table, member_table, bucket, root, *_ = (data + b"|||").split(b"|")
    for each in (root, None):
        with suppress(FormatError):
            found = StoredMap(_map_body(frame_table, member_table, bucket, each)[0]).open()
            found.find(0, b"b")
            for archive in found.archives:
                list(found.frames(archive, 1))
                for mapped in found.members(archive):
                    assert not mapped.path.startswith(b"/") and b".." not in mapped.path.split(b"/")
                    found.block_hashes(mapped)
            found.check()


def _map_sample() -> bytes:
    header = incremental.encode_header(incremental.IncrementalHeader(9, []))
    members = tables.MemberTable(b"00", [b"a", b"b"], [8192, 12], [0o600, 0o600], [b"", header])
    bucket = tables.Bucket(tables.split_key(tables.key_of(0, b"b"), 1)[1], [0])
    first, second, third = map(msgspec.msgpack.encode, (tables.FrameTable([5, 6], [9000, 728]), members, bucket))
    return b"|".join([first, second, third, _map_body(first, second, third, None)[1]])


def _delta(data: bytes) -> None:
    read_segment_header(data)
    with suppress(FormatError):
        apply_difference(memoryview(bytes(8192)), memoryview(data), 1 << 16)


def _journal(data: bytes) -> None:
    for stream in (records.HEADER + records.framed(data[len(records.HEADER) + 12 :]), data):
        state = records.State()
        with suppress(FormatError):
            for record in records.decode(stream):
                state.apply(record)


def _compression(data: bytes) -> None:
    for compression in frames.SUFFIXES:
        decompressor = Decompressor(compression, span=True)
        with suppress(FormatError):
            for piece in _pieces(data):
                list(decompressor.feed(piece))


def _pages(data: bytes) -> None:
    """The input is a regrouped form of one page. It is also the two ends of a page, which must come back."""
    ungroup(bytearray(data + bytes(SPARE_BYTES)), len(data), PAGE_BYTES)
    half = min(len(data), PAGE_BYTES) // 2
    pages = memoryview(3 * (data[:half] + bytes(PAGE_BYTES - 2 * half) + data[len(data) - half :]))
    if form := _regrouped(pages):
        assert ungroup(bytearray(form + bytes(SPARE_BYTES)), len(form), len(pages)) == bytes(pages)


def _regrouped(pages: memoryview) -> bytes:
    shapes = guess_shapes(pages)
    sections = regroup(pages, *shapes, _POOL, _FORM) if shapes else []
    return bytes(_FORM[: sections[-1][0]]) if sections else b""


def _pages_samples() -> list[bytes]:
    pages = [made_up_relation(Random(seed), 1) for seed in range(30)]
    shapes = guess_shapes(memoryview(b"".join(pages)))
    assert shapes
    return pages + [bytes(_FORM[: regroup(page, *shapes, _POOL, _FORM)[-1][0]]) for page in pages]


def _label(data: bytes) -> None:
    for parse in (label.parse_label, label.parse_tablespace_map, lambda text: History.parse(3, text)):
        with suppress(FormatError):
            parse(data)


def _wal(data: bytes) -> None:
    """Scan the input as two WAL segments, each of two pages of 1 KiB. One reader finds the same records in pieces."""
    reader = Reader(0)
    in_pieces = [record for piece in _pieces(data) for stretch in reader.feed(piece) for record in stretch.records]
    assert in_pieces == list(read_records(data[:-1], 0))
    scans = {}
    for number in range(2):
        scanner = Scanner(1, 2048 * number, 2048)
        for piece in _pieces(data[2048 * number :][:2048].ljust(2048, b"\0") + data[-1:]):
            scanner.feed(piece)
        scans[f"{1:08X}{number:016X}"] = scanner.finish()
    wal_findings([WalRange(1, 40, 4000)], 2048, 7, scans)


def _archive(data: bytes) -> None:
    """The input is an archived object, a record, and the start of a segment with pages of 1 KiB."""
    with suppress(FormatError):
        list(note.unpacked(*note.decode_object(data)))
    with suppress(FormatError):
        events_of(WalRecord(0, 0, data.ljust(24, b"\0")), 18)
    walk = Walk(f"{1:08X}{0:016X}", memoryview(data[:32] + struct.pack("<II", 1 << 20, 1024) + data[40:]))
    walk.commits(walk.outline(walk.outline(None)))


def _age(data: bytes) -> None:
    with suppress(FormatError):
        Identity.parse(data.decode("latin-1"))
    if header := parse_header(data):
        with suppress(FormatError):
            readable_note(header)
        if payload := open_payload(header, [_IDENTITY]):
            list(payload.decrypted(_pieces(data[header.length :])))


def _age_sample() -> bytes:
    file = NewFile([_IDENTITY.recipient])
    return file.header(ObjectStamp("7", "a", ("age1",), b"note").stanza) + file.payload.encrypt(0, b"x", is_last=True)


def _wal_sample(magic: int = 0xD118) -> bytes:
    """Two segments for `_wal`, which hold one short record and then one record that fills all the rest."""
    header, pages = struct.pack("<I16x", 25), []
    short = header + digest_of("crc32c", b"x" + header) + b"x"
    for number, owed in enumerate((0, 2984, 1984, 1000)):
        starts_segment = number % 2 == 0
        # Flag 1 says that the page continues a record, and flag 2 that it has the long header.
        flags = (1 if owed else 0) | (2 if starts_segment else 0)
        page = struct.pack("<HHIQI4x", magic, flags, 1, 1024 * number, owed)
        if starts_segment:
            page += struct.pack("<QII", 7, 2048, 1024)
        pages.append(page)
    pages[0] += short.ljust(32, b"\0") + struct.pack("<I", 952 + 2984)
    return b"".join(page.ljust(1024, b"\0") for page in pages) + b"\xff"


def _samples() -> dict[Callable[[bytes], None], list[bytes]]:
    def result(*row: bytes | None) -> bytes:
        return wire.encode_message(b"T") + wire.encode_row(list(row)) + wire.encode_message(b"C")

    copy = [(b"H", b""), (b"d", b"nbase.tar\0\0"), (b"d", b"dabc"), (b"d", b"p" + bytes(8)), (b"d", b"m"), (b"c", b"")]
    reply = result(b"0/1", b"1") + result(None, None, b"1") + b"".join(wire.encode_message(*each) for each in copy)
    encoder, file = (
        manifest.ManifestEncoder(7),
        manifest.ManifestFile(b"backup_label", 1, "crc32c", b"abcd", "2026-01-02 03:04:05 GMT"),
    )
    pax = bytearray(member(tar.Kind.FILE, b"pax", b"12 path=abc\n"))
    pax[156:157] = b"x"
    batch = records.Kept(kept.HighWater(WalPoint(1, 2), ((1, 2),)), [kept.KeptFile(b"a", 1)])
    return {
        _wire: [reply + result(b"0/2", b"1") + wire.encode_message(b"C") + b"\xff"],
        _tar: [
            bytes(pax)
            + member(tar.Kind.FILE, b"a/b", b"abc")
            + member(tar.Kind.LINK, b"l", link_target=b"/x")
            + b"\xff"
        ],
        _manifest: [encoder.add(file) + encoder.finish([WalRange(1, 1, 2)]) + b"\x09"],
        _incremental: [incremental.encode_header(incremental.IncrementalHeader(9, [1, 2, 5]))[:64]],
        _index: [encode_ending(each, [frames.Span(0, 9, 9)], 0) for each in frames.SUFFIXES],
        _delta: [b"\0\0\0\3\0\0abc"],
        _map: [_map_sample()],
        _journal: [records.HEADER + records.encode(each) for each in (batch, records.Places({0: b"a"}, [], []))],
        _compression: [
            compress_frame(frames.Method(each, 1), memoryview(b"abc" * 999)) + b"\x01" for each in frames.SUFFIXES
        ],
        _lineage: [
            _wal_sample(),
            struct.pack("<7I2H", 0x652B137B, 1663, 5, 9, 0, 4, 1, 1, 7) + bytes(24),
            b',\n{ "Path": "pg_wal/bbpipe-record-1:00000000:{}", "Size": 0 }\n],\n"WAL-Ranges"',
        ],
        _age: [_age_sample() + b"\x01"],
        _wal: [_wal_sample(), _wal_sample(0xD122)],
        _archive: [
            _wal_sample()[:2048],
            note.encode_object(note.Note(name="a", system_id=7, size=1, frame_bytes=1, frame_digest=""), b"x"),
        ],
        _pages: _pages_samples(),
        _label: [
            b"5 /a\\\nb\n",
            b"1\t0/5\treason\n",
            b"START WAL LOCATION: 0/1 (file " + b"0" * 24 + b")\nCHECKPOINT LOCATION: 0/1\nBACKUP METHOD: streamed\n"
            b"BACKUP FROM: primary\nSTART TIME: now\nLABEL: x\nSTART TIMELINE: 1\n",
        ],
    }


def main(name: str, seconds: str) -> None:
    [(parse, samples)] = [each for each in _samples().items() if each[0].__name__ == f"_{name}"]

    def try_one(data: bytes) -> None:
        with suppress(FormatError):
            parse(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, sample in enumerate(samples):
            Path(corpus, str(number)).write_bytes(sample)
        atheris.Setup([name, corpus, f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1024"], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
