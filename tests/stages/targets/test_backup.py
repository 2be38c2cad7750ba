"""What the tar target stores restores with standard tools alone, and with bbpipe."""

import os
import subprocess

import pytest

from harness.account import give_to_server
from harness.command import Running, bbpipe, program_path
from harness.images import loop_image
from harness.proof import assert_restores, verify_tars
from harness.relay import Relay
from harness.streams import edit_backup, flip_bit
from harness.trees import listing
from harness.waiting import wait_until

pytestmark = pytest.mark.needs("lz4", "zstd")
SUFFIXES = {"none": "", "lz4": ".lz4", "zstd": ".zst", "gzip": ".gz"}


def unpack_with_standard_tools(backup, copy, method):
    (copy / "pg_wal").mkdir(parents=True)
    copy.chmod(0o700)
    tool = "cat" if method == "none" else f"{method} -dc"
    script = f"{tool} base.tar* | tar -x -C {copy} && tar -xf pg_wal.tar* -C {copy}/pg_wal && cp backup_manifest {copy}"
    subprocess.run(["bash", "-o", "pipefail", "-c", script], cwd=backup, check=True)
    give_to_server(copy)


@pytest.mark.parametrize("method", SUFFIXES)
@pytest.mark.slow
def test_backup_is_in_the_standard_format(method, postgres, primary, workdir):
    backup = workdir / "backup"
    report = bbpipe("backup", primary.dsn, backup, f"--compress={method}", "--json").report
    assert (report["verified_files"] > 900, report["direct_io"]) == (True, True)
    wal_name = "pg_wal.tar.gz" if method == "gzip" else "pg_wal.tar"
    assert set(os.listdir(backup)) == {f"base.tar{SUFFIXES[method]}", wal_name, "backup_manifest"}
    verify_tars(postgres, backup)
    unpack_with_standard_tools(backup, workdir / "by-hand", method)
    assert_restores(postgres, workdir / "by-hand", primary)
    assert not list((workdir / "by-hand/pg_wal").glob("*map"))

    report = bbpipe("restore", backup, workdir / "copy", "--set=io.readers=2", "--json").report
    assert len([stage for stage in report["stages"] if stage["name"].startswith("read-")]) == 2
    assert_restores(postgres, workdir / "copy", primary)


@pytest.mark.modern_compression
@pytest.mark.parametrize(
    "method", ["GZIP:Level=1", "lz4", "zstd:level=1", pytest.param("zstd:level=1,long", marks=pytest.mark.pg(16))]
)
@pytest.mark.slow
def test_server_side_compression(method, postgres, primary, workdir):
    setting = f"--set=source.compression={method}"
    report = bbpipe("clone", primary.dsn, workdir / "clone", setting, "--json").report
    assert report["received_bytes"] < report["bytes"] / 3
    assert_restores(postgres, workdir / "clone", primary)
    assert bbpipe("backup", primary.dsn, workdir / "backup", setting, "--json").report["verified_files"] > 900
    unpack_with_standard_tools(workdir / "backup", workdir / "copy", method.partition(":")[0].lower())
    assert_restores(postgres, workdir / "copy", primary)


def test_server_is_not_asked_for_pages(workdir):
    result = bbpipe("backup", "host=/nowhere", workdir / "backup", "--set=source.compression=pages", check=False)
    assert result.returncode == 2
    assert 'the server has no compression "pages"' in result.stderr


@pytest.mark.pg(15)
def test_server_target(postgres, primary, workdir):
    (config := workdir / "job.toml").write_text(
        f'source = {{ type = "replication", dsn = "{primary.dsn}" }}\n'
        f'target = {{ type = "server", path = "{workdir}/on-server" }}'
    )
    assert bbpipe("run", "-c", config, "--json").report["received_bytes"] < 1 << 20
    bbpipe("restore", workdir / "on-server", workdir / "copy")
    assert_restores(postgres, workdir / "copy", primary)


