"""Reads many ranges of an object with one signature.

The client takes longer to build, sign and parse a request than the kernel takes to receive 4 MiB. A signature need not
cover the Range header, so a request that has worked is sent again with another.
"""

import time
from copy import copy
from typing import Any, NamedTuple

from bbpipe.repository.stores.connections import read_body_into
from bbpipe.repository.stores.s3_evidence import check_object_body

REUSE_SECONDS = 60.0
"""A store takes a signature for 15 minutes, less the error of this host's clock."""
_MOST_OBJECTS = 64


class _Signed(NamedTuple):
    request: Any
    at: float


def leave_ranges_unsigned(client: Any) -> None:
    client.meta.events.register("before-sign.s3.GetObject", _withhold_range)
    client.meta.events.register_last("request-created.s3", _add_range)
    client.meta.events.register("after-call.s3.GetObject", _show_request)


class RangeReader:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._signed: dict[tuple[str, ...], _Signed] = {}

    def read_into(self, client: Any, which: dict[str, str], offset: int, view: memoryview) -> int:
        """Make one attempt, and return the body's size. `which` holds the client's arguments that name the object."""
        key, span = tuple(which.values()), f"bytes={offset}-{offset + len(view) - 1}"
        signed = self._signed.get(key)
        if signed and time.monotonic() < signed.at + REUSE_SECONDS:
            if response := _send_again(client, signed.request, span):
                return read_body_into(response, view)
            self._signed.pop(key, None)
        since = time.monotonic()
        answer = client.get_object(**which, Range=span)
        if len(self._signed) >= _MOST_OBJECTS:
            self._signed.clear()
        self._signed[key] = _Signed(answer["Request"].prepare(), since)
        return read_body_into(answer["Body"]._raw_stream, view)


def _send_again(client: Any, signed: Any, span: str) -> Any:
    """Give urllib3's response, or None for a refusal. The client must then ask, since it knows what each one means."""
    request = copy(signed)
    request.headers = {**signed.headers, "Range": span}
    response = client._endpoint.http_session.send(request).raw
    if response.status >= 300:
        response.close()
        response.release_conn()
        return None
    check_object_body(response.status, response.headers, response, span)
    return response


def _withhold_range(request: Any, **_: Any) -> None:
    if span := request.headers["Range"]:
        request.context["range"] = span
        del request.headers["Range"]


def _add_range(request: Any, **_: Any) -> None:
    """This runs after the signer."""
    if span := request.context.pop("range", None):
        request.headers["Range"] = span
        request.context["signed"] = request


def _show_request(parsed: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    parsed["Request"] = context.pop("signed", None)
