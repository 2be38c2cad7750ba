"""`refresh --delta` makes any stopped directory of a cluster a standby of its source."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bbpipe.pgformats.lsn import format_lsn, parse_lsn
from harness.account import as_server_account, give_to_server, make_server_dir
from harness.command import Running, bbpipe
from harness.damage import PAGE_BYTES, add_stray_table, put_rubbish
from harness.proof import assert_restores, assert_sound, verifybackup
from harness.trees import contents
from harness.waiting import wait_until

MIB = 1 << 20
SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE NOT temporary"
WAYS = {"sql": ["--connections=3"], "local": ["--local"]}


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off", "wal_keep_size": "256MB"})
    cluster.pgbench_init(2)
    return cluster


def stopped_standby(source, path=None):
    standby = source.make_standby(path)
    standby.restartpoint(source)
    standby.stop()
    return standby


def delta(source, directory, *options, check=True):
    return bbpipe("refresh", source.dsn, directory, "--delta", "--json", *options, check=check)


def assert_refused(source, directory, words, *options):
    before = contents(directory)
    result = delta(source, directory, *options, check=False)
    assert (result.returncode, words in result.stderr, "hint: " in result.stderr) == (1, True, True), result.stderr
    assert contents(directory) == before


def fail_over(source):
    """Gives the new primary. The old one has committed more, and has then crashed."""
    successor = source.make_standby()
    successor.wait_for_catchup(source)
    successor.promote()
    source.sql("CREATE TABLE lost AS SELECT generate_series(1, 5000) AS id")
    source.sql("UPDATE pgbench_accounts SET abalance = -1 WHERE aid % 4000 = 0")
    source.sql("CHECKPOINT")
    source.sql("DELETE FROM pgbench_tellers")
    source.stop("immediate")
    successor.sql("UPDATE pgbench_accounts SET abalance = 7 WHERE aid % 3000 = 1")
    successor.sql("CREATE TABLE won AS SELECT generate_series(1, 900) AS id")
    return successor


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_former_primary_becomes_a_streaming_standby_and_its_wal_is_kept(way, postgres, new_cluster):
    # This is where pg_rewind cannot help: no page checksums, no hints in the WAL, and no summaries.
    old = new_cluster(settings={"summarize_wal": "off"} if postgres.major >= 17 else {}, checksums=False)
    old.pgbench_init(2)
    old.sql("ALTER SYSTEM SET work_mem = '7MB'")
    new = fail_over(old)
    new.sql("ALTER SYSTEM SET work_mem = '9MB'")
    fork = format_lsn(parse_lsn((new.datadir / "pg_wal/00000002.history").read_text().split()[1]))

    before = contents(old.datadir)
    assert f"diverged from the source at {fork} on timeline 1" in delta(new, old.datadir, "--dry-run").stderr
    assert contents(old.datadir) == before
    result = delta(new, old.datadir, "--slot=old", *WAYS[way])
    assert f"diverged from the source at {fork} on timeline 1" in result.stderr
    assert result.report["kept_files"] > 500
    [aside] = (old.datadir / "pg_wal").glob("bbpipe-diverged-*")
    dump = old.run("pg_waldump", "--path", aside, "--start", fork, "--timeline=1", check=False).stdout
    assert dump.count("COMMIT") >= 3
    verifybackup(postgres, old.datadir)

    old.start()
    new.sql("INSERT INTO won VALUES (0)")
    old.wait_for_catchup(new)
    assert (old.digest(), old.value("SHOW work_mem")) == (new.digest(), "7MB")
    assert new.sql("SELECT slot_name, active FROM pg_replication_slots") == [("old", True)]
    old.stop("immediate")
    # The replication slot is there already, and this time nothing has diverged.
    assert "diverged" not in delta(new, old.datadir, "--slot=old").stderr
    assert (old.datadir / "postgresql.auto.conf").read_text().count("primary_slot_name") == 1
    assert_restores(postgres, old.datadir, new, check_indexes=postgres.major >= 14)


@pytest.mark.pg(14)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_damage_comes_right_and_only_pages_that_differ_move(way, postgres, source):
    source.sql("CREATE UNLOGGED TABLE scratch AS SELECT 1 AS id")
    source.sql("CREATE TABLE emptied AS SELECT generate_series(1, 9000) AS id")
    source.sql("CREATE DATABASE doomed")
    standby = stopped_standby(source)
    accounts, index, tellers = (
        standby.datadir / source.path_of(name)
        for name in ("pgbench_accounts", "pgbench_accounts_pkey", "pgbench_tellers")
    )
    put_rubbish(accounts, 1500, random.Random(0))
    os.truncate(index, index.stat().st_size - 3 * PAGE_BYTES - 100)
    tellers.unlink()
    stray = add_stray_table(index)
    (standby.datadir / "pg_xact/0000").write_bytes(bytes(PAGE_BYTES))
    source.sql("DROP DATABASE doomed")
    source.sql("DELETE FROM emptied")
    source.sql("VACUUM emptied")

    report = delta(source, standby.datadir, "--set=wal.method=none", *WAYS[way]).report
    assert report["written_bytes"] < 2 * MIB < 30 * MIB < report["bytes"]
    assert report["received_bytes"] < 2 * MIB or way == "local"
    assert not stray.exists()
    assert set(os.listdir(standby.datadir / "base")) == set(os.listdir(source.datadir / "base")) - {"pgsql_tmp"}
    assert_sound(postgres, standby.datadir, source, "--no-parse-wal")


@pytest.mark.slow
def test_source_that_changes_meanwhile_and_one_that_is_a_standby(postgres, source):
    stale, middle = stopped_standby(source), source.make_standby()
    with source.pgbench_load():
        delta(source, stale.datadir, "--set=source.max_rate=2MB/s")
        verifybackup(postgres, stale.datadir)
        middle.restartpoint(source)
        delta(middle, stale.datadir)
    assert_restores(postgres, stale.datadir, source, check_indexes=postgres.major >= 14)


@pytest.mark.slow
def test_it_keeps_what_is_the_directorys_own_and_loses_recovery_targets(postgres, source, new_cluster, workdir):
    bbpipe("backup", source.dsn, workdir / "backup")
    old = workdir / "old"
    targets = ["restore_command=false", "recovery_target=immediate", "recovery_target_action=promote"]
    bbpipe("restore", workdir / "backup", old, *(f"--set=target.recovery.{each}" for each in targets))
    with (old / "postgresql.conf").open("a") as conf:
        conf.write("Recovery_Target_Timeline = 'current'\n")
    (make_server_dir(workdir / "logs") / "today.log").write_text("mine")
    (old / "log").symlink_to(workdir / "logs")
    (old / "base/notes.txt").write_text("mine")
    (make_server_dir(source.datadir / "extension_data") / "theirs").write_text("theirs")
    source.sql("UPDATE pgbench_branches SET bbalance = 5")

    said = delta(source, old).stderr
    assert all(words in said for words in ("loses its recovery_target", "not copied: ", "extension_data"))
    assert not (old / "recovery.signal").exists() and not (old / "extension_data").exists()
    assert [(old / name).read_text() for name in ("log/today.log", "base/notes.txt")] == ["mine", "mine"]
    verifybackup(postgres, old)
    delta(source, old, "--standby")
    copy = new_cluster.adopt(old)
    copy.wait_for_catchup(source)
    assert (copy.value("SELECT pg_is_in_recovery()"), copy.digest()) == (True, source.digest())
    assert copy.value("SHOW recovery_target_timeline") == "latest"


@pytest.mark.slow
def test_directory_that_is_ahead_is_taken_only_by_force(postgres, source):
    promoted = source.make_standby()
    promoted.promote()
    promoted.sql("CREATE TABLE precious AS SELECT 1 AS id")
    promoted.stop()
    assert_refused(source, promoted.datadir, "is on timeline 2")
    assert "diverged" in delta(source, promoted.datadir, "--force").stderr
    assert not (promoted.datadir / "pg_wal/00000002.history").exists()
    assert_restores(postgres, promoted.datadir, source)

    behind = stopped_standby(source)
    (behind.datadir / "postgresql.auto.conf").write_text("")
    source.sql("CREATE TABLE precious AS SELECT 1 AS id")
    source.stop()
    assert_refused(behind.start(), source.datadir, "is ahead of the source", "--accept=stale-source")


@pytest.mark.slow
def test_copy_that_went_its_own_way_on_the_same_timeline_has_diverged(postgres, source, new_cluster, workdir):
    end = parse_lsn(bbpipe("clone", source.dsn, workdir, "--json").report["end_lsn"])
    with new_cluster.adopt(workdir) as copy:
        copy.sql("CREATE TABLE lost AS SELECT 1 AS id")
        copy.stop()
    source.sql("UPDATE pgbench_accounts SET abalance = 1")
    said = delta(source, workdir, "--standby").stderr
    assert end <= parse_lsn(re.search(r"diverged from the source at (\S+)", said)[1]) <= end + 16 * MIB
    assert_restores(postgres, workdir, source)


def test_clean_switchover_has_not_diverged(postgres, source):
    successor = source.make_standby()
    successor.wait_for_catchup(source)
    source.stop()
    successor.promote()
    said = delta(successor, source.datadir).stderr
    assert ("diverged" in said, "name no server to follow" in said) == (False, True)
    assert (source.datadir / "standby.signal").exists() and not list(source.datadir.glob("pg_wal/bbpipe*"))


@pytest.mark.slow
def test_refusals_leave_the_directory_untouched(postgres, source, new_cluster, workdir):
    assert_refused(source, workdir, "not a data directory")
    other = new_cluster(fresh=True, start=False)
    assert_refused(source, other.datadir, "system identifier")
    assert "--delta" in bbpipe("refresh", source.dsn, other.datadir, check=False).stderr

    standby = source.make_standby()
    pid_file = standby.datadir / "postmaster.pid"
    lines = pid_file.read_text().splitlines()
    for _ in range(2):
        result = delta(source, standby.datadir, check=False)
        assert (result.returncode, "a server is running" in result.stderr) == (1, True)
        pid_file.unlink(missing_ok=True)
    standby.stop("immediate")
    pid_file.write_text("\n".join([str(os.getpid()), *lines[1:]]))
    assert_refused(source, standby.datadir, "is alive")
    attached = (source.datadir / "postmaster.pid").read_text().splitlines()[6]
    pid_file.write_text("\n".join([*lines[:6], attached]))
    assert_refused(source, standby.datadir, "shared memory is in use")
    pid_file.write_text("\n".join(lines))
    assert_refused(source, standby.datadir, "another container")
    # No server leaves it untouched for hours.
    os.utime(pid_file, (0, 0))

    (standby.datadir / "PG_VERSION").write_text("12\n")
    assert_refused(source, standby.datadir, "PostgreSQL 12")
    (standby.datadir / "PG_VERSION").write_text(f"{postgres.major}\n")
    (standby.datadir / "pg_xact").rename(workdir / "moved")
    (standby.datadir / "pg_xact").symlink_to(workdir / "moved")
    assert_refused(source, standby.datadir, "is a link")
    (standby.datadir / "pg_xact").unlink()

    # Its WAL still shows which cluster it is of.
    (standby.datadir / "global/pg_control").write_bytes(b"")
    delta(source, standby.datadir)
    assert not pid_file.exists()
    assert_restores(postgres, standby.datadir, source)


@pytest.mark.slow
def test_nothing_is_written_through_links_to_another_clusters_files(postgres, source, workdir):
    oid = source.add_tablespace("space", workdir / "space")
    source.sql("CREATE TABLE spaced TABLESPACE space AS SELECT generate_series(1, 999) AS id")
    standby = stopped_standby(source, workdir / "standby")
    twin = workdir / "twin"
    subprocess.run(["cp", "-al", standby.datadir, twin], check=True)
    link = twin / f"pg_tblspc/{oid}"
    for destination, words in ((workdir / "space", "belongs to the server"), (workdir / "own", "is not there")):
        link.unlink()
        link.symlink_to(destination)
        result = delta(source, twin, check=False)
        assert (result.returncode, words in result.stderr) == (1, True)

    make_server_dir(workdir / "own")
    source.sql("UPDATE pgbench_accounts SET abalance = 3 WHERE aid < 999")
    before = contents(standby.datadir)
    delta(source, twin, "--slot=twin")
    assert contents(standby.datadir) == before
    assert_restores(postgres, twin, source)


@pytest.mark.slow
def test_tablespaces_come_and_go(postgres, source, workdir):
    for name in ("stays", "goes"):
        source.add_tablespace(name, workdir / name)
        source.sql(f"CREATE TABLE in_{name} TABLESPACE {name} AS SELECT generate_series(1, 999) AS id")
    standby = stopped_standby(source, workdir / "standby")
    freed = max(workdir.glob("standby-tablespace*"))
    (make_server_dir(freed / "PG_9_201608131") / "other").write_text("another cluster's")
    source.sql("DROP TABLE in_goes")
    source.sql("DROP TABLESPACE goes")
    source.add_tablespace("comes", workdir / "comes")
    source.sql("ALTER TABLE pgbench_tellers SET TABLESPACE comes")
    source.sql("UPDATE in_stays SET id = 0 WHERE id = 5")

    assert_refused(source, standby.datadir, "not empty")
    delta(source, standby.datadir, "-T", f"{workdir / 'comes'}={freed}")
    assert (freed / "PG_9_201608131/other").exists()
    assert sorted(os.listdir(standby.datadir / "pg_tblspc")) == sorted(os.listdir(source.datadir / "pg_tblspc"))
    assert_restores(postgres, standby.datadir, source)


@pytest.mark.slow
def test_killed_run_cannot_be_started_and_only_a_delta_finishes_it(postgres, source, new_cluster):
    new = fail_over(source)
    new.sql("UPDATE pgbench_accounts SET abalance = 9")
    directory = source.datadir
    with Running("refresh", new.dsn, directory, "--delta", "--slot=s", "--set=source.max_rate=1MB/s") as running:
        wait_until(lambda: list(directory.glob("pg_wal/0*")) and list(directory.glob("pg_wal/bbpipe-*/0*")), "its WAL")
        running.kill()
    with pytest.raises(RuntimeError, match="did not start"):
        new_cluster.adopt(directory)
    for command in ("refresh", "clone"):
        result = bbpipe(command, new.dsn, directory, "--slot=s", check=False)
        assert (result.returncode, "continue with --delta" in result.stderr) == (2, True)
    delta(new, directory, "--slot=s")
    [aside] = directory.glob("pg_wal/bbpipe-*")
    assert {name[:8] for name in os.listdir(aside)} == {"00000001"}
    assert new.sql(SLOTS) == [("s",)]
    assert_restores(postgres, directory, new)


@pytest.mark.slow
@pytest.mark.root
def test_ordinary_user_and_role_with_only_the_documented_grants(postgres, source):
    source.sql("CREATE ROLE copier LOGIN REPLICATION")
    standby, dsn = stopped_standby(source), f"{source.dsn} user=copier dbname=postgres"
    before = contents(standby.datadir)
    [grant] = re.findall("GRANT .*;", bbpipe("refresh", dsn, standby.datadir, "--delta", check=False).stderr)
    assert contents(standby.datadir) == before
    source.sql(grant)
    give_to_server(standby.datadir)
    # Root has put this one there, so the server's user can only replace it.
    os.chown(standby.datadir / source.path_of("pgbench_tellers"), 0, 0)
    bbpipe("refresh", dsn, standby.datadir, "--delta", wrapper=as_server_account(), cwd="/")
    assert_restores(postgres, standby.datadir, source)


@pytest.mark.parametrize(
    "options",
    [
        ["--force"],
        ["--local"],
        ["--delta", "--set=io.sync=off"],
        ["--delta", "--set=target.read_back=true"],
        ["--delta", "--set=target.recovery.recovery_target=immediate"],
    ],
)
def test_contradictions_are_refused(options, workdir):
    result = bbpipe("refresh", "host=/nonexistent", workdir, *options, check=False)
    assert (result.returncode, "hint: " in result.stderr) == (2, True)


@pytest.mark.parametrize("since", ["followed the new timeline", "lost a segment's header"])
def test_lost_commits_are_kept_whatever_the_former_primary_went_through(since, source, new_cluster):
    new = source.make_standby()
    new.wait_for_catchup(source)
    new.promote()
    source.sql("CREATE TABLE lost ()")
    last = source.datadir / "pg_wal" / source.value("SELECT pg_walfile_name(pg_current_wal_lsn())")
    source.stop("immediate")
    if since == "lost a segment's header":
        with last.open("r+b") as segment:
            segment.write(bytes(512))
    else:
        new.sql("SELECT pg_switch_wal()")
        give_to_server(Path(shutil.copy(os.devnull, source.datadir / "standby.signal")))
        with new_cluster.adopt(source.datadir, settings={"restore_command": f"cp {new.datadir}/pg_wal/%f %p"}) as old:
            wait_until(lambda: list(source.datadir.glob("pg_wal/00000002000*")), "it to follow")
            old.stop()
    held = last.read_bytes()
    assert "diverged" in delta(new, source.datadir).stderr
    [kept] = source.datadir.glob(f"pg_wal/bbpipe-diverged-*/{last.name}")
    assert kept.read_bytes() == held


def test_divergence_shows_where_the_source_has_only_padding(source, new_cluster, workdir):
    bbpipe("clone", source.dsn, workdir)
    with new_cluster.adopt(workdir) as copy:
        copy.sql("CREATE TABLE lost AS SELECT generate_series(1, 30000) AS id")
        copy.stop()
    for _ in range(2):
        source.sql("SELECT pg_logical_emit_message(true, 'switch', ''), pg_switch_wal()")
    assert "has diverged" in delta(source, workdir).stderr


@pytest.mark.slow
def test_rerun_goes_by_the_links_as_they_are_now_and_spares_foreign_wal(postgres, source, new_cluster, workdir):
    directory, link = workdir / "data", workdir / "data/pg_wal"
    bbpipe("clone", source.dsn, directory, "--standby", f"--wal-dir={workdir / 'wal'}")
    source.sql("UPDATE pgbench_accounts SET abalance = 9")
    with Running("refresh", source.dsn, directory, "--delta", "--set=source.max_rate=1MB/s") as running:
        wait_until(lambda: not (directory / "backup_label").exists(), "it")
        running.kill()
    (workdir / "wal").rename(workdir / "moved")
    assert_refused(source, directory, "is not there")
    link.unlink()
    link.symlink_to(new_cluster(fresh=True, start=False).datadir / "pg_wal")
    assert_refused(source, directory, "WAL of another cluster")
    link.unlink()
    link.symlink_to(workdir / "moved")
    delta(source, directory)
    assert not (workdir / "wal").exists()
    assert_restores(postgres, directory, source)


def test_users_files_among_postgresqls_stay_and_hazards_are_met(postgres, source, workdir):
    directory = stopped_standby(source).datadir
    names = ["pg_wal/20241201-wal.tar.gz", "global/pg_control.bak", "pg_xact/0000.orig", "backup_manifest.orig"]
    for name in [*names, "pg_logical/notes.txt", "trigger"]:
        give_to_server(Path(shutil.copy(os.devnull, directory / name)))
    shared = (directory / "postgresql.auto.conf").rename(workdir / "shared.conf")
    (directory / "postgresql.auto.conf").symlink_to(shared)
    before = shared.read_bytes()
    with (directory / "postgresql.conf").open("a") as conf:
        conf.write("promote_trigger_file = 'trigger'\nmax_locks_per_transaction = 20\n")
    said = delta(source, directory, "--slot=s").stderr
    assert all((directory / name).exists() for name in [*names, "pg_logical/notes.txt"])
    assert shared.read_bytes() == before
    assert f"would not start: max_locks_per_transaction = {128 if postgres.major >= 19 else 64}\n" in said
    assert "promote_trigger_file = ''" in (directory / "postgresql.auto.conf").read_text()
    verifybackup(postgres, directory)
