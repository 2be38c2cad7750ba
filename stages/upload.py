"""The stage that uploads archives to S3."""

import tempfile
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec

from pipeline.context import Context
from pipeline.errors import RunError
from pipeline.messages import Fact, Facts, Notice, Phase
from pipeline.ring import Inbox, Ring
from pipeline.stage import Stage
from stages.facts import Durable, Synced
from stages.files.records import Extent, Mark, decode_records
from stages.files.sink import MANIFEST_NAME
from stages.storage.base import Piece, part_name
from stages.storage.claim import CLAIM_NAME, Claim, orphans_beside, read_claim, remove_unfinished
from stages.storage.s3 import Prefix, S3Error, result_of


class Claiming(Fact, frozen=True):
    pass


class Claimed(Fact, frozen=True):
    pass


@dataclass(kw_only=True)
class Upload(Stage):
    """The stage that `commits` also claims the prefix, and cleans up for the others."""

    name: str
    ring: Ring
    store: Prefix
    part_bytes: int
    parts_in_flight: int
    commits: bool
    keep_failed: bool
    claim: Claim = field(default_factory=Claim.of_this_process)

    def prepare(self, context: Context) -> None:
        if self.commits:
            self._check_empty()

    def run(self, context: Context) -> None:
        if self.commits:
            self._claim(context)
        context.wait(Claimed)
        parts = _Parts(self.store, self.part_bytes, self.parts_in_flight, context)
        with tempfile.SpooledTemporaryFile(1 << 20) as manifest:
            for slot in Inbox([self.ring], context).slots(parts.collect):
                for record in decode_records(slot.records):
                    if isinstance(record, Mark):
                        parts.mark(record)
                    elif isinstance(record, Extent):
                        data = slot.area[record.start : record.start + record.length]
                        if record.path == MANIFEST_NAME:
                            manifest.write(data)
                        else:
                            parts.take(record, data)
                        context.meter.add_bytes(record.length)
            if self.commits:
                self._commit(manifest, context)

    def undo(self, facts: Facts, tell: Callable[[Notice], None], *, keep_files: bool) -> None:
        if not (self.commits and facts.latest(Claiming)):
            return
        if not (facts.latest(Claimed) or read_claim(self.store) == self.claim):
            return
        self.store.remove([MANIFEST_NAME])
        if not (keep_files or self.keep_failed):
            remove_unfinished(self.store)
            return
        self.store.abort_uploads()
        if not keep_files:
            self.store.touch(CLAIM_NAME)

    def _check_empty(self) -> None:
        names, location = self.store.items(), self.store.location
        if CLAIM_NAME in names and MANIFEST_NAME not in names:
            if not ((claim := read_claim(self.store)) and claim.is_orphan()):
                hint = f"if no run is writing it, remove it with `bbpipe discard {location}`"
                raise RunError(f"{location} is not empty: it holds an unfinished backup", hint)
        elif names or self.store.folders():
            raise RunError(f"{location} is not empty", "choose another prefix, or put {time} in target.path")

    def _remove_orphans(self, context: Context) -> None:
        try:
            orphans = orphans_beside(self.store)
        except S3Error:
            # The keys may reach no further than this prefix.
            orphans = [self.store] if (claim := read_claim(self.store)) and claim.is_orphan() else []
        for store in orphans:
            remove_unfinished(store)
            context.notice(f"removed the unfinished backup that a killed run had left in {store.location}")

    def _claim(self, context: Context) -> None:
        self._remove_orphans(context)
        context.post(Claiming())
        token = msgspec.json.encode(self.claim)
        try:
            self._put(CLAIM_NAME, token, IfNoneMatch="*")
        except S3Error as error:
            if error.code == "NotImplemented":
                context.notice("this store has no conditional writes, so two runs into one prefix would collide")
                self._put(CLAIM_NAME, token)
            elif error.code != "PreconditionFailed":
                raise
        if self.store.read(Piece(CLAIM_NAME, 0, len(token))) != token:
            raise RunError(f"another run is writing to {self.store.location}", "choose another prefix")
        if set(self.store.items()) != {CLAIM_NAME}:
            self.store.call("delete_object", CLAIM_NAME)
            raise RunError(f"another run has written to {self.store.location}", "choose another prefix")
        context.post(Claimed())

    def _commit(self, manifest: IO[bytes], context: Context) -> None:
        context.post(Phase("committing"))
        since, is_whole = time.monotonic(), context.may_commit()
        # A request to start an upload that was retried may have started two.
        try:
            self.store.abort_uploads()
        except S3Error as error:
            context.warn(f"could not look for stray uploads: {error.message}", "allow s3:ListBucketMultipartUploads")
        manifest.seek(0)
        self._put(MANIFEST_NAME if is_whole else CLAIM_NAME, manifest)
        if is_whole:
            self.store.call("delete_object", CLAIM_NAME)
        else:
            hint = f"to use them anyway, rename {CLAIM_NAME.decode()} to {MANIFEST_NAME.decode()}"
            context.warn(f"the objects in {self.store.location} are kept, unfinished", hint)
        context.post(Synced(time.monotonic() - since))

    def _put(self, name: bytes, body: bytes | IO[bytes], **conditions: str) -> None:
        self.store.call("put_object", name, Body=body, **self.store.encryption, **conditions)


class _Parts:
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
        if not self._spare:
            self._finish_oldest()
        self._sent_parts += 1
        self._sent_bytes += self._filled
        body = self._buffer if self._filled == len(self._buffer) else self._buffer[: self._filled]
        part = {"UploadId": self._upload_id, "PartNumber": self._sent_parts, "Body": body}
        self._flying.append(
            (self._pool.submit(self._store.call, "upload_part", name, **part), self._buffer, self._marks)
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
            if error.code != "NoSuchUpload":
                raise
        if (size := self._call("head_object", name)["ContentLength"]) != self._sent_bytes:
            raise RunError(
                f"the store made {name.decode()} {size} bytes long, but {self._sent_bytes} were sent",
                "check the store, and any proxy before it",
            )
        self._object_number += 1
        self._upload_id, self._sent_parts, self._sent_bytes, self._etags = "", 0, 0, []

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
