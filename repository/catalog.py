"""The catalog of a place: its backups in order, and which builds on which."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

from bbpipe.pgformats.label import without_incremental_lines
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pipeline.errors import BbpipeError, DamageError, Problem, RunError
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.record import ORDER_STEP_SECONDS

CLOCK_SLACK_SECONDS = 300
"""Clocks may differ by this much before one counts as wrong."""


class Catalog:
    def __init__(self, backups: Iterable[KnownBackup], unseen: Sequence[Problem] = ()) -> None:
        """`unseen` has a problem for each folder that could not be searched for backups."""
        self.unseen = unseen
        self._by_id: dict[str | None, list[KnownBackup]] = defaultdict(list)
        self._by_start: dict[WalPoint | None, list[KnownBackup]] = defaultdict(list)
        self._parents: dict[KnownBackup, KnownBackup] = {}
        self._flaws: dict[KnownBackup, str | None] = {}
        # A backup's parent is chosen only among those that come before it here, so no chain can be a circle.
        by_lsn = _parents_first(
            sorted(backups, key=lambda each: (each.start.lsn if each.start else 0, *_by_clock(each)))
        )
        for backup in by_lsn:
            if parent := self._choose_parent(backup):
                self._parents[backup] = parent
            self._by_id[backup.id].append(backup)
            self._by_start[backup.start].append(backup)
        self.backups = self._in_order(by_lsn)
        """All the backups, oldest first."""
        for backup in self.backups:
            self._heed_audit(backup)

    def finished(self, system_id: int | None = None) -> list[KnownBackup]:
        """The finished backups, damaged or not, that may be of that cluster.

        A directory that a restore has made serves as a backup only where there is no other.
        """
        backups = [
            each
            for each in self.backups
            if each.is_finished
            and not each.stored.has_run
            and (system_id is None or each.system_id in (system_id, None))
        ]
        return [each for each in backups if not each.is_restored] or backups

    def latest(self, *, system_id: int | None = None) -> KnownBackup | None:
        """The last finished backup. Among several copies of it, one without trouble is preferred."""
        return best_copy_of_last(backups) if (backups := self.finished(system_id)) else None

    def parent_of(self, backup: KnownBackup) -> KnownBackup | None:
        return self._parents.get(backup)

    def possible_parents(self, backup: KnownBackup) -> list[KnownBackup]:
        """Return every backup that `backup` may build on, finished or not."""
        link = backup.parent
        if link is None:
            return []
        if link.id and (copies := [each for each in self._by_id[link.id] if each is not backup]):
            return copies
        return [each for each in self.started_at(link.start) if each is not backup and _may_precede(each, backup)]

    def started_at(self, start: WalPoint) -> list[KnownBackup]:
        return self._by_start[start]

    def chain(self, backup: KnownBackup) -> list[KnownBackup]:
        """Return the backups from the full one up to `backup`. Raises RunError if a parent cannot be found."""
        chain = [backup]
        while parent := self._parents.get(chain[-1]):
            chain.append(parent)
        if chain[-1].parent:
            is_damaged = any(each.trouble and not each.id for each in self.possible_parents(chain[-1]))
            raise (DamageError if is_damaged else RunError)(
                f"{chain[-1].location} {self._lack_of_parent(chain[-1])}",
                "name all the backups of the chain, oldest first",
            )
        return chain[::-1]

    def flaw(self, backup: KnownBackup) -> str | None:
        """Say why `backup` cannot be restored, as far as that shows without reading data, or return None."""
        unjudged = [backup]
        while unjudged[-1] not in self._flaws and (parent := self._parents.get(unjudged[-1])):
            unjudged.append(parent)
        for each in reversed(unjudged):
            if each not in self._flaws:
                self._flaws[each] = self._find_flaw(each)
        return self._flaws[backup]

    def problems(self) -> Iterator[Problem]:
        """Yield the problems that a user should hear of, even though the other backups work."""
        yield from self.unseen
        for backup in self.backups:
            if backup.trouble and not backup.stored.has_run:
                yield Problem(f"{backup.location} cannot be used: {backup.trouble}", "`bbpipe list` shows the others")
        yield from self.clock_problems()

    def clock_problems(self) -> Iterator[Problem]:
        hint = "check the clocks of the server and of this host; backups are ordered by their lineage and LSNs"
        clusters: dict[int, list[KnownBackup]] = defaultdict(list)
        for backup in self.backups:
            if backup.is_finished and backup.system_id and backup.start:
                clusters[backup.system_id].append(backup)
        for backups in clusters.values():
            for earlier, later in pairwise(backups):
                if later.started_seconds < earlier.started_seconds - CLOCK_SLACK_SECONDS:
                    yield Problem(
                        f"the clock disagrees with the order of the backups: {later.location} "
                        f"({format_time(later.started_seconds)}) came after {earlier.location} "
                        f"({format_time(earlier.started_seconds)})",
                        hint,
                    )

    def _choose_parent(self, backup: KnownBackup) -> KnownBackup | None:
        candidates = [each for each in self.possible_parents(backup) if each.is_finished]
        if backup.parent and backup.parent.id:
            candidates = [each for each in candidates if each.id == backup.parent.id]
        else:
            # Prefer a parent in the same folder as the backup, since a restore looks only there.
            candidates = [each for each in candidates if _folder_of(each) == _folder_of(backup)] or candidates
            if not _are_copies(candidates):
                return None
        return min(
            candidates,
            key=lambda each: (bool(each.trouble), each.is_restored, _folder_of(each) != _folder_of(backup)),
            default=None,
        )

    def _heed_audit(self, backup: KnownBackup) -> None:
        """Mark all that should have had a change which this backup has found its chain to lack, merged ones too."""
        if backup.parent and (miss := backup.parent.miss):
            for other in self.backups:
                reading = other.record.reading if other.record else None
                is_alike = reading and (reading.seconds, reading.end_lsn) == (
                    miss.reading.seconds,
                    miss.reading.end_lsn,
                )
                if is_alike and other.system_id == backup.system_id and other.start and other.start.lsn >= miss.lsn:
                    other.disproved_by = backup

    def _lack_of_parent(self, backup: KnownBackup) -> str:
        assert backup.parent
        start = f"builds on a backup that started at {format_lsn(backup.parent.start.lsn)}"
        others = [each for each in self.possible_parents(backup) if each.is_finished]
        if not others:
            return f"{start}, and no such backup lies beside it"
        if not backup.parent.id:
            return f"{start}, which is ambiguous: {' and '.join(each.location for each in others[:3])} all did"
        if unknown := next((each for each in others if not each.id), None):
            return f"{start}; {unknown.location} did, but has no sound backup_manifest to show that it is the one"
        return f"{start}, which is not beside it: {others[0].location} started there too, but is another backup"

    def _find_flaw(self, backup: KnownBackup) -> str | None:
        if backup.damage or not backup.parent:
            return backup.damage
        if not (parent := self._parents.get(backup)):
            return f"it {self._lack_of_parent(backup)}"
        if flaw := self._flaws[parent]:
            return f"it builds on {parent.location}, where {flaw}" if parent.damage else flaw
        if (
            backup.record
            and parent.record
            and backup.record.has_page_checksums
            and not parent.record.has_page_checksums
        ):
            return f"page checksums were turned on between {parent.location} and {backup.location}"
        return None

    def _in_order(self, by_lsn: list[KnownBackup]) -> list[KnownBackup]:
        """Sort the backups by `order_seconds`, which cannot go back where a backup's record provides it.

        Other times may be wrong or too coarse. So a time in the future is replaced by a likelier one, and a backup is
        never put before its parent, nor by a time in whole seconds before one of that second that has a lower LSN.
        """
        keys = {backup: _by_clock(backup) for backup in by_lsn}
        for backup, seconds in _times_for_the_future(by_lsn):
            keys[backup] = (seconds, *keys[backup][1:])
        for earlier, backup in _pairs_of_one_second(by_lsn):
            keys[backup] = max(keys[backup], (keys[earlier][0], *keys[backup][1:]))
        for backup in by_lsn:
            if (parent := self._parents.get(backup)) and keys[backup] <= keys[parent]:
                keys[backup] = (keys[parent][0], keys[parent][1] + 1, backup.location)
        return sorted(by_lsn, key=keys.__getitem__)


def best_copy_of_last(backups: Sequence[KnownBackup]) -> KnownBackup:
    """The last backup or, if that has trouble, one of the same moment that has none."""
    last = backups[-1]
    copies = [each for each in reversed(backups) if each.moment == last.moment or (each.id and each.id == last.id)]
    return min(copies, key=lambda each: each.trouble is not None)


def _parents_first(by_lsn: list[KnownBackup]) -> list[KnownBackup]:
    """Move each parent ahead of its child. After a restore, a compared backup may have the lower LSN of the two."""
    waiting: dict[str | None, list[KnownBackup]] = defaultdict(list)
    for backup in by_lsn:
        waiting[backup.id].append(backup)
    placed: dict[KnownBackup, None] = {}
    for backup in by_lsn:
        line = [[backup]]
        while parent_id := next((each.parent.id for each in line[-1] if each.parent), None):
            line.append(waiting.pop(parent_id, []))
        placed |= dict.fromkeys(each for copies in reversed(line) for each in copies)
    return list(placed)


def _by_clock(backup: KnownBackup) -> tuple[float, int, str]:
    return backup.order_seconds, backup.reached_lsn, backup.location


def _pairs_of_one_second(backups: Sequence[KnownBackup]) -> Iterator[tuple[KnownBackup, KnownBackup]]:
    """Yield the pairs of backups, the earlier one first, that started in one second and that only LSNs can order.

    The later one's time is known only in whole seconds, as that of pg_basebackup's backups is. By that alone it would
    come before every backup of its second whose record has a fraction.
    """
    recorded: dict[tuple[int | None, float], list[KnownBackup]] = defaultdict(list)
    for backup in backups:
        if backup.record:
            recorded[backup.system_id, int(backup.record.client_seconds)].append(backup)
    for backup in backups:
        if not backup.saw_neighbours:
            for other in recorded[backup.system_id, backup.order_seconds]:
                if other.reached_lsn < backup.reached_lsn:
                    yield other, backup


def _times_for_the_future(backups: Sequence[KnownBackup]) -> Iterator[tuple[KnownBackup, float]]:
    """Yield likelier times for the backups whose `order_seconds` lies in the future.

    Such a time comes from a wrong clock, and every later backup that saw it has inherited it. These backups keep their
    order, and stay after all the backups that they saw. One whose own clock was right gets that clock's time. Any other
    is put before a backup that has a higher LSN and did not look at its neighbours when it was taken.
    """
    now_seconds = time.time() + CLOCK_SLACK_SECONDS
    ahead = sorted((each for each in backups if each.order_seconds > now_seconds), key=_by_clock)
    unordered = [
        each for each in backups if each.is_finished and each.order_seconds <= now_seconds and not each.saw_neighbours
    ]

    def true_times(backup: KnownBackup) -> list[float]:
        times = (backup.record.client_seconds, backup.record.follows_seconds or 0) if backup.record else ()
        return [seconds for seconds in times if seconds <= now_seconds]

    earliest = list(accumulate((max(true_times(each), default=0) for each in ahead), max))
    latest_seconds = math.inf
    for backup, earliest_seconds in zip(reversed(ahead), reversed(earliest), strict=True):
        if backup.record and backup.record.client_seconds <= now_seconds:
            bounds = [earliest_seconds + ORDER_STEP_SECONDS / 2]
        else:
            bounds = [
                each.order_seconds
                for each in unordered
                if each.system_id == backup.system_id
                and each.reached_lsn > backup.reached_lsn
                and each.order_seconds > earliest_seconds
            ]
        if (latest_seconds := min([latest_seconds, *bounds])) < math.inf:
            latest_seconds = math.nextafter(latest_seconds, 0)
            yield backup, latest_seconds


def _folder_of(backup: KnownBackup) -> str:
    return os.path.dirname(backup.location)


def _may_precede(parent: KnownBackup, child: KnownBackup) -> bool:
    is_other_cluster = len({parent.system_id, child.system_id} - {None}) > 1
    return not is_other_cluster and not (child.start and parent.end_lsn and parent.end_lsn > child.start.lsn)


def _are_copies(backups: Sequence[KnownBackup]) -> bool:
    """Whether all the backups stem from one backup. A combined backup stems from the last backup of its chain."""
    if len(backups) <= 1 or (backups[0].id and all(each.id == backups[0].id for each in backups)):
        return True
    with suppress(BbpipeError):
        return len({without_incremental_lines(each.stored.label_bytes) for each in backups if each.stored.label}) == 1
    return False


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
