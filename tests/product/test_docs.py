"""The commands in the docs run as they are written, with only the hosts and places changed."""

import re
import shutil
import subprocess
import sys

import pytest

from harness.account import give_to_server, make_server_dir
from harness.archiving import await_flush, now, service
from harness.checkout import CHECKOUT
from harness.command import bbpipe, program_path
from harness.links import shaped_links
from harness.proof import assert_restores

pytestmark = pytest.mark.pg(17)


def blocks(page, language="sh"):
    return re.findall(f"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)


@pytest.fixture
def run(s3, key, postgres, new_cluster, workdir):
    source = new_cluster()
    places = {
        "host=db1 user=replicator": source.dsn,
        '"user=postgres"': f'"{source.socket_dsn}"',
        "-h db1": f"-h 127.0.0.1 -p {source.port} -U postgres",
        "ssh db2 ": "",
        "age1...": key.recipient,
        "/safe/identity.txt": str(key.path),
        "s3://backups/db1": s3.place(),
        "/backups/db1": f"{workdir}/backups/db1",
        "/nvme": str(make_server_dir(workdir / "nvme")),
        "/opt/bbpipe/bin": str(workdir),
        "/etc/bbpipe": "configs",
    }

    def here(text):
        return re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], text)

    (workdir / "configs").mkdir()
    for name in ("configs/clone.toml", "configs/nightly.toml"):
        (workdir / name).write_text(here((CHECKOUT / name).read_text()))

    def run(text, interpreter=("bash", "-eo", "pipefail")):
        env = s3.env | {"PATH": f"{program_path().parent}:{postgres.bindir}:/usr/bin:/bin"}
        done = subprocess.run([*interpreter, "-c", here(text)], cwd=workdir, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{text}\n{done.stdout}{done.stderr}"
        return done.stdout

    run.source, run.here, run.env = source, here, s3.env
    return run


def aimed_at_archived_moment(command, run):
    """Gives the command's place a backup and some WAL, and the command a time in that."""
    place = run.here(command.split()[2])
    with service(run.source.dsn, place, env=run.env):
        bbpipe("backup", run.source.dsn, f"{place}/for recovery", "--compress=lz4", env=run.env)
        await_flush(run.source)
        moment = now(run.source)
        await_flush(run.source)
    return re.sub(r'"2026-[^"]*"', f'"{moment}"', command)


def aimed_at_versioned_bucket(command, run, minio):
    """Gives the command a bucket of its own with a backup, and a time after that."""
    bucket = minio.versioned_bucket(locks=False)
    bbpipe("backup", run.source.dsn, f"s3://{bucket}/db1/one", "--compress=lz4", env=minio.env)
    command = re.sub(r'"2026-[^"]*"', f'"{now(run.source)}"', command.replace("s3://backups/", f"s3://{bucket}/"))
    return f"AWS_ENDPOINT_URL={minio.endpoint} {command}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README",
        "docs/backups",
        "docs/archive",
        "docs/recovery",
        "docs/stores",
        "docs/encryption",
        "docs/local",
        "docs/sources",
        "docs/retention",
        "docs/resume",
        "docs/delta",
        "docs/tuning",
        "docs/monitoring",
        "docs/configuration",
    ],
)
def test_commands(page, run, new_cluster, workdir, request):
    commands = [line for block in blocks(f"{page}.md") for line in block.splitlines() if line.startswith("bbpipe")]
    assert commands
    for command in commands:
        shutil.rmtree(workdir / "nvme/pgdata", ignore_errors=True)
        run.source.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE NOT active")
        if command.startswith("bbpipe restore") and "--delta" in command:
            bbpipe("backup", run.source.dsn, workdir / "backups/db1/one")
        if command.startswith("bbpipe refresh") or "--delta" in command:
            standby = run.source.make_standby(workdir / "nvme/pgdata")
            standby.restartpoint(run.source)
            standby.stop()
        if "--target-time" in command:
            command = aimed_at_archived_moment(command, run)
        if command.startswith("bbpipe archive"):
            streams = f"psql '{run.source.dsn}' -c 'TABLE pg_stat_replication' | grep streaming"
            command = command.replace("host=db1,db2 user", "host=db1 user")
            command += f" & until {streams}; do kill -0 $!; sleep 0.1; done; kill $!; wait $!"
        starts_with_a_backup = page in ("docs/recovery", "docs/stores", "docs/monitoring", "docs/configuration")
        if command.startswith("bbpipe expire /") or (starts_with_a_backup and command == commands[0]):
            bbpipe("backup", run.source.dsn, workdir / "backups/db1/one", "--compress=lz4")
        if "--as-of" in command:
            command = aimed_at_versioned_bucket(command, run, request.getfixturevalue("minio"))
        # {time} has whole seconds.
        run(f"{command}\n{'sleep 1' * ('{time}' in command)}")


def test_restoring_without_bbpipe(run, postgres, workdir):
    bbpipe("backup", run.source.dsn, workdir / "backup", "--compress=pages")
    run(blocks("docs/backups.md")[-1])
    give_to_server(workdir / "pgdata")
    assert_restores(postgres, workdir / "pgdata", run.source)


def test_link_and_python_example(run):
    assert run(f"{blocks('docs/basebackup.md')[0]}./pg_basebackup -V").startswith("pg_basebackup (PostgreSQL)")
    assert run(blocks("docs/automation.md", "python")[0], [sys.executable]).endswith("True []\n")


@pytest.mark.root
@pytest.mark.needs("ip", "sysctl")
def test_mptcp_set_up():
    script = "".join(blocks("docs/network.md")[1:]).replace("10.0.", "10.77.").replace("eth1", "link2")
    with shaped_links(2, None) as links:
        script = f"ip mptcp endpoint flush\n{script}ip mptcp endpoint"
        assert subprocess.check_output([*links.server, "bash", "-ec", script], text=True).count("signal") == 4
