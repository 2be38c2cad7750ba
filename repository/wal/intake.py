"""Puts WAL into an archive, for a push and for the service alike.

Segments are checked, compressed and stored side by side, but judged in order. So none is stored after one that was
refused, and a server that has gone its own way cannot add its WAL to the end of another's. In a folder they
also appear in order, so that a host which dies leaves no gap.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from queue import LifoQueue

from xxhash import xxh3_128_hexdigest

from bbpipe.pgformats.compression import compress_checked
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.frames import Method
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import segment_name
from bbpipe.pgformats.wal_walk import Outline, Walk
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.pipeline.messages import Notice
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.stores.base import AbsentError, ClosedError, LockedError
from bbpipe.repository.wal.archive import StoredSegment, WalArchive
from bbpipe.repository.wal.encrypted import history_text
from bbpipe.repository.wal.names import unfinished_name

SOURCE_HINT = "check the server's pg_wal with pg_waldump, and its disk; nothing was stored"
OTHER_WAL_HINT = (
    "two servers have written this timeline, as when a copy is started with archive_mode on; "
    "turn that off in the copy, or give the server that is to go on a new place and a new backup"
)
DEFAULT_PARALLEL, DEFAULT_MEMORY_BYTES = 16, 256 * MIB


class OtherWalError(DamageError):
    """The archive holds other WAL than the server's."""


@dataclass(frozen=True)
class Offer:
    """A segment that is to be archived."""

    name: str
    fill: Callable[[memoryview], int]
    """Writes the segment, or as much as there is of it, into a buffer, and returns the count."""
    may_be_unfinished: Callable[[], bool] = lambda: False
    """Whether WAL that ends early is to be expected. If not, it is damage."""
    own_before: Callable[[str], Walk | None] = lambda name: None
    """Gives the same server's copy of an earlier segment, if it still has that."""


def copy_into(content: bytes | bytearray, buffer: memoryview) -> int:
    """The `fill` of an offer whose segment is in memory."""
    buffer[: len(content)] = content
    return len(content)


@dataclass
class Ticket:
    name: str
    judged: Future[Outline] = field(default_factory=Future)
    """The segment's outline, once it is known to agree with the archive."""
    named: Future[None] = field(default_factory=Future)
    """It is set once the archive shows the segment."""
    stored: Future[Outline] = field(default_factory=Future)
    """The same outline, once the segment is durable."""


