"""The spans of WAL in which a recovery can stop, as far as listings and a few notes show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal.events import RestorePoint
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.fitness import lies_on
from bbpipe.repository.wal.index import Index, Stretch
from bbpipe.repository.wal.trail import Trail


@dataclass(frozen=True)
class Window:
    """Recovery on this timeline can stop anywhere from the backup's end to `end_lsn`."""

    timeline: int
    backup: KnownBackup
    end_lsn: int
    last_commit_microseconds: int | None


@dataclass(frozen=True)
class Gap:
    first_segment: str
    last_segment: str
    follows_backup: bool
    """Whether a backup that is meant to have all later WAL ends before it, so that it cuts a window short."""

    def __str__(self) -> str:
        if self.first_segment == self.last_segment:
            return self.first_segment
        return f"{self.first_segment} to {self.last_segment}"


def window_starts(cluster: Cluster) -> list[KnownBackup]:
    """The backups from which a window can start."""
    return [each for each in cluster.backups if each.system_id and each.end and not cluster.catalog.flaw(each)]


def windows_of(index: Index, backups: Sequence[KnownBackup]) -> Iterator[Window]:
    """The windows of every timeline."""
    for era in index.eras:
        for timeline in era.timelines:
            yield from windows_along(Trail(era, era.history(timeline)), backups)


def windows_along(trail: Trail, backups: Sequence[KnownBackup], lowest_lsn: int = 0) -> Iterator[Window]:
    """Each reaches back into the timeline's ancestors, as far as there is no gap."""
    timeline, backups = trail.history.timeline, _along(trail.history, backups)
    for stretch in _passable(trail, lowest_lsn):
        usable = [
            each for each in backups if _starts_in(each, stretch) and not _is_all_that_is_left(trail, each, stretch)
        ]
        if usable and stretch.end_lsn > trail.history.start_of(timeline):
            first = min(usable, key=lambda each: each.reached_lsn)
            yield Window(timeline, first, stretch.end_lsn, trail.last_commit_before(stretch.end_lsn))


def gaps_of(index: Index, backups: Sequence[KnownBackup]) -> list[Gap]:
    trails = (Trail(era, era.history(timeline)) for era in index.eras for timeline in era.timelines)
    gaps: dict[tuple[str, str], bool] = {}
    for gap in (gap for trail in trails for gap in gaps_along(trail, backups)):
        names = gap.first_segment, gap.last_segment
        gaps[names] = gaps.get(names, False) or gap.follows_backup
    return [Gap(*names, follows) for names, follows in sorted(gaps.items())]


def gaps_along(trail: Trail, backups: Sequence[KnownBackup], lowest_lsn: int = 0) -> Iterator[Gap]:
    """Those that `expire` has made are left out."""
    marks = trail.index.alone
    backups = [each for each in _along(trail.history, backups) if not marks.is_alone(each)]
    for earlier, later in pairwise(trail.index.stretches_along(trail.history, lowest_lsn)):
        follows = any(_first_needed_lsn(each) < later.start_lsn for each in backups)
        if follows or not marks.has_any_before(later.start_lsn):
            yield Gap(trail.name_at(earlier.end_lsn), trail.name_at(later.start_lsn - 1), follows)


def points_of(index: Index) -> list[tuple[int, RestorePoint]]:
    """Each restore point that can be read, with its timeline."""
    points: set[tuple[int, RestorePoint]] = set()
    for outline in index.readable_outlines(filter(None, map(index.find, index.archive.marked_segments()))):
        # A timeline's first segment repeats its parent's records.
        history = index.history(outline.timeline)
        points |= {(history.timeline_at(point.lsn), point) for point in outline.restore_points}
    return sorted(points, key=lambda each: (each[1].lsn, each[0]))


def _passable(trail: Trail, lowest_lsn: int) -> Iterator[Stretch]:
    """The trail's stretches, cut where wal_level was minimal."""
    cuts = trail.index.minimal_lsns(trail.marked(trail.index.minimal_marks, lowest_lsn))
    for stretch in trail.index.stretches_along(trail.history, lowest_lsn):
        inner = [lsn for lsn in cuts if stretch.start_lsn < lsn < stretch.end_lsn]
        yield from starmap(Stretch, pairwise([stretch.start_lsn, *inner, stretch.end_lsn]))


def _along(history: History, backups: Sequence[KnownBackup]) -> list[KnownBackup]:
    return [each for each in backups if each.end and lies_on(each, history)]


def _starts_in(backup: KnownBackup, stretch: Stretch) -> bool:
    return stretch.start_lsn <= _first_needed_lsn(backup) and backup.reached_lsn <= stretch.end_lsn


def _is_all_that_is_left(trail: Trail, backup: KnownBackup, stretch: Stretch) -> bool:
    """Whether `expire` has kept the stretch only as far as the segment in which the backup ends."""
    return stretch.end_lsn <= backup.reached_lsn + trail.segment_bytes and trail.index.alone.is_alone(backup)


def _first_needed_lsn(backup: KnownBackup) -> int:
    """From where on recovery needs the archive. A backup's own last segment ends early, so that one is needed too."""
    assert backup.start
    return backup.reached_lsn - 1 if backup.has_wal else backup.start.lsn
