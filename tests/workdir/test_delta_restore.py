"""`restore --delta` gives what a plain restore gives, and fetches and writes only what the directory lacks."""

import json
import os
import random
import shutil
import subprocess

import pytest

from harness.account import make_server_dir
from harness.command import Running, bbpipe
from harness.damage import damage_at_random, put_rubbish
from harness.proof import assert_restores, verifybackup
from harness.trees import contents
from harness.waiting import wait_until
from harness.workloads import Churn, fill_shrinkable, shrink_then_copy

MIB = 1 << 20


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off"})
    cluster.pgbench_init(2)
    return cluster


def delta(location, directory, *options, **keywords):
    return bbpipe("restore", location, directory, "--delta", "--json", *options, **keywords)


def assert_as_restored(directory, plain):
    def theirs(path):
        return {
            name: each for name, each in contents(path).items() if "bbpipe" not in name and name != "backup_manifest"
        }

    assert theirs(directory) == theirs(plain)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("base.tar*"))


def wal_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("pg_wal/0*"))


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--compress=lz4"],
        ["--compress=gzip:1", "--connections=3"],
        ["--connections=2"],
        ["--compress=pages", "--local"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_damage_comes_right_and_what_is_held_is_not_fetched(options, postgres, primary, workdir):
    backup, plain, directory = workdir / "backup", workdir / "plain", workdir / "directory"
    bbpipe("backup", primary.dsn, backup, *options)
    bbpipe("restore", backup, plain)
    subprocess.run(["cp", "-a", plain, directory], check=True)

    def fetched_bytes(report):
        return report["received_bytes"] - sum(path.stat().st_size for path in backup.glob("pg_wal.tar*"))

    untouched = delta(backup, directory).report
    assert untouched["written_bytes"] - wal_bytes(plain) < MIB / 2
    # A few frames hold the small files that are always copied, such as the PG_VERSION of each database.
    assert fetched_bytes(untouched) < 0.2 * stored_bytes(backup)
    put_rubbish(directory / primary.path_of("pgbench_accounts"), 1100, random.Random(0))
    report = delta(backup, directory).report
    assert report["written_bytes"] - untouched["written_bytes"] == 8192
    assert fetched_bytes(untouched) < fetched_bytes(report) < 0.35 * stored_bytes(backup)

    for seed in range(3):
        damage_at_random(directory, random.Random(seed))
        delta(backup, directory, f"--set=io.readers={seed + 1}")
        assert_as_restored(directory, plain)
    assert not list(directory.glob("bbpipe*"))
    assert_restores(postgres, directory, primary)


@pytest.mark.parametrize(
    "options", [["-Fp"], ["-Ft", "-z"], ["-Ft", "--no-manifest"], ["-Ft", "-z", "-Xfetch"]], ids=" ".join
)
@pytest.mark.sampled
def test_foreign_backup_is_read_and_compared(options, primary, new_cluster, workdir):
    backup, plain, directory = workdir / "backup", workdir / "plain", workdir / "directory"
    primary.run("pg_basebackup", "-D", backup, "-cfast", "--no-sync", *options)
    accepted = ["--accept=no-manifest"] if "--no-manifest" in options else []
    for each in (plain, directory):
        bbpipe("restore", backup, each, *accepted)
    with new_cluster.adopt(directory) as copy:
        copy.sql("CREATE DATABASE stray")
        copy.stop()
    damage_at_random(directory, random.Random(1))
    result = delta(backup, directory, *accepted)
    assert "read and compared" in result.stderr
    assert result.report["written_bytes"] - wal_bytes(plain) < 20 * MIB
    assert_as_restored(directory, plain)

    other = new_cluster(fresh=True, start=False).datadir
    before = contents(other)
    result = delta(backup, other, *accepted, check=False)
    assert (result.returncode, "system identifier" in result.stderr, contents(other)) == (1, True, before)


def test_same_crc32c_is_no_evidence(primary, workdir):
    primary.run("pg_basebackup", "-D", workdir / "backup", "-Ft", "-cfast", "--no-sync")
    bbpipe("restore", workdir / "backup", workdir / "directory")
    path = workdir / "directory" / primary.path_of("pgbench_branches")
    right = path.read_bytes()
    # Adding the polynomial to a message leaves its CRC as it was.
    wrong = int.from_bytes(right, "little") ^ (0x105EC76F1 << 8 * 4000)
    path.write_bytes(wrong.to_bytes(len(right), "little"))
    verifybackup(primary.postgres, workdir / "directory")
    delta(workdir / "backup", workdir / "directory")
    assert path.read_bytes() == right


@pytest.mark.slow
@pytest.mark.pg(17)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.on_demand("soak")) for seed in range(1, 3))]
)
def test_any_backup_of_a_chain_over_any_other(seed, postgres, source, workdir):
    source.add_tablespace("space", workdir / "space")
    fill_shrinkable(source, "space")
    churn, place, generator = Churn(source, seed, "space"), workdir / "place", random.Random(seed)
    for number, options in enumerate([["--compress=lz4"], ["--connections=2"], [], ["--local"]]):
        bbpipe("backup", source.dsn, place / str(number), "--incremental-from=latest", *options)
        bbpipe("restore", place / str(number), workdir / f"plain{number}", f"-T{workdir}/space={workdir}/space{number}")
        if number < 3:
            churn.steps(4)
            source.sql("UPDATE pgbench_accounts SET abalance = %s WHERE aid %% 9000 < 2", [number + 1])
        if number == 1:
            shrink_then_copy(source)

    directory = workdir / "directory"
    bbpipe("restore", place / "0", directory, f"-T{workdir}/space={workdir}/own")
    for number in (2, 1, 0, 3):
        delta(place / str(number), directory, "--set=io.readers=3")
        assert_as_restored(directory, workdir / f"plain{number}")
        verifybackup(postgres, directory)
        damage_at_random(directory, generator)
    delta(place, directory)
    # No page is set back to the full backup's, only to be put right again.
    assert delta(place, directory).report["written_bytes"] - wal_bytes(directory) < MIB / 2
    assert_restores(postgres, directory, source, check_indexes=True)


