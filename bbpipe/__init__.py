"""Copy and restore PostgreSQL clusters. docs/automation.md describes the Python API that is exported here."""

from bbpipe.api import run
from bbpipe.config import S3, Archiving, Azure, Encryption, Io, Job, Source, Target, Wal
from bbpipe.config.load import load_job
from bbpipe.pipeline.errors import Problem, UsageError
from bbpipe.pipeline.messages import Notice
from bbpipe.runner.report import Progress, Report, StageReport

__all__ = [
    "S3",
    "Archiving",
    "Azure",
    "Encryption",
    "Io",
    "Job",
    "Notice",
    "Problem",
    "Progress",
    "Report",
    "Source",
    "StageReport",
    "Target",
    "UsageError",
    "Wal",
    "load_job",
    "run",
]
__version__ = "0.2.0"
