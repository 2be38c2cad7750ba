"""bbpipe-wal push: archives a file, and goes on with those that the server will ask for next."""

import os
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.config import Job
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import (
    NO_END,
    SEGMENT_SIZES,
    History,
    history_name,
    parse_segment_name,
    segment_after,
)
from bbpipe.pgformats.wal.reader import HEADER_BYTES, read_segment_header
from bbpipe.pgformats.wal.walk import Walk
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, DamageError, RunError, failing_to
from bbpipe.pipeline.files import read_if_present
from bbpipe.pipeline.quantities import MIB
from bbpipe.plan.compression import archive_method
from bbpipe.plan.intake import archive_surviving, open_intake
from bbpipe.repository.stores.base import AbsentError, RemoteStore
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import SOURCE_HINT, Offer, Ticket, WalIntake, add_small_file
from bbpipe.repository.wal.names import HISTORY, PARTIAL_SUFFIX, SEGMENT, folder_of, timeline_of
from bbpipe.repository.wal.pg_wal import ends_in, is_ready, read_into, walk_file, written_segments
from bbpipe.repository.wal.surviving import find_surviving
from bbpipe.repository.wal.taken import OTHER_WAL_HINT, OtherWalError
from bbpipe.workdir.delta.own_wal import SURVIVING, asides_in

MAX_SEGMENTS_AHEAD = 256
TRUSTED_SECONDS = 2.0
"""How long after a remote store has taken or listed a segment its push is acknowledged without asking again."""
INHERITED_TRIES = 3
MAX_SMALL_FILE_BYTES = 16 * MIB


@dataclass
class _Ahead:
    """The work on a segment, which may have begun before the server asked for it."""

    ticket: Ticket
    identity: tuple[int, ...]
    """The file's inode, size and times when the work began."""
    seen_at: float = 0.0
    """When the store last showed that it has the segment."""


