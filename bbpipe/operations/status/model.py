"""What the parts of a status pass to each other."""

from dataclasses import dataclass, field

from bbpipe.operations.requests import StatusRequest
from bbpipe.operations.results import ArchiverStatus, Moment
from bbpipe.repository.catalog import format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Demands:
    request: StatusRequest
    now_seconds: float

    def moment(self, seconds: float) -> Moment:
        return Moment(format_time(seconds), int(seconds), max(0, int(self.now_seconds - seconds)))


@dataclass(frozen=True, kw_only=True)
class ArchiverReport:
    """The outcome of asking the server. It has no `cluster` if no archiver could be judged."""

    cluster: Cluster | None = None
    status: ArchiverStatus | None = None
    findings: list[Finding] = field(default_factory=list)
    explains_silence: bool = False
    """Whether the time since WAL last arrived has nothing to add."""