@pytest.mark.slow
def test_users_files_are_kept_aside_or_left_alone(postgres, source, new_cluster, workdir):
    (make_server_dir(source.datadir / "conf.d") / "theirs.conf").write_text("work_mem = '5MB'\n")
    (make_server_dir(source.datadir / "log") / "old.log").write_text("theirs")
    source.configure({"include_dir": "conf.d"})
    bbpipe("backup", source.dsn, workdir / "backup")
    directory = workdir / "directory"
    bbpipe("restore", workdir / "backup", directory, "--standby")
    own = {"postgresql.conf": "port = 1", "postgresql.auto.conf": "port = 2", "conf.d/zz.conf": "work_mem = '9MB'"}
    for name, text in {**own, "notes.txt": "mine"}.items():
        (directory / name).write_text(text)
    shutil.rmtree(directory / "log")
    (make_server_dir(workdir / "logs") / "old.log").write_text("mine")
    (directory / "log").symlink_to(workdir / "logs")

    before = contents(directory)
    delta(workdir / "backup", directory, "--dry-run")
    assert contents(directory) == before
    with Running("restore", workdir / "backup", directory, "--delta", "--set=source.max_rate=1MB/s") as running:
        wait_until(lambda: list(directory.glob("pg_wal/0*")) and list(directory.glob("bbpipe.replaced*")), "its WAL")
        running.kill()
    assert bbpipe("restore", workdir / "backup", directory, check=False).returncode == 2
    said = delta(workdir / "backup", directory).stderr

    kept = {
        str(path.relative_to(aside)): path for aside in directory.glob("bbpipe.replaced.*") for path in aside.rglob("*")
    }
    assert "are kept in" in said and sorted(kept) == sorted([*own, "conf.d", "log", "standby.signal"])
    assert {name: kept[name].read_text() for name in own} == own
    assert [path.read_text() for path in (directory / "notes.txt", workdir / "logs/old.log")] == ["mine", "mine"]
    verifybackup(postgres, directory)
    copy = new_cluster.adopt(directory)
    assert (copy.value("SHOW work_mem"), copy.digest()) == ("5MB", source.digest())
    assert not (directory / "standby.signal").exists()

    result = delta(workdir / "backup", directory, check=False)
    assert (result.returncode, "a server is running" in result.stderr) == (1, True)
    copy.sql("CREATE TABLE unarchived ()")
    copy.stop("immediate")
    assert "no archive has" in delta(workdir / "backup", directory).stderr
    assert list(directory.glob("pg_wal/bbpipe-unarchived-*/0*"))


