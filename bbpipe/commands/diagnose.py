"""bbpipe diagnose: measures the server, the network and the disk separately, and then the whole job."""

import argparse
import os
import shutil
import time
import uuid
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from bbpipe.commands.output import print_json, print_table, print_text
from bbpipe.commands.running import job_to_measure
from bbpipe.config import Job, Target, Wal
from bbpipe.contracts.facts import BackupEnded, BackupStarted, Step, Transport
from bbpipe.display.base import Display
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import EXIT_SIGNAL_BASE, RunError, UsageError
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.pipeline.messages import Posted
from bbpipe.pipeline.quantities import format_rate
from bbpipe.plan.endpoint import endpoint_of, narrow_to_one_server
from bbpipe.plan.settle import settle
from bbpipe.plan.stores import store_at
from bbpipe.repository.location import Location
from bbpipe.runner.advice import advice, server_compresses
from bbpipe.runner.events import Event
from bbpipe.runner.report import Progress
from bbpipe.runner.retry import follow
from bbpipe.server.connection import Connection
from bbpipe.sizing.disk_probe import write_rate

CHECKPOINT_SECONDS = 120
"""How long each trial waits for its first data, which comes only after the server's checkpoint."""
ALIKE = 0.75
"""One rate is as good as another if it is at least this share of it."""


class Rung(msgspec.Struct):
    """One measurement: either its rate, or the reason why it was skipped."""

    name: str
    bytes_per_second: float | None = None
    skipped: str | None = None


class Diagnosis(msgspec.Struct):
    rungs: list[Rung]
    bottleneck: str
    conclusion: str
    ok: bool = True


class _Enough(Exception):
    """Raised in a trial's observer to cancel the job when its time is up."""


class _Trial:
    """Runs a job for a limited time and measures its rate."""

    def __init__(self, job: Job, seconds: float) -> None:
        self._seconds = seconds
        self._since = self._until = time.monotonic()
        self._bytes = 0
        self.started: BackupStarted | None = None
        self.transport: Transport | None = None
        with suppress(_Enough):
            report = follow(job, self._observe, forward_signals=True)
            if report.exit_code > EXIT_SIGNAL_BASE:
                raise SystemExit(report.exit_code)
            RunError.raise_for(report.errors)
            self._bytes = report.bytes
            self._until += report.sync_seconds or 0

    @property
    def bytes_per_second(self) -> float:
        return self._bytes / max(1e-3, self._until - self._since)

    def _observe(self, event: Event) -> None:
        now = time.monotonic()
        if isinstance(event, Posted):
            self.transport = event.read(Transport) or self.transport
            if started := event.read(BackupStarted):
                self.started, self._since = started, now
            elif event.read(BackupEnded):
                self._until = now
        elif isinstance(event, Progress):
            if event.bytes > self._bytes and event.phase == Step.COPYING:
                self._bytes, self._until = event.bytes, now
            if self.started and now - self._since > self._seconds:
                raise _Enough
            if not self.started and now - self._since > CHECKPOINT_SECONDS:
                raise RunError(
                    f"no data came in {CHECKPOINT_SECONDS} s of {event.phase}", "run CHECKPOINT, and try again"
                )


def main(options: argparse.Namespace) -> int:
    job, seconds, say = settle(job_to_measure(options), time.time()), options.seconds, Display(verbose=False).say
    if job.source.type != "replication":
        raise UsageError("diagnose needs a replication source", "for other jobs, use `bbpipe profile`")
    if not 1 <= seconds <= 3600:
        raise UsageError("--seconds is out of range", "give 1 to 3600")
    source = replace(job.source, checkpoint="fast", max_rate=None, retries=0, full=True)
    # The rates can be compared only if every trial uses the same server.
    endpoint = narrow_to_one_server(endpoint_of(source), sql=False)
    source = replace(source, options=source.options | endpoint.overrides())
    with Connection(endpoint, None) as connection:
        has_backup_targets = connection.major >= Since.BACKUP_TARGETS
    say("this starts up to three backups, and each causes an immediate checkpoint on the server")

    def trial(name: str, target: Target, wal: Wal) -> _Trial:
        say(f"measuring {name}, for at most {seconds:g} s")
        return _Trial(replace(job, source=source, target=target, wal=wal), seconds)

    server_alone = Rung("server alone", None, f"needs PostgreSQL {Since.BACKUP_TARGETS}")
    if has_backup_targets:
        server = trial("the server alone", Target(type="server-blackhole"), Wal(method="none"))
        server_alone = Rung(server_alone.name, server.bytes_per_second)
    network = trial("the server and the network", Target(type="blackhole"), Wal(method="none"))
    rungs = [
        server_alone,
        Rung("server and network", network.bytes_per_second),
        Rung("target disk alone", None, "the target is not a local disk"),
        Rung("whole job", None, "the target cannot be tried out"),
    ]
    if job.kind.writes_target and not Location(job.target.path).is_stdio:
        if Location(job.target.path).is_local:
            say(f"measuring the target disk alone, for at most {seconds:g} s")
            rungs[2] = Rung(rungs[2].name, write_rate(job.target.path, job.io, seconds))
        source = replace(source, max_rate=job.source.max_rate)
        target, wal = _scratch_target(job, network.started)
        try:
            rungs[3] = Rung(rungs[3].name, trial("the whole job", target, wal).bytes_per_second)
        finally:
            _remove(job, [target.path, *target.tablespaces.values(), *filter(None, [wal.dir])])
    bottleneck, conclusion = _conclude(job, rungs, network.transport)
    _show(Diagnosis(rungs, bottleneck, conclusion), as_json=options.json)
    return 0


