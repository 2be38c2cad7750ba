"""Holds a clone in mid-transfer, so that a test can change the source and then break the run."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bbpipe.workdir.journal import Journal
from harness.cluster import Cluster
from harness.command import Running
from harness.relay import Link, Message, Relay
from harness.waiting import wait_until

LAST_FILE = b"global/pg_control"
COMPARED_CHUNKS = 300


class _DataRelay(Relay):
    """A run that cannot use the WAL summaries compares its files over SQL, and sends no BASE_BACKUP."""

    def touches(self, link: Link, piece: Message | bytes) -> bool:
        return super().touches(link, piece) or (isinstance(piece, Message) and _is_chunk(piece))


def _is_chunk(message: Message) -> bool:
    """Whether it is a row of three columns, the first of which names a file of a database."""
    return message.kind == b"D" and message.body[:2] == b"\0\3" and message.body[6:].startswith(b"base/")


def kept_paths(target: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return {path.decode() for path in Journal(bytes(target)).read().kept}
    return set()


@dataclass(frozen=True)
class Held:
    running: Running
    relay: Relay

    def interrupt(self) -> str:
        """Gives what the run has said."""
        self.running.send_signal(signal.SIGINT)
        result = self.running.wait()
        assert result.returncode == 128 + signal.SIGINT, result.stderr
        return result.stderr


@contextmanager
def held(
    command: str,
    source: Cluster,
    target: Path,
    *options: str,
    after: bytes | None = None,
    after_bytes: int | None = None,
    program: str | Path = "bbpipe",
) -> Iterator[Held]:
    """It stops after that many bytes, or two messages after the header of that file, or else before pg_control.

    A run that compares stops after COMPARED_CHUNKS at the latest.
    """
    countdown, chunks = -1, 0

    def watch(message: Message) -> Message:
        nonlocal countdown, chunks
        chunks += _is_chunk(message)
        name = message.body[:101].removeprefix(b"d").partition(b"\0")[0] if message.kind == b"d" else b""
        countdown = 3 if after and name == after else countdown - 1
        if (countdown == 0 or name == LAST_FILE or chunks >= COMPARED_CHUNKS) and not relay.has_stalled:
            relay.stall()
        return message

    with (
        _DataRelay(source.port, only="BASE_BACKUP", rewrite_message=watch, stall_after_bytes=after_bytes) as relay,
        Running(command, relay.dsn, target, *options, program=program) as running,
    ):
        wait_until(lambda: relay.stalled.is_set() or running.process.poll() is not None, "the run to be held", 120)
        assert relay.stalled.is_set(), running.stderr
        yield Held(running, relay)


def break_once_kept(command: str, source: Cluster, target: Path, path: str, *options: str) -> str:
    """Interrupts a run when nearly all has come, and that file is in the journal. Gives what it said."""
    with held(command, source, target, *options) as run:
        wait_until(lambda: path in kept_paths(target), f"{path} to be kept")
        return run.interrupt()
