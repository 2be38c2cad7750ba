"""What each operation can be asked, with the defaults. A field has the name and the meaning of its command's flag."""

import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Generic, Protocol, TypeVar

import msgspec

from bbpipe.config import S3, Azure, Job
from bbpipe.operations.results import (
    DrillReport,
    ExpireReport,
    Listed,
    ListedArchive,
    PinReport,
    PlaceStatus,
    RemoveReport,
)
from bbpipe.pipeline.errors import Problem, UsageError
from bbpipe.pipeline.messages import Notice
from bbpipe.runner.events import Event
from bbpipe.runner.report import Progress, Report

Result = TypeVar("Result")
Text = Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]
Digits = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,20}$")]
AgeSeconds = Annotated[float, msgspec.Meta(gt=0, le=1e15)]
_NEVER_TEXT = (bytes, bytearray, memoryview, timedelta)
if TYPE_CHECKING:
    Where = str | os.PathLike[str]
    When = str | datetime
else:
    # By the time that their types are checked, paths and times have become text.
    Where = When = Text


def checked(name: str, value: object, kind: Any) -> Any:
    """A program's argument, with its paths and times as text. Raises UsageError unless it is then of that type."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=os.fspath, builtin_types=_NEVER_TEXT), kind)
    except (TypeError, msgspec.ValidationError) as error:
        hint = "docs/automation.md describes the arguments"
        raise UsageError(f"{name} has a value that it cannot take: {error}", hint) from None


class Audience(Protocol):
    """The person or the program for whom an operation works."""

    def observe(self, event: Event) -> None: ...

    def show_problem(self, level: str, problem: Problem) -> None: ...

    def watch(self, job: Job, *, dry_run: bool = False) -> Report:
        """Run a job, and show its progress."""

    def conclude(self, report: Report) -> Report:
        """Show the outcome of a job, and return it with the ways on from a refusal spelled out."""


@dataclass(repr=False, kw_only=True)
class OperationRequest(Generic[Result]):
    config: Where | None = None
    set: Sequence[Text] = ()
    s3: S3 | None = None
    azure: Azure | None = None
    on_notice: Callable[[Notice], object] | None = None

    def __post_init__(self) -> None:
        arguments = self.__getstate__()
        for field in (each for each in fields(self) if each.name in arguments):
            setattr(self, field.name, checked(field.name, arguments[field.name], field.type))

    def __getstate__(self) -> dict[str, object]:
        """The callbacks stay in the caller's process."""
        return {name: value for name, value in vars(self).items() if not name.startswith("on_")}

    def perform(self, audience: Audience) -> Result:
        raise NotImplementedError


@dataclass(repr=False)
class StatusRequest(OperationRequest[PlaceStatus]):
    """Say whether a place's backups and WAL are in order. A store that fails is one of the result's problems."""

    place: Where | None = None
    _: KW_ONLY
    max_age: AgeSeconds = 26 * 3600
    max_lag: AgeSeconds | None = None
    max_drill_age: AgeSeconds | None = None
    max_wait: float | None = None
    dsn: Text | None = None
    no_server: bool = False
    slot: Text | None = None
    cluster: int | Digits | None = None
    accept: Sequence[Text] | None = None

    def perform(self, audience: Audience) -> PlaceStatus:
        from bbpipe.operations.status import status

        return status(self, audience)


@dataclass(repr=False, kw_only=True)
class RulesRequest(OperationRequest[Result]):
    """Each rule that is given replaces the config's of that name, and no other."""

    keep: int | None = None
    keep_days: float | None = None
    keep_weekly: int | None = None
    keep_monthly: int | None = None
    keep_yearly: int | None = None


@dataclass(repr=False)
class ListRequest(RulesRequest[list[Any]]):
    """Give a `Listed` for each backup in a place, oldest first, or with `wal` a `ListedArchive` for each archive."""

    place: Where | None = None
    _: KW_ONLY
    wal: bool = False
    as_of: When | None = None
    identity: Where | Sequence[Where] | None = None

    def perform(self, audience: Audience) -> list[Listed] | list[ListedArchive]:
        from bbpipe.operations.list import list_place

        _, backups, archives = list_place(self, audience, with_archives=self.wal)
        return archives if self.wal else backups


@dataclass(repr=False)
class ExpireRequest(RulesRequest[ExpireReport]):
    """Remove old backups, and the archived WAL that only they could use."""

    place: Where | None = None
    _: KW_ONLY
    dry_run: bool = False
    accept: Sequence[Text] | None = None

    def perform(self, audience: Audience) -> ExpireReport:
        from bbpipe.operations.expire import expire

        return expire(self, audience)[0]


@dataclass(repr=False)
class OneBackupRequest(OperationRequest[Result]):
    backup: Where
    """A backup's location, or its name in the config's place. With `name`, this is the place."""
    name: Text | None = None


@dataclass(repr=False)
class PinRequest(OneBackupRequest[PinReport]):
    """Keep a backup, with its chain and its own WAL, until it is unpinned. Give its location, or a place and a name."""

    _: KW_ONLY
    note: Text | None = None

    def perform(self, audience: Audience) -> PinReport:
        from bbpipe.operations.one_backup import pin

        return pin(self, audience)


@dataclass(repr=False)
class UnpinRequest(OneBackupRequest[PinReport]):
    """Leave a pinned backup to the rules again."""

    def perform(self, audience: Audience) -> PinReport:
        from bbpipe.operations.one_backup import unpin

        return unpin(self)


@dataclass(repr=False)
class RemoveRequest(OneBackupRequest[RemoveReport]):
    """Remove one backup. This raises RunError if something needs it."""

    _: KW_ONLY
    dry_run: bool = False
    accept: Sequence[Text] | None = None

    def perform(self, audience: Audience) -> RemoveReport:
        from bbpipe.operations.one_backup import remove

        return remove(self, audience)


@dataclass(repr=False, kw_only=True)
class _ReadingRequest(OperationRequest[Result]):
    no_wal_archive: bool = False
    cluster: int | Digits | None = None
    accept: Sequence[Text] | None = None
    as_of: When | None = None
    identity: Where | Sequence[Where] | None = None
    allow_plain: bool | None = None
    max_rate: int | Text | None = None
    on_progress: Callable[[Progress], object] | None = None


@dataclass(repr=False)
class VerifyRequest(_ReadingRequest[Report]):
    """Check a place's latest chain and its WAL archive. `place` may also be one backup, or a chain oldest first."""

    place: Where | Sequence[Where] | None = None
    _: KW_ONLY
    all: bool = False
    at: When | None = None
    dry_run: bool = False

    def perform(self, audience: Audience) -> Report:
        from bbpipe.operations.verify import verify

        return verify(self, audience)


@dataclass(repr=False)
class DrillRequest(_ReadingRequest[DrillReport]):
    """Restore a copy into the folder `scratch`, start and check it in a sandbox, and record how that went."""

    place: Where | None = None
    scratch: Where = ""
    _: KW_ONLY
    query: Text | None = None
    dbname: Text = "postgres"
    no_record: bool = False
    keep: bool = False
    bindir: Where | None = None
    owner: Text | None = None
    setting: Sequence[Text] = ()
    read_only: Sequence[Where] = ()
    target_time: When | None = None
    target_lsn: Text | None = None
    target_name: Text | None = None
    target_xid: int | None = None
    target_latest: bool = False
    target_exclusive: bool = False
    target_timeline: int | Text | None = None

    def perform(self, audience: Audience) -> DrillReport:
        from bbpipe.operations.drill.rehearsal import Rehearsal

        return Rehearsal(self, audience).run()
