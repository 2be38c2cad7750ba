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
from bbpipe.pipeline.errors import BbpipeError, Problem, RunError
from bbpipe.repository.known_backup import Member
from bbpipe.repository.record import ORDER_STEP_SECONDS

CLOCK_SLACK_SECONDS = 300
"""Clocks may differ by this much before one counts as wrong."""


class Catalog:
    def __init__(self, members: Iterable[Member], unseen: Sequence[Problem] = ()) -> None:
        """`unseen` has a problem for each folder that could not be searched for backups."""
        self.unseen = unseen
        self._by_id: dict[str | None, list[Member]] = defaultdict(list)
        self._by_start: dict[WalPoint | None, list[Member]] = defaultdict(list)
        self._parents: dict[Member, Member] = {}
        self._flaws: dict[Member, str | None] = {}
        # A member's parent is chosen only among those that come before it here, so no chain can be a circle.
        by_lsn = sorted(members, key=lambda each: (each.start.lsn if each.start else 0, *_by_clock(each)))
        for member in by_lsn:
            if parent := self._choose_parent(member):
                self._parents[member] = parent
            self._by_id[member.id].append(member)
            self._by_start[member.start].append(member)
        self.members = self._in_order(by_lsn)
        """All the backups, oldest first."""

    def latest(self, *, system_id: int | None = None, before_seconds: float | None = None) -> Member | None:
        """Return the last finished backup, damaged or not.

        Among several copies of that backup, one without trouble is preferred. A restored directory is chosen only if
        there is nothing else.
        """
        members = [
            each
            for each in self.members
            if each.is_finished
            and not each.backup.has_run
            and (system_id is None or each.system_id in (system_id, None))
            and (before_seconds is None or each.started_seconds <= before_seconds)
        ]
        members = [each for each in members if not each.is_restored] or members
        return best_copy_of_last(members) if members else None

    def parent_of(self, member: Member) -> Member | None:
        return self._parents.get(member)

    def possible_parents(self, member: Member) -> list[Member]:
        """Return every backup that `member` may build on, finished or not."""
        link = member.parent
        if link is None:
            return []
        if link.id and (copies := [each for each in self._by_id[link.id] if each is not member]):
            return copies
        return [each for each in self.started_at(link.start) if each is not member and _may_precede(each, member)]

    def started_at(self, start: WalPoint) -> list[Member]:
        return self._by_start[start]

    def chain(self, member: Member) -> list[Member]:
        """Return the backups from the full one up to `member`. Raises RunError if a parent cannot be found."""
        chain = [member]
        while parent := self._parents.get(chain[-1]):
            chain.append(parent)
        if chain[-1].parent:
            raise RunError(
                f"{chain[-1].location} {self._lack_of_parent(chain[-1])}",
                "name all the backups of the chain, oldest first",
            )
        return chain[::-1]

    def flaw(self, member: Member) -> str | None:
        """Say why `member` cannot be restored, as far as that shows without reading data, or return None."""
        unjudged = [member]
        while unjudged[-1] not in self._flaws and (parent := self._parents.get(unjudged[-1])):
            unjudged.append(parent)
        for each in reversed(unjudged):
            if each not in self._flaws:
                self._flaws[each] = self._find_flaw(each)
        return self._flaws[member]

    def problems(self) -> Iterator[Problem]:
        """Yield the problems that a user should hear of, even though the other backups work."""
        yield from self.unseen
        for member in self.members:
            if member.trouble and not member.backup.has_run:
                yield Problem(f"{member.location} cannot be used: {member.trouble}", "`bbpipe list` shows the others")
        yield from self.clock_problems()

    def clock_problems(self) -> Iterator[Problem]:
        hint = "check the clocks of the server and of this host; backups are ordered by their lineage and LSNs"
        for members in self._clusters(self.members):
            for earlier, later in pairwise(members):
                if later.started_seconds < earlier.started_seconds - CLOCK_SLACK_SECONDS:
                    yield Problem(
                        f"the clock disagrees with the order of the backups: {later.location} "
                        f"({format_time(later.started_seconds)}) came after {earlier.location} "
                        f"({format_time(earlier.started_seconds)})",
                        hint,
                    )

    def _choose_parent(self, member: Member) -> Member | None:
        candidates = [each for each in self.possible_parents(member) if each.is_finished]
        if member.parent and member.parent.id:
            candidates = [each for each in candidates if each.id == member.parent.id]
        else:
            # Prefer a parent in the same folder as the backup, since a restore looks only there.
            candidates = [each for each in candidates if _folder_of(each) == _folder_of(member)] or candidates
            if not _are_copies(candidates):
                return None
        return min(
            candidates,
            key=lambda each: (bool(each.trouble), each.is_restored, _folder_of(each) != _folder_of(member)),
            default=None,
        )

    def _lack_of_parent(self, member: Member) -> str:
        assert member.parent
        start = f"builds on a backup that started at {format_lsn(member.parent.start.lsn)}"
        others = [each for each in self.possible_parents(member) if each.is_finished]
        if not others:
            return f"{start}, and no such backup lies beside it"
        if not member.parent.id:
            return f"{start}, which is ambiguous: {' and '.join(each.location for each in others[:3])} all did"
        if unknown := next((each for each in others if not each.id), None):
            return f"{start}; {unknown.location} did, but has no sound backup_manifest to show that it is the one"
        return f"{start}, which is not beside it: {others[0].location} started there too, but is another backup"

    def _find_flaw(self, member: Member) -> str | None:
        if member.damage or not member.parent:
            return member.damage
        if not (parent := self._parents.get(member)):
            return f"it {self._lack_of_parent(member)}"
        if flaw := self._flaws[parent]:
            return f"it builds on {parent.location}, where {flaw}" if parent.damage else flaw
        if (
            member.record
            and parent.record
            and member.record.has_page_checksums
            and not parent.record.has_page_checksums
        ):
            return f"page checksums were turned on between {parent.location} and {member.location}"
        return None

    def _in_order(self, by_lsn: list[Member]) -> list[Member]:
        """Sort the backups by `order_seconds`, which cannot go back where a backup's record provides it.

        Other times may be wrong or too coarse. So a time in the future is replaced by a likelier one, and a backup is
        never put before its parent, nor before one of the same second that has a lower LSN.
        """
        keys = {member: _by_clock(member) for member in by_lsn}
        for member, seconds in _times_for_the_future(by_lsn):
            keys[member] = (seconds, *keys[member][1:])
        for earlier, member in _pairs_of_one_second(by_lsn):
            keys[member] = max(keys[member], (keys[earlier][0], *keys[member][1:]))
        for member in by_lsn:
            if (parent := self._parents.get(member)) and keys[member] <= keys[parent]:
                keys[member] = (keys[parent][0], keys[parent][1] + 1, member.location)
        return sorted(by_lsn, key=keys.__getitem__)

    @staticmethod
    def _clusters(members: Iterable[Member]) -> Iterable[list[Member]]:
        clusters: dict[int | None, list[Member]] = defaultdict(list)
        for member in members:
            if member.is_finished and member.system_id and member.start:
                clusters[member.system_id].append(member)
        return clusters.values()


