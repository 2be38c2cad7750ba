"""What a run tells its caller: progress while it lasts, and one report at its end."""

import msgspec

from bbpipe.pgformats.recovery import RecoveryReport
from bbpipe.pipeline.errors import EXIT_DAMAGED, EXIT_NO_IDENTITY, Problem
from bbpipe.pipeline.meters import RingSample, StageSample


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    """The totals of a run so far. To get a rate, compare two of these."""

    seconds: float
    bytes: int
    """How much of the cluster's data has been copied."""
    total_bytes: int | None
    """The source's estimate of the total, once there is one. The true total may be larger or smaller."""
    received_bytes: int
    phase: str
    """What the run is doing or waiting for."""
    phase_hint: str | None
    phase_seconds: float
    stages: list[StageSample]
    rings: list[RingSample]


class StageReport(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    bytes: int
    cpu_seconds: float
    busy_seconds: float
    starved_seconds: float
    blocked_seconds: float


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """Says what a run did, which may differ from what was asked. A field that does not apply or is unknown is None."""

    ok: bool
    exit_code: int
    dry_run: bool = False
    seconds: float = 0.0
    sync_seconds: float | None = None
    """The part of `seconds` after the last byte was written."""
    bytes: int = 0
    received_bytes: int = 0
    written_bytes: int | None = None
    """How much was written to this host's disks, with the WAL."""
    verified_files: int = 0
    verified_segments: int | None = None
    """How many segments of a place's WAL archive `bbpipe verify` has read."""
    copied_backups: list[str] | None = None
    """For the copy of a place, where each backup that was missing has gone."""
    copied_wal_files: int | None = None
    kept_files: int = 0
    """How many files were already there, from an earlier attempt or in a directory that was changed in place."""
    attempts: int = 1
    path: str | None = None
    """The target's path, with {time} filled in."""
    parent: str | None = None
    """The backup that this one builds on."""
    compared: bool | None = None
    """Whether an incremental backup's pages were found by comparing, and not by WAL summaries."""
    backup: str | None = None
    """The stored backup that was read. Of a chain, it is the newest."""
    merged: str | None = None
    """The full backup that a merge has made."""
    not_merged: str | None = None
    """Why a job that asks for a merge has tried none."""
    damaged_pages: dict[str, list[int]] | None = None
    """The blocks of each file with which the copy, or the backup that was read, is marked as damaged."""
    recovery: RecoveryReport | None = None
    start_lsn: str | None = None
    end_lsn: str | None = None
    timeline: int | None = None
    transport: str | None = None
    subflows: int | None = None
    tls: bool | None = None
    connections: int | None = None
    """How many data connections the sql source came to use side by side."""
    checked_by: list[str] = []
    """What shows that the sql source's bytes arrived whole: "tls", "page checksums", or a checksum of the server's."""
    io_engine: str | None = None
    direct_io: bool | None = None
    priority: str | None = None
    """How a local backup lowered its CPU and I/O priority in favour of the server's queries."""
    bottleneck: str | None = None
    bottleneck_hint: str | None = None
    stages: list[StageReport] = []
    supervisor_cpu_seconds: float = 0.0
    plan: list[str] = []
    """The planner's choices, with their reasons."""
    findings: list[Problem] = []
    """All that has a code: what was noticed or accepted, and what refused or failed the run."""
    alarms: list[Problem] = []
    """The findings that fail a verify or a drill, once that has done its work."""
    warnings: list[Problem] = []
    errors: list[Problem] = []


def joined_reports(reports: list[Report]) -> Report:
    """One report for several runs: that of the last job, with the sums and the problems of all."""
    last = next(each for each in reversed(reports) if each.verified_segments is None)
    segments = [each.verified_segments for each in reports if each.verified_segments is not None]
    codes = {each.exit_code for each in reports}
    if EXIT_DAMAGED in codes:
        codes.discard(EXIT_NO_IDENTITY)
    return msgspec.structs.replace(
        last,
        ok=all(each.ok for each in reports),
        exit_code=max(codes),
        seconds=round(sum(each.seconds for each in reports), 3),
        bytes=sum(each.bytes for each in reports),
        received_bytes=sum(each.received_bytes for each in reports),
        verified_files=sum(each.verified_files for each in reports),
        verified_segments=sum(segments) if segments else None,
        findings=list(dict.fromkeys(problem for each in reports for problem in each.findings)),
        warnings=[problem for each in reports for problem in each.warnings],
        errors=[problem for each in reports for problem in each.errors],
    )
