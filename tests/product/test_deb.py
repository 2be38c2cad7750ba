"""The Debian package installs, works, and goes without a trace. None of this changes the host's own system."""

import platform
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from bbpipe.formats.compression import compress_frame
from bbpipe.formats.frames import Method
from bbpipe.pgformats.tar import TERMINATOR, Kind, make_header
from harness.account import as_server_account, give_to_server, make_server_dir, scratch_dir
from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.proof import assert_restores
from packager.deb import has_system_python
from packager.programs import run
from packager.wheel import has_sysroot

pytestmark = [
    pytest.mark.slow,
    pytest.mark.root,
    pytest.mark.needs("git", "cc", "dpkg-shlibdeps", "unshare", "nsenter"),
    pytest.mark.skipif(not has_sysroot(), reason="needs conda-forge's sysroot, which tools/test installs"),
    pytest.mark.skipif(not has_system_python(), reason="needs a distribution whose own Python is 3.11 or later"),
]

COMMANDS = ["bbpipe", "bbpipe-basebackup", "bbpipe-wal", "bbpipe-unpack"]
TAR = make_header(Kind.FILE, b"empty", 0, 0o600, mtime=0, uid=0, gid=0) + TERMINATOR
# Whatever is written to these folders goes to $1/changes. A running systemd is hidden, so that nothing reaches it.
OVERLAYS = """
mount -t tmpfs layers "$1"
for folder in /usr /etc /var/lib/dpkg /var/log; do
    mkdir -p "$1/changes$folder" "$1/work$folder"
    mount -t overlay -o "lowerdir=$folder,upperdir=$1/changes$folder,workdir=$1/work$folder" overlay "$folder"
done
[ ! -d /run/systemd ] || mount -t tmpfs nothing /run/systemd
"""
# The test's own folder, $2, has the same path inside the new system, $1.
CHROOT_MOUNTS = """
mount -t proc proc "$1/proc"
mount --rbind /dev "$1/dev"
mount --rbind /sys "$1/sys"
mkdir -p "$1$2"
mount --bind "$2" "$1$2"
"""


@pytest.fixture(scope="module")
def deb(wheel):
    with scratch_dir() as folder:
        yield Path(run(CHECKOUT / "tools/build-deb", "--wheel", wheel, "--output", folder).strip())


