"""Tells what a server's warning during BASE_BACKUP is about, whatever language the server speaks.

The warnings all have the same SQLSTATE, and their text is translated. So this goes by what is never translated: the
source file and the routine that sent a warning, and any path in its text.
"""

import re
from collections.abc import Iterable, Sequence

from bbpipe.pgformats.wire import ServerReport

_PLAIN_WARNING = "01000"
_CORRUPTION_CLASS = "XX"
_DIRECTORY_WALK = "sendDir"
"""The server's routine that walks a directory. Its only warning is that it skips a link or another special file."""
_READS_PAGES = re.compile(r"basebackup|bufpage|checksum")

# Each language has its own quotation marks, and French puts a space inside them. A mark that is not valid UTF-8 was
# decoded as an escape, which starts with a backslash.
_QUOTE = r""" ?(?:["'\\]|[^\x00-\x7f]|$)"""
_NAME_AND_QUOTE = r"([\w./+-]+)" + _QUOTE
_IN_DATA_DIRECTORY = re.compile(r"[^/]*\./" + _NAME_AND_QUOTE, re.ASCII)
_IN_TABLESPACE = re.compile(r".*/(?=PG_\d+_\d+/)" + _NAME_AND_QUOTE, re.ASCII | re.DOTALL)
_UP_TO_FOLDER = re.compile(r".*/(?=PG_\d+_\d+/)|[^/]*\./", re.ASCII | re.DOTALL)
"""What comes before a tablespace's folder for one version, or else before a path in the data directory."""
_PATH = re.compile(r"\.?/[\w./+-]+", re.ASCII)
_BLOCK_AND_CHECKSUMS = re.compile(r"\D*(\d{1,10})\b.*\b[0-9A-F]{1,4}\b.*\b[0-9A-F]{1,4}\b", re.ASCII | re.DOTALL)


def may_be_about_pages(report: ServerReport) -> bool:
    """True unless the notice is known to be about something other than a page's checksum."""
    if report.sqlstate != _PLAIN_WARNING:
        return report.sqlstate.startswith(_CORRUPTION_CLASS)
    if report.routine == _DIRECTORY_WALK:
        return False
    return not report.source_file or bool(_READS_PAGES.search(report.source_file))


def damaged_page(report: ServerReport) -> tuple[bytes, int] | None:
    """The file and the block that a warning calls damaged, or None for any other report.

    In every language, the path is followed by the block and then by two checksums. The warnings that only count a
    file's failures have no checksums.
    """
    if not (may_be_about_pages(report) and (paths := list(_PATH.finditer(report.message)))):
        return None
    numbers = _BLOCK_AND_CHECKSUMS.match(report.message, paths[-1].end())
    return (paths[-1][0].removeprefix("./").encode(), int(numbers[1])) if numbers else None


def skipped_path(report: ServerReport) -> bytes | None:
    """The path that a warning says the server has skipped, or None for any other report.

    The path is as in a manifest, but with 0 for the OID of any tablespace. A name with characters that PostgreSQL's own
    files never have also gives None.
    """
    if report.sqlstate != _PLAIN_WARNING or report.routine != _DIRECTORY_WALK:
        return None
    if match := _IN_DATA_DIRECTORY.match(report.message):
        return match[1].encode()
    if match := _IN_TABLESPACE.match(report.message):
        return b"pg_tblspc/0/" + match[1].encode()
    return None


class SkippedNames:
    """The names that the server says it has skipped, whatever characters they have.

    A warning does not show where such a name ends, so it is matched with the names that its folder is known to have.
    """

    def __init__(self, reports: Iterable[ServerReport]) -> None:
        messages = (each.message for each in reports if each.routine == _DIRECTORY_WALK)
        self._endings = [text[start.end() :] for text in messages if (start := _UP_TO_FOLDER.match(text))]

    def among(self, folder: bytes, names: Sequence[bytes]) -> set[bytes]:
        """`folder` is the path in the data directory. It is empty, or ends with a slash."""
        text = "./" + folder.decode(errors="backslashreplace")
        start = _UP_TO_FOLDER.match(text)
        prefix, skipped = text[start.end() if start else 0 :], set()
        for ending in self._endings:
            if ending.startswith(prefix) and "/" not in (rest := ending.removeprefix(prefix)):
                fitting = [name for name in names if _starts_with_name(rest, name.decode(errors="backslashreplace"))]
                if fitting:
                    skipped.add(max(fitting, key=len))
        return skipped


def _starts_with_name(text: str, name: str) -> bool:
    return text.startswith(name) and bool(re.match(_QUOTE, text.removeprefix(name)))
