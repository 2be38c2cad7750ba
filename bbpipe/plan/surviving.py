"""Decides what becomes of the WAL that a restore finds in its target, as after a crash or the loss of the data volume.

What goes on from the archive is planned with as if it were archived. A copy that replaces its source then stores it in
the archive. Any other copy, and one that cannot store it, replays it from its own pg_wal.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH, parse_label
from bbpipe.pgformats.lsn import WalPoint, format_lsn, parse_lsn
from bbpipe.pgformats.wal import NO_END, history_name, segment_start
from bbpipe.pipeline.errors import BbpipeError, failing_to
from bbpipe.pipeline.files import read_if_present
from bbpipe.plan.base import Plan
from bbpipe.plan.intake import archive_surviving, archive_to_write
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.place import Place
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.extended import ExtendedArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.pg_wal import written_segments
from bbpipe.repository.wal.surviving import SurvivingWal, find_surviving
from bbpipe.workdir.carried_wal import CarriedWal
from bbpipe.workdir.delta.own_wal import SURVIVING, UNARCHIVED, asides_in, new_aside_name
from bbpipe.workdir.delta.rules import may_have_unarchived
from bbpipe.workdir.delta.stopped import require_unused
from bbpipe.workdir.journal_format import DeltaBegun


def with_surviving_wal(plan: Plan, archive: WalArchive) -> WalArchive:
    """The archive by which to choose a recovery: it also shows what survives in the target."""
    # What a standby has replayed cannot be undone, and its primary may never have had that WAL.
    if not _may_hold_wal(plan) or plan.job.target.standby:
        return archive
    own = _OwnWal(plan)
    with failing_to("read", own.folder):
        folders = [own.folder] if own.is_untouched else []
        found = find_surviving(archive, [*folders, *asides_in(own.folder, SURVIVING)], copied_at=own.copied_at())
    plan.surviving_wal = found
    # A server that was stopped cleanly has archived all but its last checkpoint.
    if all(not each.is_complete and each.records == len(each.checkpoints) for each in found.outlines.values()):
        found.outlines.clear()
    return ExtendedArchive(found) if found.outlines else archive


def settle_own_wal(plan: Plan, backup: KnownBackup) -> None:
    """Call this once the recovery from `backup` is settled, and before the target is connected."""
    if _may_hold_wal(plan):
        _OwnWal(plan).settle(backup)


def _may_hold_wal(plan: Plan) -> bool:
    target = plan.job.target
    is_taken = not plan.job.kind.is_delta and os.path.exists(os.path.join(os.fsencode(target.path), CONTROL_PATH))
    return plan.job.kind.is_restore and not (target.sandboxed or is_taken)


class _OwnWal:
    def __init__(self, plan: Plan) -> None:
        job, workdir = plan.job, plan.workdir
        roots = workdir.state.roots if workdir else {}
        self._plan = plan
        self._found = plan.surviving_wal
        self._pending_aside = workdir.state.delta.wal_aside if workdir and workdir.state.delta else b""
        self._in_place = workdir if job.kind.is_delta else None
        named = os.fsdecode(roots.get(WAL, b"")) or job.wal.dir or os.path.join(job.target.path, "pg_wal")
        self.folder = os.path.realpath(named)
        self.is_untouched = bool(not roots or self._pending_aside or (workdir and workdir.found_control is not None))
        """False once a run has cleared the folder. What lies in it then is the backup's."""

    def copied_at(self) -> WalPoint | None:
        path = os.path.join(os.fsencode(self._plan.job.target.path), LABEL_PATH + b".old")
        with suppress(FormatError):
            return parse_label(read_if_present(path) or b"").start
        return None

    def settle(self, backup: KnownBackup) -> None:
        plan = self._plan
        if not self._in_place:
            clusters = {each.system_id for each in written_segments(self.folder).values()}
            if clusters != {backup.system_id} and (clusters or not asides_in(self.folder)):
                # Unless the folder is empty, the target refuses it.
                return
            require_unused(os.fsencode(self.folder))
        is_for_other_use = plan.job.target.no_archive or plan.job.target.standby
        if plan.wants_every_commit and not is_for_other_use and (doubt := self._doubt(backup)):
            plan.weigh(doubt)
        plan.carried_wal = carried = CarriedWal(folder=os.fsencode(self.folder))
        aside_name = self._set_aside(carried) if self.is_untouched else b""
        if used := self._on_the_way(backup):
            if plan.wants_every_commit:
                plan.weigh(*self._damage(used))
            is_archived = plan.job.target.replace and self._archive(used)
            if not is_archived and (plan.recovery_report or plan.wal_is_archived):
                self._replay(used, carried, aside_name)

    def _may_have_unarchived(self) -> bool:
        if not (workdir := self._in_place):
            return True
        return workdir.found_control is not None and may_have_unarchived(workdir)

    def _doubt(self, backup: KnownBackup) -> Finding | None:
        """WAL that may have the last commits, and that only the user can vouch for."""
        found = self._found
        if found and found.unproved:
            name, place = found.unproved[0], found.archive.place.location
            code, folder = Code.UNPROVED_WAL, found.folders[name]
            text = f"{folder} has WAL from {name} on, which is not seen to go on from that in {place}"
        elif not found and self._may_have_unarchived() and self._goes_on_from(backup):
            code, folder, place = Code.UNARCHIVED_WAL, self.folder, Place.around(backup.stored.store).location
            text = f"{folder} has WAL from after the backup, and {place} has no archive to recover from"
        else:
            return None
        push = shlex.join(["bbpipe-wal", "push", place, folder])
        hint = f"if it is of the server that is being brought back, run `{push}`, and restore again"
        return Finding(code, text, hint, "set that WAL aside, and go without its commits", {"folder": folder})

    def _damage(self, used: SurvivingWal) -> Iterator[Finding]:
        for name in filter(used.outlines.__contains__, self._found.damaged if self._found else ()):
            end = format_lsn(used.outlines[name].end_lsn)
            yield Finding(
                Code.WAL_DAMAGED,
                f"{used.folders[name]}/{name} is not valid WAL from {end} on, but has records after that",
                "if another server has that segment, push it; after a power cut, those records may never have counted",
                f"stop at {end}",
                {"segment": name},
            )

    def _goes_on_from(self, backup: KnownBackup) -> bool:
        """Whether the folder has the backup's last segment, other than by being a copy of that very backup."""
        if not (self.is_untouched and backup.end) or self.copied_at() == backup.start:
            return False
        segments = written_segments(self.folder).values()
        return any(each.lsn < backup.end.lsn <= each.lsn + each.segment_bytes for each in segments)

    def _set_aside(self, carried: CarriedWal) -> bytes:
        """Decide whether the folder's WAL is kept, and return the name of the subfolder for it."""
        found = self._found
        survives = bool(found and any(found.folders[name] == self.folder for name in found.outlines))
        if self._pending_aside or not (survives or (found and found.unproved) or self._may_have_unarchived()):
            return self._pending_aside
        name = new_aside_name(SURVIVING if survives else UNARCHIVED)
        if self._in_place:
            self._in_place.state.delta = DeltaBegun(name)
        else:
            carried.aside_name = name
        what = "may have WAL that no archive has"
        if found and found.foreign:
            what = f"has WAL of another history than the archive's, as {found.foreign[0]} shows"
        if written_segments(self.folder):
            self._plan.notice(f"{self.folder} {what}; it is kept in {os.fsdecode(name)} there, until you remove that")
        return name

    def _on_the_way(self, backup: KnownBackup) -> SurvivingWal | None:
        """The surviving WAL from the backup on, along the timeline that the server is to follow."""
        found, report = self._found, self._plan.recovery_report
        if not (found and found.outlines and backup.start and backup.end):
            return None
        index = Index(ExtendedArchive(found))
        timeline, stop_lsn = (
            (report.timeline, parse_lsn(report.lsn)) if report else (backup.end.timeline, backup.end.lsn)
        )
        # If another server has taken over beyond the stop, what this one went on to write is not the cluster's.
        forks = (each.ends.get(timeline, 0) for each in index.histories_after(timeline))
        fork_lsn = min((lsn for lsn in forks if lsn >= stop_lsn), default=NO_END)
        end_lsn = max(stop_lsn, segment_start(fork_lsn, index.segment_bytes))
        used = found.along(index.history(timeline), backup.start.lsn, end_lsn)
        return used if used.outlines else None

    def _archive(self, used: SurvivingWal) -> bool:
        """The restore does not depend on this, since the place may be closed to it, or take only encrypted WAL."""
        plan, place = self._plan, used.archive.place
        try:
            if not plan.is_dry_run:
                archive = archive_to_write(place, used.archive.system_id, plan.keyring, plan.job.source.accept)
                archive_surviving(used, archive, plan.job)
        except (BbpipeError, OSError) as error:
            plan.notice(f"the WAL that survives is left for the server's `bbpipe-wal push` to archive: {error}")
            return False
        plan.notice(f"the WAL that survives goes into the archive in {place.location}: {used}")
        return True

    def _replay(self, used: SurvivingWal, carried: CarriedWal, aside_name: bytes) -> None:
        for name in (*map(history_name, used.histories), *used.outlines):
            folder = os.fsencode(used.folders[name])
            moved = os.path.join(folder, aside_name) if folder == carried.folder else folder
            carried.replayed.append(os.path.join(moved, name.encode()))
        self._plan.notice(f"the server also reads the WAL that survives in {self.folder}: {used}")
