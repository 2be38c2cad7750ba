"""Where a server is and how to reach it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from bbpipe.pipeline.errors import UsageError

MptcpChoice = Literal["off", "prefer", "require"]


@dataclass(frozen=True)
class NetworkRoute:
    """The libpq options that lead to one address. An empty one has libpq's default."""

    host: str
    """The host's name is kept beside its address, since certificates and password files are matched by name."""
    hostaddr: str
    port: str


@dataclass(frozen=True)
class Endpoint:
    options: dict[str, str] = field(repr=False)
    """The libpq options, as the user gave them. They may hold a password."""
    mptcp: MptcpChoice
    timeout_seconds: float
    """How long the server may stay silent when an answer is due. 0 means no limit."""
    defaults: dict[str, str] = field(default_factory=dict, repr=False)
    """What libpq adds to the options, from a service file and the environment."""
    route: NetworkRoute | None = None
    """If set, every connection goes to this address, even if the options name others."""
    is_chosen: bool = False
    """Whether the route's server has met target_session_attrs. If so, it stays in use even if it is promoted."""

    def setting(self, name: str) -> str:
        """Return an option's value from `options` or else `defaults`, or an empty string if neither has it."""
        return self.options.get(name, self.defaults.get(name, ""))

    def overrides(self) -> dict[str, str]:
        """The options that bbpipe puts in the place of the user's, to stay with one server."""
        options = asdict(self.route) if self.route else {}
        if self.is_chosen:
            options["target_session_attrs"] = "any"
        return options


def parse_dsn(dsn: str, overrides: Mapping[str, str]) -> dict[str, str]:
    if re.search(r"[^\S \t\r\n]\w+=", dsn):
        raise UsageError("the connection string has a non-breaking or other unusual space", "retype it with plain ones")
    try:
        return {name: str(value) for name, value in conninfo_to_dict(make_conninfo(dsn, **overrides)).items()}
    except (ProgrammingError, UnicodeError) as error:
        # libpq's message quotes the text that it could not read, so leave it out if that may hold a password.
        cause = "" if "password" in dsn.lower() or "@" in dsn else f": {str(error).strip()}"
        raise UsageError(
            f"the connection string is not valid{cause}",
            'write it as "host=db1 user=replicator" or "postgresql://replicator@db1"',
        ) from None
