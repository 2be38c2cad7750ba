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

from bbpipe.formats.compression import compress_checked
from bbpipe.formats.frames import Method
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import segment_name
from bbpipe.pgformats.wal.walk import Outline, Walk
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, DamageError, RunError
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.stores.base import AbsentError, ClosedError, LockedError
from bbpipe.repository.wal.archive import Result, StoredSegment, WalArchive
from bbpipe.repository.wal.encrypted import history_text
from bbpipe.repository.wal.names import unfinished_name
from bbpipe.repository.wal.note import Note
from bbpipe.repository.wal.taken import OTHER_WAL_HINT, OtherWalError, other_content, settle_taken_name

SOURCE_HINT = (
    "nothing was stored; check the server's disk, and put a standby's copy of that file into pg_wal; "
    "if there is none, give it up by renaming its .ready file to .done, and take a backup"
)
DEFAULT_PARALLEL, DEFAULT_MEMORY_BYTES = 16, 256 * MIB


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
            self._settle_taken(offer, walk, outline, name)
        elif outline.is_foreign and walk.first_timeline == outline.timeline:
            raise self._not_going_on(offer)
        elif states and not walk.is_complete and (is_there or (states[-1].length or 0) > outline.length):
            self._require_held(outline, states[-1].name)
        ticket.judged.set_result(outline)
        if not is_known:
            note = archive.note_for(name, frame, walk.segment_bytes, outline)
            if not archive.put(note, frame, partial(_turn, ticket, after)):
                self._settle_taken(offer, walk, outline, name)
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
        archived, own = self._older(name, self._archive.outline), offer.own_before(name)
        if not archived:
            return walk.outline(own.outline(None) if own else None)
        return walk.outline(archived, is_foreign=own is not None and not own.holds(archived))

    def _older(self, name: str, read: Callable[[str], Result]) -> Result | None:
        """Read an object that is there already. No state that it may be in holds up sound WAL."""
        found = self._archive.attempt(name, read)
        if not isinstance(found, BbpipeError):
            return found
        if not isinstance(found, AbsentError | ClosedError):
            outlet.warn(found.message, found.hint)
        return None

    def _supersedes(self, walk: Walk, state: StoredSegment) -> bool:
        """Whether the segment has all the records of an unfinished state of it. It is refused if they differ."""
        assert state.length is not None
        outline = self._older(state.name, self._archive.outline)
        if not outline or (not walk.is_complete and state.length > walk.wal_bytes):
            return False
        if not walk.holds(outline):
            raise other_content(self._archive, state.name)
        return True

    def _settle_taken(self, offer: Offer, walk: Walk, outline: Outline, name: str) -> None:
        def own() -> tuple[Note, bytes]:
            if outline.is_foreign:
                raise self._not_going_on(offer)
            with self._buffer() as buffer:
                self._checked(offer, buffer)
                frame = compress_checked(self._method, buffer)
            return self._archive.note_for(name, frame, walk.segment_bytes, outline), frame

        settle_taken_name(self._archive, name, lambda note: bool(note.outline and walk.holds(note.outline)), own)

    def _require_held(self, unfinished: Outline, name: str) -> None:
        """Check that a fuller copy, which is what a recovery would get, has the records of an unfinished segment."""
        if self._older(name, lambda name: self._archive.holds(name, unfinished)) is False:
            raise other_content(self._archive, name)

    def _not_going_on(self, offer: Offer) -> OtherWalError:
        return OtherWalError(
            f"{offer.name} does not go on from the segment before it in {self._archive.store.location}, or is damaged",
            OTHER_WAL_HINT,
        )

    def _remove(self, states: list[StoredSegment]) -> None:
        if states and self._can_remove:
            try:
                self._archive.remove([each.name for each in states])
            except RunError as error:
                outlet.warn(f"earlier states of unfinished segments stay: {error.message}", error.hint)
                self._can_remove = not isinstance(error, ClosedError | LockedError)


@contextmanager
def _turn(ticket: Ticket, after: Ticket | None) -> Iterator[None]:
    if after:
        after.named.result()
    yield
    ticket.named.set_result(None)


def add_small_file(archive: WalArchive, method: Method, name: str, content: bytes) -> None:
    """Archive a timeline's or a backup's history file."""
    digest, frame = xxh3_128_hexdigest(content), compress_checked(method, content)

    def agrees(note: Note) -> bool:
        # A server that was recovered without the key to a history file has the one that was made anew.
        return note.digest == digest or (note.ancestry is not None and content == history_text(note.ancestry))

    own = archive.note_for(name, frame, len(content), None, digest), frame
    if not archive.put(*own):
        settle_taken_name(archive, name, agrees, lambda: own)
