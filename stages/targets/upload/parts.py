"""Sends the slots of a stream of archives as the parts of multipart uploads, from several stages at once."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import msgspec

from bbpipe.contracts.directives import Extent, Milestone, decode_directives
from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.ring import Inbox, Slot
from bbpipe.pipeline.sharing import Baton, Mailbox
from bbpipe.repository.stores.base import RemoteStore
from bbpipe.stages.deferred.spool import naming_temporary_folder
from bbpipe.stages.targets.upload.objects import Message, ObjectEnds, OpenObject, OpenUpload, Receipt, SenderEnds


class UploadShape(msgspec.Struct, frozen=True, kw_only=True):
    parts_in_flight: int
    """How many parts each stage sends at once."""
    parts_per_object: int
    open_seconds: float
    """An archive goes on in another object once its upload has all its parts, or has been open for this long."""


class Uploads:
    """What the stages that upload one stream share. Make it before the fork."""

    def __init__(self, store: RemoteStore, shape: UploadShape, senders: int) -> None:
        self.store = store
        self.shape = shape
        self.senders = senders
        self.baton = Baton(senders, OpenObject())
        self.mailbox: Mailbox[Message] = Mailbox(Message)
        self.manifest = tempfile.TemporaryFile()  # noqa: SIM115
        """The manifest is held back here, for the commit."""


class Parts:
    """One stage's share of the slots, which come to the stages in rotation.

    The stages take turns, in the slots' order, to give each its object and its part number. They send side by side,
    straight from ring memory.
    """

    def __init__(self, uploads: Uploads, sender: int, inbox: Inbox, context: Context) -> None:
        self._uploads = uploads
        self._sender = sender
        self._inbox = inbox
        self._context = context
        self._pool = ThreadPoolExecutor(uploads.shape.parts_in_flight, "upload")
        self._starter = ThreadPoolExecutor(1, "start")
        self._releasing = threading.Lock()
        self._object = OpenObject()

    def send_all(self) -> None:
        """Return when the last part is under way. The completion of the objects waits for it."""
        for turn in count(self._sender, self._uploads.senders):
            self._await_turn(turn)
            if slot := self._next_slot():
                self._take(slot)
            self._uploads.baton.pass_on(self._object)
            if not slot:
                break
        self._uploads.mailbox.send(SenderEnds(), self._context)

    def await_sent(self) -> None:
        self._context.result_of(self._starter.submit(self._pool.shutdown))
        self._context.check()

    def _await_turn(self, turn: int) -> None:
        current = None
        while not current:
            with self._context.timed(self._context.starved):
                current = self._uploads.baton.take(self._sender, turn, TICK_SECONDS)
        self._object = current

    def _next_slot(self) -> Slot | None:
        while not self._inbox.ended:
            # A store's lifecycle rules abort old uploads, and a killed run's parts are paid for until someone does.
            if self._object.parts and time.monotonic() - self._object.opened_at > self._uploads.shape.open_seconds:
                self._end_object(None)
            if slot := self._inbox.take(TICK_SECONDS):
                return slot
        return None

    def _take(self, slot: Slot) -> None:
        extent, *milestones = decode_directives(slot.directives)
        assert isinstance(extent, Extent)
        milestone = next((each for each in milestones if isinstance(each, Milestone)), None)
        self._context.meter.add_bytes(extent.length)
        if extent.path == MANIFEST_NAME:
            self._hold_manifest(extent, slot)
            return
        if extent.opens:
            self._object = OpenObject(self._object.serial, extent.path.decode())
        if extent.length:
            self._start_part(slot, slot.area[: extent.length], milestone)
        else:
            self._release(slot)
        # Only an object's last part may be short.
        is_short = extent.length < slot.ring.slot_bytes
        if extent.closes or is_short or self._object.parts == self._uploads.shape.parts_per_object:
            self._end_object(milestone)

    def _hold_manifest(self, extent: Extent, slot: Slot) -> None:
        view, offset = slot.area[: extent.length], extent.offset
        with naming_temporary_folder():
            while view:
                written = os.pwrite(self._uploads.manifest.fileno(), view, offset)
                view, offset = view[written:], offset + written
        self._release(slot)

    def _start_part(self, slot: Slot, content: memoryview, milestone: Milestone | None) -> None:
        current, context = self._object, self._context
        if not current.upload_id:
            with context.timed(context.blocked):
                starting = self._starter.submit(self._uploads.store.start_upload, current.name)
                current.upload_id, current.opened_at = context.result_of(starting), time.monotonic()
            context.post(OpenUpload(current.name, current.upload_id))
        current.parts += 1
        current.size += len(content)
        self._pool.submit(
            context.guard, partial(self._send, msgspec.structs.replace(current), slot, content, milestone)
        )

    def _send(self, into: OpenObject, slot: Slot, content: memoryview, milestone: Milestone | None) -> None:
        self._context.check()
        text = self._uploads.store.put_part(into.name, into.upload_id, into.parts, content)
        self._release(slot)
        self._uploads.mailbox.send(Receipt(into.serial, into.parts, text, milestone), self._context)

    def _end_object(self, milestone: Milestone | None) -> None:
        ended = self._object
        self._uploads.mailbox.send(ObjectEnds(ended, milestone), self._context)
        self._object = OpenObject(ended.serial + 1, ended.archive, ended.number + 1 if ended.parts else ended.number)

    def _release(self, slot: Slot) -> None:
        with self._releasing:
            self._inbox.release(slot)
