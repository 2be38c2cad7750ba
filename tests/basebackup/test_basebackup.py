"""The same command lines through bbpipe-basebackup and pg_basebackup, against one server."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.account import as_server_account, make_server_dir, scratch_dir
from harness.cluster import Cluster
from harness.command import Running, bbpipe, program_path
from harness.proof import assert_restores, verifybackup
from harness.trees import listing
from harness.waiting import wait_until

VALID = [
    "-D out",
    "--pgdata=out -Fp -Xf -v -l 'my label'",
    "-Dout -X none --no-manifest -s 0",
    "-vPRD out --waldir=$HERE/wal",
    "--pgd out --wal-m=stream --no-sl --manifest-checksums=sha256 --manifest-force-encode",
    "-D out -C -S made -R -v -r 1000M",
    "-D out -S standing --no-verify-checksums --no-estimate-size --sync-method=syncfs",
    "-D out -Z server-lz4 -t client",
    "-D out -Z0 -n -w -P",
    "-D out -Z '\t0'",
    "-D '{time}' -i $PARENT",
    "-D out -Ft -R",
    "-D out -Ft -z -X fetch",
    "-D out -Ft -Z 1",
    "-D out --format=tar --compress=client-lz4:level=2",
    "-D out -Ft -Z zstd:workers=2,long",
    "-D out -Ft -Z server-gzip:1",
    "-D out -Ft -i $PARENT",
    "-D - -Ft -X fetch",
    "-t blackhole -X none -v",
    "-t server:$HERE/out -X fetch -Z lz4",
]
INVALID = [
    "",
    *[
        "-D out extra",
        "-D out --bogus",
        "-D out -q",
        "-D",
        "--pgdata",
        "-D out --gzip=1",
        "-D out -F x",
        "-D out -X all",
    ],
    *["-D out -c slow", "-D out --sync-method=none", "-D out -s x", "-D out -s -1", "-D out --manifest-checksums=md5"],
    *["-D out -r 0", "-D out -r 31", "-D out -r 1G", "-D out -r fast", "-D out -r 1e12"],
    *["-D out -T /a", "-D out -T /a=/b=/c", "-D out -T a=/b", "-D out -T /a=b", "-D out -i absent"],
    *[
        "-D out -t blackhole",
        "-t blackhole",
        "-t blackhole -Ft -Xn",
        "-t blackhole -Xn -R",
        "-t blackhole -Xn --waldir=/w",
    ],
    *["-t blackhole -Xn -Z client-gzip", "-t nowhere -Xn", "-D out -z", "-D out -Ft -Z xz", "-D out -Ft -Z gzip:10"],
    *["-D out -Ft -Z gzip:workers=2", "-D out -Ft -Z lz4:long", "-D out -Ft -Z zstd:speed=1", "-D out -Ft -Z none:1"],
    *[
        "-D out -Ft -Z gzip:",
        "-D out -Ft -Z '\t'",
        "-D out -Ft -Z zstd:level",
        "-D out -Z server-gzip:11",
        "-D - -Ft",
        "-D - -Ft -Xf -Z server-lz4",
    ],
    *["-D out -S s -Xf", "-D out -S s --no-slot", "-D out -C", "-D out -S absent", "-D out -C -S standing"],
    *["-D out -Ft --waldir=/w", "-D out --waldir=wal", "-D out -P --no-estimate-size", "-D out -U nobody"],
    *[
        "-D out --no-manifest --manifest-checksums=none",
        "-D out --no-manifest --manifest-force-encode",
        "-D $PARENT_DIR",
    ],
]


@pytest.fixture(scope="module")
def server(postgres):
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {"autovacuum": "off"}) as cluster:
        cluster.sql("SELECT pg_create_physical_replication_slot('standing', true)")
        cluster.run("pg_basebackup", "-D", home / "parent", "-cfast", "-N")
        cluster.parent = home / "parent"
        yield cluster


@pytest.fixture
def stand_in(workdir):
    (link := make_server_dir(workdir / "bin") / "pg_basebackup").symlink_to(program_path("bbpipe-basebackup"))
    return link


@dataclass
class Outcome:
    status: int
    messages: list[str]
    tree: dict[str, str]
    manifest: list[tuple]
    settings: set[str]


def run(program, line, server, here):
    make_server_dir(here)
    line = line.replace("$HERE", str(here)).replace("$PARENT_DIR", str(server.parent))
    words = shlex.split(line.replace("$PARENT", f"{server.parent}/backup_manifest"))
    env = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGUSER": "postgres", "PATH": os.environ["PATH"]}
    command = [*as_server_account(), "bash", "-c", f'exec -a pg_basebackup {program} "$@"', "-", "-cfast", *words]
    result = subprocess.run(command, cwd=here, env=env, capture_output=True, stdin=subprocess.DEVNULL)
    if result.stdout:
        (here / "stdout.tar").write_bytes(result.stdout)
    wait_until(lambda: not server.sql("TABLE pg_stat_replication"), "the senders to end")
    server.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = 'made'")
    outcome = Outcome(
        result.returncode, messages_of(result.stderr.decode()), tree_of(here), manifest_of(here), settings_of(here)
    )
    shutil.rmtree(here)
    return outcome


def messages_of(stderr):
    """Without the lines that only bbpipe has, and with numbers and the wording around a server's error masked."""
    lines = [
        line
        for line in stderr.splitlines()
        if not re.match(r"\S+ (warning:|hint: (?!Try)|removing|error: (background|child))", line)
    ]
    lines = [line for line in lines if not re.search(r"kB \((?!100%\), 1/1 tablespace *$)", line)]
    masks = {
        r"[0-9A-F]+/[0-9A-F]+": "N/N",
        r'"(pg_basebackup|bbpipe)_\d+"': "SLOT",
        r"error: .*(?=replication slot \S+ (already|does))": "",
    }
    for pattern, mask in masks.items():
        lines = [re.sub(pattern, mask, line) for line in lines]
    return list(dict.fromkeys(lines))


