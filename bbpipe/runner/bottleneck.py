"""Finds a run's bottleneck from how each stage spent its time during the transfer.

A stage is starved while it waits for input, and blocked while it waits for the stage after it. The search starts at the
first stage, and passes over each one that was mostly blocked. If the first stage was mostly starved, the source is the
bottleneck. Otherwise it is the first stage that was mostly busy, or the target if even the last stage was blocked.
"""

from collections.abc import Mapping

import msgspec

from bbpipe.config import Job
from bbpipe.config.job import SourceType
from bbpipe.contracts.facts import Transport
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.meters import Sample
from bbpipe.repository.location import Location
from bbpipe.runner.advice import advice

_CHAIN = (Role.RECEIVE, Role.PARSE, Role.READ, Role.COMPRESS, Role.SPLICE, Role.WRITE, Role.UPLOAD, Role.OUTPUT)
_AT_RATE_LIMIT = 0.85
MIN_ADVICE_SECONDS = 60
"""A shorter transfer gets no advice: its start and its caches outweigh any limit, and there is little to gain."""


class Bottleneck(msgspec.Struct, frozen=True):
    name: str
    hint: str | None


class Evidence(msgspec.Struct, frozen=True):
    job: Job
    source_type: SourceType
    roles: Mapping[str, str]
    first: Sample
    """The sample taken when the transfer started, so the wait for the checkpoint is not counted."""
    last: Sample
    transport: Transport | None
    cpu_seconds: Mapping[str, float]
    queued_seconds: Mapping[str, float]
    sync_seconds: float

    @property
    def seconds(self) -> float:
        return max(1e-6, self.last.clock_seconds - self.first.clock_seconds)

    def spent(self, role: Role) -> dict[str, float]:
        """Return the seconds spent in each state, averaged over the stages of that role, or {} if it has none."""
        pairs = [
            (before, after)
            for before, after in zip(self.first.stages, self.last.stages, strict=True)
            if self.roles[after.name] == role
        ]
        return {
            state: _mean([getattr(b, f"{state}_seconds") - getattr(a, f"{state}_seconds") for a, b in pairs])
            for state in ("starved", "busy", "blocked")
            if pairs
        }


def find_bottleneck(evidence: Evidence) -> Bottleneck:
    name = _name(evidence)
    is_long = evidence.seconds + evidence.sync_seconds >= MIN_ADVICE_SECONDS
    return Bottleneck(name, advice(name, evidence.job, evidence.transport, evidence.source_type) if is_long else None)


def _name(evidence: Evidence) -> str:
    source = evidence.job.source
    moved_bytes = evidence.last.source_bytes - evidence.first.source_bytes
    if source.max_rate and moved_bytes / evidence.seconds >= _AT_RATE_LIMIT * source.max_rate:
        return "rate limit"
    if evidence.sync_seconds > evidence.seconds:
        return _target_name(evidence.job)
    chain = [(role, spent) for role in _CHAIN if (spent := evidence.spent(role))]
    for position, (role, spent) in enumerate(chain):
        if position:
            del spent["starved"]
        state = max(spent, key=spent.__getitem__)
        if state == "starved":
            return _source_name(evidence)
        if state == "busy":
            return _busy_name(role, spent["busy"], evidence)
    return "disk" if role is Role.WRITE else role.value


def _target_name(job: Job) -> str:
    location = Location(job.target.path)
    if location.is_stdio:
        return "output"
    return "upload" if location.is_remote else "disk"


def _source_name(evidence: Evidence) -> str:
    if transport := evidence.transport:
        return "network" if transport.link_was_full else "server"
    if evidence.source_type == "local":
        return "data directory"
    location = Location("".join(evidence.job.source.path[-1:]))
    if location.is_stdio:
        return "input"
    return "download" if location.is_remote else "source disk"


def _busy_name(role: Role, busy_seconds: float, evidence: Evidence) -> str:
    cpu_seconds, queued_seconds = (
        _mean([seconds for name, seconds in each.items() if evidence.roles[name] == role])
        for each in (evidence.cpu_seconds, evidence.queued_seconds)
    )
    if queued_seconds > max(cpu_seconds, busy_seconds / 2):
        return "cpu"
    if role is Role.RECEIVE and evidence.transport and evidence.transport.tls:
        return "tls"
    # A writer also counts as busy while it waits for the disk inside a system call, such as one that creates a file. If
    # it used little CPU in its busy time, the disk is the limit.
    return "disk" if role is Role.WRITE and cpu_seconds < 0.6 * busy_seconds else role.value


def _mean(values: list[float]) -> float:
    """Importing `statistics` would cost every run a few milliseconds."""
    return sum(values) / len(values)