def parallel_segments(asked: int | None, segment_bytes: int) -> int:
    """How many segments are worked on at a time."""
    return asked or max(1, min(DEFAULT_PARALLEL, DEFAULT_MEMORY_BYTES // segment_bytes))


class WalIntake:
    def __init__(
        self, archive: WalArchive, method: Method, segment_bytes: int, parallel: int, compressors: int
    ) -> None:
        self.parallel = parallel
        self._archive = archive
        self._method = method
        self._segment_bytes = segment_bytes
        self._pool = ThreadPoolExecutor(parallel, "intake")
        # The buffers also limit how many threads use a CPU. Each is made at its first use.
        self._buffers: LifoQueue[memoryview | None] = LifoQueue()
        for _ in range(min(parallel, compressors)):
            self._buffers.put(None)
        self._can_remove = True

    def add(self, offer: Offer, after: Ticket | None) -> Ticket:
        """Start to archive a segment. `after` is the ticket of the same server's segment before it, if there is one."""
        ticket = Ticket(offer.name)
        self._pool.submit(self._settle, ticket, offer, after)
        return ticket

    def close(self, *, waits: bool = False) -> None:
        """Start nothing more. With `waits`, no thread is left on return."""
        self._pool.shutdown(wait=waits, cancel_futures=True)

    def _settle(self, ticket: Ticket, offer: Offer, after: Ticket | None) -> None:
        try:
            outline = self._take(offer, after, ticket)
            if not ticket.named.done():
                ticket.named.set_result(None)
            ticket.stored.set_result(outline)
        except BaseException as error:
            for future in (ticket.judged, ticket.named, ticket.stored):
                if not future.done():
                    future.set_exception(error)

    def _take(self, offer: Offer, after: Ticket | None, ticket: Ticket) -> Outline:
        archive = self._archive
        states = archive.states_of(offer.name)
        is_there = bool(states) and states[-1].length is None
        with self._buffer() as buffer:
            walk = self._checked(offer, buffer)
            is_known = is_there and walk.is_complete
            frame = b"" if is_known else compress_checked(self._method, buffer)
        outline = self._outline(walk, offer, after)
        name = offer.name if walk.is_complete else unfinished_name(offer.name, outline.length)
        superseded = [each for each in states if each.length is not None and self._supersedes(walk, each)]
        if is_known:
            if self._removes_damaged(walk, outline):
                return self._take(offer, after, ticket)
        elif outline.is_foreign and walk.first_timeline == outline.timeline:
            raise OtherWalError(
                f"{offer.name} does not go on from the segment before it in {archive.store.location}, or is damaged",
                OTHER_WAL_HINT,
            )
        elif states and not walk.is_complete and (is_there or (states[-1].length or 0) > outline.length):
            self._require_held(outline, states[-1].name)
        ticket.judged.set_result(outline)
        if not is_known and not archive.put(
            name, frame, walk.segment_bytes, outline, turn=partial(_turn, ticket, after)
        ):
            self._require_same(walk, name)
        self._remove([each for each in superseded if each.name != name])
        return outline

    @contextmanager
    def _buffer(self) -> Iterator[memoryview]:
        buffer = self._buffers.get()
        try:
            buffer = buffer or memoryview(bytearray(self._segment_bytes))
            yield buffer
        finally:
            self._buffers.put(buffer)

    def _checked(self, offer: Offer, buffer: memoryview) -> Walk:
        """Read the segment into the buffer, check it, and put zeros in the place of whatever is not WAL."""
        count = offer.fill(buffer)
        try:
            walk = Walk(offer.name, buffer[:count])
            if walk.system_id != self._archive.system_id:
                raise FormatError(f"it is of the cluster {walk.system_id}, not of {self._archive.system_id}")
            if walk.segment_bytes != len(buffer):
                raise FormatError(f"it has {len(buffer)} bytes, but its header says {walk.segment_bytes}")
            if not walk.is_complete and walk.wal_bytes < count:
                if not offer.may_be_unfinished():
                    raise FormatError(f"it is not valid WAL from {format_lsn(walk.start.lsn + walk.wal_bytes)} on")
                walk = Walk(offer.name, buffer[: walk.wal_bytes])
        except FormatError as error:
            raise DamageError(f"WAL segment {offer.name} is damaged: {error}", SOURCE_HINT) from None
        zeros = bytes(MIB)
        for start in range(walk.wal_bytes, len(buffer), MIB):
            buffer[start : start + MIB] = zeros[: len(buffer) - start]
        return walk

    def _outline(self, walk: Walk, offer: Offer, after: Ticket | None) -> Outline:
        """Join the segment to the one before it."""
        if walk.start.lsn < walk.segment_bytes or walk.is_reset:
            return walk.outline(None)
        # The first page of a timeline's first segment is still that of the timeline before.
        name = segment_name(walk.first_timeline, walk.start.lsn - 1, walk.segment_bytes)
        if after:
            before = after.judged.result()
            if before.name == name and before.is_complete:
                return walk.outline(before)
        try:
            before = self._archive.outline(name)
        except (AbsentError, ClosedError, DamageError) as error:
            if isinstance(error, DamageError):
                outlet.tell(Notice("warning", error.message, error.hint))
            own = offer.own_before(name)
            return walk.outline(own.outline(None) if own else None)
        own = offer.own_before(name)
        return walk.outline(before, is_foreign=own is not None and not own.holds(before))

    def _supersedes(self, walk: Walk, state: StoredSegment) -> bool:
        """Whether the segment has all the records of an unfinished state of it. It is refused if they differ."""
        try:
            outline = self._archive.outline(state.name)
        except AbsentError:
            return False
        except DamageError as error:
            outlet.tell(Notice("warning", error.message, "a fuller copy of that segment is being stored"))
            return False
        assert state.length is not None
        if not walk.is_complete and state.length > walk.wal_bytes:
            return False
        if not walk.holds(outline):
            raise _other_content(self._archive, state.name)
        return True

    def _removes_damaged(self, walk: Walk, outline: Outline) -> bool:
        """Check a segment that is stored already. A damaged object makes way, or the server would offer it for ever."""
        try:
            self._require_same(walk, outline.name)
            return False
        except DamageError as error:
            if isinstance(error, OtherWalError) or outline.is_foreign:
                raise
            self._archive.remove([outline.name])
            if any(each.length is None for each in self._archive.states_of(outline.name)):
                raise
            outlet.tell(Notice("warning", error.message, "the server's sound copy is stored in its place"))
            return True

    def _require_same(self, walk: Walk, name: str) -> None:
        """Check that the stored object has the same WAL. All of it is read, since the server may now drop its copy."""
        note = self._archive.read_stored(name).note
        if not (note.outline and walk.holds(note.outline)):
            raise _other_content(self._archive, name)
        self._archive.make_durable(name)

    def _require_held(self, unfinished: Outline, name: str) -> None:
        """Check that a fuller copy, which is what a recovery would get, has the records of an unfinished segment."""
        try:
            is_held = self._archive.holds(name, unfinished)
        except (AbsentError, ClosedError):
            return
        except DamageError as error:
            outlet.tell(Notice("warning", error.message, error.hint))
            return
        if not is_held:
            raise _other_content(self._archive, name)

    def _remove(self, states: list[StoredSegment]) -> None:
        if states and self._can_remove:
            try:
                self._archive.remove([each.name for each in states])
            except RunError as error:
                outlet.tell(
                    Notice("warning", f"earlier states of unfinished segments stay: {error.message}", error.hint)
                )
                self._can_remove = not isinstance(error, ClosedError | LockedError)


@contextmanager
def _turn(ticket: Ticket, after: Ticket | None) -> Iterator[None]:
    if after:
        after.named.result()
    yield
    ticket.named.set_result(None)


def add_small_file(archive: WalArchive, method: Method, name: str, content: bytes) -> None:
    """Archive a timeline's or a backup's history file."""
    digest = xxh3_128_hexdigest(content)
    is_new = archive.put(name, compress_checked(method, content), len(content), None, digest)
    if is_new or (note := archive.read_stored(name).note).digest == digest:
        return
    # A server that was recovered without the key to a history file has the one that was made anew.
    if note.ancestry is None or content != history_text(note.ancestry):
        raise _other_content(archive, name)


def _other_content(archive: WalArchive, name: str) -> OtherWalError:
    return OtherWalError(f"{archive.location_of(name)} is there already, with other content", OTHER_WAL_HINT)
