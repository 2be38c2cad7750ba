"""The control messages between the supervisor and its stages. None carries file data or is sent for each slot."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, TypeVar

import msgspec

from bbpipe.pipeline.errors import (
    EXIT_FAILED,
    EXIT_SIGNAL_BASE,
    LIMITS_HINT,
    BbpipeError,
    Cause,
    Problem,
    Worded,
)

Level = Literal["debug", "notice", "warning", "server", "kept"]
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})


def handle_stop_signals(handler: Callable[[int, Any], object] | signal.Handlers) -> ExitStack:
    """Closing the result puts the earlier handlers back. A signal that is ignored, as under nohup, stays ignored."""
    earlier = ExitStack()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            earlier.callback(signal.signal, number, signal.signal(number, handler))
    return earlier


class Fact(msgspec.Struct, frozen=True):
    """Something that one stage learns and others may need. Subclasses must have distinct names."""

    @property
    def key(self) -> str | None:
        """A fact with a key replaces the earlier one of the same type and key. That keeps a long run's memory flat."""
        return None

    @property
    def recipient(self) -> str:
        """The name of the only stage that needs the fact, if there is one. No other is then woken for it."""
        return ""


AnyFact = TypeVar("AnyFact", bound=Fact)


class Alone(Fact, frozen=True):
    """All stages but one have done their work."""

    spoiled: bool
    """Whether the run has failed in a way that forbids the commit."""


class Committing(Fact, frozen=True):
    """The last stage has begun to commit the target. From here on, a stop signal does not cancel the run."""


class Signalled(Fact, frozen=True):
    """A stop signal has arrived. A commit or a clean-up still goes on, but must not wait long for anything."""


class RunEnded(Fact, frozen=True):
    """Tells the clean-up steps how the run failed."""

    exit_code: int
    keeps_files: bool
    """The run was only spoiled: it went on to its end, and what it made is to stay, unfinished."""


class IoMode(Fact, frozen=True):
    """The engine and mode with which a stage really reads or writes. It is posted again if direct I/O is given up."""

    engine: str
    direct: bool
    writes: bool = True

    @property
    def key(self) -> str:
        return f"{self.engine} {self.direct} {self.writes}"


class Failure(msgspec.Struct, frozen=True):
    exit_code: int
    problems: list[Problem]
    cause: Cause = Cause.OTHER

    @classmethod
    def of(cls, error: BbpipeError) -> "Failure":
        return cls(error.exit_code, error.problems, error.cause)

    def joined(self, other: "Failure") -> "Failure":
        """Combine two failures that were found side by side. The result is worth a retry only if both are."""
        causes, cause = {self.cause, other.cause}, Cause.OTHER
        if causes <= {Cause.TRANSIENT, Cause.NOT_YET, Cause.REDO}:
            cause = Cause.TRANSIENT
        elif Cause.NO_PASSWORD in causes:
            cause = Cause.NO_PASSWORD
        elif self.cause is Cause.DAMAGED_PAGES:
            cause = Cause.DAMAGED_PAGES
        return Failure(max(self.exit_code, other.exit_code), list(dict.fromkeys(self.problems + other.problems)), cause)


def signal_failure(number: int) -> Failure:
    return Failure(EXIT_SIGNAL_BASE + number, [Problem(f"stopped by {signal.Signals(number).name}")])


def crash_failure(who: str, status: int) -> Failure:
    """The failure for a process that ended unexpectedly. `status` is its exit status, or minus the signal number."""
    how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    # ZeroMQ aborts when it cannot start a thread.
    is_shortage = status >= 0 or status == -signal.SIGABRT
    hint = LIMITS_HINT if is_shortage else "look in the kernel log (dmesg) for an out-of-memory kill or a crash"
    return Failure(EXIT_FAILED, [Problem(f"the {who} {how}", f"{hint}, then run again")])


def stopped_failure(who: str, seconds: float) -> Failure:
    problem = Problem(f"the {who} has been stopped for {seconds:g} s", "find out what sent it SIGSTOP, and run again")
    return Failure(EXIT_FAILED, [problem])


class Hello(msgspec.Struct, tag=True):
    """The first message from a stage's listening socket. The supervisor sends the stage nothing until it has this."""


class Prepared(msgspec.Struct, tag=True):
    """The stage has finished `Stage.prepare`, and waits for `Start`."""


class Posted(msgspec.Struct, tag=True):
    """An encoded fact, as it travels. It is decoded only when someone asks for a fact of its type."""

    kind: str
    body: bytes
    key: str | None = None
    recipient: str = ""

    @classmethod
    def of(cls, fact: Fact) -> "Posted":
        return cls(type(fact).__name__, msgspec.msgpack.encode(fact), fact.key, fact.recipient)

    def read(self, kind: type[AnyFact]) -> AnyFact | None:
        """The fact, if it is of that type."""
        return msgspec.msgpack.decode(self.body, type=kind) if self.kind == kind.__name__ else None


class Notice(Worded, frozen=True, tag=True):
    """A line for the user.

    The level "server" marks the source server's own words, which are to be relayed unaltered. The level "kept" says
    what a failed run has left for the next one.
    """

    level: Level
    text: str
    hint: str | None = None


class Failed(msgspec.Struct, tag=True):
    failure: Failure


class Spoiled(msgspec.Struct, tag=True):
    """The run has failed, but is to go on to its end and keep what it made."""

    failure: Failure
    may_commit: bool
    """Whether the target is to be finished all the same."""


class Leaving(msgspec.Struct, tag=True):
    """A stage's last message. A process that ends without it has crashed."""


class Start(msgspec.Struct, tag=True):
    pass


class Cancel(msgspec.Struct, tag=True):
    pass


class Dismiss(msgspec.Struct, tag=True):
    """The answer to `Leaving`. All that the stage sent has arrived, so its process may exit."""


ToSupervisor = Hello | Prepared | Posted | Notice | Failed | Spoiled | Leaving
ToStage = Start | Posted | Cancel | Dismiss


class Facts:
    """The facts posted so far."""

    def __init__(self) -> None:
        self._posted: dict[str, list[Posted]] = {}

    def add(self, posted: Posted) -> None:
        # Build a new list, since other threads may be reading the old one.
        earlier = self._posted.get(posted.kind, [])
        kept = [each for each in earlier if posted.key is None or each.key != posted.key]
        self._posted[posted.kind] = [*kept, posted]

    def latest(self, kind: type[AnyFact], key: str | None = None) -> AnyFact | None:
        matches = (each for each in reversed(self._posted.get(kind.__name__, [])) if key in (None, each.key))
        return posted.read(kind) if (posted := next(matches, None)) else None

    def posted(self, kind: type[AnyFact]) -> AnyFact:
        """The latest fact of a type that is sure to have been posted."""
        fact = self.latest(kind)
        assert fact is not None
        return fact

    def all(self, kind: type[AnyFact]) -> list[AnyFact]:
        return [fact for posted in self._posted.get(kind.__name__, []) if (fact := posted.read(kind))]
