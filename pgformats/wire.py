"""Decodes and encodes the messages that a server sends. The decoder accepts input split anywhere."""

import struct
from collections.abc import Iterator

import msgspec

from bbpipe.pgformats._native import take_copy_data
from bbpipe.pgformats.errors import FormatError

MAX_MESSAGE_BYTES = 1 << 20
"""The limit on a message that is held whole. Copy data is passed on in pieces, so it may have the protocol's 2 GiB."""

_HEADER = struct.Struct(">ci")
_COPY_DATA = b"d"


class Message(msgspec.Struct):
    kind: bytes
    body: bytes


class Data(msgspec.Struct, gc=False):
    """The payloads of consecutive data messages, as views of the input."""

    pieces: list[memoryview]


class MessageDecoder:
    """Cuts the stream into messages, and yields the payload of copy data as `Data` without copying it.

    With `typed_copy_data` (PostgreSQL 15 and later), each CopyData message starts with a sub-type byte. Only sub-type
    "d" is then `Data`, and the others come as a `Message`.
    """

    def __init__(self, *, typed_copy_data: bool) -> None:
        self._is_typed = typed_copy_data
        self._data_prefix_bytes = _HEADER.size + 1 if typed_copy_data else _HEADER.size
        self._partial = bytearray()
        self._data_left = 0

    def feed(self, view: memoryview) -> Iterator[Message | Data]:
        pieces: list[memoryview] = []
        position, end = 0, len(view)
        while position < end:
            if not self._partial:
                position, self._data_left = take_copy_data(view, position, self._data_left, self._is_typed, pieces)
            if position < end:
                position, message = self._gather(view, position)
                if message:
                    if pieces:
                        yield Data(pieces)
                        pieces = []
                    yield message
        if pieces:
            yield Data(pieces)

    def _gather(self, view: memoryview, position: int) -> tuple[int, Message | None]:
        """Collect a message, or just the start of a data message, across feeds."""
        partial = self._partial
        while (missing := self._wanted_bytes() - len(partial)) > 0:
            if position == len(view):
                return position, None
            piece = view[position : position + missing]
            partial += piece
            position += len(piece)
        kind, length = _HEADER.unpack_from(partial)
        message = None
        if self._is_data():
            self._data_left = 1 + length - len(partial)
        else:
            message = Message(kind, bytes(partial[_HEADER.size :]))
        partial.clear()
        return position, message

    def _wanted_bytes(self) -> int:
        partial = self._partial
        if len(partial) < _HEADER.size:
            return _HEADER.size
        kind, length = _HEADER.unpack_from(partial)
        least = self._data_prefix_bytes if kind == _COPY_DATA else _HEADER.size
        if 1 + length < least:
            raise FormatError(f"a message of type {kind!r} has the impossible length {length}")
        if len(partial) < least or self._is_data():
            return least
        if length > MAX_MESSAGE_BYTES:
            raise FormatError(f"a message of type {kind!r} has {length} bytes; the limit is {MAX_MESSAGE_BYTES}")
        return int(1 + length)

    def _is_data(self) -> bool:
        subtype = self._partial[_HEADER.size : self._data_prefix_bytes]
        return self._partial.startswith(_COPY_DATA) and subtype in (b"", _COPY_DATA)


def parse_row(body: bytes) -> list[bytes | None]:
    """The values of a DataRow."""
    values: list[bytes | None] = []
    position = 2
    for _ in range(int.from_bytes(body[:2])):
        length = int.from_bytes(body[position : position + 4], signed=True)
        position += 4
        values.append(None if length < 0 else body[position : position + length])
        position += max(length, 0)
    if position != len(body):
        raise FormatError("a row's length disagrees with its values")
    return values


class ServerReport(msgspec.Struct, frozen=True):
    """An ErrorResponse or a NoticeResponse."""

    is_error: bool
    severity: str
    sqlstate: str
    message: str
    detail: str | None
    hint: str | None
    source_file: str = ""
    routine: str = ""
    """With `source_file`, the place in the server's code that made the report. These two are never translated."""


def parse_report(message: Message) -> ServerReport:
    fields = {field[:1]: field[1:].decode(errors="backslashreplace") for field in message.body.split(b"\0")}
    return ServerReport(
        is_error=message.kind == b"E",
        severity=fields.get(b"S", ""),
        sqlstate=fields.get(b"C", ""),
        message=fields.get(b"M", ""),
        detail=fields.get(b"D"),
        hint=fields.get(b"H"),
        source_file=fields.get(b"F", ""),
        routine=fields.get(b"R", ""),
    )


def encode_message(kind: bytes, body: bytes | memoryview = b"") -> bytes:
    return _HEADER.pack(kind, 4 + len(body)) + body


def encode_row(values: list[bytes | None]) -> bytes:
    fields = (b"\xff" * 4 if value is None else len(value).to_bytes(4) + value for value in values)
    return encode_message(b"D", len(values).to_bytes(2) + b"".join(fields))


def encode_report(report: ServerReport) -> bytes:
    fields = {
        "S": report.severity,
        "C": report.sqlstate,
        "M": report.message,
        "D": report.detail,
        "H": report.hint,
        "F": report.source_file,
        "R": report.routine,
    }
    body = "".join(f"{code}{text}\0" for code, text in fields.items() if text) + "\0"
    return encode_message(b"E" if report.is_error else b"N", body.encode())
