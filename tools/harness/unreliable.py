"""A relay before an S3 or Azure server, which fails as stores, proxies and links do."""

import http.client
import re
import socket
import struct
import threading
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, TypeVar
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from harness.azure import AzureServer
from harness.s3 import ACCESS_KEY, SECRET_KEY, S3Server

STALL_SECONDS = 6
TRICKLE_SECONDS = 0.2
"""The pause after each byte of an answer that trickles, and after each sip of an upload that is read slowly."""
SIP_BYTES = 1024
EMPTY_PART = "_empty_"
"""What stands in the server for the nothing between two slashes."""

Fault = str | None
"""A key of STORE_ERRORS or of FALSE_ANSWERS, a LinkFault, or None for a request that is served."""
LinkFault = Literal[
    "reset", "stall", "cut", "lose answer", "trickle headers", "trickle body", "read slowly", "read nothing", "flip"
]
"""The store never sees a request that meets "reset", "stall" or "read nothing". It does see the others.

"flip" changes a bit in the middle of the request's body.
"""
Headers = list[tuple[str, str]]
Server = TypeVar("Server", S3Server, AzureServer)


@dataclass(frozen=True)
class Answer:
    status: int
    content: bytes = b""
    headers: Headers = field(default_factory=list)

    def without(self, *starts: str) -> "Answer":
        """The same answer, less the headers whose names start so."""
        kept = [each for each in self.headers if not each[0].lower().startswith(starts)]
        return Answer(self.status, self.content, kept)


_REQUEST_IDS = [("x-amz-request-id", "injected"), ("x-ms-request-id", "injected")]


def _error(status: int, code: str, message: str = "injected") -> Answer:
    content = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return Answer(status, content, [*_REQUEST_IDS, ("x-ms-error-code", code)])


def _page(status: int, *headers: tuple[str, str]) -> Answer:
    content = b"<html><body><h1>%d from the proxy</h1></body></html>" % status
    return Answer(status, content, [("Content-Type", "text/html"), *headers])


STORE_ERRORS = {
    "500": _error(500, "InternalError"),
    "501": _error(501, "NotImplemented"),
    "502": _page(502),
    "unavailable": _error(503, "ServiceUnavailable"),
    "503": _error(503, "SlowDown"),
    "403": _error(403, "AccessDenied"),
    "archived": _error(403, "InvalidObjectState"),
    "absent": _error(404, "NoSuchKey"),
    "409": _error(409, "ConditionalRequestConflict"),
    "demand MD5": _error(400, "InvalidRequest", "Object Lock needs a Content-MD5 header"),
    "expired": _error(400, "ExpiredToken"),
    "immutable": _error(409, "BlobImmutableDueToPolicy"),
    "list nothing": Answer(200, b"<ListMultipartUploadsResult></ListMultipartUploadsResult>", _REQUEST_IDS),
}
"""What a store or its balancer may answer."""
FALSE_ANSWERS = {
    "200 page": _page(200),
    "200 tagged page": _page(200, ("ETag", '"5f3c-264"'), ("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")),
    "200 empty": Answer(200),
    "200 xml": Answer(200, b'<?xml version="1.0"?><Status><State>ok</State></Status>', [("Content-Type", "text/xml")]),
    "proxy 201": Answer(201),
    "proxy 202": Answer(202),
    "proxy 204": Answer(204),
    "proxy 302": _page(302, ("Location", "/login")),
    **{f"proxy {status}": _page(status) for status in (403, 404, 409, 412, 416, 501)},
}
"""What a proxy may answer by itself. None has the store's headers, and the store never sees the request."""


@contextmanager
def unreliable(
    server: Server,
    choose: Callable[[str, str], Fault] = lambda method, path: None,
    *,
    edit_listing: Callable[[bytes], bytes] = lambda xml: xml,
    edit_answer: Callable[[Answer], Answer] = lambda answer: answer,
    keeps_slashes: bool = False,
    expired_keys: Collection[str] = (),
    cold: set[str] | None = None,
    conditions: Literal["ignored", "lacking"] | None = None,
    port: int = 0,
) -> Iterator[Server]:
    """`choose` gets each request's method and path before its body is read, and says what is to go wrong with it.

    With `keeps_slashes`, a key may start with a slash or hold two in a row, as at Amazon. SeaweedFS would drop them.

    `cold` holds the ends of the keys that are in Glacier or the archive tier: they are listed so, and cannot be read.
    The caller may change the set at any time. A key leaves it when its object is replaced or removed.

    `conditions` makes an S3 store that takes no notice of If-None-Match, or one that answers it with 501.
    """
    with _Relay(("127.0.0.1", port), _Handler) as relay:
        relay.store, relay.choose, relay.edit_listing = server, choose, edit_listing
        relay.edit_answer, relay.keeps_slashes, relay.expired_keys = edit_answer, keeps_slashes, expired_keys
        relay.cold, relay.ended = set() if cold is None else cold, threading.Event()
        relay.conditions = conditions
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield type(server)(relay.server_port)
        finally:
            relay.ended.set()
            relay.shutdown()


