"""The task pages are typed in as they stand, on Debian hosts, and give the output that they show."""

import re
import time
from pathlib import Path

import pytest

from harness.account import scratch_dir
from harness.checkout import CHECKOUT
from harness.command import program_path
from harness.hosts import debian_hosts
from harness.postgres import find_postgres
from harness.waiting import wait_until
from packager.programs import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.root,
    pytest.mark.needs("pg_createcluster", "bwrap", "systemctl", "ip", "pivot_root"),
]

COMMAND = re.compile(r"^(root|postgres)@(db\d)[#$] ((?:.*\\\n)*.*)\n((?:(?!\w+@db\d[#$] ).*\n)*)", re.MULTILINE)
VARYING = re.compile(r"\b[0-9A-F]*\d[0-9A-F.,]*(?: (?:[KMG]iB|[kMG]B/s|B|s|min)\b)?|\d+")
EXAMPLE_TIME = "2026-02-01 08:15:00+01:00"


def as_pattern(line):
    """Numbers, sizes and the width of columns vary from run to run."""
    return re.sub(r"\s+", " ", VARYING.sub("N", line)).strip()


def follow(page, hosts, **instead):
    """Each line of output that the page shows must come, in that order. A line that ends in ... need only start so."""
    text = (CHECKOUT / f"docs/tasks/{page}.md").read_text()
    # These hosts run no systemd, so a unit can be enabled, but not started.
    for old, new in {"able --now": "able", **instead}.items():
        text = text.replace(old, new)
    steps = COMMAND.findall("".join(re.findall("```console\n(.*?)```", text, re.DOTALL)))
    assert steps
    for user, host, command, shown in steps:
        said = hosts[host].run(command, user).stdout
        print(f"{user}@{host} {command}\n{said}")
        lines = (as_pattern(re.sub(r"^\S+Z (?=bbpipe: )", "", line)) for line in said.splitlines())
        for line in filter(None, map(as_pattern, shown.splitlines())):
            start = line.removesuffix("...")
            assert any(each.startswith(start) if start != line else each == line for each in lines), (line, said)


def sql(host, query):
    return host.run(f'psql -Atc "{query}"', "postgres").stdout.strip()


@pytest.fixture(scope="module", params=["checkout", pytest.param("deb", marks=pytest.mark.on_demand("packages"))])
def installer(request):
    """The script that installs bbpipe on a host, and the folders that it needs to see."""
    if request.param == "checkout":
        programs = " ".join(str(program_path(name)) for name in ("bbpipe", "bbpipe-wal"))
        yield (
            (
                f"ln -s {programs} /usr/bin; install -D -t /usr/share/doc/bbpipe/configs {CHECKOUT}/configs/*; "
                f"cp {CHECKOUT}/configs/*.service {CHECKOUT}/configs/*.timer /usr/lib/systemd/system"
            ),
            [],
        )
        return
    with scratch_dir() as folder:
        yield f"dpkg --no-triggers --install {run(CHECKOUT / 'tools/build-deb', '--output', folder)}", [Path(folder)]


@pytest.mark.pg(17)
def test_life_of_a_site(installer, postgres, workdir):
    version = {"18": str(postgres.major)}
    with debian_hosts(["db1", "db2", "db3"], workdir, postgres, installer[1]) as hosts:
        db1, db2, db3 = hosts.values()
        for host in hosts.values():
            host.run(installer[0])
        sql(db1, "CREATE TABLE orders AS SELECT generate_series(1, 1000) AS id")
        for page in ("nightly", "check"):
            follow(page, hosts, **version)

        sql(db1, "INSERT INTO orders VALUES (1001)")
        moment = sql(db1, "SELECT now()")
        time.sleep(0.01)
        sql(db1, "DROP TABLE orders")
        follow("dropped-table", hosts, **version, **{EXAMPLE_TIME: moment})
        assert sql(db1, "SELECT count(*) FROM orders") == "1001"

        for page in ("role", "standby"):
            follow(page, hosts, **version)
        sql(db1, "INSERT INTO orders VALUES (1002)")
        wait_until(lambda: sql(db2, "SELECT max(id) FROM orders") == "1002", "the standby to follow")

        db1.run("ip link set eth0 down")
        # What a sender has put into its socket would still arrive once the link is back.
        sql(db1, "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_replication")
        sql(db1, "INSERT INTO orders VALUES (-1)")
        db1.run(f"pg_ctlcluster {postgres.major} main stop -m immediate; ip link set eth0 up")
        follow("rejoin", hosts, **version)
        sql(db2, "INSERT INTO orders VALUES (1003)")
        wait_until(lambda: sql(db1, "SELECT min(id), max(id) FROM orders") == "1|1003", "the old primary to follow")

        last = sql(db2, "SELECT pg_walfile_name(pg_switch_wal())")
        wait_until(lambda: sql(db2, "SELECT last_archived_wal FROM pg_stat_archiver") >= last, "its last WAL")
        db1.lose()
        db2.lose()
        follow("lost-host", hosts, **version)
        assert sql(db3, "SELECT count(*), min(id), max(id) FROM orders") == "1003|1|1003"


@pytest.mark.needs("pgbackrest")
def test_move_from_pgbackrest(installer, workdir):
    """Debian's pgBackRest knows no later server than Debian's own."""
    postgres = find_postgres(int(min(path.name for path in Path("/usr/lib/postgresql").iterdir())))
    with debian_hosts(["db1"], workdir, postgres, installer[1]) as hosts:
        db1, version = hosts["db1"], postgres.major
        db1.run(
            f"{installer[0]}\nprintf '[main]\\npg1-path=/var/lib/postgresql/{version}/main\\n' > /etc/pgbackrest.conf; "
            f"pg_conftool {version} main set archive_mode on; "
            f"pg_conftool {version} main set archive_command 'pgbackrest --stanza=main archive-push %p'; "
            f"pg_ctlcluster {version} main restart"
        )
        db1.run("pgbackrest --stanza=main stanza-create", "postgres")
        follow("migrate", hosts, **{"18": str(version)})
        assert "pgbackrest" not in sql(db1, "SHOW archive_command")
