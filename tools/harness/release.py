"""An earlier release of bbpipe, installed from git history: for tests of upgrades, and of the tests themselves."""

import fcntl
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from harness.checkout import CHECKOUT

FIRST_RELEASE, SECOND_RELEASE = "aa07e96", "16c52f3"
SCRIPT = """\
#!{python}
import sys
from {module} import {function}
sys.exit({function}())
"""


def release_program(commit: str = FIRST_RELEASE, name: str = "bbpipe") -> Path:
    """The path of a command as it was at that commit. Give it to `Running` or `bbpipe` as `program`.

    The release is installed once, inside the current virtual environment, whose libraries it borrows. So
    whoever can run the current bbpipe can run the release too.
    """
    home = Path(sys.prefix) / "releases" / commit
    home.parent.mkdir(exist_ok=True)
    home.parent.chmod(0o755)
    with (home.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        finished = home / "installed"
        if not finished.exists():
            shutil.rmtree(home, ignore_errors=True)
            _install(commit, home)
            finished.touch()
    return home / "bin" / name


def _install(commit: str, home: Path) -> None:
    """Makes a virtual environment of its own, because bbpipe starts its supervisor with `sys.executable`."""
    venv.create(home, symlinks=True)
    python, source = home / "bin/python", home / "source"
    source.mkdir()
    _run("git", "archive", "--output", home / "source.tar", commit, cwd=CHECKOUT)
    _run("tar", "--extract", "--no-same-owner", "--file", home / "source.tar", cwd=source)
    (home / "source.tar").unlink()

    # Python does not read the .pth files of a folder that a .pth file names. So the libraries come along,
    # and the editable install of the current source does not.
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (site_packages / "release.pth").write_text(f"{source}\n{sysconfig.get_path('purelib')}\n")
    _run(python, "setup.py", "--quiet", "build_ext", "--inplace", "--parallel=2", cwd=source)
    _run(python, "setup.py", "--quiet", "build_scripts", "--build-dir", home / "bin", cwd=source)
    _run(python, "-m", "compileall", "-q", ".", cwd=source)

    for name, entry_point in tomllib.loads((source / "pyproject.toml").read_text())["project"]["scripts"].items():
        module, function = entry_point.split(":")
        script = home / "bin" / name
        script.write_text(SCRIPT.format(python=python, module=module, function=function))
        script.chmod(0o755)
    _run("chmod", "-R", "a+rX", home, cwd=home)


def _run(*command: str | Path, cwd: Path) -> None:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(f"cannot install the release: {' '.join(map(str, command))} said:\n{result.stderr}")