@contextmanager
def mounted(script, *arguments):
    """Runs the script in a mount namespace of its own, and gives a command prefix that enters it."""
    command = ["unshare", "--mount", "sh", "-ec", f"{script}echo ready; exec cat", "sh", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield ["nsenter", "--mount", f"--target={holder.pid}"]


def installed(inside, folder, name, *arguments, **options):
    """Runs one of the package's commands as the server's account, with no PATH to the checkout's."""
    wrapper = [*inside, "env", f"--chdir={folder}", "PATH=/usr/bin:/bin", f"HOME={folder}", *as_server_account()]
    return bbpipe(*arguments, program=Path("/usr/bin", name), wrapper=wrapper, **options)


def assert_commands_work(inside, postgres, primary, workdir):
    assert installed(inside, workdir, "bbpipe", "clone", primary.dsn, "copy", "--json").report["verified_files"] > 0
    assert_restores(postgres, workdir / "copy", primary)
    assert installed(inside, workdir, "bbpipe-basebackup", "--version").stdout.startswith("bbpipe-basebackup (bbpipe")
    unpacked = installed(inside, workdir, "bbpipe-unpack", input=compress_frame(Method("pages", 1), memoryview(TAR)))
    assert unpacked.stdout_bytes == TAR
    # It is the worker that answers.
    assert installed(inside, workdir, "bbpipe-wal", "--version").stdout.startswith("bbpipe-wal 0")


def expected_files():
    yield "/usr/share/doc/bbpipe/unpack.py"
    for name in COMMANDS:
        yield f"/usr/share/man/man1/{name}.1.gz"
        yield f"/usr/share/bash-completion/completions/{name}"
        yield f"/usr/share/zsh/vendor-completions/_{name}"
    for name in run("git", "ls-files", "configs", "docs", "README.md", "CHANGELOG.md", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).exists():
            yield f"/usr/share/doc/bbpipe/{name}"


def units():
    found = [path.name for kind in ("service", "timer") for path in CHECKOUT.glob(f"configs/**/*.{kind}")]
    assert "bbpipe-nightly.timer" in found
    return [f"/usr/lib/systemd/system/{name}" for name in found]


@pytest.mark.needs("systemctl", "systemd-analyze")
def test_deb_installs_clones_a_server_and_is_removed_whole(deb, postgres, primary, workdir):
    layers = make_server_dir(workdir / "layers")
    with mounted(OVERLAYS, layers) as inside:
        run(*inside, "dpkg", "--no-triggers", "--install", deb)

        assert_commands_work(inside, postgres, primary, workdir)
        files = run(*inside, "dpkg", "--listfiles", "bbpipe").splitlines()
        assert {*expected_files(), *units()} - set(files) == set()
        assert run(*inside, "find", layers / "changes/etc", "-name", "*bbpipe*") == "", "no unit is enabled"
        # This fails for a command that is not where the unit says.
        run(*inside, "systemd-analyze", "verify", "--man=no", *units())
        licences = run(*inside, "cat", "/usr/share/doc/bbpipe/copyright")
        assert [name for name in ("\nbotocore ", "\ncryptography ", "\nlibpq5") if name not in licences] == []

        # Root imports the optional libraries, and could write any bytecode that the package lacks.
        imports = "import azure.identity, azure.storage.blob, botocore.session, cryptography.x509, bbpipe.cli"
        python = [*inside, "env", "--unset=PYTHONDONTWRITEBYTECODE", "/usr/lib/bbpipe/bin/python", "-P"]
        run(*python, "-c", imports)
        assert set(run(*inside, "find", "/usr/lib/bbpipe").splitlines()) - set(files) == set()
        run(*python, "-O", "-c", "import bbpipe")
        run(*inside, "systemctl", "enable", "bbpipe-nightly.timer")

        run(*inside, "dpkg", "--no-triggers", "--remove", "bbpipe")

        assert run(*inside, "find", layers / "changes", "-name", "*bbpipe*") == ""


@pytest.mark.on_demand("packages")
@pytest.mark.needs("mmdebstrap", "chroot")
@pytest.mark.timeout(900)
def test_apt_installs_the_deb_on_a_bare_system(deb, postgres, primary, s3, az, key, workdir):
    """So its dependencies are complete, and no compiler and no pip are among them."""
    shared = make_server_dir(workdir / "shared")
    system, apt_options = workdir / "system", workdir / "apt.conf"
    apt_options.write_text(run("apt-config", "dump", "--no-empty", "Acquire"))
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    bootstrap = ["mmdebstrap", "--variant=apt", f"--aptopt={apt_options}", "--skip=cleanup/apt/lists", suite, system]
    run("unshare", "--mount", *bootstrap)
    run("cp", deb, key.path, shared)
    give_to_server(shared)
    with mounted(CHROOT_MOUNTS, system, shared) as namespace:
        inside = [*namespace, "chroot", str(system)]
        apt = [*inside, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--yes"]
        run(*apt, "install", shared / deb.name)

        assert [name for name in ("cc", "gcc", "pip", "pip3") if (system / "usr/bin" / name).exists()] == []
        assert_commands_work(inside, postgres, primary, shared)
        installed(inside, shared, "bbpipe-basebackup", "-d", primary.dsn, "-D", "plain", "--checkpoint=fast")
        assert_restores(postgres, shared / "plain", primary)
        for name, store in {"s3": s3, "azure": az}.items():
            place, identity = store.place(), f"--identity={key.path.name}"
            installed(inside, shared, "bbpipe", "backup", primary.dsn, place, key.encrypt_to, env=store.env)
            installed(inside, shared, "bbpipe", "restore", place, name, identity, env=store.env)
            assert_restores(postgres, shared / name, primary)

        run(*apt, "remove", "bbpipe")

    assert run("find", system, "-mindepth", "1", "-name", "*bbpipe*", "-not", "-path", f"{system}/var/tmp/*") == ""


@pytest.mark.on_demand("packages")
@pytest.mark.needs("lintian")
def test_lintian_finds_nothing(deb):
    assert run("lintian", "--allow-root", "--fail-on=error,warning", deb) == ""
