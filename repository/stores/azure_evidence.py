"""Holds each answer to an Azure request against what Blob Storage would have said."""

from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

from bbpipe.repository.stores.evidence import FalseAnswer, check_download
from bbpipe.repository.stores.outage import PASSING_STATUSES

_RECEIPTS = {
    ("PUT", None): (201, "etag"),
    ("PUT", "block"): (201, None),
    ("PUT", "blocklist"): (201, "etag"),
    ("DELETE", None): (202, None),
    ("HEAD", None): (200, "etag"),
}
"""For a method and its `comp` parameter, the status of a success, and a header that comes with it."""


def check_answer(request: Any, response: Any) -> None:
    """Raise FalseAnswer for an answer without evidence. The arguments are those of the `requests` package."""
    status, headers = response.status_code, response.headers
    if status in PASSING_STATUSES or (status >= 300 and "x-ms-error-code" in headers):
        return
    if "x-ms-request-id" not in headers:
        raise FalseAnswer(status, "it has no request id")
    if status >= 300:
        return
    url = urlsplit(request.url)
    query = dict(parse_qsl(url.query))
    operation = request.method, query.get("comp")
    if operation == ("GET", "list"):
        _check_listing(status, unquote(url.path).rstrip("/").rpartition("/")[2], query, response.content)
    elif operation == ("GET", None) and "restype" not in query:
        if "etag" not in headers:
            raise FalseAnswer(status, "it has no ETag")
        check_download(status, request.headers.get("x-ms-range"), headers)
    elif operation in _RECEIPTS:
        success, header = _RECEIPTS[operation]
        if status != success or (header and header not in headers):
            raise FalseAnswer(status, "it is no receipt for a blob")


def _check_listing(status: int, container: str, query: dict[str, str], body: bytes) -> None:
    try:
        root = ElementTree.fromstring(body)
    except (ElementTree.ParseError, LookupError, ValueError):
        raise FalseAnswer(status, "it is no whole EnumerationResults") from None
    marker = root.findtext("NextMarker")
    if root.tag != "EnumerationResults" or root.find("Blobs") is None or marker is None:
        raise FalseAnswer(status, "it is no whole EnumerationResults")
    if root.get("ContainerName") != container:
        raise FalseAnswer(status, "it lists another container")
    if query.get("prefix", "") not in (prefix := root.findtext("Prefix", ""), unquote(prefix)):
        raise FalseAnswer(status, "it lists another prefix")
    if marker and marker == query.get("marker"):
        raise FalseAnswer(status, "its next page is the same page")
