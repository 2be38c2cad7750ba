"""Several throwaway Debian hosts on one private network. Each is this system, seen through an overlay. Needs root."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.account import make_server_dir
from harness.checkout import CHECKOUT
from harness.postgres import Postgres, tools_dir

ON_OTHER_HOST = ["unshare", "--uts", "sh", "-c", 'hostname other && exec "$@"', "sh"]
"""A command prefix, where it is enough that the host has another name."""

# $1 is a folder of the host's own, $2 the volume that all share, and $3 its name. Later arguments are shown to it.
_BOOT = """
home=$1 volume=$2 root=$1/layers/root
hostname "$3"
shift 3
mount -t tmpfs layers "$home/layers"
mkdir "$home/layers/upper" "$home/layers/work" "$root"
mount -t overlay -o "lowerdir=/,upperdir=$home/layers/upper,workdir=$home/layers/work" overlay "$root"
place() { mkdir -p "$root$2"; mount --rbind "$1" "$root$2"; }
place "$home/data" /var/lib/postgresql
place "$home/tmp" /var/tmp
place "$volume" /backups
for folder in /dev /sys; do place "$folder" "$folder"; done
mount -t proc proc "$root/proc"
for folder in /run /tmp /dev/shm; do mount -t tmpfs empty "$root$folder"; done
for folder in "$@"; do place "$folder" "$folder"; done
rm -rf "$root"/etc/postgresql/* "$root"/var/log/postgresql/*
install -d -o postgres -g postgres -m 2775 "$root/run/postgresql"
cd "$root"
pivot_root . mnt
umount -l /mnt
ip link set lo up
echo ready
while read -r _; do :; done
"""
_ENVIRONMENT = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8", "PGHOST=/var/run/postgresql"]
"""PGHOST is the default of Debian's clients, but not of conda-forge's."""


@dataclass(frozen=True)
class Host:
    holder: subprocess.Popen[str]
    pid: int

    def run(self, script: str, user: str = "root", *, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Runs a script in that user's home. Its output and its errors come together, as on a terminal."""
        home = "/var/lib/postgresql" if user == "postgres" else "/root"
        command = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--uts", "--pid", "--ipc"]
        command += ["env", "-i", f"--chdir={home}", f"HOME={home}", *_ENVIRONMENT]
        command += ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "bash", "-o", "pipefail", "-ec"]
        # A server that a script starts keeps its output open, so that cannot be a pipe.
        with tempfile.TemporaryFile("w+") as output:
            done = subprocess.run(
                [*command, script], stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=120
            )
            output.seek(0)
            said = output.read()
        assert not (check and done.returncode), f"{script}\n{said}"
        return subprocess.CompletedProcess(script, done.returncode, said)

    def lose(self) -> None:
        """Ends all its processes at once, for good."""
        self.holder.kill()
        self.holder.wait()


@contextmanager
def debian_hosts(
    names: Sequence[str], home: Path, postgres: Postgres, shown: Sequence[Path]
) -> Iterator[dict[str, Host]]:
    """Each has an empty cluster running, as after `apt install postgresql`, and the same volume on /backups."""
    addresses = {name: f"10.0.0.{number}" for number, name in enumerate(names, 1)}
    volume = home / "volume"
    volume.mkdir()
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(_booted(name, home / name, volume, shown)) for name in ("switch", *names)}
        switch = hosts.pop("switch")
        switch.run("ip link add lan up type bridge")
        for name, host in hosts.items():
            cable = ["ip", "link", "add", name, "netns", str(switch.pid), "type", "veth", "peer", "eth0", "netns"]
            subprocess.run(["unshare", "--net", *cable, str(host.pid)], check=True)
            switch.run(f"ip link set {name} up master lan")
            programs = f"/usr/lib/postgresql/{postgres.major}"
            known = "".join(f"{address} {each}\n" for each, address in addresses.items())
            host.run(
                f"ip address add {addresses[name]}/24 dev eth0; ip link set eth0 up; "
                f"printf '127.0.0.1 localhost\n{known}' > /etc/hosts; "
                f"[ -e {programs} ] || ln -s {postgres.bindir.parent} {programs}; "
                f"pg_createcluster {postgres.major} main --start -- --no-sync"
            )
        yield hosts


@contextmanager
def _booted(name: str, home: Path, volume: Path, shown: Sequence[Path]) -> Iterator[Host]:
    for folder in ("layers", "data", "tmp"):
        make_server_dir(home / folder)
    (home / "tmp").chmod(0o1777)
    namespaces = ["--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
    folders = [path for path in (CHECKOUT, tools_dir(), *shown) if path.exists()]
    command = ["unshare", *namespaces, "bash", "-ec", _BOOT, "boot", str(home), str(volume), name, *map(str, folders)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout and holder.stdout.readline() == "ready\n"
        yield Host(holder, int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()))
