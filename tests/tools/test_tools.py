"""The scripts in tools/. Package managers are stood in for, so that nothing is installed on this host."""

import os
import shutil
import subprocess
import sys

import pytest

from harness.checkout import CHECKOUT

TOOLS = CHECKOUT / "tools"

# It knows only the versions in $OFFERED, and makes a server that can do no more than say its version.
MICROMAMBA = """
version=${*: -1} && version=${version#postgresql=}
[[ " $OFFERED " == *" $version "* ]] || exit 1
bin=$BBPIPE_TOOLS/postgresql-$version/bin
mkdir -p "$bin" && printf '#!/bin/sh\\necho postgres %s.0\\n' "$version" >"$bin/postgres" && chmod +x "$bin/postgres"
"""


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


@pytest.mark.needs("cc")
@pytest.mark.parametrize(
    ("wanted", "offered", "added", "warns"),
    [("", "17 18", [18], False), ("", "14 17", [17], True), ("", "", [], True), ("15", "17 18", [], False)],
)
def test_installer_takes_the_newest_postgresql_unless_told_otherwise(wanted, offered, added, warns, workdir):
    (workdir / "tools/harness").mkdir(parents=True)
    shutil.copy(TOOLS / "install", workdir / "tools")
    finder = (TOOLS / "harness/postgres.py").read_text()
    (workdir / "tools/harness/postgres.py").write_text(finder.replace("/usr/lib/postgresql", f"{workdir}/debian"))
    (workdir / "tools/harness/__init__.py").touch()
    for name in ("tools/packages.txt", "requirements.lock", "pyproject.toml", "setup.py"):
        (workdir / name).touch()
    shutil.copytree(TOOLS.parent / "bbpipe/archiving", workdir / "bbpipe/archiving")
    write_script(workdir / "debian/15/bin/postgres", "echo postgres 15.0")
    write_script(workdir / ".venv/bin/python", f'[[ $1 != -c ]] || exec {sys.executable} "$@"')
    write_script(workdir / ".venv/bin/pip", "true")
    write_script(workdir / "bin/micromamba", MICROMAMBA)
    for name in ("apt-get", "sudo"):
        write_script(workdir / "bin" / name, "false")
    env = {"PATH": f"{workdir}/bin:/usr/bin:/bin", "BBPIPE_TOOLS": f"{workdir}/conda"}
    env |= {"BBPIPE_TEST_PG": wanted, "OFFERED": offered}

    result = subprocess.run([workdir / "tools/install", "test"], env=env, capture_output=True, text=True)

    assert (result.returncode, "going on with PostgreSQL" in result.stderr) == (0, warns), result.stderr
    assert [path.name for path in workdir.glob("conda/*")] == [f"postgresql-{major}" for major in added]


@pytest.mark.root
@pytest.mark.needs("git")
def test_copy_of_a_closed_checkout_has_its_history_and_its_edits(workdir):
    checkout = workdir / "closed"
    checkout.mkdir(mode=0o700)
    write_script(checkout / "tools/install", "true")
    write_script(checkout / ".venv/bin/pytest", "pwd; git show HEAD:bbpipe/__init__.py; cat bbpipe/__init__.py")
    write_script(checkout / "bbpipe/__init__.py", "committed")
    for name in ("test", "readable-checkout.sh"):
        shutil.copy(TOOLS / name, checkout / "tools")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "-f", "."], [*identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "One"]):
        subprocess.run(["git", *arguments], cwd=checkout, check=True, capture_output=True)
    write_script(checkout / "bbpipe/__init__.py", "edited")

    copy, *seen = subprocess.check_output([checkout / "tools/test"], text=True).split()

    assert (copy != str(checkout), os.path.exists(copy)) == (True, False)
    assert seen == ["#!/bin/bash", "committed", "#!/bin/bash", "edited"]


@pytest.mark.pg(17)
def test_reproduction_of_the_truncation_fault_reaches_a_verdict(postgres, workdir, record_property):
    """Either verdict passes, so that a PostgreSQL which has mended the fault does too."""
    command = [TOOLS / "reproduce-truncation-fault", postgres.bindir]
    result = subprocess.run(command, env=os.environ | {"TMPDIR": str(workdir)}, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    print(result.stdout)
    *lines, verdict = result.stdout.splitlines()
    record_property("verdict", verdict)
    assert verdict.startswith("FAULT" if result.returncode else "NO FAULT")
    provoked = [line for line in lines if "out of order" in line]
    assert provoked, "a verdict means nothing unless some summaries were out of order"
    assert {line for line in lines if line.endswith("WRONG")} <= set(provoked)
    assert os.listdir(workdir) == []
