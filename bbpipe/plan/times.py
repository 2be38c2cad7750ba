"""Reads the times that a user gives."""

from datetime import UTC, datetime, timedelta

from bbpipe.pipeline.errors import UsageError

_EPOCH = datetime.fromtimestamp(0, UTC)


def parse_moment(text: str) -> datetime:
    """The result has a zone only if the text has."""
    words = text.strip().upper()
    try:
        moment = datetime.fromisoformat(words.removesuffix(" UTC"))
    except ValueError:
        hint = 'write it as "2026-01-31 23:00:00+01:00"; without a zone it is UTC'
        raise UsageError(f'"{text[:60]}" is not a time', hint) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC) if words.endswith(" UTC") else moment


def parse_microseconds(text: str) -> int:
    """Since 1970. A time without a zone is UTC."""
    moment = parse_moment(text)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)
