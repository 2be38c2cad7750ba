"""The control messages between the supervisor and its stages. None carries file data, and none is per slot."""

import signal
from typing import Literal, TypeVar

import msgspec

from pipeline.errors import EXIT_SIGNAL_BASE, BbpipeError, Problem, Worded

Level = Literal["debug", "notice", "warning", "server"]
STOP_SIGNALS = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP})


class Fact(msgspec.Struct, frozen=True):
    """Something that one stage learns and others may need. Subclasses must have distinct names."""


AnyFact = TypeVar("AnyFact", bound=Fact)


class Phase(Fact, Worded, frozen=True):
    """What the run is doing or waiting for, in words for the display."""

    text: str
    hint: str | None = None


class Alone(Fact, frozen=True):
    """All stages but one have done their work."""

    spoiled: bool


class Failure(msgspec.Struct, frozen=True):
    exit_code: int
    problems: list[Problem]

    @classmethod
    def of(cls, error: BbpipeError) -> "Failure":
        return cls(error.exit_code, error.problems)

    def joined(self, other: "Failure") -> "Failure":
        return Failure(max(self.exit_code, other.exit_code), list(dict.fromkeys(self.problems + other.problems)))


def signal_failure(number: int) -> Failure:
    return Failure(EXIT_SIGNAL_BASE + number, [Problem(f"stopped by {signal.Signals(number).name}")])


class Hello(msgspec.Struct, tag=True):
    pass


class Prepared(msgspec.Struct, tag=True):
    pass


class Posted(msgspec.Struct, tag=True):
    """A fact on its way. Only those who ask for its type decode it."""

    kind: str
    body: bytes

    @classmethod
    def of(cls, fact: Fact) -> "Posted":
        return cls(type(fact).__name__, msgspec.msgpack.encode(fact))

    def read(self, kind: type[AnyFact]) -> AnyFact | None:
        """The fact, if it is of that type."""
        return msgspec.msgpack.decode(self.body, type=kind) if self.kind == kind.__name__ else None


class Notice(Worded, frozen=True, tag=True):
    """A line for the user. The level "server" marks the source's own words, to be relayed unaltered."""

    level: Level
    text: str
    hint: str | None = None


class Failed(msgspec.Struct, tag=True):
    failure: Failure


class Spoiled(msgspec.Struct, tag=True):
    """The run has failed, but is to go on to its end and keep what it made, unfinished."""

    failure: Failure


class Leaving(msgspec.Struct, tag=True):
    """A stage's last message. A process that ends without it has crashed."""


class Start(msgspec.Struct, tag=True):
    pass


class Cancel(msgspec.Struct, tag=True):
    pass


class Dismiss(msgspec.Struct, tag=True):
    """The answer to `Leaving`: all that the stage sent has arrived."""


ToSupervisor = Hello | Prepared | Posted | Notice | Failed | Spoiled | Leaving
ToStage = Start | Posted | Cancel | Dismiss


class Facts:
    """The facts posted so far."""

    def __init__(self) -> None:
        self._posted: dict[str, list[Posted]] = {}

    def add(self, posted: Posted) -> None:
        self._posted.setdefault(posted.kind, []).append(posted)

    def latest(self, kind: type[AnyFact]) -> AnyFact | None:
        posted = self._posted.get(kind.__name__)
        return posted[-1].read(kind) if posted else None

    def all(self, kind: type[AnyFact]) -> list[AnyFact]:
        return [fact for posted in self._posted.get(kind.__name__, []) if (fact := posted.read(kind))]
