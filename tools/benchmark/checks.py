"""Fails a row whose copy is short or damaged. The checks come after the clock has stopped."""

from pathlib import Path

from benchmark.bench import bbpipe
from harness.cluster import Cluster
from harness.proof import verifybackup
from harness.s3 import S3Server


def _relation_sizes(datadir: Path) -> dict[Path, int]:
    return {path.relative_to(datadir): path.stat().st_size for path in datadir.glob("base/*/[0-9]*")}


def relation_bytes(source: Cluster) -> int:
    return sum(_relation_sizes(source.datadir).values())


def check_size(source: Cluster, copied_bytes: int) -> None:
    if copied_bytes < (least_bytes := relation_bytes(source)):
        raise RuntimeError(f"the copy has {copied_bytes} bytes, but the source's relations alone have {least_bytes}")


def check_directory(source: Cluster, copy: Path) -> None:
    """Sizes are compared too, since a manifest that bbpipe wrote would not list a file that it overlooked."""
    if missing := _relation_sizes(source.datadir).items() - _relation_sizes(copy).items():
        raise RuntimeError(f"{len(missing)} files are missing or short in {copy}, such as {min(missing)[0]}")
    verifybackup(source.postgres, copy)


def check_stored(source: Cluster, store: S3Server, place: str) -> None:
    check_size(source, bbpipe("verify", place, env=store.env).output["bytes"])