class _Relay(ThreadingHTTPServer):
    request_queue_size = 64
    store: S3Server | AzureServer
    choose: Callable[[str, str], Fault]
    edit_listing: Callable[[bytes], bytes]
    edit_answer: Callable[[Answer], Answer]
    keeps_slashes: bool
    expired_keys: Collection[str]
    cold: set[str]
    conditions: str | None
    ended: threading.Event

    def handle_error(self, *request: object) -> None:
        """A client that has given up is no news."""

    def cold_ends(self, key: str) -> set[str]:
        return {end for end in self.cold.copy() if key.endswith(end)}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Relay

    def relay(self) -> None:
        fault = self.server.choose(self.command, self.path)
        if any(key in self.headers.get("Authorization", "") for key in self.server.expired_keys):
            fault = "expired"
        if self.server.conditions == "lacking" and "If-None-Match" in self.headers:
            fault = "501"
        if fault == "read nothing":
            self.server.ended.wait()
            self.reset()
            return
        body = self.read_body(slowly=fault == "read slowly")
        if fault == "demand MD5" and self.headers["Content-MD5"] == b64encode(md5(body).digest()).decode():
            fault = None
        if fault and (injected := (STORE_ERRORS | FALSE_ANSWERS).get(fault)):
            self.wfile.write(b"".join(self.encoded(injected)))
            return
        if fault == "flip":
            middle = len(body) // 2
            body, fault = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :], None
        if fault == "stall":
            self.server.ended.wait(STALL_SECONDS)
        if fault in ("reset", "stall"):
            self.reset()
        else:
            answer = self.server.edit_answer(self.with_cold_objects(self.forward(body)))
            self.deliver(*self.encoded(answer), fault)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def read_body(self, *, slowly: bool) -> bytes:
        length, body = int(self.headers.get("Content-Length", 0)), b""
        while len(body) < length:
            left = length - len(body)
            if not (data := self.rfile.read(min(left, SIP_BYTES) if slowly else left)):
                raise ConnectionError
            body += data
            if slowly:
                self.pause()
        return body

    def forward(self, body: bytes) -> Answer:
        path, asked, port = self.path, dict(self.headers), self.server.store.port
        if self.server.keeps_slashes:
            path = _with_empty_parts_named(path)
        if self.server.conditions == "ignored":
            asked.pop("If-None-Match", None)
        if self.server.keeps_slashes or self.server.conditions:
            asked = _signed_anew(self.command, f"http://127.0.0.1:{port}{path}", asked, body)
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
            upstream.request(self.command, path, body, asked)
            reply = upstream.getresponse()
            content = reply.read()
        if self.is_listing():
            content = self.server.edit_listing(re.sub(rb"<(Key|Prefix)>[^<]*", _with_empty_parts_restored, content))
        dropped = ("transfer-encoding",) if self.command == "HEAD" else ("transfer-encoding", "content-length")
        return Answer(reply.status, content, reply.getheaders()).without(*dropped)

    def is_listing(self) -> bool:
        return self.command == "GET" and (urlsplit(self.path).path.count("/") == 1 or "comp=list" in self.path)

    def with_cold_objects(self, answer: Answer) -> Answer:
        if self.is_listing():
            content = re.sub(rb"(?s)<(Contents|Blob)>.*?</\1>", self.listed_as_cold, answer.content)
            return Answer(answer.status, content, answer.headers)
        ends = self.server.cold_ends(unquote(urlsplit(self.path).path))
        if not ends or answer.status >= 300:
            return answer
        is_azure = isinstance(self.server.store, AzureServer)
        if self.command == "GET":
            return _error(409, "BlobArchived") if is_azure else STORE_ERRORS["archived"]
        if self.command == "HEAD":
            name, value = ("x-ms-access-tier", "Archive") if is_azure else ("x-amz-storage-class", "GLACIER")
            return Answer(200, b"", [*answer.without(name).headers, (name, value)])
        self.server.cold.difference_update(ends)
        return answer

    def listed_as_cold(self, entry: re.Match[bytes]) -> bytes:
        key = re.findall(rb"<(?:Key|Name)>([^<]*)", entry[0])[0]
        if not self.server.cold_ends(key.decode()):
            return entry[0]
        glacier = re.sub(rb"<StorageClass>\w*", b"<StorageClass>GLACIER", entry[0])
        return re.sub(rb"<AccessTier>\w*", b"<AccessTier>Archive", glacier)

    def encoded(self, answer: Answer) -> tuple[bytes, bytes]:
        """The answer's head and its body."""
        lines = [f"HTTP/1.1 {answer.status} {self.responses[answer.status][0]}", *map(": ".join, answer.headers)]
        if not any(name.lower() == "content-length" for name, _ in answer.headers):
            lines.append(f"Content-Length: {len(answer.content)}")
        return "\r\n".join([*lines, "", ""]).encode("latin-1"), b"" if self.command == "HEAD" else answer.content

    def deliver(self, head: bytes, body: bytes, fault: Fault) -> None:
        match fault:
            case None | "read slowly":
                self.wfile.write(head + body)
            case "trickle body" if body:
                self.wfile.write(head)
                self.trickle(body)
            case "trickle headers" | "trickle body":
                self.trickle(head + body)
            case "cut":
                self.wfile.write(head + body[: len(body) // 2])
                self.reset()
            case "lose answer":
                self.reset()
            case _:
                raise AssertionError(f"there is no fault {fault!r}")

    def trickle(self, data: bytes) -> None:
        for index in range(len(data)):
            self.wfile.write(data[index : index + 1])
            self.pause()

    def pause(self) -> None:
        if self.server.ended.wait(TRICKLE_SECONDS):
            raise ConnectionError

    def reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


def _with_empty_parts_named(path: str) -> str:
    def named(text: str) -> str:
        return re.sub(r"(?:^|(?<=/))(?=/)", EMPTY_PART, text)

    resource, _, query = path.removeprefix("/").partition("?")
    fields = [(name, named(value) if name == "prefix" else value) for name, value in parse_qsl(query, True)]
    return f"/{named(resource)}?{urlencode(fields, quote_via=quote)}".removesuffix("?")


def _with_empty_parts_restored(element: re.Match[bytes]) -> bytes:
    return element[0].replace(EMPTY_PART.encode(), b"")


def _signed_anew(method: str, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
    headers = {name: value for name, value in headers.items() if name not in ("Authorization", "Host")}
    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)
