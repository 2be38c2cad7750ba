"""Finds PostgreSQL installations. Needs only the standard library, so the installer can ask it too."""

import atexit
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

OLDEST_MAJOR = 13
DEFAULT_MAJOR = 18
"""The newest release that tools/install can get, and takes by default."""


@dataclass(frozen=True)
class Postgres:
    """One installation of the server and its programs."""

    major: int
    version: str
    bindir: Path

    def bin(self, name: str) -> Path:
        return self.bindir / name

    @property
    def is_released(self) -> bool:
        """False for a beta or a release candidate, such as 19rc1."""
        return "." in self.version

    @property
    def has_modern_compression(self) -> bool:
        return self.major >= 15 and b"ZSTD_compressStream2" in self.bin("postgres").read_bytes()


def tools_dir() -> Path:
    """Where the installer puts programs. Root's home will not do: the server's account cannot read it."""
    default = Path("/opt/bbpipe-tools") if os.geteuid() == 0 else Path.home() / ".cache/bbpipe-tools"
    return Path(os.environ.get("BBPIPE_TOOLS") or default)


@cache
def installations() -> tuple[Postgres, ...]:
    """Every usable installation, newest first."""
    bindirs = [*tools_dir().glob("postgresql-*/bin"), *Path("/usr/lib/postgresql").glob("*/bin")]
    if on_path := shutil.which("initdb"):
        bindirs.append(Path(on_path).resolve().parent)
    found = []
    for bindir in bindirs:
        if not (bindir / "postgres").exists():
            continue
        banner = subprocess.check_output([bindir / "postgres", "--version"], text=True)
        if (match := re.search(r"(\d+)\S*", banner)) and int(match[1]) >= OLDEST_MAJOR:
            found.append(Postgres(int(match[1]), match[0], bindir))
    return tuple(sorted(found, key=lambda postgres: -postgres.major))


def find_postgres(major: int | None = None) -> Postgres:
    """That major version; by default the one in BBPIPE_TEST_PG, or else the newest release."""
    wanted = str(major or os.environ.get("BBPIPE_TEST_PG", ""))
    for postgres in installations():
        if wanted == str(postgres.major) or (not wanted and postgres.is_released):
            return postgres
    raise LookupError(f"PostgreSQL {wanted or f'{OLDEST_MAJOR}+'} is not installed; tools/test installs it")


def forget_callers_servers() -> None:
    """Clears the variables that could aim a client at the caller's own databases or buckets.

    What bbpipe remembers of volumes and places goes into a folder that is removed at the end.
    """
    state = tempfile.mkdtemp(prefix="bbpipe-state-")
    atexit.register(shutil.rmtree, state, ignore_errors=True)
    os.mkdir(f"{state}/bbpipe")
    os.chmod(f"{state}/bbpipe", 0o1777)
    os.chmod(state, 0o755)
    os.environ["XDG_STATE_HOME"] = state
    for name in list(os.environ):
        if name.startswith(("PG", "AWS")):
            del os.environ[name]
    # A client that a test has left without keys must fail, and not ask this host for any.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
