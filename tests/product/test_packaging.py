"""What a user installs, with only its declared dependencies, does the main job outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest

from harness.checkout import CHECKOUT
from harness.proof import assert_restores

pytestmark = pytest.mark.needs("git", "cc")


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def repository(workdir):
    """The work tree as it would be committed, so without anything built."""
    repository = workdir / "repository"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in names.split("\0"):
        if (CHECKOUT / name).is_file() or (CHECKOUT / name).is_symlink():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, repository / name, follow_symlinks=False)
    run("git", "init", cwd=repository)
    run("git", "add", ".", cwd=repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=repository)
    return repository


def wheel(repository):
    """Built from the source archive, which must therefore be complete too."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    [built] = repository.glob("dist/*-abi3-*.whl")
    return built


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("package", [git_url, wheel])
@pytest.mark.sampled
def test_installed_package_clones_a_server(package, repository, postgres, primary, workdir):
    venv = workdir / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=workdir)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-compile", package(repository), cwd=workdir)
    shutil.rmtree(repository)

    report = run(venv / "bin/bbpipe", "clone", primary.dsn, workdir / "copy", "--json", cwd=workdir)

    assert json.loads(report)["verified_files"] > 0
    assert_restores(postgres, workdir / "copy", primary)
    assert run(venv / "bin/bbpipe-wal", "--version", cwd=workdir).startswith("bbpipe-wal 0")
    assert_takes_one_name(venv / "bin/python", workdir)


def test_editable_install_takes_one_name_too(workdir):
    assert_takes_one_name(sys.executable, workdir)


def assert_takes_one_name(python, workdir):
    """A user's own modules, beside their script, neither hide any of bbpipe's nor are hidden by them."""
    names = ["pipeline", "stages", "pgformats", "repository"]
    look = f"from importlib.util import find_spec; print([name for name in {names} if find_spec(name)])"
    assert run(python, "-P", "-c", look, cwd=workdir) == "[]\n"
    for name in names:
        (workdir / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    job = "bbpipe.Job(bbpipe.Source(type='backup', path=['absent']), bbpipe.Target(type='blackhole'))"
    (workdir / "script.py").write_text(f"import bbpipe; print(bbpipe.run({job}).errors[0].message)")
    assert run(python, "script.py", cwd=workdir).startswith(f"cannot read {workdir}/absent")
