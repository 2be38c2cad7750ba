"""Multipart uploads, within a fixed set of buffers."""

from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import msgspec

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.repository.names import part_name
from bbpipe.repository.stores.base import RemoteStore
from bbpipe.stages.facts import Delivered, Durable
from bbpipe.stages.records import Extent, Mark

Result = TypeVar("Result")


class OpenUpload(Fact, frozen=True):
    """The upload that a stage has started last, for the clean-up. Not every store or key can list uploads."""

    stage: str
    name: bytes
    upload_id: str

    @property
    def key(self) -> str:
        return self.stage


class Uploaded(Fact, frozen=True):
    """The size of each archive that one upload stage has stored, by name."""

    sizes: dict[str, int]


class UploadShape(msgspec.Struct, frozen=True, kw_only=True):
    part_bytes: int
    parts_in_flight: int
    parts_per_object: int
    """An archive with more parts goes on in another object."""


class Parts:
    """Cuts each archive into objects, and those into parts that upload side by side."""

    def __init__(self, store: RemoteStore, shape: UploadShape, context: Context) -> None:
        self._store = store
        self._context = context
        self._parts_per_object = shape.parts_per_object
        self._pool = ThreadPoolExecutor(shape.parts_in_flight, "upload")
        self._spare = [bytearray(shape.part_bytes) for _ in range(shape.parts_in_flight)]
        self._buffer, self._filled = bytearray(shape.part_bytes), 0
        self._flying: deque[tuple[Future[str], bytearray, list[Mark]]] = deque()
        self._marks: list[Mark] = []
        self._delivered: Mark | None = None
        self._archive, self._object_number = b"", 0
        self._upload_id, self._sent_parts, self._sent_bytes = "", 0, 0
        self._receipts: list[str] = []
        self._sizes: Counter[str] = Counter()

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

    def finish(self) -> None:
        """Call this when the last archive has been closed."""
        self._context.post(Uploaded(dict(self._sizes)))

    def _send(self, *, ends_object: bool) -> None:
        name = part_name(self._archive, self._object_number)
        if not self._upload_id:
            self._upload_id = self._wait(self._pool.submit(self._store.start_upload, name))
            self._context.post(OpenUpload(self._context.name, name, self._upload_id))
        if not self._spare:
            self._finish_oldest()
        self._sent_parts += 1
        self._sent_bytes += self._filled
        body = self._buffer if self._filled == len(self._buffer) else self._buffer[: self._filled]
        future = self._pool.submit(self._store.put_part, name, self._upload_id, self._sent_parts, body)
        self._flying.append((future, self._buffer, self._marks))
        self._buffer, self._filled, self._marks = self._spare.pop(), 0, []
        if ends_object:
            self._complete(name)

    def _complete(self, name: bytes) -> None:
        while self._flying:
            self._finish_oldest()
        self._wait(
            self._pool.submit(self._store.complete_upload, name, self._upload_id, self._receipts, self._sent_bytes)
        )
        if mark := self._delivered:
            self._context.post(Durable(mark.stage, mark.token))
        self._sizes[self._archive.decode()] += self._sent_bytes
        self._object_number += 1
        self._upload_id, self._sent_parts, self._sent_bytes, self._receipts = "", 0, 0, []

    def _finish_oldest(self) -> None:
        future, buffer, marks = self._flying.popleft()
        self._receipts.append(self._wait(future))
        self._spare.append(buffer)
        if marks:
            self._delivered = mark = marks[-1]
            self._context.post(Delivered(mark.stage, mark.token))

    def _wait(self, future: Future[Result]) -> Result:
        with self._context.timed(self._context.blocked):
            return self._context.result_of(future)
