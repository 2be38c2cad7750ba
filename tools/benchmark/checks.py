"""Fails a row whose copy is short or damaged. The checks come after the clock has stopped."""

import subprocess
from pathlib import Path

from benchmark.bench import bbpipe
from harness.cluster import Cluster
from harness.proof import verifybackup
from harness.s3 import S3Server

FIRST_USER_FILENODE = 16384


def folder_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def _relation_sizes(datadir: Path) -> dict[Path, int]:
    return {path.relative_to(datadir): path.stat().st_size for path in datadir.glob("base/*/[0-9]*")}


def relation_bytes(source: Cluster) -> int:
    return sum(_relation_sizes(source.datadir).values())


def check_size(source: Cluster, copied_bytes: int) -> None:
    if copied_bytes < (least_bytes := relation_bytes(source)):
        raise RuntimeError(f"the copy has {copied_bytes} bytes, but the source's relations alone have {least_bytes}")


def _check_sizes(source: Cluster, copy: Path) -> None:
    if missing := _relation_sizes(source.datadir).items() - _relation_sizes(copy).items():
        raise RuntimeError(f"{len(missing)} files are missing or short in {copy}, such as {min(missing)[0]}")


def check_directory(source: Cluster, copy: Path) -> None:
    """Sizes are compared too, since a manifest that bbpipe wrote would not list a file that it overlooked."""
    _check_sizes(source, copy)
    verifybackup(source.postgres, copy)


def check_relations(source: Cluster, copy: Path) -> None:
    """Needs no manifest, but an idle source. Only the catalogs may differ, since any session sets their hint bits."""
    _check_sizes(source, copy)
    for path in _relation_sizes(source.datadir):
        if int(path.stem.partition("_")[0]) >= FIRST_USER_FILENODE:
            subprocess.run(["cmp", source.datadir / path, copy / path], check=True)


def check_stored(source: Cluster, store: S3Server, place: str) -> None:
    check_size(source, bbpipe("verify", place, env=store.env).output["bytes"])
