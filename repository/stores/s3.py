"""A prefix in an S3 bucket."""

from base64 import b64encode
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from hashlib import md5
from typing import IO, Any, TypeVar

from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pipeline import outlet
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.messages import Notice
from bbpipe.pipeline.reads import SLICE_BYTES, Piece, ReadSettings, Unreadable
from bbpipe.repository.names import ARCHIVE_NAME, UNFINISHED
from bbpipe.repository.stores.base import S3_SCHEME, Item, S3Settings, Store
from bbpipe.repository.stores.s3_service import MAX_CONNECTIONS, S3Error, service_for

__all__ = ["Prefix", "S3Error", "result_of"]

RANGE_BYTES, MIN_RANGES = 8 << 20, 3
_PAGE_MARKERS = {
    "list_objects_v2": ("ContinuationToken",),
    "list_multipart_uploads": ("KeyMarker", "UploadIdMarker"),
}

Result = TypeVar("Result")


class Prefix(Store):
    """The location is taken letter for letter, as keys are: s3://bucket/ holds the keys that start with a slash."""

    claim_name = MANIFEST_NAME + UNFINISHED
    parallel_requests = 16
    _sends_md5 = False

    def __init__(self, location: str, settings: S3Settings) -> None:
        self.location = location
        self.settings = settings
        self.service = service_for(settings)
        self._bucket, _, self.prefix = f"{location}/".removeprefix(S3_SCHEME).partition("/")

    def call(self, operation: str, name: bytes | None = None, **arguments: Any) -> Any:
        """One request, which is repeated during an outage. The body of the answer comes as bytes."""
        if name is not None:
            arguments["Key"] = self.prefix + name.decode()

        def request(client: Any) -> Any:
            if hasattr(arguments.get("Body"), "seek"):
                arguments["Body"].seek(0)
            answer = getattr(client, operation)(Bucket=self._bucket, **arguments)
            if "Body" in answer:
                answer["Body"] = answer["Body"].read()
            return answer

        what = f"{operation.replace('_', ' ')} failed for {self.location}/{(name or b'').decode()}"
        return self.service.request(what, request)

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

    def items(self) -> dict[bytes, Item]:
        return {
            name.encode(): Item(each["Size"], each["LastModified"].timestamp(), _is_archived(each))
            for page in self._pages_with_restore_status()
            for each in page.get("Contents", [])
            if (name := self._below(each["Key"]))
        }

    def folders(self) -> list[Store]:
        names = [
            name.removesuffix("/")
            for page in self._pages("list_objects_v2", Delimiter="/")
            for each in page.get("CommonPrefixes", [])
            if (name := self._below(each["Prefix"]))
        ]
        return [self._folder(name) for name in dict.fromkeys(names)]

    def parent(self) -> "Prefix":
        return Prefix(self.location.rpartition("/")[0], self.settings) if self.prefix else self

    def holds_keys(self) -> bool:
        """At any depth."""
        page = self.call("list_objects_v2", Prefix=self.prefix, MaxKeys=1)
        return any(each["Key"].startswith(self.prefix) for each in page.get("Contents", []))

    def read(self, piece: Piece) -> bytes:
        span = f"bytes={piece.offset}-{piece.offset + piece.length - 1}"
        data: bytes = self.call("get_object", piece.name, Range=span)["Body"]
        if len(data) != piece.length:
            # The answer came whole, so asking again would not help.
            where = f"{self.location}/{piece.name.decode()}"
            raise S3Error(
                f"cannot download {where}: {len(data)} bytes came instead of {piece.length}",
                "check that nothing else is changing that object, then run again",
            )
        return data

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
        self._delete("abort_multipart_upload", name, UploadId=upload_id)

    def folders_with_uploads(self) -> list[Store]:
        names = {name.partition("/")[0] for name, _ in self._uploads() if "/" in name}
        return [self._folder(name) for name in sorted(names)]

    def touch(self, name: bytes) -> None:
        self.send("put_object", name, b"", **self.encryption)

    def remove(self, names: Sequence[bytes]) -> None:
        for name in names:
            self._delete("delete_object", name)

    def stream(
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        depth = min(MAX_CONNECTIONS, max(MIN_RANGES, settings.memory_bytes // RANGE_BYTES))
        self.service.client()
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

    def _folder(self, name: str) -> "Prefix":
        return Prefix(f"{self.location}/{name}", self.settings)

    def _below(self, key: str) -> str:
        """The rest of the key, or nothing if it lies elsewhere: some stores list a/b when they are asked for a//b."""
        return key.removeprefix(self.prefix) if key.startswith(self.prefix) else ""

    def _delete(self, operation: str, name: bytes, **arguments: Any) -> None:
        """Some stores answer 404 for what is already gone, as it is when only the first answer was lost."""
        try:
            self.call(operation, name, **arguments)
        except S3Error as error:
            if not error.is_not_found:
                raise

    def _uploads(self) -> list[tuple[str, str]]:
        """Each one's name and id. MinIO lists none by prefix."""
        uploads = (upload for page in self._pages("list_multipart_uploads") for upload in page.get("Uploads", []))
        return [(self._below(upload["Key"]), upload["UploadId"]) for upload in uploads]

    def _pages_with_restore_status(self) -> list[Any]:
        if self.service.lists_restore_status:
            try:
                return self._pages("list_objects_v2", Delimiter="/", OptionalObjectAttributes=["RestoreStatus"])
            except S3Error as error:
                if error.code not in ("NotImplemented", "InvalidArgument", "InvalidRequest"):
                    raise
                self.service.lists_restore_status = False
        pages = self._pages("list_objects_v2", Delimiter="/")
        if any(_is_archived(each) for page in pages for each in page.get("Contents", [])):
            cause = "this store does not say which objects were brought back from an archive storage class"
            outlet.tell(Notice("notice", f"{cause}, so those in {self.location} count as archived"))
        return pages

    def _pages(self, operation: str, **arguments: Any) -> list[Any]:
        """The client's paginator could not go on after a failed request, only start over."""
        pages = [self.call(operation, Prefix=self.prefix, **arguments)]
        markers: dict[str, Any] = {}
        while pages[-1].get("IsTruncated"):
            earlier = markers
            markers = {name: value for name in _PAGE_MARKERS[operation] if (value := pages[-1].get(f"Next{name}"))}
            if not markers or markers == earlier:
                raise S3Error(
                    f"the listing of {self.location} is cut short, and the store does not give the rest",
                    "check the store, and any proxy before it",
                )
            pages.append(self.call(operation, Prefix=self.prefix, **arguments, **markers))
        return pages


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
    return b64encode(digest.digest()).decode()


def result_of(future: Future[Result], context: Context) -> Result:
    while not wait([future], TICK_SECONDS).done:
        context.check()
    return future.result()
