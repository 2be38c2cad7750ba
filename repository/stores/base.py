"""The contract that every store keeps, and the further methods of a remote store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, ClassVar, TypeVar

import msgspec

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.names import CLAIM_NAME
from bbpipe.repository.stores.download import Downloader
from bbpipe.repository.stores.outage import Patience, Result

Given = TypeVar("Given")


class Item(msgspec.Struct, frozen=True):
    size: int
    modified_seconds: float
    is_archived: bool = False
    """Whether the file is in a storage class, such as Glacier, from which it must be brought back to be read."""


class StoreError(RunError):
    code = ""
    """A remote store's name for the error, or the HTTP status where it gave none."""


@contextmanager
def tolerating(*codes: str) -> Iterator[None]:
    """As `suppress`, for the errors that have these codes."""
    try:
        yield
    except StoreError as error:
        if error.code not in codes:
            raise


class AbsentError(StoreError):
    """The file or folder is not there, or not any more."""


class ClosedError(StoreError):
    """The file or folder is there but cannot be read: it is archived, or this user lacks permission."""


class LockedError(StoreError):
    """The store does not let the file be removed yet."""


Content = bytes | IO[bytes]
"""What a file is to hold. A stream is read from its start."""
Turn = Callable[[], AbstractContextManager[None]]


