"""The advice after a run fits the job."""

import pytest

from bbpipe.config.load import convert_job, with_settings
from bbpipe.runner.advice import advice


@pytest.mark.parametrize(
    ("bottleneck", "settings", "said", "unsaid"),
    [
        ("upload", "", "target.compression", "disks"),
        ("upload", "target.compression=lz4", "io.memory", "compress"),
        ("upload", "source.compression=zstd", "io.memory", "compress"),
        ("server", "source.compression=gzip", "leave out source.compression", "--connections"),
        ("server", "", "--connections 8", "crc32c"),
        ("server", "source.type=sql", "raise source.connections", "--connections 8"),
        ("network", "source.compression=lz4 source.mptcp=prefer", "full", "source."),
        ("compress", "target.compression=lz4", "io.compressors", "costs less"),
        ("parse", "source.manifest_checksums=sha256", "crc32c", "compression"),
        ("data directory", "source.type=local source.incremental_from=latest", "read_size", "incremental"),
    ],
)
def test_advice_suggests_only_what_the_job_does_not_do(bottleneck, settings, said, unsaid):
    words = f"source.type=replication source.mptcp=off target.type=tar target.path=s3://b/p {settings}".split()
    text = advice(bottleneck, convert_job(with_settings({}, words)), None)
    assert (said in text, unsaid in text) == (True, False), text
