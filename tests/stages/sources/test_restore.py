"""Restoring and verifying one backup, whoever wrote it."""

import os
import shutil
import subprocess
import time

import pytest

from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.proof import assert_restores
from harness.seccomp import deny_syscall
from harness.streams import flip_bit
from harness.trees import listing
from harness.waiting import wait_until

pytestmark = pytest.mark.needs("lz4", "zstd")
CONFIGS = CHECKOUT / "configs"


def stock_backup(source, path, *options):
    source.run("pg_basebackup", "-D", path, "-cfast", "--no-sync", *options)
    return path


def damage(path, marker=b"", shift=0):
    data = path.read_bytes()
    path.write_bytes(flip_bit(data, data.index(marker) + shift))


@pytest.mark.parametrize(
    "options",
    [
        "-Fp",
        "-Ft",
        "-Ft -z -Xfetch --manifest-checksums=SHA256",
        pytest.param("-Ft -Zlz4 --manifest-force-encode", marks=pytest.mark.modern_compression),
        pytest.param("-Ft -Zserver-zstd", marks=pytest.mark.modern_compression),
    ],
)
@pytest.mark.sampled
def test_stock_backup_with_a_tablespace(options, postgres, new_cluster, workdir):
    source = new_cluster()
    oid = source.add_tablespace("space", workdir / "old")
    source.sql("CREATE TABLE t TABLESPACE space AS SELECT generate_series(1, 100000)")
    backup = stock_backup(source, workdir / "backup", f"-T{workdir}/old={workdir}/stored", *options.split())
    assert bbpipe("verify", backup, "--json").report["verified_files"] > 900
    assert "with --tablespace" in bbpipe("restore", backup, workdir / "copy", check=False).stderr
    old = workdir / ("stored" if options == "-Fp" else "old")
    aim = [f"--set=source.path={backup}", f"--set=target.path={workdir}/copy", f"--set=wal.dir={workdir}/wal"]
    bbpipe("run", "-c", CONFIGS / "restore.toml", *aim, f"--set=target.tablespaces.{old}={workdir}/new")
    assert_restores(postgres, workdir / "copy", source)
    assert (workdir / f"copy/pg_tblspc/{oid}").readlink() == workdir / "new"


@pytest.mark.parametrize("dialect", ["gnu", "pax"])
@pytest.mark.slow
def test_archive_repacked_with_gnu_tar(dialect, postgres, primary, workdir):
    plain, repacked = stock_backup(primary, workdir / "plain"), workdir / "repacked"
    repacked.mkdir()
    whole = subprocess.check_output(["tar", "-cz", f"--format={dialect}", "-C", plain, "."])
    bbpipe("restore", "-", workdir / "piped", input=whole)
    assert_restores(postgres, workdir / "piped", primary)
    shutil.move(plain / "backup_manifest", repacked)
    subprocess.run(["tar", "-cf", repacked / "base.tar", f"--format={dialect}", "-C", plain, "."], check=True)
    bbpipe("restore", repacked, workdir / "copy")
    assert_restores(postgres, workdir / "copy", primary)


def test_verify_lists_all_damage_and_restore_leaves_nothing(primary, workdir):
    backup = stock_backup(primary, workdir / "backup")
    damage(backup / "PG_VERSION")
    (backup / "base/1/1259").unlink()
    (backup / "stray").touch()
    os.truncate(backup / "global/1262", 100)
    [segment, *_] = sorted((backup / "pg_wal").glob("0*"))
    segment.unlink()
    result = bbpipe("verify", backup, "--json", check=False)
    messages = [error["message"] for error in result.report["errors"]]
    assert (result.returncode, len(messages)) == (3, 5)
    for name in ("PG_VERSION", "base/1/1259", "stray", "global/1262", segment.name):
        assert any(message.startswith(str(backup)) and name in message for message in messages)
    assert bbpipe("restore", backup, workdir / "copy", check=False).returncode == 3
    assert not (workdir / "copy").exists()


