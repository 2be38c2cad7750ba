"""Where a server is and how to reach it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pipeline.errors import UsageError

MptcpChoice = Literal["off", "prefer", "require"]


@dataclass(frozen=True)
class Endpoint:
    options: dict[str, str] = field(repr=False)
    """libpq's. They may hold a password."""
    mptcp: MptcpChoice
    timeout_seconds: float
    """How long the server may be silent when it should not be. 0 is for ever."""


def parse_dsn(dsn: str, overrides: Mapping[str, str]) -> dict[str, str]:
    if re.search(r"[^\S \t\r\n]\w+=", dsn):
        raise UsageError("the connection string has a non-breaking or other unusual space", "retype it with plain ones")
    try:
        return {name: str(value) for name, value in conninfo_to_dict(make_conninfo(dsn, **overrides)).items()}
    except (ProgrammingError, UnicodeError) as error:
        # libpq quotes the text that it could not read.
        cause = "" if "password" in dsn.lower() or "@" in dsn else f": {str(error).strip()}"
        raise UsageError(
            f"the connection string is not valid{cause}",
            'write it as "host=db1 user=replicator" or "postgresql://replicator@db1"',
        ) from None