def _scratch_target(job: Job, started: BackupStarted | None) -> tuple[Target, Wal]:
    """Return target and WAL settings for a trial of the whole job.

    The trial writes to the job's own filesystems, but under a unique name, and makes no lasting replication slot.
    """
    name = f"bbpipe-diagnose-{uuid.uuid4().hex[:12]}"

    def beside(path: str, suffix: str = "") -> str:
        return f"{nearest_existing(path) if Location(path).is_local else path}/{name}{suffix}"

    spaces = {
        os.path.normpath(os.fsdecode(space.location)): space.oid for space in (started.tablespaces if started else [])
    }
    tablespaces = {
        old: beside(job.target.tablespaces.get(old, job.target.path), f"-{oid}")
        for old, oid in spaces.items()
        if os.path.isabs(old) and job.kind.makes_directory
    }
    target = replace(
        job.target,
        path=beside(job.target.path),
        tablespaces=tablespaces,
        tablespace_dir=None,
        standby=False,
        keep_failed=False,
        resume=False,
        refresh=False,
    )
    return target, Wal(method=job.wal.method, dir=job.wal.dir and beside(job.wal.dir, "-wal"))


def _remove(job: Job, locations: list[str]) -> None:
    """Remove what a trial has left. One that was cut short may have left nothing, or may have committed already."""
    for location in locations:
        if Location(location).is_local:
            with suppress(FileNotFoundError):
                shutil.rmtree(location)
        else:
            store = store_at(location, job)
            store.remove(sorted(store.items()))


def _conclude(job: Job, rungs: list[Rung], transport: Transport | None) -> tuple[str, str]:
    server, network, disk, whole = (rung.bytes_per_second for rung in rungs)
    assert network is not None
    if job.source.max_rate and job.source.max_rate < min(network, disk or network):
        return "rate limit", f"the rate limit is below all else: {advice('rate limit', job, transport)}"
    if disk is not None and disk < network:
        return "disk", f"the target disk is slower than the data comes: {advice('disk', job, transport)}"
    if whole is not None and whole < ALIKE * network:
        if not Location(job.target.path).is_local and not job.target.compression:
            return "upload", f"the store takes less than the server can send: {advice('upload', job, transport)}"
        return (
            "client",
            "the parts are faster than the whole, so this host is short of CPU; `bbpipe profile` shows where",
        )
    is_link_full = bool(transport and transport.link_was_full)
    if server_compresses(job) and not is_link_full:
        return "server", f"the server's compression is the limit: {advice('server', job, transport)}"
    if server is not None and network >= ALIKE * server and not server_compresses(job):
        steps = "read with several, by --connections 8, or look at its disks, its cache and its checksums"
        return "server", f"the server's one process reads no faster than it sends: {steps}"
    if is_link_full:
        return "network", f"the server could go faster, but {advice('network', job, transport)}"
    cost = "encrypting and sending" if transport and transport.tls else "sending"
    return (
        "server",
        f"the link has room, so {cost} is what limits the server's one process: "
        "use several with --connections 8, or try a standby with faster cores",
    )


def _show(diagnosis: Diagnosis, *, as_json: bool) -> None:
    if as_json:
        print_json(diagnosis)
        return
    fastest = max(rung.bytes_per_second or 1 for rung in diagnosis.rungs)
    print_table(
        [
            [rung.name, format_rate(rate), "#" * max(1, round(40 * rate / fastest))]
            if (rate := rung.bytes_per_second) is not None
            else [rung.name, "-", f"skipped: {rung.skipped}"]
            for rung in diagnosis.rungs
        ]
    )
    print_text(f"\nconclusion: {diagnosis.conclusion}")