class Pusher:
    def __init__(self, archive: WalArchive, job: Job, directory: CallersDirectory) -> None:
        self._directory = directory
        self._archive = archive
        self._job = job
        self._method = archive_method(job.archive.compression)
        self._intake: WalIntake | None = None
        self._ahead: OrderedDict[str, _Ahead] = OrderedDict()
        """By path, the segments that follow one another, and that the server has not yet been told of."""
        self._last: Ticket | None = None
        """The ticket of the last segment that was not pushed ahead. It saves reading that segment's note."""
        self._segment_bytes = 0
        self._known_timelines = {1}
        self.works_ahead = True

    def push(self, path: str) -> None:
        """Return once the file, or all that the archive lacks of a pg_wal, is durable in the archive."""
        folder, name = os.path.split(path)
        with failing_to("read", path):
            if os.path.isdir(path):
                self._push_folder(path)
            elif SEGMENT.fullmatch(name.removesuffix(PARTIAL_SUFFIX)):
                self._add_history(folder, timeline_of(name))
                self._push_segment(path)
            else:
                self._push_small_file(path)
                if HISTORY.fullmatch(name):
                    self._add_history(folder, timeline_of(name))

    def close(self) -> None:
        self._ahead.clear()
        if self._intake:
            self._intake.close()
            self._intake = None

    def _push_folder(self, folder: str) -> None:
        archive = self._archive
        if not any(each.system_id == archive.system_id for each in written_segments(folder).values()):
            raise RunError(f"{folder} holds no WAL of the cluster {archive.system_id}", "name a server's pg_wal")
        found = find_surviving(archive, [folder], is_vouched_for=True)
        if found.foreign:
            text = f"{folder}/{found.foreign[0]} contradicts what {archive.store.location} has, so nothing was stored"
            raise OtherWalError(text, OTHER_WAL_HINT)
        if found.outlines:
            archive_surviving(found, archive, self._job)
        outlet.notice(f"archived {found}" if found.outlines else "the archive has all that WAL already")
        for name, outline in found.outlines.items():
            is_cut_short = not (outline.is_complete or ends_in(folder, name, archive.system_id))
            if is_cut_short and not _has_left_timeline(os.path.join(folder, name), outline.segment_bytes):
                raise DamageError(
                    f"{folder}/{name} is damaged: it is not valid WAL from {format_lsn(outline.end_lsn)} on",
                    "what comes before was stored; push that segment from another server that has it",
                )

    def _is_last_of_stopped(self, path: str) -> bool:
        """Whether a person is pushing the segment that a server was writing when it died."""
        folder, name = os.path.split(path)
        if self._directory.postmaster() or not ends_in(folder, name, self._archive.system_id):
            return False
        outlet.notice(f"{name} is stored as unfinished, since the server's WAL ends in it")
        return True

    def _push_small_file(self, path: str) -> None:
        with open(path, "rb") as file:
            content = file.read(MAX_SMALL_FILE_BYTES + 1)
        name = os.path.basename(path)
        try:
            if len(content) > MAX_SMALL_FILE_BYTES:
                raise FormatError("it is larger than 16 MiB")
            if HISTORY.fullmatch(name):
                History.parse(timeline_of(name), content)
        except FormatError as error:
            raise DamageError(f"{path} is damaged: {error}", "put back the server's own file") from None
        add_small_file(self._archive, self._method, name, content)

    def _add_history(self, folder: str, timeline: int) -> None:
        """A server that began to archive after its promotion never offers its history, which recovery needs."""
        if timeline not in self._known_timelines:
            try:
                for each in _history_in(folder, timeline).ends.keys() - self._known_timelines:
                    if os.path.exists(path := os.path.join(folder, history_name(each))):
                        self._push_small_file(path)
            except DamageError as error:
                if isinstance(error, OtherWalError):
                    raise
                outlet.warn(error.message, error.hint)
            self._add_inherited(folder, timeline)
            self._known_timelines.add(timeline)

    def _add_inherited(self, folder: str, timeline: int) -> None:
        """Store what the archive lacks of the WAL that led up to this timeline, before a checkpoint removes that.

        A promoted server offers neither what it has streamed from a primary that died with a backlog, nor what it has
        replayed after a restore, which has kept that aside. No trouble with it may hold up the server's own WAL.
        """
        for _ in range(INHERITED_TRIES):
            try:
                found = find_surviving(self._archive, [*asides_in(folder, SURVIVING), folder], below_timeline=timeline)
                if (inherited := found.along(_history_in(folder, timeline))).outlines:
                    archive_surviving(inherited, self._archive, self._job)
                    outlet.notice(f"archived {inherited}, which no earlier server has")
                return
            except (BbpipeError, OSError) as error:
                text = f"WAL from before the promotion was not archived: {error}"
            # If the whole store is out, this fails the push, and the next one begins here again.
            self._archive.folder_names()
        hint = f"`bbpipe status` shows whether that leaves a gap; if so, push {folder}, or take a backup"
        outlet.warn(text, hint)

    def _push_segment(self, path: str) -> None:
        if self._is_done_ahead(path):
            return
        if (size := os.stat(path).st_size) not in SEGMENT_SIZES:
            raise DamageError(f"{path} has {size} bytes, which is not the size of a WAL segment", SOURCE_HINT)
        if self._ahead or size != self._segment_bytes:
            self.close()
        self._intake = self._intake or open_intake(self._archive, self._job, size)
        self._segment_bytes = size
        self._begin(path, self._last)
        self._work_ahead()
        ticket = self._ahead.pop(path).ticket
        ticket.stored.result()
        self._last = ticket

    def _is_done_ahead(self, path: str) -> bool:
        """Wait for any work on the segment, and believe it only if neither the file nor the archive has changed."""
        if path not in self._ahead:
            return False
        self._work_ahead()
        # The server has gone past any earlier segments, and will not ask for them.
        while next(iter(self._ahead)) != path:
            self._ahead.popitem(last=False)
        work = self._ahead.pop(path)
        if work.ticket.stored.exception() or work.identity != _identity(path):
            return False
        outline = work.ticket.stored.result()
        if not outline.is_complete:
            return False
        if isinstance(self._archive.store, RemoteStore):
            return self._is_still_listed(work)
        with suppress(AbsentError):
            return self._archive.outline(outline.name).digest == outline.digest
        return False

    def _is_still_listed(self, work: _Ahead) -> bool:
        """Whether a remote store still has the segment. One listing also answers for the segments that follow."""
        # The callback that notes the time may not have run yet.
        if not work.seen_at or time.monotonic() - work.seen_at < TRUSTED_SECONDS:
            return True
        listed, now = self._archive.items_in(folder_of(work.ticket.name)), time.monotonic()
        for other in self._ahead.values():
            if other.seen_at and other.ticket.name in listed:
                other.seen_at = now
        return work.ticket.name in listed

    def _work_ahead(self) -> None:
        """Begin on the segments that follow, as far as the server has marked them as ready."""
        while self.works_ahead and len(self._ahead) < MAX_SEGMENTS_AHEAD:
            path, last = next(reversed(self._ahead.items()))
            folder, name = os.path.dirname(path), segment_after(last.ticket.name, self._segment_bytes)
            if not is_ready(folder, name):
                return
            try:
                self._begin(os.path.join(folder, name), last.ticket)
            except FileNotFoundError:
                return

    def _begin(self, path: str, after: Ticket | None) -> None:
        assert self._intake
        folder, name = os.path.split(path)
        identity = _identity(path)
        offer = Offer(
            name.removesuffix(PARTIAL_SUFFIX),
            partial(read_into, path),
            lambda: _has_left_timeline(path, self._segment_bytes) or self._is_last_of_stopped(path),
            lambda earlier: _complete_walk(folder, earlier, self._archive.system_id),
        )
        self._ahead[path] = work = _Ahead(self._intake.add(offer, after), identity)
        work.ticket.stored.add_done_callback(lambda _: setattr(work, "seen_at", time.monotonic()))


def system_id_in(path: str) -> int | None:
    if os.path.isdir(path):
        return next((each.system_id for each in reversed(written_segments(path).values())), None)
    header = read_segment_header(read_if_present(os.fsencode(path), 0, HEADER_BYTES) or b"")
    return header.system_id if header and not HISTORY.fullmatch(os.path.basename(path)) else None


def _identity(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _complete_walk(folder: str, name: str, system_id: int) -> Walk | None:
    walk = walk_file(folder, name, system_id)
    return walk if walk and walk.is_complete else None


def _has_left_timeline(path: str, segment_bytes: int) -> bool:
    """Whether the segment is the last of a timeline that the server has left, and so may end early.

    Only a promotion renames such a segment to NAME.partial. Otherwise the history files have to tell.
    """
    folder, name = os.path.split(path)
    if name.endswith(PARTIAL_SUFFIX):
        return True
    start = parse_segment_name(name, segment_bytes)
    later = [timeline_of(each) for each in os.listdir(folder) if HISTORY.fullmatch(each)]
    for history in (_history_in(folder, timeline) for timeline in later if timeline > start.timeline):
        if history.ends.get(start.timeline, NO_END) < start.lsn + segment_bytes:
            outlet.notice(f"{name} is stored as unfinished, since its timeline has ended")
            return True
    return False


def _history_in(folder: str, timeline: int) -> History:
    path = os.path.join(folder, history_name(timeline))
    try:
        return History.parse(timeline, read_if_present(os.fsencode(path)) or b"")
    except FormatError as error:
        raise DamageError(f"{path} is damaged: {error}", "put back the server's own file") from None
