"""What every store offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import msgspec

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable

S3_SCHEME = "s3://"


class S3Settings(msgspec.Struct, frozen=True, kw_only=True):
    endpoint: str | None
    region: str | None
    encryption: str | None
    kms_key: str | None
    max_parts: int
    max_object_size: int
    timeout_seconds: float
    retry_seconds: float


class Item(msgspec.Struct, frozen=True):
    size: int
    modified_seconds: float
    is_archived: bool = False
    """It is in a storage class, such as Glacier, from which it must be brought back before it can be read."""


class AbsentError(RunError):
    """The file or folder is not there, or not any more."""


class ClosedError(RunError):
    """It is there, but the store will not give it: it is archived, or this user may not read it."""


class Store(ABC):
    """A folder, or a prefix in a bucket. Names are relative to it. Its methods raise RunError.

    `items`, `folders` and `read` may be called from many threads at once. They raise AbsentError or ClosedError for
    trouble that is confined to one file or folder, and neither for trouble with the store as a whole.
    """

    location: str
    is_link = False
    """It came from `linked_folders`."""
    claim_name: ClassVar[bytes]
    parallel_requests: ClassVar[int] = 1
    """How many small requests are worth having in flight at once."""

    @abstractmethod
    def items(self) -> dict[bytes, Item]:
        """The files directly in it."""

    @abstractmethod
    def folders(self) -> list["Store"]: ...

    @abstractmethod
    def parent(self) -> "Store": ...

    @abstractmethod
    def read(self, piece: Piece) -> bytes:
        """For small reads."""

    @abstractmethod
    def touch(self, name: bytes) -> None:
        """Make an empty file, durably."""

    @abstractmethod
    def remove(self, names: Sequence[bytes]) -> None:
        """Remove these files, durably and in this order. One that is already gone is no error."""

    @abstractmethod
    def stream(
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        """Every byte of every piece, in order, read well ahead. A view lasts until the next is asked for."""

    def exists(self) -> bool:
        return True

    def has_one_host(self) -> bool:
        """Whether it is certain that no other host can be writing there."""
        return False

    def locked(self) -> AbstractContextManager[object]:
        """Keeps other runs from claiming or clearing it meanwhile, where the store has locks."""
        return nullcontext()

    def remove_if_empty(self) -> None:  # noqa: B027
        pass

    def abort_uploads(self) -> None:  # noqa: B027
        """Those of archives directly in it."""

    def linked_folders(self) -> list["Store"]:
        """The links directly in it that lead to folders. `folders` leaves them out."""
        return []

    def folders_with_uploads(self) -> list["Store"]:
        return []
