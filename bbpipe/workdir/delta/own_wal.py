"""The WAL that a stopped directory holds: how far it goes, and how it is moved out of a server's way."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import parse_segment_name
from bbpipe.pgformats.wal.reader import (
    HEADER_BYTES,
    WAL_PAGE_BYTES,
    SegmentHeader,
    is_page_at,
    read_records,
    read_segment_header,
)
from bbpipe.pipeline.files import list_if_present, read_if_present, sync_path
from bbpipe.repository.names import time_stamp

SURVIVING, UNARCHIVED, DIVERGED = b"bbpipe-surviving", b"bbpipe-unarchived", b"bbpipe-diverged"
"""The kinds of WAL that is set aside. A later restore reads the first too, so that keeps its archive_status."""

_LAST_RECORDS_BYTES = 32 * WAL_PAGE_BYTES
_SEGMENT_NAME = re.compile(rb"[0-9A-F]{24}(\.partial)?")
_STATUSES = b"archive_status"
_HISTORY_NAME = re.compile(rb"[0-9A-F]{8}\.history")


class Segment(NamedTuple):
    path: bytes
    timeline: int
    header: SegmentHeader


def last_segments(folder: bytes) -> list[Segment]:
    """For each timeline, oldest first, the last segment that has been written to."""
    last = {}
    for name in sorted(filter(_SEGMENT_NAME.fullmatch, list_if_present(folder))):
        path = os.path.join(folder, name)
        header = _header_of(path)
        if header and (start := _start_of(name, header)).lsn == header.lsn:
            last[start.timeline] = Segment(path, start.timeline, header)
    return list(last.values())


def has_damaged(folder: bytes) -> bool:
    """Whether a segment has lost its header, and so may hold WAL that `last_segments` does not show."""
    paths = (os.path.join(folder, name) for name in list_if_present(folder) if _SEGMENT_NAME.fullmatch(name))
    starts = (read_if_present(path, 0, _LAST_RECORDS_BYTES) or b"" for path in paths if not _header_of(path))
    return any(start.strip(b"\0") for start in starts)


def ends_in(folder: bytes) -> list[WalPoint]:
    return [end_of(segment) for segment in last_segments(folder)]


def end_of(segment: Segment) -> WalPoint:
    """The end of the segment's last whole record."""
    start_lsn = segment.header.lsn

    def is_unwritten(offset: int) -> bool:
        return not is_page_at(read_if_present(segment.path, offset, HEADER_BYTES) or b"", start_lsn + offset)

    pages = range(0, segment.header.segment_bytes, WAL_PAGE_BYTES)
    offset = max(0, bisect_left(pages, True, key=is_unwritten) * WAL_PAGE_BYTES - _LAST_RECORDS_BYTES)
    records = read_records(read_if_present(segment.path, offset, _LAST_RECORDS_BYTES) or b"", start_lsn + offset)
    return WalPoint(segment.timeline, max((record.end_lsn for record in records), default=start_lsn + offset))


def has_unarchived(folder: bytes) -> bool:
    return any(name.endswith(b".ready") for name in list_if_present(os.path.join(folder, _STATUSES)))


def new_aside_name(kind: bytes) -> bytes:
    """A name for a folder in pg_wal that a server, a backup and pg_verifybackup all ignore."""
    return b"%b-%b-%d" % (kind, time_stamp().encode(), os.getpid())


def asides_in(folder: str, kind: bytes = b"bbpipe-") -> list[str]:
    """The subfolders with WAL of that kind, newest first."""
    names = (name for name in list_if_present(os.fsencode(folder)) if name.startswith(kind))
    return [os.path.join(folder, os.fsdecode(name)) for name in sorted(names, reverse=True)]


def move_aside(folder: bytes, aside_name: bytes, make_directory: Callable[[bytes], None]) -> None:
    """Move the WAL and the history files into the subfolder `aside_name`, durably. It may be repeated after a crash."""
    names = list(_worth_keeping(folder))
    if aside_name.startswith(SURVIVING) and _STATUSES in list_if_present(folder):
        names.append(_STATUSES)
    if names:
        aside = os.path.join(folder, aside_name)
        make_directory(aside)
        sync_path(folder)
        for name in names:
            os.rename(os.path.join(folder, name), os.path.join(aside, name))
        sync_path(aside)
        sync_path(folder)


def _worth_keeping(folder: bytes) -> Iterator[bytes]:
    """All but the recycled segments, which still hold older WAL under the name of one that is yet to be written."""
    for name in list_if_present(folder):
        if _SEGMENT_NAME.fullmatch(name):
            header = _header_of(os.path.join(folder, name))
            if not header or header.lsn >= _start_of(name, header).lsn:
                yield name
        elif _HISTORY_NAME.fullmatch(name):
            yield name


def _header_of(path: bytes) -> SegmentHeader | None:
    return read_segment_header(read_if_present(path, 0, HEADER_BYTES) or b"")


def _start_of(name: bytes, header: SegmentHeader) -> WalPoint:
    return parse_segment_name(name[:24].decode(), header.segment_bytes)