class Store(ABC):
    """A folder, or a prefix in a bucket. Names are relative to it, and are text, as names.py says.

    Only a `Piece` has its name as bytes, since it may be a part of any file inside a plain backup's data directory.

    Its methods raise RunError. They may be called from many threads at once. Those that read raise
    AbsentError or ClosedError for trouble that is confined to one file or folder, and neither of those for trouble
    with the store as a whole. Every change is durable by the time that its method returns.

    A write, a listing, a removal and an "absent" count only on evidence that the store itself gave them. A folder whose
    volume is away gives none.

    tests/repository/test_store_contract.py holds every store to this.
    """

    location: str
    is_link = False
    """Whether this is one of the stores that `linked_folders` gives."""
    claim_names: ClassVar[tuple[str, ...]] = (CLAIM_NAME,)
    """The names under which a claim may lie here. A new claim gets the first."""
    parallel_requests = 1
    """How many small requests are worth having in flight at once."""
    good_read_bytes = 256 << 10
    """A larger `read` saves no time. It would leave a hole in the planner's heap, which each forked stage copies."""
    may_be_immutable = False
    """Whether a rule that `lock_on` cannot see may forbid replacing any file, and removing any that is too young.

    `put` and `remove` then raise LockedError. Once a file can be removed, so can every older one.
    """
    may_ignore_conditions = False
    """Whether `put_if_absent` rests on a feature that some stores of this kind lack."""
    is_past = False
    """Whether this shows the store as it was at an earlier time. Nothing in it can then be changed."""

    @abstractmethod
    def items(self, prefix: str = "") -> dict[str, Item]:
        """List the files directly in this folder whose names start with `prefix`."""

    @abstractmethod
    def folders(self) -> list["Store"]:
        """List the folders directly in this one."""

    @abstractmethod
    def parent(self) -> "Store":
        """The folder that holds this one. The top of a store is its own parent."""

    @abstractmethod
    def child(self, name: str) -> "Store":
        """The folder of that name in this one, which need not exist."""

    @abstractmethod
    def get(self, name: str, most_bytes: int | None = None) -> bytes:
        """Read a whole file, or just its start, without knowing its size."""

    @abstractmethod
    def read(self, piece: Piece) -> bytes:
        """Read one piece into memory. For much data, use `stream`."""

    def read_bulk(self, piece: Piece) -> memoryview:
        """As `read`, for one of many pieces of the same file that cannot be asked for as a stream."""
        return memoryview(self.read(piece))

    @abstractmethod
    def stream(
        self, pieces: Iterator[Piece | None], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        """Yield every byte of every piece, in order, reading well ahead. A view lasts until the next is asked for.

        `pieces` may give None to say that it has no more for now, but only while bytes are still to come.
        """

    @abstractmethod
    def put(self, name: str, content: Content) -> None:
        """Make a file, or replace it in one step."""

    @abstractmethod
    def put_if_absent(self, name: str, content: Content) -> bool:
        """Make a file unless that name is taken, and say whether it was made. Of several callers, one succeeds.

        If a request had to be repeated, the file that took the name may be the caller's own. So after False, read the
        file to see whose it is.
        """

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None:
        """Remove these files, in this order. One that is already gone is no error."""

    def exists(self) -> bool:
        """Whether the folder exists. A prefix always does, since it need not be created."""
        return True

    def make(self) -> None:  # noqa: B027
        """Make the folder and any missing parents, and see that its name and those in it are durable."""

    def remember_volume(self) -> None:  # noqa: B027
        """Note on this host which volume the folder lies on, so that later runs miss it when it is away."""

    def has_one_host(self) -> bool:
        """Whether it is certain that no other host can be writing to this store."""
        return False

    def locked(self) -> AbstractContextManager[object]:
        """Keep other runs from claiming or clearing this folder during the block, if the store has locks."""
        return nullcontext()

    def hurried(self) -> AbstractContextManager[object]:
        """During the block, this thread's requests do not wait out an outage."""
        return nullcontext()

    def without_syncs(self) -> "Store":
        """The same folder, for changes that need not outlast a crash of this host."""
        return self

    def in_turn(self, turn: Turn) -> "Store":
        """The same folder, in which a new file is written at once, but gets its name only inside a `turn()`.

        A remote store does both in one request, and so keeps no order.
        """
        return self

    def lock_on(self, name: str) -> str | None:
        """Say what keeps the file from being removed for now, as in "a legal hold". Raises if that is kept secret."""
        return None

    def refuses_taken_name(self, name: str, content: bytes) -> bool:
        """Write a file that exists again, on the condition that it does not. Say whether the store itself refused."""
        return not self.put_if_absent(name, content)

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove the folder itself, if nothing is in it. A prefix disappears by itself with its last object."""

    def abort_uploads(self) -> None:  # noqa: B027
        """Abort every incomplete upload of an archive directly in this folder."""

    def linked_folders(self) -> list["Store"]:
        """List the links directly in this folder that lead to folders. `folders` leaves them out."""
        return []

    def folders_with_uploads(self) -> list["Store"]:
        """List the folders directly in this one that have incomplete uploads. `folders` may leave them out."""
        return []


class UploadLimits(msgspec.Struct, frozen=True, kw_only=True):
    min_part_bytes: int
    """The smallest size allowed for a part. The last part of an object may be smaller."""
    max_parts: int
    max_object_bytes: int


class RemoteStore(Store):
    """A store behind a network, which takes large objects in parts and may be unavailable for a while.

    The parts of an upload can be neither seen nor read, and so are not durable, until `complete_upload` has returned.

    An answer counts only if it shows that the store gave it, and did what was asked: a write has its receipt, a listing
    is whole and of this prefix, a read holds the range that was asked for, and "absent", "removed" and "taken" are in
    the store's own words. Any other answer is an outage: the request is repeated, and in the end raises a RunError that
    is neither AbsentError nor ClosedError. So is an answer that does not come in time, as deadline.py defines it.
    """

    parallel_requests = 32
    good_read_bytes = 4 << 20
    patience: Patience
    """Repeats this store's requests during an outage."""
    give_up_seconds: float
    """The longest that a request which moves little data can take, with all its repeats."""
    _downloader: Downloader
    _file_word: ClassVar[str]
    """What the store calls a file."""

    def get(self, name: str, most_bytes: int | None = None) -> bytes:
        # An empty file has no first byte.
        with tolerating("InvalidRange"):
            return self._download(name, 0, most_bytes)
        return b""

    def read(self, piece: Piece) -> bytes:
        data = self._download(piece.name.decode(), piece.offset, piece.length)
        self._require_whole(piece, len(data))
        return data

    def read_bulk(self, piece: Piece) -> memoryview:
        self._read_into(piece, view := memoryview(bytearray(piece.length)))
        return view

    def stream(
        self, pieces: Iterator[Piece | None], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        self.connect()
        return self._downloader.stream(self._read_into, pieces, settings.memory_bytes, context)

    def hurried(self) -> AbstractContextManager[object]:
        return self.patience.hurried()

    @abstractmethod
    def connect(self) -> None:
        """Do the slow set-up for this process now, and not in its first request."""

    @abstractmethod
    def upload_limits(self) -> UploadLimits:
        """Return the limits on parts and objects. Raises UsageError if the store's settings allow no upload."""

    @abstractmethod
    def start_upload(self, name: str) -> str:
        """Begin an upload in parts, and return its id."""

    @abstractmethod
    def put_part(self, name: str, upload_id: str, number: int, content: bytes | memoryview) -> str:
        """Send one part, and return its receipt. Parts are numbered from 1, and many threads may send at once."""

    def complete_upload(self, name: str, upload_id: str, receipts: Sequence[str], size: int) -> None:
        """Join the parts that `receipts` stand for into the object, and check that it is `size` bytes long."""
        if (stored_size := self._join_parts(name, upload_id, receipts)) != size:
            raise RunError(
                f"the store made {name} {stored_size} bytes long, but {size} were sent",
                "check the store, and any proxy before it",
            )

    @abstractmethod
    def abort_upload(self, name: str, upload_id: str) -> None:
        """Drop the upload and its parts. An upload that is already gone is no error."""

    @abstractmethod
    def _join_parts(self, name: str, upload_id: str, receipts: Sequence[str]) -> int:
        """Complete an upload, unless an earlier try has done so, and return the size that the store gives for it."""

    @abstractmethod
    def _download(self, name: str, offset: int, length: int | None) -> bytes:
        """Fetch as much as there is of that range or, without a `length`, the whole file."""

    @abstractmethod
    def _download_into(self, name: str, offset: int, view: memoryview) -> int:
        """Fetch as much as there is of the range that would fill the view, and return its size."""

    def _read_into(self, piece: Piece, view: memoryview) -> None:
        self._require_whole(piece, self._download_into(piece.name.decode(), piece.offset, view))

    def _require_whole(self, piece: Piece, size: int) -> None:
        if size != piece.length:
            # The answer came whole, so asking again would not help.
            raise StoreError(
                f"cannot download {self.location}/{piece.name.decode()}: {size} bytes came instead of {piece.length}",
                f"check that nothing else is changing that {self._file_word}, then run again",
            )


def in_parallel(
    store: Store, work: Callable[[Given], Result], items: Sequence[Given], threads: int | None = None
) -> list[Result]:
    """Apply `work` to each item. No thread is left when this returns, so a planner may call it before the fork."""
    threads = threads or store.parallel_requests
    if min(threads, len(items)) <= 1:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads, "request")
    try:
        results = list(pool.map(work, items))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
    return results
