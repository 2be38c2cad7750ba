"""Reads a server's own files in a pg_wal."""

import os
from contextlib import suppress

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wal import SEGMENT_SIZES, History, history_name, parse_segment_name
from bbpipe.pgformats.wal.reader import HEADER_BYTES, WAL_PAGE_BYTES, SegmentHeader, read_records, read_segment_header
from bbpipe.pgformats.wal.walk import Walk
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import list_if_present, read_if_present
from bbpipe.repository.wal.intake import SOURCE_HINT
from bbpipe.repository.wal.names import SEGMENT, timeline_of


def written_segments(folder: str) -> dict[str, SegmentHeader]:
    """The segments in order, without the recycled files, which have a new name and still their old content."""
    found = {}
    for name in sorted(filter(SEGMENT.fullmatch, list_if_present(folder))):
        header = read_segment_header(_read(folder, name, HEADER_BYTES))
        if header and header.lsn == parse_segment_name(name, header.segment_bytes).lsn:
            found[name] = header
    return found


def walk_file(folder: str, name: str, system_id: int) -> Walk | None:
    """The cluster's segment of that name, if it is there. A recycled file has the name, but other WAL."""
    content = _read(folder, name)
    with suppress(FormatError):
        if len(content) in SEGMENT_SIZES and (walk := Walk(name, memoryview(content))).system_id == system_id:
            return walk
    return None


def own_history(folder: str, timeline: int) -> History | None:
    """A timeline's history, if the folder has a sound file of it."""
    with suppress(FormatError):
        if content := _read(folder, history_name(timeline)):
            return History.parse(timeline, content)
    return None


def is_ready(folder: str, name: str) -> bool:
    """Whether the server has finished that file, and waits for it to be archived."""
    return os.path.exists(os.path.join(folder, "archive_status", f"{name}.ready"))


def is_marked(folder: str, name: str) -> bool:
    """Whether the server has finished that file, and has archived it or waits to."""
    return is_ready(folder, name) or os.path.exists(os.path.join(folder, "archive_status", f"{name}.done"))


def ends_in(folder: str, name: str, system_id: int) -> bool:
    """Whether the server's WAL ends in that segment. If any record follows a fault, the fault is damage instead."""
    if is_marked(folder, name) or not (walk := walk_file(folder, name, system_id)):
        return False
    if any(each > name and timeline_of(each) == timeline_of(name) for each in written_segments(folder)):
        return False
    return not goes_on_after_fault(folder, name, walk)


def goes_on_after_fault(folder: str, name: str, walk: Walk) -> bool:
    """Whether the segment has intact records beyond the point at which its walk has ended."""
    offset = walk.wal_bytes - walk.wal_bytes % WAL_PAGE_BYTES
    records = read_records(_read(folder, name)[offset:], walk.start.lsn + offset)
    return any(record.lsn >= walk.start.lsn + walk.wal_bytes for record in records)


def read_into(path: str, buffer: memoryview) -> int:
    with open(path, "rb") as file:
        if file.readinto(buffer) != len(buffer) or file.read(1):
            raise RunError(f"{path} does not have {len(buffer)} bytes, as a segment of this server must", SOURCE_HINT)
    return len(buffer)


def _read(folder: str, name: str, most_bytes: int = -1) -> bytes:
    return read_if_present(os.fsencode(os.path.join(folder, name)), 0, most_bytes) or b""