@pytest.mark.parametrize(
    ("method", "name", "marker", "shift"),
    [
        ("none", "base.tar", b"PG_VERSION\0", 512),
        ("none", "base.tar", b"PG_VERSION\0", 130),
        ("none", "backup_manifest", b'"Size"', 8),
        # A bit of an offset can change nothing, where both places hold the same bytes. This one is of a literal.
        ("lz4", "base.tar.lz4", b"START WAL", 1),
    ],
)
def test_one_flipped_bit_is_exit_3(method, name, marker, shift, primary, workdir):
    bbpipe("backup", primary.dsn, workdir / "backup", f"--compress={method}")
    damage(workdir / "backup" / name, marker, shift)
    assert_found_damaged(workdir)


@pytest.mark.parametrize(("method", "name"), [("zstd", "base.tar.zst"), ("gzip", "base.tar.gz")])
def test_one_flipped_bit_of_coded_data_is_exit_3(method, name, primary, workdir):
    """About one flip in a thousand unpacks to the same bytes, and is no damage. The stock tool tells which."""

    def unpacked(data):
        return subprocess.run([method, "-dc"], input=data, capture_output=True).stdout

    bbpipe("backup", primary.dsn, workdir / "backup", f"--compress={method}")
    archive = workdir / "backup" / name
    good = archive.read_bytes()
    flips = (flip_bit(good, offset) for offset in range(500_000, 500_010))
    archive.write_bytes(next(data for data in flips if unpacked(data) != unpacked(good)))
    assert_found_damaged(workdir)


def assert_found_damaged(workdir):
    for command in (["verify", workdir / "backup"], ["restore", workdir / "backup", workdir / "copy"]):
        result = bbpipe(*command, check=False)
        assert (result.returncode, f"{workdir}/backup: " in result.stderr) == (3, True)
    assert os.listdir(workdir) == ["backup"]


def test_salvage_restores_all_around_the_damage(primary, workdir):
    backup, copy = stock_backup(primary, workdir / "backup", "-Ft"), workdir / "copy"
    bbpipe("restore", backup, workdir / "whole")
    damage(backup / "base.tar", b"base/1/1259\0", 130)
    result = bbpipe("restore", backup, copy, "--salvage", check=False)
    assert (result.returncode, '"base/1/1259" is missing' in result.stderr) == (3, True)
    lost = set(listing(workdir / "whole")) - set(listing(copy))
    assert lost == {"base/1/1259", "global/pg_control", "backup_manifest"}
    assert (copy / "global/pg_control.unfinished").exists()


