"""The decoders of streams give the same result however the input is split, and only FormatError for bad input."""

import contextlib
import io
import json
import random
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbpipe.formats.compression import OUTPUT_BYTES, Decompressor, compress_frame, crc32
from bbpipe.formats.frames import GZIP_HEADER, Method, Span
from bbpipe.pgformats import backup_reply, tar, wire
from bbpipe.pgformats.checksums import DIGEST_BYTES, digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestEncoder, ManifestFile, ManifestRewriter, with_content
from harness.spans import encode_ending
from harness.streams import flip_bit, member

seeds = st.integers(0, 2**32)
names = st.binary(min_size=1, max_size=40).filter(lambda name: not set(name) & set(b"/\0") and name.strip(b"."))
files = st.dictionaries(names, st.binary(max_size=1500), max_size=6)


def split(data, seed):
    """Pieces of one byte up to several blocks."""
    generator, view = random.Random(seed), memoryview(data)
    while view:
        size = generator.choice([1, 2, 5, 6, 7, 511, 512, 513, 5000])
        yield view[:size]
        view = view[size:]


def untar(data, seed=0):
    decoder, found = tar.TarDecoder(), {}
    for piece in split(data, seed):
        for event in decoder.feed([piece]):
            if isinstance(event, tar.TarMember):
                found[path := event.path] = b""
            elif isinstance(event, tar.Body):
                found[path] += b"".join(event.pieces)
    decoder.finish()
    return found


@given(files, seeds)
def test_tar_reads_what_we_write_and_so_does_python(contents, seed):
    data = b"".join(member(tar.Kind.FILE, *item) for item in contents.items()) + tar.TERMINATOR
    assert untar(data, seed) == contents
    with tarfile.open(fileobj=io.BytesIO(data), encoding="latin-1") as archive:
        assert {each.name.encode("latin-1"): archive.extractfile(each).read() for each in archive} == contents


@pytest.mark.parametrize("dialect", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_reads_long_names_in_every_dialect(dialect):
    name = "d" * 90 + "/" + "f" * 90
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=dialect) as archive:
        (info := tarfile.TarInfo(f"./{name}")).size = 3
        archive.addfile(info, io.BytesIO(b"abc"))
    assert untar(data.getvalue()) == {name.encode(): b"abc"}


def test_tar_header_holds_a_size_over_8_gib():
    header = tar.make_header(tar.Kind.FILE, b"big", 9 << 30, 0o600, mtime=0, uid=3_000_000, gid=0)
    [event] = tar.TarDecoder().feed([memoryview(header)])
    assert event.size == tarfile.TarInfo.frombuf(header, "ascii", "strict").size == 9 << 30


@pytest.mark.parametrize("name", [b"/etc/passwd", b"../x", b"a/../../x", b"a/.."])
def test_tar_refuses_a_name_that_leads_out(name):
    with pytest.raises(FormatError, match="leads outside"):
        untar(member(tar.Kind.FILE, name))


@given(st.integers(0, 147) | st.integers(156, 511))
def test_tar_notices_a_flipped_bit_in_a_header(offset):
    with pytest.raises(FormatError):
        untar(flip_bit(member(tar.Kind.FILE, b"name", b"content"), offset))


@given(st.integers(1, 1023))
def test_tar_notices_an_archive_that_is_cut_short(length):
    with pytest.raises(FormatError, match="ends inside"):
        untar(member(tar.Kind.FILE, b"name", b"content")[:length])


def reply(major, pieces):
    def result(*rows):
        return wire.encode_message(b"T") + b"".join(map(wire.encode_row, rows)) + wire.encode_message(b"C")

    prefix = b"d" if major >= 15 else b""
    notice = wire.encode_report(wire.ServerReport(False, "NOTICE", "00000", "hello", None, None))
    return b"".join(
        [
            result([b"0/100", b"1"]) + result([None, None, b"7"]) + wire.encode_message(b"H"),
            wire.encode_message(b"d", b"nbase.tar\0\0") if prefix else b"",
            notice.join(wire.encode_message(b"d", prefix + piece) for piece in pieces),
            wire.encode_message(b"c") + result([b"0/200", b"1"]) + wire.encode_message(b"C"),
        ]
    )


def decode_reply(major, data, seed):
    decoder = backup_reply.ReplyDecoder(major)
    return [event for piece in split(data, seed) for event in decoder.feed(piece)]


@given(st.sampled_from([14, 18]), st.lists(st.binary(max_size=700), max_size=8), seeds)
def test_reply_gives_its_data_whatever_the_split(major, pieces, seed):
    events = decode_reply(major, reply(major, pieces), seed)
    assert b"".join(b"".join(event.pieces) for event in events if isinstance(event, wire.Data)) == b"".join(pieces)
    assert events[0] == backup_reply.Started(0x100, 1, [backup_reply.Archive(0, b"", 7168)])
    assert events[-2] == backup_reply.Ended(0x200, 1)
    assert isinstance(events[-1], backup_reply.Succeeded)


