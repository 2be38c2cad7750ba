"""Finds a run's bottleneck from how each stage spent its time during the transfer.

A stage is starved while it waits for input, and blocked while it waits for the stage after it. The search starts at the
first stage, and passes over each one that was mostly blocked. If the first stage was mostly starved, the source is the
bottleneck. Otherwise it is the first stage that was mostly busy, or the target if even the last stage was blocked.
"""

from collections.abc import Mapping
from statistics import fmean

import msgspec

from bbpipe.config import Job
from bbpipe.pipeline.meters import Sample
from bbpipe.pipeline.roles import Role
from bbpipe.repository.location import Location
from bbpipe.stages.facts import Transport

_CHAIN = (Role.RECEIVE, Role.PARSE, Role.READ, Role.COMPRESS, Role.SPLICE, Role.WRITE, Role.UPLOAD, Role.OUTPUT)
_AT_RATE_LIMIT = 0.85
HINTS = {
    "rate limit": "raise or remove source.max_rate",
    "server": "its one sender is the limit; use several with --connections 8, or try a standby with a warm cache, or "
    "CRC32C checksums. `bbpipe diagnose` tells the server from the network",
    "network": 'use several flows, with --connections 8 or source.mptcp = "prefer", '
    'or send less with source.compression = "lz4"',
    "tls": "prefer an AES-GCM cipher on a CPU with AES instructions, or leave TLS to a trusted network",
    "receive": "give the receive stage a core of its own with io.cpus, near the network card",
    "parse": 'use source.manifest_checksums = "crc32c" and no server-side compression, or give parse its own core',
    "source disk": "keep the backup on faster storage, or raise io.readers",
    "data directory": "its disks are the limit; raise io.read_size, or take incremental backups",
    "download": "raise io.readers, or move closer to the object store",
    "input": "the program that feeds stdin is the limit",
    "read": "raise io.readers, or store backups with lz4 and CRC32C, which cost the least CPU",
    "compress": "use lz4 or a lower level, or raise io.compressors",
    "splice": "copying into the archive is the limit; use more lanes, with --connections or io.readers",
    "write": "a writer's core is the limit; raise io.writers",
    "cpu": "the stages spent more time waiting for a CPU than on one; give this host more, or less other work",
    "disk": "stripe over more disks, or raise io.memory and io.write_size to keep more in flight",
    "upload": "raise io.memory for larger parts, compress, or move closer to the object store",
    "output": "the program that reads stdout is the limit",
}
_SQL_HINTS = {
    "server": "the server's processes or disks are the limit, or a cap on each flow; raise --connections",
    "network": "if the cap is on each flow, raise --connections; if not, the link is full",
    "read": "each connection's lane has a busy core; raise --connections",
}


class Bottleneck(msgspec.Struct, frozen=True):
    name: str
    hint: str


class Evidence(msgspec.Struct, frozen=True):
    job: Job
    roles: Mapping[str, Role]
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
            if self.roles[after.name] is role
        ]
        return {
            state: fmean(getattr(b, f"{state}_seconds") - getattr(a, f"{state}_seconds") for a, b in pairs)
            for state in ("starved", "busy", "blocked")
            if pairs
        }


def find_bottleneck(evidence: Evidence) -> Bottleneck:
    name = _name(evidence)
    hints = HINTS | _SQL_HINTS if evidence.job.source.type == "sql" else HINTS
    return Bottleneck(name, hints[name])


def _name(evidence: Evidence) -> str:
    source = evidence.job.source
    moved_bytes = evidence.last.source_bytes - evidence.first.source_bytes
    if source.max_rate and moved_bytes / evidence.seconds >= _AT_RATE_LIMIT * source.max_rate:
        return "rate limit"
    if evidence.sync_seconds > evidence.seconds:
        return "disk"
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


def _source_name(evidence: Evidence) -> str:
    if transport := evidence.transport:
        return "network" if transport.link_was_full else "server"
    if evidence.job.source.type == "local":
        return "data directory"
    location = Location("".join(evidence.job.source.path[-1:]))
    if location.is_stdio:
        return "input"
    return "download" if location.is_remote else "source disk"


def _busy_name(role: Role, busy_seconds: float, evidence: Evidence) -> str:
    cpu_seconds, queued_seconds = (
        fmean(seconds for name, seconds in each.items() if evidence.roles[name] is role)
        for each in (evidence.cpu_seconds, evidence.queued_seconds)
    )
    if queued_seconds > max(cpu_seconds, busy_seconds / 2):
        return "cpu"
    if role is Role.RECEIVE and evidence.transport and evidence.transport.tls:
        return "tls"
    # A writer also counts as busy while it waits for the disk inside a system call, such as one that creates a file. If
    # it used little CPU in its busy time, the disk is the limit.
    return "disk" if role is Role.WRITE and cpu_seconds < 0.6 * busy_seconds else role.value