def test_salvage_of_an_archive_that_is_cut_short(primary, workdir):
    backup = stock_backup(primary, workdir / "backup", "-Ft", "-z")
    os.truncate(backup / "base.tar.gz", (backup / "base.tar.gz").stat().st_size // 2)
    result = bbpipe("restore", backup, workdir / "copy", "--salvage", check=False)
    assert (result.returncode, "pg_control" in result.stderr) == (3, True)
    assert len(listing(workdir / "copy")) > 50


def test_backup_without_a_manifest_restores_but_does_not_verify(primary, new_cluster, workdir):
    backup = stock_backup(primary, workdir / "backup", "-Ft", "--no-manifest")
    assert bbpipe("verify", backup, check=False).returncode == 3
    assert bbpipe("restore", backup, workdir / "copy", check=False).returncode == 1
    assert "has no manifest" in bbpipe("restore", backup, workdir / "copy", "--accept=no-manifest").stderr
    assert new_cluster.adopt(workdir / "copy").digest() == primary.digest()


def test_point_in_time_recovery_from_an_archive(new_cluster, workdir):
    source = new_cluster(settings={"archive_mode": "on", "archive_command": f"cp %p {workdir}/%f"})
    bbpipe("backup", source.dsn, workdir / "backup", "--set=wal.method=none")
    restore = ["restore", workdir / "backup", workdir / "copy", "--no-archive"]
    assert "restore_command" in bbpipe(*restore, check=False).stderr
    source.sql("CREATE TABLE t AS SELECT 1")
    source.sql("SELECT pg_create_restore_point('it''s here')")
    source.sql("INSERT INTO t VALUES (2)")
    last = source.value("SELECT pg_walfile_name(pg_switch_wal())")
    wait_until((workdir / last).exists, "the WAL to be archived")
    settings = {"restore_command": f"cp {workdir}/%f %p", "recovery_target_name": "it's here"}
    bbpipe(*restore, *(f"--set=target.recovery.{name}={value}" for name, value in settings.items()))
    copy = new_cluster.adopt(workdir / "copy")
    wait_until(lambda: copy.value("SELECT pg_is_wal_replay_paused()"), "recovery to reach its target")
    assert copy.sql("TABLE t") == [(1,)]


def test_backup_of_a_standby_is_one_only_if_asked(new_cluster, workdir):
    source = new_cluster()
    bbpipe("backup", source.make_standby().dsn, workdir / "backup")
    source.sql("CREATE TABLE later AS SELECT 1")
    bbpipe("restore", workdir / "backup", workdir / "alone")
    alone = new_cluster.adopt(workdir / "alone")
    assert alone.sql("SELECT pg_is_in_recovery(), to_regclass('later')") == [(False, None)]
    bbpipe("restore", workdir / "backup", workdir / "standby", "--standby")
    new_cluster.adopt(workdir / "standby").wait_for_catchup(source)


def test_stored_backup_is_recompressed(postgres, primary, workdir):
    stock_backup(primary, workdir / "plain")
    aim = [f"--set=source.path={workdir}/plain", f"--set=target.path={workdir}/packed", "--set=target.no_archive=false"]
    bbpipe("run", "-c", CONFIGS / "restore.toml", *aim, "--set=target.type=tar", "--set=target.compression=zstd")
    bbpipe("restore", workdir / "packed", workdir / "copy", wrapper=deny_syscall())
    assert_restores(postgres, workdir / "copy", primary)


@pytest.mark.slow
def test_place_gives_its_latest_backup_or_the_latest_before_a_time(new_cluster, workdir):
    source, place = new_cluster(), workdir / "place"
    aim = [f"--set=source.dsn={source.dsn}", f"--set=target.path={place}/{{time}}"]
    first = bbpipe("run", "-c", CONFIGS / "backup.toml", *aim, "--set=source.label=<first>\x1b", "--json").report
    time.sleep(1.1)
    second = bbpipe("run", "-c", CONFIGS / "backup.toml", *aim, "--json").report
    (place / "notes").mkdir()
    rows = bbpipe("list", place, "--json").report
    assert [(row["location"], row["start_lsn"], row["end_lsn"]) for row in rows] == [
        (report["path"], report["start_lsn"], report["end_lsn"]) for report in (first, second)
    ]
    assert "<first>\\x1b" in bbpipe("list", place, "-v").stdout
    assert f"taking {second['path']}" in bbpipe("verify", place).stderr
    assert f"taking {first['path']}" in bbpipe("restore", place, workdir / "copy", "--at", rows[0]["time"]).stderr
    assert "no finished backup from before" in bbpipe("verify", place, "--at=2001-01-01", check=False).stderr
    assert bbpipe("verify", place, "--at=yesterday", check=False).returncode == 2


@pytest.mark.parametrize(("what", "code"), [("absent", 1), ("empty", 1), ("noise", 3), ("-", 3)])
def test_location_that_is_no_backup(what, code, workdir):
    (workdir / "empty").mkdir()
    (workdir / "noise").write_bytes(os.urandom(5000))
    result = bbpipe("restore", what, "copy", cwd=workdir, check=False)
    assert (result.returncode, "hint" in result.stderr, (workdir / "copy").exists()) == (code, True, False)
