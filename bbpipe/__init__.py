"""Copy and restore PostgreSQL clusters. docs/automation.md describes the Python API that is exported here."""

from importlib import import_module
from typing import TYPE_CHECKING

from bbpipe.config import S3, Archiving, Azure, Encryption, Io, Job, Merge, Retention, Source, Target, Wal
from bbpipe.config.load import load_job
from bbpipe.pipeline.errors import BbpipeError, DamageError, IdentityError, Problem, RunError, UsageError
from bbpipe.pipeline.messages import Notice
from bbpipe.runner.report import Progress, Report, StageReport

if TYPE_CHECKING:
    from bbpipe.api import drill, expire, pin, remove, run, status, unpin, verify
    from bbpipe.api import list as list
    from bbpipe.operations.results import (
        ClusterStatus,
        DrillReport,
        ExpireReport,
        Listed,
        ListedArchive,
        PinReport,
        PlaceStatus,
        RemoveReport,
    )

# `list` is left out, since `from bbpipe import *` must not hide the builtin.
__all__ = [
    "S3",
    "Archiving",
    "Azure",
    "BbpipeError",
    "ClusterStatus",
    "DamageError",
    "DrillReport",
    "Encryption",
    "ExpireReport",
    "IdentityError",
    "Io",
    "Job",
    "Listed",
    "ListedArchive",
    "Merge",
    "Notice",
    "PinReport",
    "PlaceStatus",
    "Problem",
    "Progress",
    "RemoveReport",
    "Report",
    "Retention",
    "RunError",
    "Source",
    "StageReport",
    "Target",
    "UsageError",
    "Wal",
    "drill",
    "expire",
    "load_job",
    "pin",
    "remove",
    "run",
    "status",
    "unpin",
    "verify",
]
__version__ = "0.2.0"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every process of bbpipe's imports this module, so what only other programs need is loaded on first use."""
        if name not in (*__all__, "list"):
            raise AttributeError(f"module 'bbpipe' has no attribute {name!r}")
        return getattr(import_module("bbpipe.api" if name.islower() else "bbpipe.operations.results"), name)
