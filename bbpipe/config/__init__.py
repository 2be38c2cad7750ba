"""What a job is, and how it is read from a file or from options."""

from bbpipe.config.job import S3, Archiving, Azure, Encryption, Io, Job, Merge, Retention, Source, Target, Wal

__all__ = ["S3", "Archiving", "Azure", "Encryption", "Io", "Job", "Merge", "Retention", "Source", "Target", "Wal"]
