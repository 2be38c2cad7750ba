"""A prefix in an S3 bucket."""

import os
import threading
import time
from base64 import b64encode
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from hashlib import md5
from typing import IO, Any, TypeVar

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from urllib3.exceptions import HTTPError

from pipeline.context import TICK_SECONDS, Context
from pipeline.errors import RunError, UsageError
from stages.files.sink import MANIFEST_NAME, UNFINISHED
from stages.storage.base import (
    ARCHIVE_NAME,
    S3_SCHEME,
    AbsentError,
    ClosedError,
    Item,
    Piece,
    ReadSettings,
    S3Settings,
    Store,
    Unreadable,
)
from stages.storage.read_ahead import SLICE_BYTES

ATTEMPTS = 6
MAX_CONNECTIONS = 64
RANGE_BYTES, MIN_RANGES = 8 << 20, 3


Result = TypeVar("Result")

_KEYS_HINT = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and the bucket's policy"
_HINTS = {
    "InvalidObjectState": "restore the backup's objects from the archive storage class first",
    "RequestTimeTooSkewed": "set this host's clock",
    "NoSuchBucket": "check the bucket's name and s3.endpoint, or create the bucket",
    **dict.fromkeys(["AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"], _KEYS_HINT),
    **dict.fromkeys(
        ["InvalidArgument", "InvalidPart", "EntityTooLarge"],
        "set s3.max_parts, s3.max_object_size and s3.encryption to what this store allows",
    ),
}


class S3Error(RunError):
    code = ""


class _AbsentObjectError(S3Error, AbsentError):
    pass


class _ClosedObjectError(S3Error, ClosedError):
    pass


_ERRORS = {
    "NoSuchKey": _AbsentObjectError,
    "AccessDenied": _ClosedObjectError,
    "InvalidObjectState": _ClosedObjectError,
}
_making_client = threading.Lock()


def _client(settings: S3Settings, pid: int) -> Any:
    with _making_client:
        return _cached_client(settings, pid)


