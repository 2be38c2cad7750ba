"""Real S3 servers on loopback, SeaweedFS and MinIO, and a relay that makes one unreliable."""

import http.client
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import threading
import time
import uuid
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError

from harness.account import scratch_dir
from harness.certificates import Certificates
from harness.ports import reserve_port
from harness.postgres import tools_dir
from harness.waiting import wait_until

if TYPE_CHECKING:
    from harness.azure import AzureServer

BUCKET, ACCESS_KEY, SECRET_KEY = "backups", "throwaway", "throwaway-secret"
STALL_SECONDS = 6
Fault = (
    Literal["500", "502", "503", "unavailable", "403", "409", "501", "archived", "absent", "demand MD5", "list nothing"]
    | Literal["expired", "immutable", "reset", "stall", "cut", "lose answer"]
    | None
)
EMPTY_PART = "_empty_"
"""What stands in the server for the nothing between two slashes."""


_ERROR = b"<Error><Code>%b</Code><Message>%b</Message></Error>"
_ANSWERS: dict[Fault, tuple[int, bytes]] = {
    "500": (500, _ERROR % (b"InternalError", b"injected")),
    "501": (501, _ERROR % (b"NotImplemented", b"injected")),
    "502": (502, b"<html><body><h1>502 Bad Gateway</h1></body></html>"),
    "unavailable": (503, _ERROR % (b"ServiceUnavailable", b"injected")),
    "503": (503, _ERROR % (b"SlowDown", b"injected")),
    "403": (403, _ERROR % (b"AccessDenied", b"injected")),
    "archived": (403, _ERROR % (b"InvalidObjectState", b"injected")),
    "absent": (404, _ERROR % (b"NoSuchKey", b"injected")),
    "409": (409, _ERROR % (b"ConditionalRequestConflict", b"injected")),
    "demand MD5": (400, _ERROR % (b"InvalidRequest", b"Object Lock needs a Content-MD5 header")),
    "expired": (400, _ERROR % (b"ExpiredToken", b"injected")),
    "immutable": (409, _ERROR % (b"BlobImmutableDueToPolicy", b"injected")),
    "list nothing": (200, b"<ListMultipartUploadsResult></ListMultipartUploadsResult>"),
}


def find_weed() -> Path | None:
    path = tools_dir() / "seaweedfs/bin/weed"
    return path if path.exists() else None


def find_minio() -> Path | None:
    path = tools_dir() / "minio-server/bin/minio"
    return path if path.exists() else None


