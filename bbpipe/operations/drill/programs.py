"""Finds PostgreSQL's programs for one major version."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bbpipe.pipeline.errors import UsageError

_USUAL_FOLDERS = ("/usr/lib/postgresql/{}/bin", "/usr/pgsql-{}/bin", "/usr/local/pgsql/bin")


@dataclass(frozen=True)
class Programs:
    major: int
    bindir: Path

    @property
    def prefix(self) -> Path:
        """The folder that has the installation's libraries and extensions too."""
        # Debian's packages spread them over all of usr, also where they were unpacked into some other folder.
        return self.bindir.parents[3] if self.bindir.match("usr/lib/postgresql/*/bin") else self.bindir.parent


def find_programs(major: int, bindir: str | os.PathLike[str] | None) -> Programs:
    folders = (
        [bindir] if bindir is not None else [*(each.format(major) for each in _USUAL_FOLDERS), *os.get_exec_path()]
    )
    for folder in folders:
        server = Path(folder, "postgres").resolve()
        with suppress(OSError, subprocess.SubprocessError):
            version = re.search(rb"\(PostgreSQL\) (\d+)", subprocess.check_output([server, "--version"]))
            if version and int(version[1]) == major:
                return Programs(major, server.parent)
    where = f"in {bindir}" if bindir is not None else "on this host"
    raise UsageError(f"there is no PostgreSQL {major} {where}", "install its server, or name its folder with --bindir")
