"""A place's logbook: small JSON files that record its drills and its failed backups, for `bbpipe status`.

Entries are numbered, so no clock decides which is the last. They are never encrypted, and so hold nothing of the data.
"""

import re
from contextlib import suppress
from typing import TypeVar

import msgspec

from bbpipe.pipeline.errors import DamageError, RunError, Worded
from bbpipe.repository.names import LOGBOOK_NAME
from bbpipe.repository.stores.base import AbsentError, Store

VERSION = 1
KEPT_ENTRIES = 100
"""How many entries of each kind stay."""
MAX_ENTRY_BYTES = 1 << 16


class LogEntry(Worded, frozen=True, kw_only=True):
    version: int = VERSION
    ended_seconds: float
    host: str


class FailureEntry(LogEntry, frozen=True, kw_only=True):
    exit_code: int
    error: str
    follows_seconds: float
    """The greatest `order_seconds` in the place at that time. A backup with a greater one has come since."""


class DrillEntry(LogEntry, frozen=True, kw_only=True):
    ok: bool
    backup: str
    seconds: float
    """How long the whole drill took."""
    recovery_time_seconds: float | None
    """How long it took until the server was open, if it got so far."""
    error: str | None
    is_partial: bool = False
    """Whether it was asked for less than the latest backup with all its WAL."""


AnyEntry = TypeVar("AnyEntry", bound=LogEntry)


class Logbook:
    def __init__(self, place: Store) -> None:
        self._store = place.child(LOGBOOK_NAME)

    def add_failure(self, entry: FailureEntry) -> None:
        self._add("failure", entry)

    def add_drill(self, system_id: int, entry: DrillEntry) -> None:
        self._add(f"drill-{system_id}", entry)

    def last_failure(self) -> FailureEntry | None:
        return self._last("failure", FailureEntry)

    def last_drill(self, system_id: int) -> DrillEntry | None:
        return self._last(f"drill-{system_id}", DrillEntry)

    def _add(self, kind: str, entry: LogEntry) -> None:
        self._store.make()
        numbers, content = self._numbers(kind), msgspec.json.encode(entry) + b"\n"
        number = max(numbers, default=0) + 1
        while not self._store.put_if_absent(_name(kind, number), content):
            number += 1
        # A store with Object Lock keeps them for a while.
        with suppress(RunError):
            self._store.remove([_name(kind, each) for each in numbers if each <= number - KEPT_ENTRIES])

    def _last(self, kind: str, entry_type: type[AnyEntry]) -> AnyEntry | None:
        if not (numbers := self._numbers(kind)):
            return None
        name = _name(kind, max(numbers))
        where = f"{self._store.location}/{name}"
        try:
            entry = msgspec.json.decode(self._store.get(name, MAX_ENTRY_BYTES), type=entry_type)
        except (ValueError, msgspec.DecodeError) as error:
            raise DamageError(f"{where} cannot be read: {error}", "remove it") from None
        if entry.version != VERSION:
            raise RunError(f"{where} is from a later release", "use that release")
        return entry

    def _numbers(self, kind: str) -> list[int]:
        with suppress(AbsentError):
            matches = (re.fullmatch(rf"{kind}-([0-9]{{8}})\.json", name) for name in self._store.items(f"{kind}-"))
            return sorted(int(match[1]) for match in matches if match)
        return []


def _name(kind: str, number: int) -> str:
    return f"{kind}-{number:08}.json"
