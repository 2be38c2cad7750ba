"""Judges a server's archiver: WAL may wait for it only so long.

Where the server cannot say how long something has waited, this watches until it has passed, or has lasted too long.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bbpipe.config import Job
from bbpipe.operations.results import ArchiverStatus, PlaceStatus
from bbpipe.operations.status.delays import USUAL_SLOT, ArchiveEnd, Delay, Situation
from bbpipe.operations.status.model import ArchiverReport, Demands
from bbpipe.operations.status.server import ServerView, ask_server
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, Problem, UsageError
from bbpipe.pipeline.quantities import format_age
from bbpipe.plan.endpoint import endpoint_of
from bbpipe.plan.settle import slot_problems
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, Code, Finding, weigh
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.trail import Trail

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 5.0
_QUIET_SECONDS = 6.0
"""A watch that takes longer than this says why."""


def assess_archiver(job: Job, clusters: Sequence[Cluster], status: PlaceStatus, demands: Demands) -> ArchiverReport:
    """If no archiver can be judged, the reason is added to `status`."""
    endpoint, slot = endpoint_of(job.source), job.status.slot or USUAL_SLOT
    UsageError.raise_for(slot_problems(slot))
    try:
        server = ask_server(endpoint, slot)
    except BbpipeError as error:
        return _unseen(error, clusters, status, demands)
    own = [each for each in clusters if each.system_id == server.system_id]
    if len(own := [each for each in own if each.archive] or own[:1]) != 1:
        what = "which is in several places here" if own else "which is not the one looked at"
        text = f"the server is of the cluster {server.system_id}, {what}, so no archiver was checked"
        status.warnings.append(Problem(text, "name the server of these backups, and its own place"))
        return ArchiverReport()

    def situation_of(view: ServerView) -> Situation:
        # The first WAL may have come since the place was surveyed.
        archive = own[0].archive or WalArchive(own[0].home, server.system_id)
        end = _end_of(archive, view, job) if own[0].archive or archive.folder_names() else None
        if end and end.lsn and end.lsn > view.lsn and not view.is_standby:
            # The server may have written and archived that since it was asked.
            later = ask_server(endpoint, slot)
            end = replace(end, is_past_primary=later.timeline == view.timeline and later.lsn < end.lsn)
        return Situation(view, end, job, server.lsn)

    situation, since = situation_of(server), time.monotonic()
    most_seconds, delays = job.status.max_wait_seconds, situation.delays
    watched = {each.subject for each in delays if each.needs_watching}
    pause_seconds, has_told = FIRST_PAUSE_SECONDS, False
    while watched and not any(_is_overdue(each, most_seconds) for each in delays):
        watched_delays = [each for each in delays if each.subject in watched]
        left_seconds = most_seconds - max(each.seconds or 0 for each in watched_delays)
        if not has_told and time.monotonic() - since > _QUIET_SECONDS:
            has_told, text = True, watched_delays[0].message
            outlet.notice(f"{text}; watching for up to {format_age(left_seconds)} whether that passes")
        time.sleep(min(pause_seconds, left_seconds + FIRST_PAUSE_SECONDS))
        pause_seconds, seconds = min(2 * pause_seconds, MAX_PAUSE_SECONDS), time.monotonic() - since
        try:
            view = ask_server(endpoint, slot)
        except BbpipeError as error:
            return _unseen(error, clusters, status, demands)
        situation = situation_of(view)
        watched &= {each.subject for each in situation.delays}
        delays = [_lasting(each, seconds) if each.subject in watched else each for each in situation.delays]
    return _report(own[0], situation, delays, most_seconds)


def _is_overdue(delay: Delay, most_seconds: float) -> bool:
    return delay.seconds is None or delay.seconds > most_seconds


def _lasting(delay: Delay, seconds: float) -> Delay:
    return delay if delay.seconds is None else replace(delay, seconds=max(delay.seconds, seconds))


def _end_of(archive: WalArchive, server: ServerView, job: Job) -> ArchiveEnd:
    """List the archive afresh. A standby does not show its timeline over SQL, so there the furthest one counts."""
    index = Index(archive, server.segment_bytes)
    timelines = [server.timeline] if server.timeline else index.timelines
    trails = [Trail(index, index.history(each)) for each in timelines]
    lasts = [(last, trail) for trail in trails if (last := next(trail.newest_first(), None))]
    last, trail = max(lasts, key=lambda pair: index.end_of(pair[0]), default=(None, None))
    commits = trail.index.recent_commits(trail.newest_first()) if trail and not server.switches_when_quiet else None
    return ArchiveEnd(
        location=archive.place.location,
        lsn=index.end_of(last) if last else None,
        has_timeline=server.timeline in (None, 1, *index.timelines, *index.promoted_timelines),
        is_unfinished=last is not None and last.length is not None,
        is_fresh=last is not None and abs(time.time() - last.item.modified_seconds) < job.status.max_wait_seconds / 2,
        last_xid=commits.highest_xid if commits else None,
    )


def _unseen(error: BbpipeError, clusters: Sequence[Cluster], status: PlaceStatus, demands: Demands) -> ArchiverReport:
    """It is only a warning beside a place without an archive, of which the server has little to say."""
    cause = " ".join(error.message.split())
    finding = Finding(Code.SERVER_UNSEEN, f"the server could not be asked about its archiving: {cause}", error.hint)
    has_archive = any(each.archive for each in clusters)
    weighed = weigh([finding], Asker.STATUS, (demands.request.accept or ()) if has_archive else [Code.SERVER_UNSEEN])
    status.problems += weighed.alarms
    status.warnings += weighed.notices
    return ArchiverReport()


def _report(cluster: Cluster, situation: Situation, delays: list[Delay], most_seconds: float) -> ArchiverReport:
    server, activity, end, slot = situation.server, situation.server.activity, situation.end, situation.slot
    overdue = [each for each in delays if _is_overdue(each, most_seconds)]
    if overdue:
        # An archiver that is down is the cause, even if that is not known to have lasted as long.
        overdue = [each for each in delays if each in overdue or each.code is Code.ARCHIVER_DOWN]
    ways = []
    if situation.is_command_judged and server.command:
        ways.append("archive_command")
    if slot or (situation.is_service_judged and activity and activity.services):
        ways.append("service")
    status = ArchiverStatus(
        ok=not overdue,
        is_standby=server.is_standby,
        ways=ways,
        waiting_segments=situation.waiting_segments,
        waiting_bytes=max(0, server.lsn - end.lsn) if end and end.lsn is not None else None,
        wait_seconds=int(max((each.seconds or 0 for each in delays), default=0)),
        failed_count=activity.failed_count if activity else None,
        slot=slot.name if slot else None,
        slot_active=slot.is_active if slot else None,
        unseen=list(_blind_spots(situation)),
    )
    # The first delay is the nearest to the cause, and the others follow from it.
    findings = {each.code: _finding(each, status) for each in reversed(overdue)}
    return ArchiverReport(
        cluster=cluster,
        status=status,
        findings=list(findings.values())[::-1],
        explains_silence=bool(overdue) or situation.explains_silence,
    )


def _finding(delay: Delay, status: ArchiverStatus) -> Finding:
    text = delay.message
    if delay.seconds and delay.seconds >= 1:
        text += f"; that has lasted {format_age(delay.seconds)} or more"
    if status.waiting_segments > 1:
        text += f"; {status.waiting_segments:,} segments are waiting"
    facts = {"wait_seconds": status.wait_seconds, "waiting_segments": status.waiting_segments}
    return Finding(delay.code, text, delay.hint, facts=facts)


def _blind_spots(situation: Situation) -> Iterator[str]:
    server = situation.server
    if not server.activity:
        yield "failures, and whether the service is connected: the role has only a replication connection"
    if server.wal_ages is None:
        yield "how long WAL has waited, except by watching: that takes pg_monitor, over SQL"
    if server.is_standby:
        yield "the primary's archiver, except by what reaches the place: this server is a standby"