def tree_of(here):
    tree = listing(here)
    for name in [name for name in tree if re.search(r"\.tar(\.\w+)?$", name)]:
        tool = {".lz4": "lz4 -dc", ".zst": "zstd -dc", ".gz": "gzip -dc"}.get(Path(name).suffix, "cat")
        with (
            subprocess.Popen([*tool.split(), here / name], stdout=subprocess.PIPE) as process,
            tarfile.open(fileobj=process.stdout, mode="r|") as archive,
        ):
            tree |= {f"{name}/{member.name}": f"{member.type}{member.mode:o}" for member in archive}
    tree.pop("stdout.tar", None)
    # Which WAL segments there are depends on the moment.
    return {re.sub(r"[0-9A-F]{24}", "SEGMENT", name): mode for name, mode in tree.items() if not name.endswith(".done")}


def manifest_of(here):
    files = [file for path in here.glob("*/backup_manifest") for file in json.loads(path.read_text())["Files"]]
    files = [file for file in files if not file.get("Path", "").startswith("pg_wal/bbpipe-")]
    rows = [
        (file.get("Path") or file["Encoded-Path"], file.get("Checksum-Algorithm"), file["Size"], file.get("Checksum"))
        for file in files
    ]
    stable = re.compile(r"base/|626173652f|PG_VERSION")
    return sorted(row if stable.match(row[0]) else row[:2] for row in rows if not row[0].endswith(".done"))


def settings_of(here):
    text = "".join(path.read_text() for path in here.glob("*/postgresql.auto.conf"))
    return set(re.findall(r"\b(?:user|port)=\w+|primary_slot_name.*", text))


@pytest.mark.pg(18)
@pytest.mark.needs("lz4", "zstd")
@pytest.mark.parametrize("line", VALID + INVALID)
@pytest.mark.sampled
def test_same_outcome_as_pg_basebackup(line, postgres, server, stand_in, workdir):
    theirs = run(postgres.bin("pg_basebackup"), line, server, workdir / "run")
    ours = run(stand_in, line, server, workdir / "run")
    assert theirs.status == (line in INVALID)
    if "-i" in line.split():
        # Visibility maps come whole, on purpose.
        for outcome in (ours, theirs):
            outcome.tree = {name: mode for name, mode in outcome.tree.items() if not name.endswith("_vm")}
            outcome.manifest = [row for row in outcome.manifest if not row[0].endswith("_vm")]
    assert ours == theirs


def basebackup(*args, **options):
    return bbpipe(*args, program="bbpipe-basebackup", **options)


def test_version_under_each_name(stand_in):
    assert re.fullmatch(r"pg_basebackup \(PostgreSQL\) 19\.\d+\n", subprocess.check_output([stand_in, "-V"], text=True))
    assert "bbpipe" in basebackup("--version").stdout


@pytest.mark.pg(18)
def test_help_has_every_option(postgres):
    stock = subprocess.check_output([postgres.bin("pg_basebackup"), "--help"], text=True)
    assert set(re.findall(r"--[a-z-]+", stock)) <= set(re.findall(r"--[a-z-]+", basebackup("--help").stdout))


