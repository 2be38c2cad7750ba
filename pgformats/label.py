"""Reads and writes the files backup_label and tablespace_map."""

import math
import re
from collections.abc import Mapping
from datetime import datetime

import msgspec

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, format_lsn, parse_lsn
from bbpipe.pgformats.versions import Since

LABEL_PATH = b"backup_label"
TABLESPACE_MAP_PATH = b"tablespace_map"
MAX_LABEL_BYTES = 1 << 16
MAX_MAP_BYTES = 1 << 24
_LAST_ZONE = "-12"
"""The time zone furthest behind UTC. Assuming it gives the latest moment that a local time can mean."""

_INCREMENTAL = re.compile(rb"INCREMENTAL FROM LSN: (?P<start>\S+)\nINCREMENTAL FROM TLI: (?P<timeline>\d{1,10})\n")
_INCREMENTAL_LINES = rb"(?:INCREMENTAL FROM LSN: \S+\nINCREMENTAL FROM TLI: \d{1,10}\n)?"
# The label's text is not escaped and may hold line ends, so the fields after it are matched from the end.
_LABEL = re.compile(
    rb"(?P<before>" + _INCREMENTAL_LINES + rb")"
    rb"(?P<own>START WAL LOCATION: (?P<start>\S+) \(file [0-9A-F]{24}\)\n"
    rb"CHECKPOINT LOCATION: (?P<checkpoint>\S+)\n"
    rb"BACKUP METHOD: [^\n]*\n"
    rb"BACKUP FROM: \w+\n"
    rb"START TIME: (?P<time>[^\n]*)\n"
    rb"LABEL: (?P<text>.*)\n"
    rb"START TIMELINE: (?P<timeline>\d{1,10})\n)"
    rb"(?P<after>" + _INCREMENTAL_LINES + rb")",
    re.DOTALL,
)
_MAP_LINE = re.compile(rb"(\d{1,10}) ((?:[^\\\r\n]|\\.)+)[\r\n]+", re.DOTALL)


class BackupLabel(msgspec.Struct, frozen=True):
    start: WalPoint
    checkpoint_lsn: int
    parent_start: WalPoint | None
    """For an incremental backup, the start of the backup that it builds on."""
    text: str
    latest_start_seconds: float
    """The latest moment at which the backup can have started, in seconds since the epoch.

    It is exact unless the label names its time zone by an abbreviation, which can stand for several zones. It is
    infinite if the time cannot be read.
    """


def parse_label(data: bytes) -> BackupLabel:
    match = _match_label(data)
    parent = _INCREMENTAL.match(match["before"] or match["after"])
    return BackupLabel(
        start=_point(match["timeline"], match["start"]),
        checkpoint_lsn=_point(match["timeline"], match["checkpoint"]).lsn,
        parent_start=_point(parent["timeline"], parent["start"]) if parent else None,
        text=match["text"].decode(errors="replace"),
        latest_start_seconds=_latest_seconds(match["time"].decode(errors="replace")),
    )


def without_incremental_lines(data: bytes) -> bytes:
    """Turn an incremental backup's label into the label of the full backup that results from combining it."""
    return _match_label(data)["own"]


def with_incremental_lines(data: bytes, parent_start: WalPoint, major: int) -> bytes:
    """A server from before incremental backups would overlook the lines at the end, and start. These stop it."""
    lines = f"INCREMENTAL FROM LSN: {format_lsn(parent_start.lsn)}\nINCREMENTAL FROM TLI: {parent_start.timeline}\n"
    return data + lines.encode() if major >= Since.INCREMENTAL_BACKUP else lines.encode() + data


def _match_label(data: bytes) -> re.Match[bytes]:
    if len(data) > MAX_LABEL_BYTES:
        raise FormatError(f"backup_label is larger than {MAX_LABEL_BYTES} bytes")
    if match := _LABEL.fullmatch(data):
        return match
    if data.startswith(b"\xef\xbb\xbf") or data.endswith(b"\r\n"):
        raise FormatError("backup_label was changed: it has a byte order mark or CRLF line ends")
    if b"\nBACKUP METHOD: pg_rewind\n" in data:
        raise FormatError("backup_label is pg_rewind's, and no server has finished that recovery yet")
    raise FormatError("backup_label does not have the lines that PostgreSQL writes")


def _latest_seconds(text: str) -> float:
    moment, _, zone = text.rpartition(" ")
    if zone in ("UTC", "GMT"):
        offset = "+00"
    elif zone.startswith(("+", "-")):
        offset = zone
    else:
        offset = _LAST_ZONE
    try:
        return datetime.fromisoformat(moment + offset).timestamp()
    except ValueError:
        return math.inf


def _point(timeline: bytes, lsn: bytes) -> WalPoint:
    return WalPoint(int(timeline), parse_lsn(lsn.decode(errors="replace")))


def parse_tablespace_map(data: bytes) -> dict[int, bytes]:
    """The path of each tablespace, by its OID."""
    if len(data) > MAX_MAP_BYTES:
        raise FormatError(f"tablespace_map is larger than {MAX_MAP_BYTES} bytes")
    paths: dict[int, bytes] = {}
    offset = 0
    while offset < len(data):
        line = _MAP_LINE.match(data, offset)
        if not line:
            raise FormatError(f"entry {len(paths) + 1} of tablespace_map is not an OID, a path and a line end")
        paths[int(line[1])] = re.sub(rb"\\(.)", rb"\1", line[2], flags=re.DOTALL)
        offset = line.end()
    return paths


def format_tablespace_map(paths: Mapping[int, bytes]) -> bytes:
    return b"".join(b"%d %s\n" % (oid, re.sub(rb"[\\\r\n]", rb"\\\g<0>", path)) for oid, path in paths.items())
