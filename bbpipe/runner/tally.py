"""Turns a run's facts and counters into progress and a report."""

import time
from collections.abc import Callable

from bbpipe.contracts.facts import (
    BackupEnded,
    BackupStarted,
    DataConnection,
    PagesChecked,
    PagesDamaged,
    Phase,
    Reused,
    Step,
    Synced,
    Transport,
    Verified,
)
from bbpipe.contracts.roles import Role
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pipeline.errors import Problem, encodable
from bbpipe.pipeline.messages import Committing, Facts, IoMode, Notice, Posted
from bbpipe.pipeline.meters import Sample
from bbpipe.pipeline.supervisor import Outcome
from bbpipe.plan.base import Plan
from bbpipe.runner.bottleneck import Evidence, find_bottleneck
from bbpipe.runner.report import Progress, Report, StageReport
from bbpipe.stages.comparing.audit import Audited
from bbpipe.stages.verdicts.damaged_pages import damaged_blocks

_WRITING_ROLES = (Role.WRITE, Role.SESSION_WRITE, Role.WAL_WRITE)


class Tally:
    def __init__(self, start_seconds: float) -> None:
        self._start_seconds = self._phase_start_seconds = start_seconds
        self._facts = Facts()
        self._warnings: list[Problem] = []
        self._phase = Phase(Step.STARTING)
        self._total_bytes: int | None = None
        self._first: Sample | None = None
        self._last: Sample | None = None

    def add(self, posted: Posted, sample: Callable[[], Sample]) -> None:
        self._facts.add(posted)
        if phase := posted.read(Phase):
            self._phase, self._phase_start_seconds = phase, time.monotonic()
        elif started := posted.read(BackupStarted):
            self._total_bytes, self._first = started.total_bytes, sample()
        elif posted.read(BackupEnded):
            self._last = sample()

    def note(self, notice: Notice) -> None:
        if notice.level in ("warning", "notice", "kept"):
            self._warnings.append(Problem(notice.text, notice.hint))

    def progress(self, sample: Sample) -> Progress:
        return Progress(
            seconds=round(sample.clock_seconds - self._start_seconds, 3),
            bytes=sample.payload_bytes,
            total_bytes=self._total_bytes,
            received_bytes=sample.source_bytes,
            phase=self._phase.step.value,
            phase_hint=self._phase.hint,
            phase_seconds=round(sample.clock_seconds - self._phase_start_seconds, 3),
            stages=sample.stages,
            rings=sample.rings,
        )

    def _checks(self, transport: Transport | None) -> list[str]:
        checks = ["tls"] if transport and transport.tls else []
        checks += sorted({each.digest for each in self._facts.all(DataConnection) if each.digest})
        return [*checks, "page checksums"] if self._facts.latest(PagesChecked) else checks

    def report(self, plan: Plan, outcome: Outcome, *, dry_run: bool) -> Report:
        facts, failure, sample = self._facts, outcome.failure, outcome.sample
        started, ended = facts.latest(BackupStarted), facts.latest(BackupEnded)
        transport, synced, modes = facts.latest(Transport), facts.latest(Synced), facts.all(IoMode)
        modes = [mode for mode in modes if mode.writes] or modes
        reused, verdict = facts.latest(Reused) or Reused(0, 0), None
        marked = damaged_blocks(facts.all(PagesDamaged)) if facts.latest(Committing) and synced else None
        if self._first and self._last and not failure:
            sync_seconds = synced.seconds if synced else 0
            verdict = find_bottleneck(
                Evidence(
                    plan.job,
                    plan.source_type,
                    plan.graph.roles,
                    self._first,
                    self._last,
                    transport,
                    outcome.cpu_seconds,
                    outcome.queued_seconds,
                    sync_seconds,
                )
            )
        return Report(
            ok=failure is None,
            exit_code=failure.exit_code if failure else 0,
            dry_run=dry_run,
            seconds=round(sample.clock_seconds - self._start_seconds, 3),
            sync_seconds=round(synced.seconds, 3) if synced else None,
            bytes=sample.payload_bytes,
            received_bytes=sample.source_bytes,
            written_bytes=_written_bytes(plan, sample),
            verified_files=sum(verified.files for verified in facts.all(Verified)) - reused.counted_as_verified,
            kept_files=reused.files,
            path=encodable(plan.job.target.path) or None,
            parent=encodable(plan.parent.manifest.store.location) if plan.parent else None,
            compared=plan.parent.link.is_compared if plan.parent else None,
            backup=plan.backup and encodable(plan.backup),
            damaged_pages=marked if plan.backup is None else plan.damaged_pages,
            recovery=plan.recovery_report,
            priority=plan.priority,
            start_lsn=format_lsn(started.lsn) if started and started.lsn else None,
            end_lsn=format_lsn(ended.lsn) if ended and ended.lsn else None,
            timeline=started.timeline if started and started.timeline else None,
            transport=transport.kind if transport else None,
            subflows=transport.subflows if transport else None,
            tls=transport.tls if transport else None,
            connections=len(facts.all(DataConnection)) if plan.source_type == "sql" and started else None,
            checked_by=self._checks(transport) if plan.source_type == "sql" and started else [],
            io_engine=max(mode.engine for mode in modes) if modes else None,
            direct_io=all(mode.direct for mode in modes) if modes else None,
            bottleneck=verdict.name if verdict else None,
            bottleneck_hint=verdict.hint if verdict else None,
            stages=[
                StageReport(
                    name=stage.name,
                    bytes=stage.bytes,
                    cpu_seconds=round(outcome.cpu_seconds[stage.name], 4),
                    busy_seconds=round(stage.busy_seconds, 4),
                    starved_seconds=round(stage.starved_seconds, 4),
                    blocked_seconds=round(stage.blocked_seconds, 4),
                )
                for stage in sample.stages
            ],
            plan=[encodable(choice) for choice in plan.choices],
            findings=[*plan.findings, *(each.problem() for each in facts.all(Audited) if each.pages)],
            alarms=plan.alarms,
            warnings=self._warnings,
            errors=failure.problems if failure else [],
        )


def _written_bytes(plan: Plan, sample: Sample) -> int | None:
    writers = [name for name, role in plan.graph.roles.items() if role in _WRITING_ROLES]
    return sum(stage.bytes for stage in sample.stages if stage.name in writers) if writers else None
