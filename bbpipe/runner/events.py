"""The protocol between a supervisor and its client: the client sends one job, and the supervisor sends events."""

import json
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from bbpipe.config import Job
from bbpipe.pipeline.errors import flags_in_use
from bbpipe.pipeline.messages import Failure, Notice, Posted
from bbpipe.runner.report import Progress, Report


class Spawned(msgspec.Struct, frozen=True):
    """The stages have been forked. From here on the supervisor handles stop signals, and has a run to clean up."""

    pids: dict[str, int]


Event = Spawned | Progress | Notice | Posted | Failure | Report
_KINDS: tuple[type[Event], ...] = (Spawned, Progress, Notice, Posted, Failure, Report)
_LENGTH_BYTES = 4
GO_AHEAD = b"!"
"""The client's answer to `Spawned`. No stage starts work before it, which lets a profiler attach first."""


def encode_job(job: Job, *, dry_run: bool) -> bytes:
    # Python holds a path that is not UTF-8 with surrogate escapes. msgspec's encoders refuse those, but json's does
    # not.
    return json.dumps({"job": msgspec.to_builtins(job), "dry_run": dry_run, "flags": flags_in_use}).encode() + b"\n"


def encode_event(event: Event) -> bytes:
    body = msgspec.msgpack.encode(event)
    return bytes([_KINDS.index(type(event))]) + len(body).to_bytes(_LENGTH_BYTES) + body


def read_events(stream: BinaryIO) -> Iterator[Event]:
    while header := stream.read(1 + _LENGTH_BYTES):
        body = stream.read(length := int.from_bytes(header[1:]))
        if len(header) <= _LENGTH_BYTES or len(body) < length:
            return
        yield msgspec.msgpack.decode(body, type=_KINDS[header[0]])