def test_password_is_asked_for_when_needed(postgres, new_cluster, workdir):
    source = new_cluster()
    source.sql("ALTER ROLE postgres PASSWORD 'se cret'")
    source.set_hba("host replication all 127.0.0.1/32 md5")
    options = ["-h127.0.0.1", f"-p{source.port}", "-Upostgres", "-cfast"]
    refused = basebackup(*options, "-D", workdir / "a", "-w", check=False)
    assert (refused.returncode, "no password supplied" in refused.stderr) == (1, True)
    assert basebackup(*options, "-D", workdir / "a", input="se cret\n").stderr == "Password: \n"
    assert (
        "authentication failed" in basebackup(*options, "-D", workdir / "b", "-W", input="wrong\n", check=False).stderr
    )
    verifybackup(postgres, workdir / "a")


def test_tablespace_mapping_and_patronis_own_flags(postgres, new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("space", workdir / "a=b")
    patroni = ["--scope=x", "--role=replica", f"--datadir={workdir}/copy", f"--connstring={source.dsn}", "--no_leader="]
    wrapper = as_server_account()
    basebackup(
        *patroni,
        "-cfast",
        f"-T{workdir}/a\\=b/={workdir}/first",
        f"-T{workdir}/a\\=b={workdir}/second",
        wrapper=wrapper,
    )
    assert ((workdir / "first").exists(), (workdir / "second").exists()) == (True, False)
    assert_restores(postgres, workdir / "copy", source)


def test_what_posted_patches_add(postgres, primary, workdir):
    options = ["-d", primary.dsn, "-cfast"]
    basebackup(*options, "-t", "client-blackhole", "-r", "5000M")
    if postgres.major >= 15:
        basebackup(*options, "-t", "server-blackhole", "-Xnone")
    (workdir / "more.toml").write_text('[source]\nmptcp = "require"')
    refused = basebackup(*options, "-D", workdir / "a", env={"BBPIPE_CONFIG": workdir / "more.toml"}, check=False)
    assert (refused.returncode, "MPTCP is required" in refused.stderr) == (1, True)
    assert "not using MPTCP" in basebackup(*options, "-D", workdir / "a", env={"PGMPTCP": "1"}).stderr


@pytest.mark.root
def test_no_direct_io_when_the_variable_is_set(primary):
    from harness.images import ramfs

    with ramfs() as path:
        assert "page cache" in basebackup("-d", primary.dsn, "-cfast", "-D", path / "a").stderr
        assert basebackup("-d", primary.dsn, "-cfast", "-D", path / "b", env={"PG_BASEBACKUP_NODIO": ""}).stderr == ""


@pytest.mark.parametrize("keeps", [False, True])
def test_signal_ends_it_by_that_signal(keeps, primary, workdir):
    options = ["-d", primary.dsn, "-cfast", "-r1M", "-D", workdir / "copy", *["-n"] * keeps]
    with Running(*options, program="bbpipe-basebackup") as running:
        wait_until((workdir / "copy/backup_label").exists, "the first file")
        running.send_signal(signal.SIGTERM)
        assert running.wait().returncode == -signal.SIGTERM
    assert (workdir / "copy").exists() == keeps


@pytest.mark.pg(19)
@pytest.mark.parametrize("way", ["replication", "sql"])
def test_warning_that_the_password_will_expire_is_passed_on_once(way, new_cluster, workdir):
    source = new_cluster()
    tomorrow = source.value("SELECT (now() + '1 day')::text")
    source.sql(f"CREATE ROLE brief SUPERUSER LOGIN PASSWORD 'secret' VALID UNTIL '{tomorrow}'")
    source.set_hba(*(f"host {each} brief 127.0.0.1/32 scram-sha-256" for each in ("all", "replication")))
    options = ["-h127.0.0.1", f"-p{source.port}", "-Ubrief", "-cfast", "-N", "-D", workdir / "a"]
    (workdir / "config").write_text(f'source.type = "{way}"')
    said = basebackup(*options, env={"PGPASSWORD": "secret", "BBPIPE_CONFIG": str(workdir / "config")}).stderr
    assert said.count("WARNING:  role password will expire soon") == 1


def test_lsns_are_spelled_as_the_server_spells_them(primary, workdir):
    said = basebackup("-d", primary.dsn, "-cfast", "-Nv", "-D", workdir / "a").stderr
    lsns = re.findall(r"write-ahead log \w+ point: (\S+)", said)
    assert len(lsns) == 2
    assert [primary.value("SELECT %s::pg_lsn::text", [lsn]) for lsn in lsns] == lsns