@cache
def _cached_client(settings: S3Settings, pid: int) -> Any:
    """One for each process, since a connection must not be shared across a fork."""
    config = Config(
        connect_timeout=settings.timeout_seconds,
        read_timeout=settings.timeout_seconds,
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        max_pool_connections=MAX_CONNECTIONS,
        # Many stores refuse the newer checksum headers. The signature covers each part's SHA-256 instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    region = settings.region or os.environ.get("AWS_REGION")
    try:
        return botocore.session.get_session().create_client("s3", region, endpoint_url=settings.endpoint, config=config)
    except ValueError:
        raise UsageError("the S3 endpoint is not a URL", 'write it as "https://s3.example.com:9000"') from None


class Prefix(Store):
    claim_name = MANIFEST_NAME + UNFINISHED
    parallel_requests = 16
    _sends_md5 = False

    def __init__(self, location: str, settings: S3Settings) -> None:
        self.location = location
        self.settings = settings
        self._bucket, _, prefix = location.removeprefix(S3_SCHEME).partition("/")
        self.prefix = f"{prefix}/" if prefix else ""
        if not self._bucket or not location.isprintable():
            raise UsageError(f"{location} is not an S3 location", "write it as s3://bucket/prefix")

    def call(self, operation: str, name: bytes | None = None, **arguments: Any) -> Any:
        """One request, with retries. Raises S3Error."""
        if name is not None:
            arguments["Key"] = self.prefix + name.decode()
        with self._translated(operation, name):
            return getattr(_client(self.settings, os.getpid()), operation)(Bucket=self._bucket, **arguments)

    def send(self, operation: str, name: bytes, body: bytes | bytearray | IO[bytes], **arguments: Any) -> Any:
        """A request with content. A bucket with Object Lock wants its MD5, which is too slow to give unasked."""
        if not self._sends_md5:
            try:
                return self.call(operation, name, Body=body, **arguments)
            except S3Error as error:
                if "Content-MD5" not in error.message:
                    raise
                self._sends_md5 = True
        return self.call(operation, name, ContentMD5=_content_md5(body), Body=body, **arguments)

    def pages(self, operation: str, **arguments: Any) -> list[Any]:
        with self._translated(operation, None):
            paginator = _client(self.settings, os.getpid()).get_paginator(operation)
            return list(paginator.paginate(Bucket=self._bucket, Prefix=self.prefix, **arguments))

    def items(self) -> dict[bytes, Item]:
        return {
            name.encode(): Item(each["Size"], each["LastModified"].timestamp(), _is_archived(each))
            for page in self.pages("list_objects_v2", Delimiter="/", OptionalObjectAttributes=["RestoreStatus"])
            for each in page.get("Contents", [])
            if (name := each["Key"].removeprefix(self.prefix))
        }

    def folders(self) -> list[Store]:
        return [
            Prefix(f"{S3_SCHEME}{self._bucket}/{each['Prefix'].removesuffix('/')}", self.settings)
            for page in self.pages("list_objects_v2", Delimiter="/")
            for each in page.get("CommonPrefixes", [])
        ]

    def parent(self) -> "Prefix":
        return Prefix(self.location.rpartition("/")[0], self.settings) if self.prefix else self

    def read(self, piece: Piece) -> bytes:
        span = f"bytes={piece.offset}-{piece.offset + piece.length - 1}"
        for attempt in range(ATTEMPTS):
            body = self.call("get_object", piece.name, Range=span)["Body"]
            # The client retries a request, but not a body that breaks off.
            try:
                data: bytes = body.read()
            except (BotoCoreError, HTTPError, OSError) as error:
                cause = type(error).__name__
                time.sleep(0.05 * 2**attempt)
                continue
            if len(data) == piece.length:
                return data
            # The answer came whole, so the object is shorter than it was, and asking again would not help.
            cause = f"{len(data)} bytes came instead of {piece.length}"
            break
        raise S3Error(
            f"cannot download {self.location}/{piece.name.decode()}: {cause}",
            "check the network and the store, then run again",
        )

    @property
    def encryption(self) -> dict[str, str]:
        """The arguments that ask for it."""
        settings = {"ServerSideEncryption": self.settings.encryption, "SSEKMSKeyId": self.settings.kms_key}
        return {name: value for name, value in settings.items() if value}

    def abort_uploads(self) -> None:
        for name, upload_id in self._uploads():
            if ARCHIVE_NAME.fullmatch(name.encode()):
                self.abort_upload(name.encode(), upload_id)

    def abort_upload(self, name: bytes, upload_id: str) -> None:
        try:
            self.call("abort_multipart_upload", name, UploadId=upload_id)
        except S3Error as error:
            if error.code != "NoSuchUpload":
                raise

    def folders_with_uploads(self) -> list[Store]:
        names = {name.partition("/")[0] for name, _ in self._uploads() if name.isprintable()}
        return [Prefix(f"{self.location}/{name}", self.settings) for name in sorted(names)]

    def _uploads(self) -> list[tuple[str, str]]:
        """Each one's name and id. MinIO lists none by prefix."""
        uploads = (upload for page in self.pages("list_multipart_uploads") for upload in page.get("Uploads", []))
        return [(upload["Key"].removeprefix(self.prefix), upload["UploadId"]) for upload in uploads]

    def touch(self, name: bytes) -> None:
        self.send("put_object", name, b"", **self.encryption)

    def remove(self, names: Sequence[bytes]) -> None:
        for name in names:
            self.call("delete_object", name)

    def stream(
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        depth = min(MAX_CONNECTIONS, max(MIN_RANGES, settings.memory_bytes // RANGE_BYTES))
        with self._translated("connect", None):
            _client(self.settings, os.getpid())
        pool = ThreadPoolExecutor(depth, "download")
        flying: deque[Future[bytes]] = deque()

        def oldest() -> Iterator[memoryview]:
            with context.timed(context.starved):
                view = memoryview(result_of(flying.popleft(), context))
            return (view[start : start + SLICE_BYTES] for start in range(0, len(view), SLICE_BYTES))

        for piece in pieces:
            end = piece.offset + piece.length
            # A range that straddles two of the store's own chunks makes it read both.
            for block in range(piece.offset - piece.offset % RANGE_BYTES, end, RANGE_BYTES):
                start = max(block, piece.offset)
                flying.append(pool.submit(self.read, Piece(piece.name, start, min(block + RANGE_BYTES, end) - start)))
                if len(flying) > depth:
                    yield from oldest()
        while flying:
            yield from oldest()
        pool.shutdown()

    @contextmanager
    def _translated(self, operation: str, name: bytes | None) -> Iterator[None]:
        what = f"{operation.replace('_', ' ')} failed for {self.location}/{(name or b'').decode()}"
        try:
            yield
        except ClientError as error:
            code, message = (error.response.get("Error", {}).get(field, "") for field in ("Code", "Message"))
            failure = _ERRORS.get(code, S3Error)(
                f"{what}: {code}: {message}", _HINTS.get(code, "check the store, then run again")
            )
            failure.code = code
            raise failure from None
        except NoCredentialsError:
            raise S3Error(f"{what}: no credentials were found", _KEYS_HINT) from None
        except BotoCoreError as error:
            raise S3Error(f"{what}: {error}", "check the location, s3.endpoint and the network") from None


def _is_archived(listed: dict[str, Any]) -> bool:
    is_brought_back = "RestoreExpiryDate" in listed.get("RestoreStatus", {})
    return listed.get("StorageClass") in ("GLACIER", "DEEP_ARCHIVE") and not is_brought_back


def _content_md5(body: bytes | bytearray | IO[bytes]) -> str:
    digest = md5(usedforsecurity=False)
    if isinstance(body, bytes | bytearray):
        digest.update(body)
    else:
        body.seek(0)
        while data := body.read(RANGE_BYTES):
            digest.update(data)
        body.seek(0)
    return b64encode(digest.digest()).decode()


def result_of(future: Future[Result], context: Context) -> Result:
    while not wait([future], TICK_SECONDS).done:
        context.check()
    return future.result()
