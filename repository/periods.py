"""The calendar rules: which backups stand for the last so many weeks, months or years. Nothing here reads a store."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import MAXYEAR, UTC, datetime, timedelta
from enum import Enum, StrEnum, auto
from itertools import groupby
from typing import NamedTuple

_FIRST_MONDAY = datetime(1969, 12, 29, tzinfo=UTC)
_LAST_SECONDS = datetime(MAXYEAR, 1, 1, tzinfo=UTC).timestamp()


class Period(StrEnum):
    """A kind of period. Those of one kind are numbered without a gap, in UTC, and a week is ISO's, from Monday on."""

    WEEK = "weekly"
    MONTH = "monthly"
    YEAR = "yearly"

    def number_at(self, seconds: float) -> int:
        moment = datetime.fromtimestamp(min(max(0, seconds), _LAST_SECONDS), UTC)
        if self is Period.WEEK:
            return (moment - _FIRST_MONDAY).days // 7
        return moment.year * 12 + moment.month - 1 if self is Period.MONTH else moment.year

    def start_of(self, number: int) -> datetime:
        number = min(number, self.number_at(_LAST_SECONDS))
        if self is Period.WEEK:
            return _FIRST_MONDAY + timedelta(weeks=number)
        year, month = divmod(number, 12) if self is Period.MONTH else (number, 0)
        return datetime(year, month + 1, 1, tzinfo=UTC)

    def name_of(self, number: int) -> str:
        forms = {Period.WEEK: "%G-W%V", Period.MONTH: "%Y-%m", Period.YEAR: "%Y"}
        return self.start_of(number).strftime(forms[self])


class Dated(NamedTuple):
    """What the calendar needs to know of a backup."""

    seconds: float
    is_sound: bool = True
    is_abandoned: bool = False
    """Whether the cluster has since gone on without it, on another timeline."""


class SeatKind(Enum):
    LAST = auto()
    """The last sound backup of a period."""
    OLDEST = auto()
    """The oldest sound backup, while the rule has periods to spare."""
    STAND_IN = auto()
    """The last backup of a period that has no sound one. It pushes out no other."""


class Seat(NamedTuple):
    position: int
    """Which of the backups has it."""
    kind: SeatKind
    period: str
    until_seconds: float | None
    """When it is lost, if every period to come gets a backup. None if the very next backup may take it."""


def seats(backups: Sequence[Dated], period: Period, count: int, now_seconds: float) -> Iterator[Seat]:
    """Apply one rule to the backups of a series, which come in the order in which they were taken.

    A wrong clock must cost no backup. So a period that is still to come is kept, and not counted. And where the dates
    leave a period and come back to it, nothing shows which visit was the true one, so each keeps its last backup.
    """
    if not count:
        return
    numbers, present = [period.number_at(each.seconds) for each in backups], period.number_at(now_seconds)
    sound = [position for position, backup in enumerate(backups) if backup.is_sound]
    with_sound = {numbers[position] for position in sound}
    ranks, ranks_of_all = _ranks(with_sound, present), _ranks(numbers, present)

    def lost_seconds(among: dict[int, int], more_periods: int) -> float | None:
        """When so many further periods will have begun."""
        first_new = present + 1 if present in among else present
        seconds = period.start_of(first_new + more_periods - 1).timestamp()
        return seconds if seconds > now_seconds else None

    def seat(position: int, kind: SeatKind, among: dict[int, int]) -> Iterator[Seat]:
        number = numbers[position]
        if number > present:
            yield Seat(position, kind, period.name_of(number), period.start_of(number + count).timestamp())
        elif among[number] < count:
            until_seconds = lost_seconds(among, count - among[number]) if number < present else None
            yield Seat(position, kind, period.name_of(number), until_seconds)

    for number, positions in groupby(range(len(backups)), numbers.__getitem__):
        visit = list(positions)
        if number not in with_sound:
            yield from seat(visit[-1], SeatKind.STAND_IN, ranks_of_all)
        candidates = [position for position in visit if backups[position].is_sound]
        # The last may be of a test restore, which must not cost the real server its backup.
        in_use = [position for position in candidates if not backups[position].is_abandoned]
        for position in sorted({*in_use[-1:], *candidates[-1:]}):
            yield from seat(position, SeatKind.LAST, ranks)
    if sound and len(ranks) < count:
        yield Seat(
            sound[0], SeatKind.OLDEST, period.name_of(numbers[sound[0]]), lost_seconds(ranks, count - len(ranks))
        )


def _ranks(numbers: Iterable[int], present: int) -> dict[int, int]:
    """For each of these periods that has begun, how many of them are newer."""
    begun = {number for number in numbers if number <= present}
    return {number: rank for rank, number in enumerate(sorted(begun, reverse=True))}
