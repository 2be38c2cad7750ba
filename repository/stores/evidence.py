"""What the answers of all remote stores must show. A proxy, a login page or the wrong server can answer too."""

import re
from collections.abc import Mapping

_ROOT = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|<\?[^>]*>|<!--[^>]*>)*+<(?:\w+:)?(\w+)")
_ASKED_RANGE = re.compile(r"bytes=(\d{1,20})-(\d{1,20})")
_GIVEN_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})/(\d{1,20}|\*)")


class FalseAnswer(Exception):
    """An answer does not show that the store gave it, or that the store did what was asked. It counts as an outage."""

    def __init__(self, status: int, flaw: str) -> None:
        super().__init__(f"the answer (HTTP {status}) is not the store's: {flaw}")


def false_answer_hint(section: str) -> str:
    return f"check {section}.endpoint, and any proxy before the store"


def root_of(body: bytes) -> str:
    """The name of the outermost element, or an empty string if the body does not begin like XML."""
    found = _ROOT.match(body)
    return found[1].decode() if found else ""


def check_download(status: int, asked_range: str | None, headers: Mapping[str, str]) -> None:
    """See that the answer holds just the bytes that were asked for, or all that the object has of them.

    The HTTP client compares the body with its length. `headers` must be found by their names in lower case.
    """
    length = headers.get("content-length", "")
    if not length.isdecimal() and "chunked" not in headers.get("transfer-encoding", "").lower():
        raise FalseAnswer(status, "nothing shows where it ends")
    asked = _ASKED_RANGE.fullmatch(asked_range or "")
    given = _GIVEN_RANGE.fullmatch(headers.get("content-range", ""))
    if not asked:
        is_right = status == 200
    elif not given:
        # A store may send a whole object that lies inside the range.
        is_right = status == 200 and int(asked[1]) == 0 and length.isdecimal() and int(length) <= int(asked[2]) + 1
    else:
        first, last = int(asked[1]), int(asked[2])
        if given[3] != "*":
            last = min(last, int(given[3]) - 1)
        is_right = (int(given[1]), int(given[2])) == (first, last) and length in ("", str(last - first + 1))
    if not is_right:
        raise FalseAnswer(status, "it holds other bytes than were asked for")
