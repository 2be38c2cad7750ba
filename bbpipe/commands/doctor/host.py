"""Checks that this host's kernel, filesystem, shared memory and network settings suit a fast copy."""

import errno
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.commands.doctor.observation import Concerns, Observation
from bbpipe.config import Io
from bbpipe.pipeline.engines import open_engine
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.pipeline.host.attributes import kernel_version, read_number, read_text
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import Limits, find_limits
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.sizing.disk_probe import check_direct_io
from bbpipe.sizing.tuning import choose_tuning, tune

GOOD_RECEIVE_BYTES = 16 * MIB
"""A TCP flow needs a receive buffer of its rate times the round-trip time. This is enough for 25 Gbit/s at 5 ms."""


def check_host(path: str | None, io: Io, concerns: Concerns) -> Iterator[Observation]:
    """`path` is the local directory that the job writes, if it has one."""
    limits = find_limits()
    if path or concerns.local_source:
        yield _io_uring()
    if path:
        yield _direct_io(path)
        yield Observation("geometry", "ok", f"{path}: {find_geometry(path).describe()}")
    yield _shared_memory([path] if path else [], io, limits)
    if (memlock := _memlock(limits)).status != "ok" or concerns.everything:
        yield memlock
    if concerns.mptcp:
        yield _mptcp()
    if concerns.network:
        yield _socket_buffers()
        yield _congestion_control()


def _io_uring() -> Observation:
    try:
        open_engine("io_uring", 32, lambda notice: None)
    except BbpipeError as error:
        fix = "allow it in the container's seccomp profile, and set sysctl kernel.io_uring_disabled=0"
        return Observation("io_uring", "warning", f"{error.message}, so threads will be used", fix)
    return Observation("io_uring", "ok", "available")


def _direct_io(path: str) -> Observation:
    try:
        check_direct_io(path)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            return Observation(
                "O_DIRECT", "warning", f"not supported at {path}, so writes will be buffered", "use XFS or ext4"
            )
        return Observation(
            "O_DIRECT", "problem", f"cannot write at {path}: {error.strerror}", "check its owner, mode and space"
        )
    return Observation("O_DIRECT", "ok", f"works at {path}, with preallocation")


def _shared_memory(paths: list[str], io: Io, limits: Limits) -> Observation:
    try:
        tuning = tune(io, paths)
    except BbpipeError as error:
        return Observation("shared memory", "problem", error.message, error.hint)
    detail = f"{format_bytes(limits.shm_free_bytes)} free in /dev/shm; bbpipe takes {format_bytes(tuning.memory_bytes)}"
    roomy = replace(limits, shm_free_bytes=limits.memory_bytes)
    if tuning.memory_bytes < choose_tuning(io, list(map(find_geometry, paths)), roomy).memory_bytes:
        return Observation("shared memory", "warning", f"{detail}, less than it could use", "docker run --shm-size=1g")
    return Observation("shared memory", "ok", detail)


def _memlock(limits: Limits) -> Observation:
    size = "unlimited" if limits.memlock_bytes is None else format_bytes(limits.memlock_bytes)
    if kernel_version() < (5, 12) and limits.memlock_bytes is not None and limits.memlock_bytes < MIB:
        return Observation(
            "memlock", "warning", f"{size}, and this kernel counts io_uring's queues against it", "ulimit -l 8192"
        )
    return Observation("memlock", "ok", f"{size}; bbpipe locks no buffers")


def _mptcp() -> Observation:
    if not read_number("/proc/sys/net/mptcp/enabled"):
        return Observation(
            "MPTCP", "warning", "off, so a copy is one TCP flow", "sysctl net.mptcp.enabled=1 (Linux 5.16+)"
        )
    limits = ""
    with suppress(OSError):
        limits = subprocess.run(["ip", "mptcp", "limits"], capture_output=True, text=True).stdout.strip()
    if re.search(r"(subflows|add_addr_accepted) 0", limits):
        fix = "to use several flows: ip mptcp limits set subflows 8 add_addr_accepted 8 (see docs/network.md)"
        return Observation("MPTCP", "warning", f"on, but limited to {limits}", fix)
    return Observation("MPTCP", "ok", f"on; {limits or 'its limits could not be read'}")


def _socket_buffers() -> Observation:
    sizes = read_text("/proc/sys/net/ipv4/tcp_rmem").split()
    if not sizes:
        return Observation("socket buffers", "warning", "net.ipv4.tcp_rmem cannot be read", "check it on the host")
    detail = f"net.ipv4.tcp_rmem allows {format_bytes(int(sizes[-1]))}"
    if int(sizes[-1]) < GOOD_RECEIVE_BYTES:
        fix = 'sysctl net.ipv4.tcp_rmem="4096 131072 67108864", and net.ipv4.tcp_wmem likewise on the server'
        return Observation("socket buffers", "warning", f"{detail}, which caps a fast link with some latency", fix)
    return Observation("socket buffers", "ok", detail)


def _congestion_control() -> Observation:
    name = read_text("/proc/sys/net/ipv4/tcp_congestion_control") or "unknown"
    if name == "reno":
        fix = "sysctl net.ipv4.tcp_congestion_control=bbr, above all on the server, which sends"
        return Observation("congestion control", "warning", "reno, which recovers slowly on a fast link", fix)
    return Observation(
        "congestion control", "ok", f"{name} here; the server's matters more, and bbr suits a lossy link"
    )
