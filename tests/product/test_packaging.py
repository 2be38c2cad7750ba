"""What pip installs, with only its declared dependencies, does the main job outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from bbpipe import __version__
from harness.account import make_server_dir
from harness.archiving import pushing_to, recovered
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.proof import assert_restores
from packager.programs import run
from packager.source import copy_source
from packager.wheel import GLIBC, conda_sysroot, has_sysroot, old_compiler

pytestmark = pytest.mark.needs("git", "cc")
needs_sysroot = pytest.mark.skipif(not has_sysroot(), reason="needs conda-forge's sysroot, which tools/test installs")


@pytest.fixture(autouse=True)
def bytecode_is_kept(monkeypatch):
    """pip is told not to compile all the libraries. What a command imports is then compiled once, and not each time."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def install(package, workdir, *options, env=None):
    """Into a folder that no script's first line could name: it is too long, and has spaces."""
    venv = workdir / "Program Files" / ("größer " * 25).strip() / ("100%f" * 20)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-compile", *options, package, cwd=workdir, env=env)
    return venv


def assert_clones(venv, postgres, primary, workdir):
    report = json.loads(run(venv / "bin/bbpipe", "clone", primary.dsn, workdir / "copy", "--json", cwd=workdir))
    assert report["verified_files"] > 0
    assert report["io_engine"] == "io_uring"
    assert_restores(postgres, workdir / "copy", primary)
    assert run(venv / "bin/bbpipe-wal", "--version", cwd=workdir).startswith("bbpipe-wal 0")


def assert_archives_and_recovers(venv, new_cluster, postgres, workdir):
    """Each command is the installed one, and the server's account runs bbpipe-wal by the path that it is given."""
    place, program = make_server_dir(workdir / "a place"), venv / "bin/bbpipe"
    server = new_cluster(settings=pushing_to(place, program=venv / "bin/bbpipe-wal"), initdb_args=SMALL_SEGMENTS)
    bbpipe("backup", server.dsn, place / "base", "--compress=pages", program=program)
    tar = bbpipe(place / "base/base.tar.pages", program=venv / "bin/bbpipe-unpack").stdout_bytes
    assert b"global/pg_control" in subprocess.check_output(["tar", "-t"], input=tar)
    server.sql("CREATE TABLE later AS SELECT 7 AS id")
    findings = bbpipe("doctor", "--dsn", server.dsn, "--json", program=program).report["findings"]
    assert [each["status"] for each in findings if each["check"] == "WAL archive"] == ["ok"]
    bbpipe("restore", place, workdir / "restored", "--no-archive", program=program)
    with recovered(postgres, workdir / "restored") as restored:
        assert restored.value("SELECT id FROM later") == 7
        assert "größer größer" in restored.value("SHOW restore_command")


def numbers(version):
    return [int(part) for part in version.split(".")]


@pytest.mark.slow
@pytest.mark.needs("objdump")
@needs_sysroot
def test_wheel_installs_without_a_compiler_and_clones_a_server(wheel, postgres, primary, new_cluster, workdir):
    """It is built with Linux 3.10's headers, which know nothing of io_uring, and a warning fails the build."""
    venv = install(f"{wheel}[azure]", workdir, "--only-binary=:all:", env={"PATH": os.devnull})

    assert re.search(r"-cp311-abi3-.*manylinux_2_17_", wheel.name)
    assert f"## {__version__}\n" in (venv / "share/doc/bbpipe/CHANGELOG.md").read_text()
    binaries = [venv / "bin/bbpipe-wal", *venv.glob("lib/*/site-packages/bbpipe/*/*.so")]
    assert len(binaries) == 3
    needed = re.findall(r"GLIBC_([\d.]+)", run("objdump", "--private-headers", *binaries))
    assert max(map(numbers, needed)) <= numbers(GLIBC)
    assert_clones(venv, postgres, primary, workdir)
    assert_archives_and_recovers(venv, new_cluster, postgres, workdir)
    assert_takes_one_name(venv / "bin/python", workdir)


@pytest.mark.on_demand("packages")
def test_git_url_installs_and_clones_a_server(postgres, primary, workdir):
    repository = copy_source(workdir / "repository")
    run("git", "init", cwd=repository)
    run("git", "add", ".", cwd=repository)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=repository)
    venv = install(f"git+{repository.as_uri()}", workdir)
    shutil.rmtree(repository)

    assert_clones(venv, postgres, primary, workdir)
    assert_takes_one_name(venv / "bin/python", workdir)


@pytest.mark.on_demand("packages")
@needs_sysroot
@pytest.mark.parametrize("linux", ["4.18", "5.14"])
def test_source_builds_without_warnings_on_either_side_of_linux_5_4(linux, postgres, primary, workdir):
    """conda-forge has no headers of 5.4 itself. Like those, 4.18's have an io_uring.h without plain reads."""
    compiler = [*old_compiler(workdir), "-isystem", f"{conda_sysroot('kernel-headers', linux)}/usr/include"]
    macros = run(*compiler, "-E", "-dM", "-include", "linux/version.h", "-xc", os.devnull)
    code = int(re.search(r"LINUX_VERSION_CODE (\d+)", macros)[1])
    assert [code >> 16, code >> 8 & 0xFF] == numbers(linux)

    venv = install(copy_source(workdir / "source"), workdir, env={"CC": shlex.join(compiler)})

    assert_clones(venv, postgres, primary, workdir)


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
