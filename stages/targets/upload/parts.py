"""Multipart uploads, within a fixed set of buffers."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.messages import Fact
from bbpipe.repository.names import part_name
from bbpipe.repository.stores.s3 import Prefix, result_of
from bbpipe.repository.stores.s3_service import S3Error
from bbpipe.stages.facts import Durable
from bbpipe.stages.records import Extent, Mark


class OpenUpload(Fact, frozen=True):
    """The latest of one stage. Not every store, and not every key, can list them."""

    stage: str
    name: bytes
    upload_id: str

    @property
    def key(self) -> str:
        return self.stage


class Parts:
    """Cuts each archive into objects, and those into parts that upload side by side."""

    def __init__(self, store: Prefix, part_bytes: int, in_flight: int, context: Context) -> None:
        self._store = store
        self._context = context
        self._parts_per_object = min(store.settings.max_parts, store.settings.max_object_size // part_bytes)
        self._pool = ThreadPoolExecutor(in_flight, "upload")
        self._spare = [bytearray(part_bytes) for _ in range(in_flight)]
        self._buffer, self._filled = bytearray(part_bytes), 0
        self._flying: deque[tuple[Future[Any], bytearray, list[Mark]]] = deque()
        self._marks: list[Mark] = []
        self._archive, self._object_number = b"", 0
        self._upload_id, self._sent_parts, self._sent_bytes = "", 0, 0
        self._etags: list[str] = []

    def take(self, extent: Extent, data: memoryview) -> None:
        if extent.opens:
            self._archive, self._object_number = extent.path, 0
        while data:
            if self._filled == len(self._buffer):
                self._send(ends_object=self._sent_parts + 1 == self._parts_per_object)
            piece = data[: len(self._buffer) - self._filled]
            memoryview(self._buffer)[self._filled : self._filled + len(piece)] = piece
            self._filled += len(piece)
            data = data[len(piece) :]
        if extent.closes:
            self._send(ends_object=True)

    def mark(self, mark: Mark) -> None:
        self._marks.append(mark)

    def collect(self) -> None:
        while self._flying and self._flying[0][0].done():
            self._finish_oldest()

    def _send(self, *, ends_object: bool) -> None:
        name = part_name(self._archive, self._object_number)
        if not self._upload_id:
            self._upload_id = self._call("create_multipart_upload", name, **self._store.encryption)["UploadId"]
            self._context.post(OpenUpload(self._context.name, name, self._upload_id))
        if not self._spare:
            self._finish_oldest()
        self._sent_parts += 1
        self._sent_bytes += self._filled
        body = self._buffer if self._filled == len(self._buffer) else self._buffer[: self._filled]
        part = {"UploadId": self._upload_id, "PartNumber": self._sent_parts}
        self._flying.append(
            (self._pool.submit(self._store.send, "upload_part", name, body, **part), self._buffer, self._marks)
        )
        self._buffer, self._filled, self._marks = self._spare.pop(), 0, []
        if ends_object:
            self._complete(name)

    def _complete(self, name: bytes) -> None:
        while self._flying:
            self._finish_oldest()
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(self._etags, 1)]
        try:
            self._call("complete_multipart_upload", name, UploadId=self._upload_id, MultipartUpload={"Parts": parts})
        except S3Error as error:
            # A retry gets this if it was only the first answer that was lost.
            if not error.is_not_found:
                raise
        if (size := self._stored_size(name)) != self._sent_bytes:
            raise RunError(
                f"the store made {name.decode()} {size} bytes long, but {self._sent_bytes} were sent",
                "check the store, and any proxy before it",
            )
        self._object_number += 1
        self._upload_id, self._sent_parts, self._sent_bytes, self._etags = "", 0, 0, []

    def _stored_size(self, name: bytes) -> int:
        try:
            return int(self._call("head_object", name)["ContentLength"])
        except S3Error as error:
            if not error.is_not_found:
                raise
            raise RunError(
                f"the store has dropped the upload of {self._store.location}/{name.decode()}",
                "check that no lifecycle rule or other job aborts uploads this early, then run again",
            ) from None

    def _finish_oldest(self) -> None:
        future, buffer, marks = self._flying.popleft()
        with self._context.timed(self._context.blocked):
            self._etags.append(result_of(future, self._context)["ETag"])
        self._spare.append(buffer)
        for mark in marks[-1:]:
            self._context.post(Durable(mark.stage, mark.token))

    def _call(self, operation: str, name: bytes, **arguments: Any) -> Any:
        with self._context.timed(self._context.blocked):
            return result_of(self._pool.submit(self._store.call, operation, name, **arguments), self._context)
