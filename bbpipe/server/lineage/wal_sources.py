"""The ways to read a short stretch of WAL: from a directory, or from a WAL sender."""

import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.wal import History, WalData, parse_stream_message, segment_name, segment_start
from bbpipe.pipeline.context import TICK_SECONDS
from bbpipe.pipeline.files import read_if_present
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.errors import ServerError

ReadWal = Callable[[WalRange], bytes | None]
"""Reads a range of WAL, or returns None if that WAL is not there."""
ReadFile = Callable[[bytes, int, int], bytes | None]
ReadSegment = Callable[[str, int, int], bytes | None]
"""Reads from a WAL segment, given its name, an offset and a length. Returns None if there is no such segment."""


def wal_in_segments(read_segment: ReadSegment, history: History, segment_bytes: int) -> ReadWal:
    def read_part(timeline: int, lsn: int, length: int) -> bytes | None:
        # The segment in which a timeline ended may be there only under the name of a later one.
        for each in (later for later in history.ends if later >= timeline):
            if data := read_segment(segment_name(each, lsn, segment_bytes), lsn % segment_bytes, length):
                return data.ljust(length, b"\0")
        return None

    def read(span: WalRange) -> bytes | None:
        data = b""
        while (lsn := span.start_lsn + len(data)) < span.end_lsn:
            length = min(span.end_lsn, segment_start(lsn, segment_bytes) + segment_bytes) - lsn
            if not (part := read_part(span.timeline, lsn, length)):
                return None
            data += part
        return data

    return read


def wal_in_directory(path: bytes, history: History, segment_bytes: int, read: ReadFile = read_if_present) -> ReadWal:
    def read_segment(name: str, offset: int, length: int) -> bytes | None:
        return read(os.path.join(path, name.encode()), offset, length)

    return wal_in_segments(read_segment, history, segment_bytes)


def wal_from_sender(connection: Connection) -> ReadWal:
    """Return a reader that streams WAL. Ask it only for WAL that the server has reached, or the server would wait."""

    def read(span: WalRange) -> bytes | None:
        wanted_bytes = span.end_lsn - span.start_lsn
        try:
            data = b""
            if commands.start_replication(connection, None, span.start_lsn, span.timeline) is None:
                data = _receive(connection, wanted_bytes)
        except ServerError:
            return None
        return data[:wanted_bytes] if len(data) >= wanted_bytes else None

    return read


def _receive(connection: Connection, wanted_bytes: int) -> bytes:
    """Take at least `wanted_bytes` of a WAL stream, unless it ends first. The connection is idle again afterwards."""
    data, has_stopped, heard = bytearray(), False, monotonic()
    while (payload := connection.copy_data()) is not None:
        if not payload:
            connection.wait_for_input(TICK_SECONDS)
            connection.check_silence(heard)
        elif not has_stopped:
            with suppress(FormatError):
                if isinstance(message := parse_stream_message(payload), WalData):
                    data += message.data
                    heard = monotonic()
            if has_stopped := len(data) >= wanted_bytes:
                connection.put_copy_end()
    commands.next_timeline(connection)
    if not has_stopped:
        # The server ended the COPY stream, at the end of a timeline, and waits for this side to do the same.
        connection.put_copy_end()
        commands.next_timeline(connection)
    return bytes(data)
