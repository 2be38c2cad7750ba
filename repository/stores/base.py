"""What every store offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import IO, ClassVar

import msgspec

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.names import CLAIM_NAME
from bbpipe.repository.stores.outage import Patience


class Item(msgspec.Struct, frozen=True):
    size: int
    modified_seconds: float
    is_archived: bool = False
    """It is in a storage class, such as Glacier, from which it must be brought back before it can be read."""


class AbsentError(RunError):
    """The file or folder is not there, or not any more."""


class ClosedError(RunError):
    """It is there, but the store will not give it: it is archived, or this user may not read it."""


Content = bytes | IO[bytes]
"""What a file is to hold. A stream is read from its start."""


class Store(ABC):
    """A folder, or a prefix in a bucket. Names are relative to it.

    Its methods raise RunError. `items`, `folders` and `read` may be called from many threads at once. They raise
    AbsentError or ClosedError for trouble that is confined to one file or folder, and neither of those for trouble
    with the store as a whole. Every change is durable by the time that its method returns.

    tests/repository/test_store_contract.py holds every store to this.
    """

    location: str
    is_link = False
    """Whether this is one of the stores that `linked_folders` gives."""
    claim_names: ClassVar[tuple[bytes, ...]] = (CLAIM_NAME,)
    """The names under which a claim may lie here. A new claim gets the first."""
    parallel_requests: ClassVar[int] = 1
    """How many small requests are worth having in flight at once."""

    @abstractmethod
    def items(self) -> dict[bytes, Item]:
        """The files directly in it."""

    @abstractmethod
    def folders(self) -> list["Store"]:
        """The folders directly in it."""

    @abstractmethod
    def parent(self) -> "Store":
        """The folder that holds this one. The top of a store is its own parent."""

    @abstractmethod
    def read(self, piece: Piece) -> bytes:
        """Read one piece into memory. For much data, use `stream`."""

    @abstractmethod
    def stream(
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        """Every byte of every piece, in order, read well ahead. A view lasts until the next is asked for."""

    @abstractmethod
    def put(self, name: bytes, content: Content) -> None:
        """Make a file, or replace it in one step."""

    @abstractmethod
    def put_if_absent(self, name: bytes, content: Content) -> bool:
        """Make a file unless that name is taken, and say whether it was made. Of several callers, one succeeds.

        If a request had to be repeated, the file that took the name may be the caller's own. So after False, read it.
        """

    @abstractmethod
    def remove(self, names: Sequence[bytes]) -> None:
        """Remove these files, in this order. One that is already gone is no error."""

    def exists(self) -> bool:
        """A prefix needs no making, so only a folder can fail to exist."""
        return True

    def has_one_host(self) -> bool:
        """Whether it is certain that no other host can be writing there."""
        return False

    def locked(self) -> AbstractContextManager[object]:
        """Keep other runs from claiming or clearing it during the block, if the store has locks."""
        return nullcontext()

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove the folder itself, if nothing is in it. A prefix goes with its last object."""

    def abort_uploads(self) -> None:  # noqa: B027
        """Abort every incomplete upload of an archive directly in it."""

    def linked_folders(self) -> list["Store"]:
        """The links directly in it that lead to folders. `folders` leaves them out."""
        return []

    def folders_with_uploads(self) -> list["Store"]:
        """The folders directly in it that have incomplete uploads. `folders` may leave them out."""
        return []


class UploadLimits(msgspec.Struct, frozen=True, kw_only=True):
    min_part_bytes: int
    """For every part but the last of an object."""
    max_parts: int
    max_object_bytes: int


class RemoteStore(Store):
    """A store behind a network, to which large objects go in parts. It may be out for a while.

    The parts of an upload can be neither seen nor read, and so are not durable, until `complete_upload` has returned.
    """

    patience: Patience
    """What repeats its requests during an outage."""
    give_up_seconds: float
    """The longest that one request can take, with all its repeats."""

    @abstractmethod
    def connect(self) -> None:
        """Do the slow set-up for this process now, and not in its first request."""

    @abstractmethod
    def upload_limits(self) -> UploadLimits:
        """Raises UsageError if the store's settings allow no upload."""

    @abstractmethod
    def start_upload(self, name: bytes) -> str:
        """Gives the id of the upload."""

    @abstractmethod
    def put_part(self, name: bytes, upload_id: str, number: int, content: bytes | bytearray) -> str:
        """Gives a receipt. Parts are numbered from 1, and may be sent by many threads at once."""

    @abstractmethod
    def complete_upload(self, name: bytes, upload_id: str, receipts: Sequence[str], size: int) -> None:
        """Make the object out of those parts, and check that it has that size."""

    @abstractmethod
    def abort_upload(self, name: bytes, upload_id: str) -> None:
        """Drop its parts. An upload that is already gone is no error."""
