"""Completes the objects of a stream of archives, in their order, as the receipts for their parts come in."""

from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.facts import Durable
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.repository.names import part_name
from bbpipe.repository.stores.base import RemoteStore


class OpenUpload(Fact, frozen=True):
    """An upload that has been started, for the clean-up. Not every store or key can list uploads."""

    name: str
    upload_id: str | None
    """None once the upload is complete."""

    @property
    def key(self) -> str:
        return self.name


class Uploaded(Fact, frozen=True):
    """The size of each object of one stream, by name, once all are stored."""

    sizes: dict[str, int]


class OpenObject(msgspec.Struct):
    """The object that the next part goes to."""

    serial: int = 0
    """Counts the objects of all archives."""
    archive: str = ""
    number: int = 0
    """Counts the objects of this archive."""
    upload_id: str = ""
    """Empty until the first part comes."""
    opened_at: float = 0
    parts: int = 0
    size: int = 0

    @property
    def name(self) -> str:
        return part_name(self.archive, self.number)


class Receipt(msgspec.Struct, tag=True):
    """The store has taken a part of the object with this serial number, and has answered with `text`."""

    serial: int
    part: int
    text: str
    milestone: Milestone | None


class ObjectEnds(msgspec.Struct, tag=True):
    """An object gets no more parts. It has none at all if its archive ended with the object before it."""

    whole: OpenObject
    milestone: Milestone | None


class SenderEnds(msgspec.Struct, tag=True):
    """One stage has started its last part."""


Message = Receipt | ObjectEnds | SenderEnds


@dataclass
class _Pending:
    receipts: list[str] = field(default_factory=list)
    """The store's answers for the object's first parts, up to the first that is still under way."""
    early: dict[int, Receipt] = field(default_factory=dict)
    end: ObjectEnds | None = None


class Completion:
    def __init__(self, store: RemoteStore, context: Context) -> None:
        self._store = store
        self._context = context
        self._pending: dict[int, _Pending] = defaultdict(_Pending)
        self._oldest = 0
        self._last_milestone: Milestone | None = None
        self._sizes: dict[str, int] = {}

    def follow(self, mailbox: Mailbox[Message], senders: int) -> None:
        while senders or self._pending:
            match message := mailbox.receive(self._context):
                case Receipt():
                    self._pending[message.serial].early[message.part] = message
                case ObjectEnds():
                    self._pending[message.whole.serial].end = message
                case SenderEnds():
                    senders -= 1
            self._advance()
        self._context.post(Uploaded(self._sizes))

    def _advance(self) -> None:
        while pending := self._pending.get(self._oldest):
            while receipt := pending.early.pop(len(pending.receipts) + 1, None):
                pending.receipts.append(receipt.text)
                self._last_milestone = receipt.milestone or self._last_milestone
            if not pending.end or len(pending.receipts) < pending.end.whole.parts:
                return
            self._complete(pending.end, pending.receipts)
            del self._pending[self._oldest]
            self._oldest += 1

    def _complete(self, end: ObjectEnds, receipts: list[str]) -> None:
        if receipts:
            self._store.complete_upload(end.whole.name, end.whole.upload_id, receipts, end.whole.size)
            self._context.post(OpenUpload(end.whole.name, None))
            self._sizes[end.whole.name] = end.whole.size
        if milestone := end.milestone or self._last_milestone:
            self._context.post(Durable(milestone.stage, milestone.token))
