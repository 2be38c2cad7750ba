"""A series: the backups that one path with {time} in it gives, each in a folder that is named for its start."""

import os
import re
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import UsageError
from bbpipe.repository.names import STAMP, time_stamp

if TYPE_CHECKING:
    from bbpipe.repository.stores.base import Store

_TIME_OR_ALIKE = r"(?i: ?(?:\w*(?:time|date|stamp)\w*|now|today|day|ts)(?::[^{}/]*)? ?)"
_PLACEHOLDER = re.compile(rf"\{{\{{(?P<literal>{_TIME_OR_ALIKE})\}}\}}|\{{(?P<name>{_TIME_OR_ALIKE})\}}")


def with_time(path: str, seconds: float, suffix: str = "") -> str:
    """Fill in {time}. Doubled braces give the word in single ones, and a word that was meant for {time} is refused."""

    def filled(match: re.Match[str]) -> str:
        if match["literal"]:
            return f"{{{match['literal']}}}"
        if match["name"] == "time":
            return time_stamp(seconds) + suffix
        raise UsageError(
            f"the path has {match[0]}, but only {{time}} is filled in",
            f"write {{time}}; for a name with just those characters, write {{{match[0]}}}",
        )

    return _PLACEHOLDER.sub(filled, path)


def as_literal(path: str) -> str:
    """Spell a path so that `with_time` gives it back unchanged."""
    return re.sub(rf"\{{{_TIME_OR_ALIKE}\}}", r"{\g<0>}", path)


def place_of_series(path: str) -> str | None:
    """The folder above {time}, or None if the path has no {time}."""
    first = next((match for match in _PLACEHOLDER.finditer(path) if match["name"]), None)
    if first is None:
        return None
    return os.path.dirname(with_time(path[: first.start()], 0)) or "."


def folders_of_series(backup: "Store", series: str) -> list["Store"]:
    """The folders that may hold the other backups of a series, given one of them and their path with {time} in it."""
    levels = series.removeprefix(place_of_series(series) or "").strip("/").count("/")
    for _ in range(levels):
        backup = backup.parent()
    folders = [each for each in backup.parent().folders() if STAMP.search(os.path.basename(each.location))]
    for _ in range(levels):
        folders = [inner for each in folders for inner in each.folders()]
    return folders


def remove_empty_folders(backup: "Store") -> None:
    """Remove a backup's folder if it is empty. In a series such as {time}/db, those up to its time go with it."""
    names = backup.location.split("/")
    levels = next((level for level, name in enumerate(reversed(names)) if STAMP.search(name)), 0)
    for _ in range(levels + 1):
        backup.remove_if_empty()
        backup = backup.parent()