@settings(max_examples=300)
@given(st.sampled_from([14, 18]), st.data(), seeds)
def test_reply_that_is_cut_or_damaged_never_raises_another_error(major, data, seed):
    whole = reply(major, [b"abc", b"def"])
    offset = data.draw(st.integers(0, len(whole) - 1))
    assert not any(isinstance(event, backup_reply.Succeeded) for event in decode_reply(major, whole[:offset], seed))
    with contextlib.suppress(FormatError):
        decode_reply(major, whole[:offset] + data.draw(st.binary(max_size=4)) + whole[offset + 1 :], seed)


def test_message_past_the_limit_is_refused_from_its_header():
    with pytest.raises(FormatError, match="limit"):
        decode_reply(18, b"N" + (1 << 30).to_bytes(4), 0)


def manifest(contents, algorithm="crc32c"):
    listed = [ManifestFile(path, len(data), algorithm, digest_of(algorithm, data)) for path, data in contents.items()]
    encoder = ManifestEncoder(7)
    return listed, b"".join(map(encoder.add, listed)) + encoder.finish([WalRange(1, 0x100, 0x200)])


def decode_manifest(data, seed=0):
    decoder = ManifestDecoder()
    return [file for piece in split(data, seed) for file in decoder.feed(piece)], decoder.finish()


@given(files, st.sampled_from(list(DIGEST_BYTES)), seeds)
def test_manifest_is_json_and_reads_back_with_any_names(contents, algorithm, seed):
    listed, data = manifest(contents, algorithm)
    found, summary = decode_manifest(data, seed)
    assert (found, summary.system_id, summary.wal_ranges) == (listed, 7, (WalRange(1, 0x100, 0x200),))
    assert len(json.loads(data)["Files"]) == len(contents)


@settings(max_examples=300)
@given(st.data())
def test_manifest_notices_any_flipped_bit_or_cut(data):
    _, whole = manifest({b"a": b"1", b'q"}': b"2"})
    offset = data.draw(st.integers(0, len(whole) - 1))
    for damaged in (flip_bit(whole, offset), whole[:offset]):
        with pytest.raises(FormatError):
            decode_manifest(damaged)


@given(files, seeds)
def test_rewritten_manifest_has_the_new_entries_and_the_old_wal_ranges(contents, seed):
    def rewrite(file):
        return with_content(file, b"new") if file.size % 2 else None

    (_, old), (added, _) = manifest(contents), manifest({b"a/dded": b"1"})
    rewriter = ManifestRewriter(ManifestEncoder(7), rewrite)
    new = b"".join(map(rewriter.feed, split(old, seed))) + rewriter.finish(added)
    expected = {path: b"new" for path, data in contents.items() if len(data) % 2} | {b"a/dded": b"1"}
    assert new == manifest(expected)[1]


@settings(max_examples=300)
@given(st.data())
def test_rewriting_never_gives_a_damaged_manifest_a_good_checksum(data):
    _, whole = manifest({b"a": b"1", b'q"}': b"2"})
    offset = data.draw(st.integers(0, len(whole) - 1))
    for damaged in (flip_bit(whole, offset), whole[:offset]):
        with pytest.raises(FormatError):
            list(ManifestRewriter(ManifestEncoder(7), lambda file: file).pieces([damaged]))


def test_crc32c_is_written_as_the_server_writes_it():
    assert digest_of("crc32c", b"123456789").hex() == "839206e3"


def compressed(compression, parts):
    frames = [compress_frame(Method(compression, 1), memoryview(part)) for part in parts]
    spans = [Span(0, sum(map(len, frames)), sum(map(len, parts)))]
    start = GZIP_HEADER if compression == "gzip" else b""
    return start + b"".join(frames) + encode_ending(compression, spans, crc32(b"".join(parts)))


def decompress(compression, pieces):
    decompressor = Decompressor(compression)
    outputs = [output for piece in pieces for output in decompressor.feed(piece)]
    decompressor.finish()
    return outputs


@pytest.mark.parametrize("compression", ["gzip", "lz4", "zstd"])
class TestCompression:
    @given(st.lists(st.binary(min_size=1, max_size=3000), min_size=1, max_size=4), seeds)
    def test_frames_read_back_as_one_stream(self, compression, parts, seed):
        assert b"".join(decompress(compression, split(compressed(compression, parts), seed))) == b"".join(parts)

    def test_output_comes_in_bounded_pieces(self, compression):
        outputs = decompress(compression, [memoryview(compressed(compression, [bytes(32 * OUTPUT_BYTES)]))])
        assert sum(map(len, outputs)) == 32 * OUTPUT_BYTES
        assert max(map(len, outputs)) <= OUTPUT_BYTES

    def test_stream_that_is_cut_short_is_refused(self, compression):
        with pytest.raises(FormatError, match="cut short"):
            decompress(compression, [memoryview(compressed(compression, [b"abc" * 999])[:-3])])
