"""The limit of the machine: what no client could beat."""

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from benchmark.timing import Run, Series, timed

_FIO = "fio --name=limit --ioengine=io_uring --direct=1 --bs=2M --iomem_align=2M --iodepth=16 --output-format=json"
_LARGE_BYTES = 8 << 20


def fio(path: Path, size_bytes: int) -> Run:
    """Writes one file of that size."""
    return _fio("--rw=write", "--end_fsync=1", f"--size={size_bytes >> 20}M", f"--filename={path}")


def fio_read(directory: Path) -> Run:
    """Reads the large files under it, each once."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.stat().st_size >= _LARGE_BYTES]
    names = ":".join(str(path).replace(":", r"\:") for path in sorted(paths) if "pg_wal" not in path.parts)
    return _fio("--rw=read", "--readonly", "--file_service_type=sequential", f"--filename={names}")


def _fio(*options: str) -> Run:
    """Direct sequential I/O through io_uring from huge pages, timed by fio itself."""
    run = timed(["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", *_FIO.split(), *options])
    [job] = run.output["jobs"]
    seconds = job["job_runtime"] / 1000
    return Run(seconds, seconds * (job["usr_cpu"] + job["sys_cpu"]) / 100, flush_seconds=run.flush_seconds)


def limit_seconds(results: Mapping[str, Series]) -> float:
    """The slowest of fio, the sender into a drain, and the CPU time of all three spread over the cores."""
    disk, drain = results["fio"], results["drain"]
    cpu_seconds = disk.cpu_seconds + drain.cpu_seconds + drain.median(lambda run: run.output["sender_cpu_seconds"])
    return max(disk.seconds, drain.seconds, cpu_seconds / len(os.sched_getaffinity(0)))


TLS_CIPHER, AGE_CIPHER = "-decrypt -evp aes-256-gcm -bytes 16384", "-evp chacha20-poly1305 -bytes 65536"


def cipher_seconds(size_bytes: int, cipher: str = TLS_CIPHER) -> float:
    """For the bare cipher, in records of the size that its protocol has."""
    command = f"openssl speed {cipher} -seconds 2 -mr"
    output = subprocess.run(command.split(), capture_output=True, text=True, check=True).stdout
    return size_bytes / float(re.findall(r"^\+F:.*:([\d.]+)$", output, re.MULTILINE)[0])
