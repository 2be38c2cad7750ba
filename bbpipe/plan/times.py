"""Reads the times that a user gives. One that could mean two moments is refused."""

import re
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone

from bbpipe.pipeline.errors import UsageError

_EPOCH = datetime.fromtimestamp(0, UTC)
_TIME = re.compile(
    r"(\d{4})-?(\d\d)-?(\d\d)"
    r"(?:(?:T| +)(\d\d|\d(?=:))(?::?(\d\d)(?::?(\d\d)(?:[.,](?P<fraction>\d+))?)?)?)?"
    r" *(?P<zone>[A-Z][\w/+-]*|[+-][\d:]+)?",
    re.ASCII | re.IGNORECASE,
)
_OFFSET = re.compile(r"([+-])([01]\d|\d(?=:|$))(?::?([0-5]\d)(?::?([0-5]\d))?)?")
_HALF_YEAR = timedelta(days=183)
_FORM_HINT = 'write it as "2026-01-31 23:00:00+01:00", or with a zone such as UTC, CET or Europe/Berlin after it'


def parse_moment(text: str) -> datetime:
    """The result has a zone only if the text has. A text without one is refused unless this host keeps UTC."""
    try:
        if not (parts := _TIME.fullmatch(text.strip())):
            raise ValueError
        year, month, day, hour, minute, second = (int(number or 0) for number in parts.groups()[:6])
        microsecond = int((parts["fraction"] or "").ljust(6, "0")[:6])
        clock = datetime(year, month, day, hour, minute, second, microsecond)
        if parts["zone"]:
            return clock.replace(tzinfo=timezone(_offset(clock, parts["zone"]))).astimezone(UTC)
        if time.timezone or time.altzone:
            local = [clock.replace(fold=fold).astimezone().utcoffset() or timedelta() for fold in (0, 1)]
            hint = f"write {_spelled(clock, local)} for this host's time, or {_spelled(clock, [timedelta()])} for UTC"
            raise UsageError(f'"{clock}" has no time zone, and this host\'s is not UTC', hint)
    except (ValueError, OverflowError):
        raise UsageError(f'"{text[:60]}" is not a time', _FORM_HINT) from None
    return clock


def parse_microseconds(text: str) -> int:
    """Since 1970."""
    moment = parse_moment(text)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _offset(clock: datetime, zone: str) -> timedelta:
    """How far the clocks of `zone` were ahead of UTC when they showed `clock`."""
    if zone.upper() in ("Z", "UTC", "GMT"):
        return timedelta()
    if zone[0] in "+-":
        if not (parts := _OFFSET.fullmatch(zone)):
            raise ValueError
        hours, minutes, seconds = (int(parts[1] + (number or "0")) for number in parts.groups()[1:])
        return timedelta(hours=hours, minutes=minutes, seconds=seconds)
    # As in PostgreSQL, CET is first an abbreviation with one offset, and only then a zone that has a summer time.
    offsets = _offsets_of_abbreviation(clock, zone) if zone.isalpha() else set()
    if len(offsets) > 1:
        raise UsageError(f"{zone} is the name of several time zones", f"write {_spelled(clock, offsets)}")
    return offsets.pop() if offsets else _offset_in_region(clock, zone)


def _offsets_of_abbreviation(clock: datetime, abbreviation: str) -> set[timedelta]:
    """What it stood for anywhere at that time, or else in the other season."""
    from zoneinfo import ZoneInfo, available_timezones

    zones = [ZoneInfo(name) for name in available_timezones()]
    for near in (clock, clock - _HALF_YEAR):
        moments = (near.replace(tzinfo=zone, fold=fold) for zone in zones for fold in (0, 1))
        if named := [each for each in moments if (each.tzname() or "").upper() == abbreviation.upper()]:
            return {each.utcoffset() or timedelta() for each in named}
    return set()


def _offset_in_region(clock: datetime, region: str) -> timedelta:
    from zoneinfo import ZoneInfo, available_timezones

    name = next((name for name in available_timezones() if name.upper() == region.upper()), None)
    if name is None:
        hint = f'write its offset, as in "{clock}+01:00" for an hour east of UTC; names need the package tzdata'
        raise UsageError(f'this host knows no time zone "{region[:60]}"', hint)
    zone = ZoneInfo(name)
    before, after = (zone.utcoffset(clock.replace(fold=fold)) or timedelta() for fold in (0, 1))
    if before != after:
        what = f"showed {clock} twice" if before > after else f"skipped {clock}"
        raise UsageError(f"the clocks in {name} {what}", f"write {_spelled(clock, [before, after])}")
    return before


def _spelled(clock: datetime, offsets: Iterable[timedelta]) -> str:
    return " or ".join(f'"{clock.replace(tzinfo=timezone(offset))}"' for offset in sorted(set(offsets)))