def best_copy_of_last(members: Sequence[Member]) -> Member:
    """The last backup or, if that has trouble, a copy of it that has none."""
    copies = [each for each in reversed(members) if each is members[-1] or (each.id and each.id == members[-1].id)]
    return min(copies, key=lambda each: each.trouble is not None)


def _by_clock(member: Member) -> tuple[float, int, str]:
    return member.order_seconds, member.reached_lsn, member.location


def _pairs_of_one_second(members: Sequence[Member]) -> Iterator[tuple[Member, Member]]:
    """Yield the pairs of backups, the earlier one first, that started in one second and that only LSNs can order.

    Clocks are recorded in whole seconds. A backup that follows a neighbour of the same second gets a fraction on top,
    which would also put it after a later backup that did not look at its neighbours.
    """
    followers: dict[tuple[int | None, float], list[Member]] = defaultdict(list)
    for member in members:
        if member.record and member.saw_neighbours:
            followers[member.system_id, member.record.client_seconds].append(member)
    for member in members:
        if not member.saw_neighbours:
            for other in followers[member.system_id, member.order_seconds]:
                if other.reached_lsn < member.reached_lsn:
                    yield other, member


def _times_for_the_future(members: Sequence[Member]) -> Iterator[tuple[Member, float]]:
    """Yield likelier times for the backups whose `order_seconds` lies in the future.

    Such a time comes from a wrong clock, and every later backup that saw it has inherited it. These backups keep their
    order, and stay after all the backups that they saw. One whose own clock was right gets that clock's time. Any other
    is put before a backup that has a higher LSN and did not look at its neighbours when it was taken.
    """
    now_seconds = time.time() + CLOCK_SLACK_SECONDS
    ahead = sorted((each for each in members if each.order_seconds > now_seconds), key=_by_clock)
    unordered = [
        each for each in members if each.is_finished and each.order_seconds <= now_seconds and not each.saw_neighbours
    ]

    def true_times(member: Member) -> list[float]:
        times = (member.record.client_seconds, member.record.follows_seconds or 0) if member.record else ()
        return [seconds for seconds in times if seconds <= now_seconds]

    earliest = list(accumulate((max(true_times(each), default=0) for each in ahead), max))
    latest_seconds = math.inf
    for member, earliest_seconds in zip(reversed(ahead), reversed(earliest), strict=True):
        if member.record and member.record.client_seconds <= now_seconds:
            bounds = [earliest_seconds + ORDER_STEP_SECONDS / 2]
        else:
            bounds = [
                each.order_seconds
                for each in unordered
                if each.system_id == member.system_id
                and each.reached_lsn > member.reached_lsn
                and each.order_seconds > earliest_seconds
            ]
        if (latest_seconds := min([latest_seconds, *bounds])) < math.inf:
            latest_seconds = math.nextafter(latest_seconds, 0)
            yield member, latest_seconds


def _folder_of(member: Member) -> str:
    return os.path.dirname(member.location)


def _may_precede(parent: Member, child: Member) -> bool:
    is_other_cluster = len({parent.system_id, child.system_id} - {None}) > 1
    return not is_other_cluster and not (child.start and parent.end_lsn and parent.end_lsn > child.start.lsn)


def _are_copies(members: Sequence[Member]) -> bool:
    """Whether all the members stem from one backup. A combined backup stems from the last backup of its chain."""
    if len(members) <= 1 or (members[0].id and all(each.id == members[0].id for each in members)):
        return True
    with suppress(BbpipeError):
        return len({without_incremental_lines(each.backup.label_bytes) for each in members if each.backup.label}) == 1
    return False


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