@pytest.mark.parametrize("method", ["none", "zstd"])
def test_stdout_pipes_into_a_restore(method, postgres, primary, workdir):
    script = f'"$0" backup "$1" - --compress={method} | tee "$2/saved" | "$0" restore - "$2/copy"'
    subprocess.run(["bash", "-o", "pipefail", "-c", script, program_path(), primary.dsn, workdir], check=True)
    assert_restores(postgres, workdir / "copy", primary)
    names = subprocess.check_output(["tar", "-tf", workdir / "saved"], text=True).split()
    assert names[-2:] == ["global/pg_control", "backup_manifest"]
    assert bbpipe("verify", workdir / "saved", "--json").report["verified_files"] > 900


def test_stdout_gets_no_control_file_from_a_damaged_backup(postgres, primary, workdir):
    with edit_backup(primary.port, postgres.major, b"PG_VERSION", lambda whole: flip_bit(whole, 512)) as relay:
        result = bbpipe("backup", relay.dsn, "-", check=False)
    names = subprocess.run(["tar", "-t"], input=result.stdout_bytes, capture_output=True).stdout.split()
    assert (result.returncode, len(names) > 900, b"global/pg_control" in names) == (3, True, False)
    restore = bbpipe("restore", "-", workdir / "copy", input=result.stdout_bytes, check=False)
    assert (restore.returncode, listing(workdir)) == (3, {})


def test_closed_stdout_ends_the_backup(primary):
    script = '"$0" backup "$1" - | head -c 1 >/dev/null; exit ${PIPESTATUS[0]}'
    result = subprocess.run(["bash", "-c", script, program_path(), primary.dsn], capture_output=True, text=True)
    assert (result.returncode, "stdout was closed" in result.stderr) == (1, True)


def test_tablespace_cannot_go_to_stdout(new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("space", workdir / "space")
    assert "single tablespace" in bbpipe("backup", source.dsn, "-", check=False).stderr


def test_archives_get_their_names_only_at_the_commit(primary, workdir):
    backup = workdir / "backup"
    with (
        Relay(primary.port, only="START_REPLICATION", stall_after_bytes=0) as relay,
        Running("backup", relay.dsn, backup) as running,
    ):
        wait_until((backup / "backup_manifest.unfinished").exists, "all the data")
        assert all(name.endswith(".unfinished") for name in os.listdir(backup))
        assert [row["finished"] for row in bbpipe("list", workdir, "--json").report] == [False]
        assert "unfinished" in bbpipe("verify", backup, check=False).stderr
        relay.resume()
        assert running.wait().returncode == 0
    assert "not empty" in bbpipe("backup", primary.dsn, backup, check=False).stderr
    bbpipe("verify", backup)


def test_recovery_settings_go_into_the_archive(postgres, new_cluster, workdir):
    source = new_cluster()
    bbpipe("backup", source.dsn, workdir / "backup", "--set=target.standby=true")
    bbpipe("verify", workdir / "backup")
    unpack_with_standard_tools(workdir / "backup", workdir / "copy", "none")
    source.sql("CREATE TABLE later AS SELECT 1")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.root
@pytest.mark.needs("xfs_io")
def test_backup_survives_a_power_cut(primary):
    with loop_image() as image:
        bbpipe("backup", primary.dsn, image.path / "{time}", "--compress=pages")
        image.power_cut()
        assert "taking" in bbpipe("verify", image.path).stderr


@pytest.mark.on_demand("large")
def test_member_over_8_gib(new_cluster, workdir):
    source = new_cluster()
    with (source.datadir / "huge").open("wb") as file:
        file.seek(8 << 30)
        file.write(b"the end")
    give_to_server(source.datadir)
    bbpipe("backup", source.dsn, workdir / "backup", "--compress=lz4")
    assert b" 8589934599 " in subprocess.check_output("lz4 -dc backup/base.tar.lz4 | tar -tv", shell=True, cwd=workdir)
    bbpipe("restore", workdir / "backup", workdir / "copy")
    subprocess.run(["cmp", source.datadir / "huge", workdir / "copy/huge"], check=True)
