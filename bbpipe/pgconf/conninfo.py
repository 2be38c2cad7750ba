"""Reads and changes a primary_conninfo, which may be a list of options or a URI."""

import os

from bbpipe.pgformats.recovery import primary_conninfo


def conninfo_options(conninfo: str) -> dict[str, str]:
    """The options that it gives. There are none if libpq cannot read it, and then nor can a server."""
    if not conninfo:
        return {}
    # Few restores come here, and the others are spared loading libpq.
    from psycopg import OperationalError, pq

    try:
        options = pq.Conninfo.parse(os.fsencode(conninfo))
    except OperationalError:
        return {}
    return {option.keyword.decode(): os.fsdecode(option.val) for option in options if option.val}


def changed_conninfo(conninfo: str, **changes: str) -> str:
    """An empty value takes the option out."""
    return primary_conninfo(conninfo_options(conninfo) | changes)