def test_damage_in_a_fetched_page_is_found(primary, workdir):
    backup, directory = workdir / "backup", workdir / "directory"
    bbpipe("backup", primary.dsn, backup)
    bbpipe("restore", backup, directory)
    path = directory / primary.path_of("pgbench_accounts")
    page = path.read_bytes()[2000 * 8192 :][:8192]
    with (backup / "base.tar").open("r+b") as archive:
        archive.seek(archive.read().index(page) + 5000)
        archive.write(b"rot")
    # The directory has the better copy of that page, and its hash shows it.
    delta(backup, directory)
    put_rubbish(path, 2000, random.Random(0))
    result = delta(backup, directory, check=False)
    assert (result.returncode, "does not match its hash" in result.stderr) == (3, True)
    assert not (directory / "global/pg_control").exists()
    bbpipe("refresh", primary.dsn, directory, "--delta", "--standby")
    assert_restores(primary.postgres, directory, primary)


def test_map_follows_a_copy_and_does_not_outlive_repacking(primary, s3, workdir):
    backup, plain, directory, place = workdir / "backup", workdir / "plain", workdir / "directory", s3.place()
    bbpipe("backup", primary.dsn, backup, "--compress=zstd")
    job = {
        "source.type": "backup",
        "source.path": json.dumps([str(backup)]),
        "target.type": "tar",
        "target.path": place,
    }
    (workdir / "job.toml").write_text("")
    sets = [f"--set={name}={value}" for name, value in job.items()]
    bbpipe("run", "-c", workdir / "job.toml", *sets, "--set=s3.max_object_size=16MiB", env=s3.env)
    for each in (plain, directory):
        bbpipe("restore", backup, each)
    damage_at_random(directory, random.Random(2))
    assert "read and compared" not in delta(place, directory, env=s3.env).stderr
    assert_as_restored(directory, plain)

    subprocess.run("zstd -dc base.tar.zst | zstd -1 -o new && mv new base.tar.zst", shell=True, cwd=backup, check=True)
    damage_at_random(directory, random.Random(3))
    said = delta(backup, directory).stderr
    assert "its map is of no use" in said
    assert "read and compared" in said
    assert_as_restored(directory, plain)


@pytest.mark.slow
def test_refusals(primary, workdir):
    directory = workdir / "directory"
    bbpipe("clone", primary.dsn, directory)
    bbpipe("backup", primary.dsn, directory / "backup")
    bbpipe("backup", primary.dsn, workdir / "backup")
    bbpipe("backup", primary.dsn, workdir / "no WAL", "--set=wal.method=none")
    before = contents(workdir)
    for code, location, target, *options in [
        (1, directory / "backup", directory),
        (1, directory, directory),
        (3, workdir / "no WAL", directory),
        (1, workdir / "backup", workdir / "absent"),
        (2, workdir / "backup/base.tar", directory),
        (2, workdir / "backup", directory, "--salvage"),
        (2, workdir / "backup", directory, f"--wal-dir={workdir / 'wal'}"),
    ]:
        result = delta(location, target, *options, check=False)
        assert (result.returncode, "hint: " in result.stderr) == (code, True), result.stderr
    assert contents(workdir) == before and not os.path.exists(workdir / "absent")


@pytest.mark.slow
def test_nothing_of_the_users_is_lost_where_kinds_clash_or_behind_a_link(postgres, source, workdir):
    shared, directory = make_server_dir(workdir / "shared"), workdir / "directory"
    (shared / "tuning.conf").write_text("work_mem = '9MB'\n")
    (source.datadir / "conf.d").symlink_to(shared)
    source.configure({"include_dir": "conf.d"})
    bbpipe("clone", source.dsn, directory)
    (directory / "conf.d").symlink_to(shared)
    (make_server_dir(source.datadir / "log") / "old.log").write_text("theirs")
    make_server_dir(source.datadir / "empty")
    bbpipe("backup", source.dsn, workdir / "backup")
    for name in ("log", "empty"):
        (directory / name).write_text("mine")

    for _ in range(2):
        result = delta(workdir / "backup", directory, check=False)
        assert (result.returncode, "empty is in the way" in result.stderr) == (1, True)
    subprocess.run(["cp", "-a", directory, workdir / "given up"], check=True)
    bbpipe("discard", workdir / "given up")
    assert [(workdir / "given up" / name).read_text() for name in ("log", "empty")] == ["mine", "mine"]
    assert (workdir / "given up/postgresql.conf").exists()

    (directory / "empty").rename(directory / "moved")
    delta(workdir / "backup", directory)
    assert [path.read_text() for path in directory.glob("bbpipe.replaced.*/log")] == ["mine"]
    assert (shared / "tuning.conf").exists()
    assert_restores(postgres, directory, source)
