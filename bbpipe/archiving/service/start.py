"""What the service does on each new connection, which may be to another server than the last."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, pairwise
from typing import NamedTuple

from bbpipe.formats.frames import Method
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal import History, history_name, segment_start
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import DamageError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.index import Index, Stretch
from bbpipe.repository.wal.intake import add_small_file
from bbpipe.repository.wal.taken import OTHER_WAL_HINT, OtherWalError
from bbpipe.repository.wal.trail import Trail
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.errors import NOT_IN_PREREQUISITE_STATE, UNDEFINED_OBJECT, suppress_sqlstate
from bbpipe.server.history import MissingHistory

RECENT_SEGMENTS = 128
"""How far back to look for the gaps that a kill leaves. It is twice the most segments that are stored side by side."""
_LOST_SLOT_HINT = "if the server gave it up, max_slot_wal_keep_size or idle_replication_slot_timeout is the cause"


class StreamStart(NamedTuple):
    point: WalPoint
    leaves_gap: bool
    """Whether the archive lacks earlier WAL, which only another server may still have."""


def hold_slot(connection: Connection, name: str) -> None:
    """Create the replication slot if the server lacks it, as a promoted standby does, or has given it up."""
    with suppress_sqlstate(UNDEFINED_OBJECT):
        if _holds_wal(connection, name):
            return
        commands.drop_slot(connection, name)
        outlet.warn(f'replication slot "{name}" holds no WAL, so it is made anew', _LOST_SLOT_HINT)
    commands.create_slot(connection, name)
    hint = f"it holds WAL while this service is down; to end that, run SELECT pg_drop_replication_slot('{name}')"
    outlet.notice(f'created replication slot "{name}"', hint)


def _holds_wal(connection: Connection, name: str) -> bool:
    """Whether streaming through the replication slot would keep WAL. Up to PostgreSQL 15, that revives a lost one."""
    if connection.major < Since.LASTING_SLOT_LOSS:
        commands.probe_slot(connection, name)
        return True
    is_refused = True
    with suppress_sqlstate(NOT_IN_PREREQUISITE_STATE):
        commands.probe_slot(connection, name)
        is_refused = False
    # A logical replication slot is refused in the same way. Asking for its position raises, so it is never dropped.
    return bool(commands.slot_position(connection, name)) and not is_refused


def store_histories(connection: Connection, archive: WalArchive, method: Method, timeline: int) -> History:
    """Archive the history files of a timeline and of its ancestors, and return that timeline's history."""

    def store(number: int) -> History:
        content = commands.timeline_history(connection, number) if number > 1 else b""
        try:
            history = History.parse(number, content)
        except FormatError as error:
            hint = "put an intact copy of that file into the server's pg_wal, as from a standby"
            raise DamageError(f"the server's {history_name(number)} is damaged: {error}", hint) from None
        if number > 1:
            add_small_file(archive, method, history_name(number), content)
        return history

    try:
        history = store(timeline)
    except MissingHistory as error:
        outlet.warn(error.message, error.hint)
        return Index(archive).known_history(timeline) or History.parse(timeline, b"")
    stored = archive.folder_names()
    for ancestor in history.ends.keys() - {timeline}:
        if history_name(ancestor) not in stored:
            with suppress(MissingHistory):
                store(ancestor)
    return history


def refuse_primary_behind(connection: Connection, archive: WalArchive, timeline: int, segment_bytes: int) -> None:
    """No one has more of a timeline than its primary. An archive that does holds another server's WAL."""
    index = Index(archive, segment_bytes)
    last = next(index.descending(timeline), None)
    if not last or commands.is_standby(connection):
        return
    # The server is asked after the listing, since its archive_command may be adding to the archive.
    server = commands.identify(connection)
    if server.timeline == timeline and server.lsn < index.end_of(last):
        raise OtherWalError(
            f"{archive.store.location} has WAL of timeline {timeline} up to {format_lsn(index.end_of(last))}, "
            f"but this primary is only at {format_lsn(server.lsn)}",
            OTHER_WAL_HINT,
        )


def choose_start(
    connection: Connection, archive: WalArchive, history: History, server_lsn: int, segment_bytes: int
) -> StreamStart:
    """The start of the first segment that the archive lacks and the server still has, or of the one before it.

    The segment before is streamed again and compared, to show that this server wrote the WAL which the archive holds.
    """
    trail = Trail(Index(archive, segment_bytes), history, takes_unfinished=False)
    current_lsn = segment_start(server_lsn, segment_bytes)

    def point(lsn: int) -> WalPoint:
        return WalPoint(history.timeline_at(lsn + segment_bytes - 1), lsn)

    def is_on_server(lsn: int) -> bool:
        return lsn >= current_lsn or commands.has_wal_at(connection, point(lsn))

    leaves_gap = False
    for gap in _gaps(trail, current_lsn):
        lsn = _oldest_on_server(gap, segment_bytes, is_on_server)
        if lsn > gap.start_lsn > 0:
            leaves_gap = True
            names = f"{trail.name_at(gap.start_lsn)} to {trail.name_at(lsn - 1)}"
            text = f"the archive lacks {names}, which the server no longer has, so no recovery can pass there"
            outlet.warn(text, "take a new backup, or push those segments from another server")
        if lsn == gap.start_lsn and lsn and is_on_server(lsn - segment_bytes):
            return StreamStart(point(lsn - segment_bytes), leaves_gap)
        if lsn < gap.end_lsn:
            return StreamStart(point(lsn), leaves_gap)
    return StreamStart(point(current_lsn), leaves_gap)


def _gaps(trail: Trail, current_lsn: int) -> list[Stretch]:
    """The gaps near the archive's end and around the last failover, in order. The last gap ends at `current_lsn`."""
    index = trail.index
    recent = list(islice(trail.newest_first(), RECENT_SEGMENTS))
    if not recent:
        unfinished = next(Trail(index, trail.history).newest_first(), None)
        start_lsn = index.start_of(unfinished.segment).lsn if unfinished else 0
        return [Stretch(min(current_lsn, start_lsn), current_lsn)]
    pairs = list(pairwise(recent))
    fork_lsn = trail.history.start_of(trail.history.timeline)
    after_fork = next(index.ascending(trail.history.timeline), None)
    if fork_lsn and after_fork and (before_fork := next(trail.newest_first(before_lsn=fork_lsn), None)):
        pairs.append((after_fork, before_fork))
    gaps = {Stretch(index.end_of(earlier), index.start_of(later.segment).lsn) for later, earlier in pairs}
    inner = [gap for gap in gaps if gap.start_lsn < gap.end_lsn <= current_lsn]
    last = Stretch(min(current_lsn, index.end_of(recent[0])), current_lsn)
    return [*sorted(inner, key=lambda gap: gap.start_lsn), last]


def _oldest_on_server(gap: Stretch, segment_bytes: int, is_on_server: Callable[[int], bool]) -> int:
    """The start of the gap's oldest segment that the server still has, or the gap's end if it has none.

    Asking for a segment that the server lacks puts an error into its log, so the search works back from the end.
    """
    starts = range(max(gap.start_lsn, segment_bytes), gap.end_lsn, segment_bytes)
    if not starts:
        return gap.end_lsn
    if gap.start_lsn and is_on_server(starts[0]):
        return starts[0]
    count = 1
    while count < len(starts) and is_on_server(starts[-count]):
        count *= 2
    doubtful = starts[-count:]
    return doubtful[0] + segment_bytes * bisect_left(doubtful, True, key=is_on_server)
