"""The small formats read back what was written, and give only FormatError for anything else."""

import contextlib
import time
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict

from bbpipe.formats import frames
from bbpipe.pgformats import incremental, label, wal
from bbpipe.pgformats.control import parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, WalRange, format_lsn, parse_lsn
from bbpipe.pgformats.recovery import primary_conninfo, settings_text
from bbpipe.pgformats.relations import SEGMENT_BLOCKS, incremental_path, parse_relation_path, whole_path
from bbpipe.pgformats.wire import parse_row
from harness.spans import encode_ending
from harness.streams import flip_bit

lsns = st.integers(0, 2**64 - 1)
texts = st.text(st.characters(exclude_characters="\0", codec="utf-8"), min_size=1)
compressions = st.sampled_from(list(frames.SUFFIXES))


@given(lsns)
def test_lsn_reads_back(lsn):
    assert parse_lsn(format_lsn(lsn)) == lsn


@given(st.integers(1, 2**32 - 1), lsns, st.sampled_from([1 << 20, 16 << 20, 1 << 30]))
def test_segment_name_gives_the_segments_start(timeline, lsn, size):
    name = wal.segment_name(timeline, lsn, size)
    fields = [int(name[at : at + 8], 16) for at in (0, 8, 16)]
    assert (len(name), fields[0], (fields[1] << 32) + fields[2] * size) == (24, timeline, lsn - lsn % size)


def test_end_on_a_boundary_needs_no_further_segment():
    assert list(wal.segments_of([WalRange(1, 0xFF000028, 1 << 32)], 16 << 20)) == ["0000000100000000000000FF"]


@given(st.dictionaries(st.integers(1, 2**32 - 1), st.binary(min_size=1)))
def test_tablespace_map_holds_any_path(paths):
    assert label.parse_tablespace_map(label.format_tablespace_map(paths)) == paths


@given(texts, st.booleans())
def test_label_text_cannot_pass_for_a_field(text, is_incremental):
    full = (
        "START WAL LOCATION: 0/2000028 (file 000000010000000000000002)\nCHECKPOINT LOCATION: 0/2000060\n"
        "BACKUP METHOD: streamed\nBACKUP FROM: standby\nSTART TIME: 2026-01-02 03:04:05 UTC\n"
        f"LABEL: {text}\nSTART TIMELINE: 9\nINCREMENTAL FROM LSN: 9/9\nSTART TIMELINE: 3\n"
    ).encode()
    data = full + b"INCREMENTAL FROM LSN: 0/28\nINCREMENTAL FROM TLI: 2\n" * is_incremental
    parsed = label.parse_label(data)
    assert parsed.start == WalPoint(3, 0x2000028)
    assert parsed.parent_start == (WalPoint(2, 0x28) if is_incremental else None)
    assert label.without_incremental_lines(data) == full


@given(st.integers(0, 2**32), st.sampled_from([("UTC", 0), ("+0545", 345), ("-03", -180), ("IST", 330), ("HST", -600)]))
def test_label_gives_the_latest_time_that_its_zone_allows(seconds, zone):
    name, minutes = zone
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds + 60 * minutes))
    data = (
        "START WAL LOCATION: 0/28 (file 000000010000000000000000)\nCHECKPOINT LOCATION: 0/60\n"
        f"BACKUP METHOD: streamed\nBACKUP FROM: primary\nSTART TIME: {moment} {name}\nLABEL: \nSTART TIMELINE: 1\n"
    )
    latest_seconds = label.parse_label(data.encode()).latest_start_seconds
    assert seconds < latest_seconds < seconds + 86400 if name.endswith("ST") else latest_seconds == seconds


@given(st.integers(0, SEGMENT_BLOCKS), st.sets(st.integers(0, SEGMENT_BLOCKS - 1)))
def test_incremental_header_reads_back(truncation, blocks):
    header = incremental.IncrementalHeader(truncation, tuple(sorted(blocks)))
    assert incremental.decode_header(incremental.encode_header(header), header.file_bytes) == header
    with pytest.raises(FormatError):
        incremental.decode_header(incremental.encode_header(header), header.file_bytes + 1)


@given(compressions, st.lists(st.tuples(st.integers(1, 2**40), st.integers(1, 2**40)), max_size=5), st.data())
def test_index_reads_back_and_a_flipped_bit_never_gives_other_spans(compression, sizes, data):
    start = len(frames.GZIP_HEADER) * (compression == "gzip")
    offsets = list(accumulate((stored for stored, _ in sizes), initial=start))
    spans = [frames.Span(offset, *size) for offset, size in zip(offsets, sizes, strict=False)]
    ending = encode_ending(compression, spans, 7)
    assert frames.measure_index(compression, ending[-frames.TAIL_BYTES :]) == len(ending)
    assert frames.decode_index(compression, ending, offsets[-1] + len(ending)) == spans
    damaged = flip_bit(ending, data.draw(st.integers(0, len(ending) - 1)))
    with contextlib.suppress(FormatError):
        assert frames.decode_index(compression, damaged, offsets[-1] + len(ending)) == spans


@pytest.mark.parametrize("path", [b"base/5/16384", b"global/1262_vm", b"pg_tblspc/9/PG_18_1/5/7_fsm.2"])
def test_relation_has_an_incremental_name(path):
    assert parse_relation_path(incremental_path(path)).incremental
    assert whole_path(incremental_path(path)) == path


def test_prefix_means_nothing_outside_relation_directories():
    assert whole_path(b"log/INCREMENTAL.1") == b"log/INCREMENTAL.1"


@given(texts)
def test_password_stays_one_value_on_one_line(password):
    conninfo = primary_conninfo({"password": password, "host": "h"})
    assert conninfo_to_dict(conninfo) == {"password": password, "host": "h"}
    assert settings_text({"primary_conninfo": conninfo}).count(b"\n") == 1


def test_control_file_of_a_real_server_reads_unless_damaged(primary):
    data = (primary.datadir / "global/pg_control").read_bytes()
    control = parse_control(data)
    assert control.system_id == primary.value("SELECT system_identifier FROM pg_control_system()")
    assert (control.wal_segment_bytes, control.checksum_version) == (16 << 20, 1)
    for offset in range(288):
        with pytest.raises(FormatError):
            parse_control(flip_bit(data, offset))


@pytest.mark.parametrize(
    "parse",
    [
        label.parse_label,
        parse_control,
        incremental.measure_header,
        lambda data: label.parse_tablespace_map(b"x" + data),
        lambda data: wal.parse_stream_message(memoryview(data[:16])),
        lambda data: parse_row(b"\0\0x" + data),
        lambda data: frames.decode_index("lz4", data, len(data)),
    ],
)
@given(data=st.binary())
def test_noise_is_refused(parse, data):
    with pytest.raises(FormatError):
        parse(data)