@dataclass(frozen=True)
class S3Server:
    port: int
    ca: Path | None = None
    """It is set if the server speaks HTTPS."""

    @property
    def endpoint(self) -> str:
        return f"{'https' if self.ca else 'http'}://127.0.0.1:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    @cached_property
    def client(self) -> Any:
        return self._client_for("s3")

    def temporary_keys(self) -> dict[str, Any]:
        """Only MinIO gives them."""
        answer = self._client_for("sts").assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="tests")
        return dict(answer["Credentials"])

    def _client_for(self, service: str) -> Any:
        config = Config(retries={"total_max_attempts": 1}, proxies={}, request_checksum_calculation="when_required")
        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        return botocore.session.get_session().create_client(
            service, "us-east-1", endpoint_url=self.endpoint, verify=self.ca and str(self.ca), config=config, **keys
        )

    def place(self) -> str:
        """A new prefix with no neighbours, since a backup looks at those that lie beside it."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}/place"

    def keys(self, location: str) -> list[str]:
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=_prefix(location))
        return [each["Key"].removeprefix(_prefix(location)) for each in found.get("Contents", [])]

    def uploads(self, location: str) -> list[str]:
        found = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [each["Key"] for each in found if each["Key"].startswith(_prefix(location))]

    def get(self, location: str, name: str) -> bytes:
        return bytes(self.client.get_object(Bucket=BUCKET, Key=_prefix(location) + name)["Body"].read())

    def put(self, location: str, name: str, content: bytes) -> None:
        self.client.put_object(Bucket=BUCKET, Key=_prefix(location) + name, Body=content)

    def delete(self, location: str, name: str) -> None:
        self.client.delete_object(Bucket=BUCKET, Key=_prefix(location) + name)


def _prefix(location: str) -> str:
    return location.removeprefix(f"s3://{BUCKET}/") + "/"


@contextmanager
def s3_server(tls: tuple[int, Certificates] | None = None) -> Iterator[S3Server]:
    """SeaweedFS. With `tls`, it also serves HTTPS on that port."""
    parts = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with ExitStack() as reservations, scratch_dir() as home:
        ports = [reservations.enter_context(reserve_port()).getsockname()[1] for _ in parts]
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = "-s3 -s3.config=s3.json -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.port.iceberg=0"
        options += " -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=64"
        command = ["setpriv", "--pdeathsig=KILL", str(find_weed()), "server", *options.split()]
        command += [f"{part}={port}" for part, port in zip(parts, ports, strict=True)]
        if tls:
            port, certificates = tls
            command += [f"-s3.port.https={port}", f"-s3.cert.file={certificates.server_cert}"]
            command.append(f"-s3.key.file={certificates.server_key}")
        yield from _serve(command, home, S3Server(ports[0]))


@contextmanager
def minio_server(tls: Certificates | None = None) -> Iterator[S3Server]:
    """It has storage classes, Object Lock and temporary keys. With `tls`, it speaks only HTTPS."""
    with reserve_port() as reservation, scratch_dir() as home:
        port = reservation.getsockname()[1]
        settings = [f"MINIO_ROOT_USER={ACCESS_KEY}", f"MINIO_ROOT_PASSWORD={SECRET_KEY}", "MINIO_REGION=us-east-1"]
        settings += ["MINIO_UPDATE=off", "MINIO_CALLHOME_ENABLE=off", "MINIO_BROWSER=off", f"HOME={home}"]
        settings.append(f"MINIO_KMS_SECRET_KEY=throwaway:{b64encode(os.urandom(32)).decode()}")
        command = ["env", *settings, "setpriv", "--pdeathsig=KILL", str(find_minio()), "server", "--quiet"]
        command += [f"--address=127.0.0.1:{port}", "--certs-dir=.", "data"]
        if tls:
            shutil.copy(tls.server_cert, home / "public.crt")
            shutil.copy(tls.server_key, home / "private.key")
        yield from _serve(command, home, S3Server(port, tls.ca if tls else None))


def _serve(command: list[str], home: Path, server: S3Server) -> Iterator[S3Server]:
    with (home / "log").open("wb") as log, subprocess.Popen(command, cwd=home, stdout=log, stderr=log) as process:

        def ready() -> bool:
            assert process.poll() is None, (home / "log").read_text()
            with suppress(BotoCoreError, ClientError):
                server.client.create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                server.put(f"s3://{BUCKET}/ready", "yes", bytes(1 << 16))
                return True
            return False

        try:
            wait_until(ready, "the S3 server to start", 120)
            yield server
        finally:
            process.kill()


Server = TypeVar("Server", S3Server, "AzureServer")


@contextmanager
def unreliable(
    server: Server,
    choose: Callable[[str, str], Fault] = lambda method, path: None,
    *,
    edit_listing: Callable[[bytes], bytes] = lambda xml: xml,
    keeps_slashes: bool = False,
    expired_keys: Collection[str] = (),
    port: int = 0,
) -> Iterator[Server]:
    """`choose` gets each request's method and path, and says what is to go wrong with it.

    With `keeps_slashes`, a key may start with a slash or hold two in a row, as at Amazon. SeaweedFS would drop them.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = choose(self.command, self.path)
            if fault == "demand MD5" and self.headers["Content-MD5"] == b64encode(md5(body).digest()).decode():
                fault = None
            if any(key in self.headers.get("Authorization", "") for key in expired_keys):
                fault = "expired"
            if fault in _ANSWERS:
                self.refuse(*_ANSWERS[fault])
                return
            if fault == "stall":
                time.sleep(STALL_SECONDS)
            if fault not in ("reset", "stall"):
                upstream = http.client.HTTPConnection("127.0.0.1", server.port)
                path, asked = self.path, dict(self.headers)
                if keeps_slashes:
                    path = _with_empty_parts_named(path)
                    asked = _signed_anew(self.command, f"http://127.0.0.1:{server.port}{path}", asked, body)
                upstream.request(self.command, path, body, asked)
                reply = upstream.getresponse()
                content = reply.read()
                upstream.close()
                if self.command == "GET" and urlsplit(path).path.count("/") == 1:
                    content = edit_listing(re.sub(rb"<(Key|Prefix)>[^<]*", _with_empty_parts_restored, content))
                length = reply.getheader("Content-Length", "0") if self.command == "HEAD" else str(len(content))
                headers = [
                    each
                    for each in reply.getheaders()
                    if each[0].lower() not in ("transfer-encoding", "content-length")
                ]
                headers.append(("Content-Length", length))
                if fault != "lose answer":
                    self.answer(reply.status, headers, content[: len(content) // 2] if fault else content)
            if fault:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.close_connection = True

        def refuse(self, status: int, text: bytes) -> None:
            self.answer(status, [("Content-Length", str(len(text))), *_azure_code_of(text)], text)

        def answer(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content if self.command != "HEAD" else b"")

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    class QuietServer(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *request: object) -> None:
            """A client that has given up is no news."""

    with QuietServer(("127.0.0.1", port), Handler) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield type(server)(relay.server_port)
        finally:
            relay.shutdown()


def _azure_code_of(answer: bytes) -> list[tuple[str, str]]:
    return [("x-ms-error-code", code) for code in re.findall(r"<Code>(\w+)", answer.decode())]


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
