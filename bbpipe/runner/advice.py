"""Says what would speed up a job, given its bottleneck. It suggests only what the job can do, and does not do yet."""

from collections.abc import Iterator

from bbpipe.config import Job
from bbpipe.config.job import SourceType
from bbpipe.contracts.facts import Transport
from bbpipe.pipeline.errors import spell, spell_set

_SAME_FOR_ALL_JOBS = {
    "tls": "prefer an AES-GCM cipher on a CPU with AES instructions",
    "receive": "give the receive stage a core of its own with io.cpus, near the network card",
    "source disk": "keep the backup on faster storage, or raise io.readers",
    "download": "raise io.readers, or move closer to the object store",
    "input": "the program that feeds stdin is the limit",
    "write": "a writer's core is the limit; raise io.writers",
    "cpu": "the stages spent more time waiting for a CPU than on one; give this host more, or less other work",
    "output": "the program that reads stdout is the limit",
}


def advice(bottleneck: str, job: Job, transport: Transport | None, source_type: SourceType | None = None) -> str:
    """`source_type` is the one that the run has used, which need not be the one that the job names."""
    steps = _steps(bottleneck, job, transport, source_type or job.source.type)
    return _SAME_FOR_ALL_JOBS.get(bottleneck) or "; ".join(steps)


def server_compresses(job: Job) -> bool:
    return _method(job.source.compression) != "none"


def _steps(bottleneck: str, job: Job, transport: Transport | None, source_type: SourceType) -> Iterator[str]:
    source, target = job.source, job.target
    lanes = {"replication": None, "sql": spell("source.connections")}.get(source_type, "io.readers")
    match bottleneck:
        case "rate limit":
            yield f"raise or remove {spell('source.max_rate')}"
        case "server" if source_type == "sql":
            yield f"the server's processes or disks are the limit, or a cap on each flow, so raise {lanes}"
        case "server":
            yield from _for_server(job)
        case "network" if source_type == "sql":
            yield f"if the cap is on each flow, raise {lanes}; if not, the link is full"
        case "network":
            yield from _for_network(job, transport)
        case "parse" | "read":
            yield from _for_reader(job, lanes)
        case "data directory":
            yield "its disks are the limit, so try a larger io.read_size"
            if job.kind.makes_archives and not source.incremental_from:
                yield "incremental backups by WAL summaries read less"
        case "compress":
            yield "give it more CPUs with io.compressors"
            yield from _lighter_compression(target.compression or "")
        case "splice":
            yield f"copying into the archive is the limit, so raise {lanes or 'io.readers'}"
        case "disk" | "upload":
            if bottleneck == "disk":
                yield "stripe over more disks, or raise io.memory and io.write_size to keep more in flight"
            else:
                yield "raise io.memory for larger parts, or move closer to the object store"
            if job.kind.makes_archives and _method(target.compression) == "none" and not server_compresses(job):
                yield f"to store less, {spell_set('target.compression', 'pages')}"


def _for_server(job: Job) -> Iterator[str]:
    if server_compresses(job):
        yield "its one sender also compresses, so leave out source.compression"
        if job.kind.makes_archives:
            yield f"{spell('target.compression')} uses all of this host's CPUs"
    else:
        yield "its one sender is the limit"
        if _may_use_connections(job):
            yield "--connections 8 uses several"
        yield from _cheaper_checksums(job)
        yield "`bbpipe diagnose` tells the server from the network"


def _for_network(job: Job, transport: Transport | None) -> Iterator[str]:
    yield "the link is full"
    if _may_use_connections(job) and not server_compresses(job):
        yield "if the cap is on each flow, --connections 8 gets past it"
    if job.source.mptcp == "off" and not (transport and transport.kind == "mptcp"):
        yield 'source.mptcp = "prefer" spreads one connection over several flows'
    if not server_compresses(job):
        instead = f", in place of {spell('target.compression')}," if job.target.compression else ""
        yield f'source.compression = "lz4"{instead} sends less'


def _for_reader(job: Job, lanes: str | None) -> Iterator[str]:
    """`lanes` is the setting that gives the source more lanes, if it can have several."""
    yield "the CPU that reads and checks the files is the limit"
    if lanes:
        yield f"raise {lanes}"
    elif server_compresses(job):
        yield "without source.compression, it would have nothing to unpack"
    elif _may_use_connections(job):
        yield "--connections 8 shares that work"
    yield from _cheaper_checksums(job)


def _cheaper_checksums(job: Job) -> Iterator[str]:
    if not job.kind.reads_stored and job.source.manifest_checksums.startswith("sha"):
        yield 'source.manifest_checksums = "crc32c" costs far less'


def _lighter_compression(text: str) -> Iterator[str]:
    if _method(text) != "lz4":
        yield f"{spell('target.compression', 'lz4')} costs less"
    elif ":" in text and not text.endswith((":1", "=1")):
        yield "a lower level costs less"


def _may_use_connections(job: Job) -> bool:
    return not (job.kind.is_refresh or job.kind.ends_on_server)


def _method(compression: str | None) -> str:
    return (compression or "none").strip().lower().removeprefix("server-").partition(":")[0]
