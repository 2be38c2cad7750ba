"""Summaries are applied only to an ancestor of the server, and a directory keeps its files only if it is one."""

import os
import shutil
import time
from contextlib import contextmanager

import pytest

from bbpipe.repository.record import find_record
from harness.breaks import break_once_kept, held
from harness.command import Running, bbpipe
from harness.lives import QUIET, fill, forget_wal, pass_segments, snapshot
from harness.proof import assert_restores, combine_with_postgresql
from harness.relay import Relay
from harness.trees import listing

DESPITE_DOUBT = "--accept=may-lack-rows"
LATEST = "--incremental-from=latest"
SOURCES = pytest.mark.parametrize("kind", ["--set=source.type=replication", "--local"])
needs_17 = pytest.mark.pg(17)


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings=QUIET)
    fill(cluster, rows=5000)
    fill(cluster, "u", 5000)
    return cluster


@pytest.fixture
def revive(new_cluster, workdir):
    """Restores a backup, and goes on from it on the same timeline."""

    def revive(backup, name="revived"):
        bbpipe("restore", backup, workdir / name)
        return new_cluster.adopt(workdir / name)

    return revive


def record_of(backup):
    return find_record((backup / "backup_manifest").read_bytes())


def assert_place_restores(postgres, place, source):
    bbpipe("restore", place, copy := place.with_name("copy"))
    assert_restores(postgres, copy, source)


@contextmanager
def backup_under_way(source, *args):
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=100_000) as relay,
        Running("backup", relay.dsn, *args) as running,
    ):
        assert relay.stalled.wait(60)
        yield
        relay.resume()
        assert running.wait().returncode == 0, running.stderr


@SOURCES
@pytest.mark.parametrize("target", ["tar", "directory"])
def test_each_backup_records_who_it_is(kind, target, postgres, source, workdir):
    source.add_tablespace("space", workdir / "space")
    options = ["--compress=gzip"] if target == "tar" else [f"--set=target.tablespaces.{workdir}/space={workdir}/new"]
    label = 'a "quoted"\\ läbel'
    options += [f"--set=target.type={target}", f"--set=source.label={label}", "--json"]
    report = bbpipe("backup", source.dsn, workdir / "1", kind, *options).report
    record, [row] = record_of(workdir / "1"), bbpipe("list", workdir / "1", "--json").report
    assert record.system_id == source.value("SELECT system_identifier FROM pg_control_system()")
    assert (record.major, record.has_page_checksums, record.parent, row["label"]) == (postgres.major, True, None, label)
    assert (row["start_lsn"], row["end_lsn"], row["timeline"]) == (report["start_lsn"], report["end_lsn"], 1)
    assert 0 < record.ended_seconds - record.started_seconds < report["seconds"] + 3
    assert record.parts == {path.name: path.stat().st_size for path in (workdir / "1").glob("*.tar.gz")}
    assert len(record.parts) == {"directory": 0, "tar": 3}[target]


@needs_17
@SOURCES
@pytest.mark.parametrize("keeps_wal", [True, False])
@pytest.mark.slow
def test_backup_from_an_abandoned_history_is_only_compared_with(kind, keeps_wal, postgres, source, revive, workdir):
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "1", kind)
    source.sql("DELETE FROM t WHERE id > 3000")
    bbpipe("backup", source.dsn, place / "2", kind, LATEST)
    revived = revive(place / "1")
    revived.sql("UPDATE u SET id = 0 WHERE id = 1")
    pass_segments(revived, 3)
    if not keeps_wal:
        forget_wal(revived)
    saved = shutil.copy(place / "2/backup_manifest", workdir / "saved")
    refused = bbpipe("backup", revived.dsn, workdir / "no", kind, f"--incremental-from={saved}", check=False)
    assert (refused.returncode, "does not descend" in refused.stderr) == (1, True)
    for path, parent in ((workdir / "named", place / "2"), (place / "3", "latest")):
        result = bbpipe("backup", revived.dsn, path, kind, f"--incremental-from={parent}", "--json")
        assert result.report["compared"]
        assert "comparing all pages: the server does not descend" in result.stderr
    assert_place_restores(postgres, place, revived)


@needs_17
@pytest.mark.parametrize("keeps_wal", [True, False])
@pytest.mark.slow
def test_two_backups_with_the_same_lsns_are_told_apart(keeps_wal, postgres, source, revive, workdir):
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "1")
    source.sql("DELETE FROM t WHERE id > 3000")
    abandoned = bbpipe("backup", source.dsn, place / "2", "--json").report
    revived = revive(place / "1")
    revived.sql("DELETE FROM u WHERE id > 1000")
    assert bbpipe("backup", revived.dsn, place / "3", "--json").report["start_lsn"] == abandoned["start_lsn"]
    if not keeps_wal:
        forget_wal(revived.start())
    assert bbpipe("backup", revived.dsn, workdir / "other", f"--incremental-from={place}/2", "--json").report[
        "compared"
    ]
    assert not bbpipe("backup", revived.dsn, place / "4", f"--incremental-from={place}/3", "--json").report["compared"]
    assert "does not build on" in bbpipe("verify", place / "2", place / "4", check=False).stderr
    assert_place_restores(postgres, place, revived)

    revived.run("pg_basebackup", "-D", place / "stock", "-cfast", "-N", "-i", place / "3/backup_manifest")
    assert "ambiguous" in bbpipe("verify", place / "stock", check=False).stderr
    assert "may lack rows" in bbpipe("verify", place / "3", place / "stock", check=False).stderr
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == [f"{place}/1"]
    shutil.rmtree(place / "3")
    assert "is another backup" in bbpipe("verify", place / "4", check=False).stderr


@needs_17
@SOURCES
@pytest.mark.parametrize("event", ["restart", "crash", "failover"])
@pytest.mark.slow
def test_ordinary_life_costs_no_full_backup(kind, event, postgres, source, workdir):
    standby = source.make_standby() if event == "failover" else None
    source.sql("UPDATE t SET id = 0 WHERE id = 1")
    bbpipe("backup", source.dsn, workdir / "place/1", kind)
    source.sql("UPDATE t SET id = 0 WHERE id = 2000")
    if standby:
        standby.wait_for_catchup(source)
        source.stop()
        (source := standby).promote()
    else:
        source.stop("immediate" if event == "crash" else "fast")
        source.start()
    forget_wal(source)
    result = bbpipe("backup", source.dsn, workdir / "place/2", kind, LATEST, "--json")
    assert (result.report["compared"], "warning" in result.stderr) == (False, False), result.stderr
    assert_place_restores(postgres, workdir / "place", source)


@needs_17
@pytest.mark.parametrize("moment", ["during", "just before"])
@pytest.mark.slow
def test_snapshot_with_all_summaries_up_to_the_parents_start(moment, postgres, source, new_cluster, workdir):
    """Taken just after another backup, the snapshot's recovery even ends where the parent's checkpoint is."""
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "1")
    if moment == "just before":
        snapshot(source, workdir / "snapshot")
    with backup_under_way(source, place / "2"):
        if moment == "during":
            snapshot(source, workdir / "snapshot")
        source.sql("DELETE FROM t WHERE id > 4900")
    reverted = new_cluster.adopt(workdir / "snapshot")
    pass_segments(reverted, 2)
    forget_wal(reverted)
    assert bbpipe("backup", reverted.dsn, place / "3", LATEST, "--json").report["compared"]
    assert_place_restores(postgres, place, reverted)


@pytest.mark.slow
@needs_17
def test_parent_without_a_record(postgres, source, revive, workdir):
    """Its own WAL is evidence for as long as the server has that too."""
    place = workdir / "place"
    bbpipe("backup", source.dsn, workdir / "base")
    source.sql("DELETE FROM t WHERE id > 3000")
    source.run("pg_basebackup", "-D", place / "stock", "-Ft", "-cfast", "-N")
    source.sql("SELECT pg_create_physical_replication_slot('holds', true)")
    named = f"--incremental-from={place}/stock"
    assert not bbpipe("backup", source.dsn, workdir / "proved", named, "--json").report["compared"]

    twin = revive(workdir / "base")
    twin.sql("SELECT pg_create_physical_replication_slot('holds', true)")
    twin.run("pg_basebackup", "-t", "blackhole", "-Xnone", "-cfast")
    assert "other WAL" in bbpipe("backup", twin.dsn, workdir / "compared", named).stderr

    source.sql("SELECT pg_drop_replication_slot('holds')")
    forget_wal(source)
    assert "nothing shows" in bbpipe("backup", source.dsn, workdir / "unproved", named).stderr
    bbpipe("verify", place / "stock", workdir / "unproved")
    saved = shutil.copy(place / "stock/backup_manifest", workdir / "saved")
    bbpipe("backup", source.dsn, place / "doubtful", f"--incremental-from={saved}", DESPITE_DOUBT)
    assert "may lack rows" in bbpipe("verify", place, check=False).stderr
    result = bbpipe("backup", source.dsn, place / "next", LATEST, "--json")
    assert (result.report["parent"], "a backup that may lack rows" in result.stderr) == (None, True)


@needs_17
def test_latest_applies_summaries_neither_to_an_unchecked_backup_nor_unchecked(source, workdir):
    bbpipe("backup", source.dsn, workdir / "1")
    source.run("pg_basebackup", "-D", workdir / "2", "-Ft", "-cfast", "-N", "-i", workdir / "1/backup_manifest")
    assert "a backup that may lack rows" in bbpipe("backup", source.dsn, workdir / "3", LATEST).stderr
    source.set_hba("host replication all 127.0.0.1/32 trust")
    assert "no SQL access" in bbpipe("backup", source.dsn, workdir / "4", LATEST).stderr
    assert [row["incremental"] for row in bbpipe("list", workdir, "--json").report] == [False, True, False, True]


@pytest.mark.slow
@needs_17
def test_copies_of_a_parent_stand_in_for_it(postgres, source, workdir):
    for name in "123":
        source.sql(f"UPDATE t SET id = 0 WHERE id = {name}000")
        bbpipe("backup", source.dsn, workdir / name, LATEST)
    as_tar = ["--set=target.type=tar", "--set=target.compression=gzip"]
    bbpipe("restore", workdir / "1", workdir / "elsewhere/packed", *as_tar)
    bbpipe("restore", workdir / "2", workdir / "elsewhere/restored")
    assert "warning" not in bbpipe("verify", workdir / "elsewhere/packed", workdir / "2").stderr
    assert "warning" not in bbpipe("verify", workdir / "elsewhere/restored", workdir / "3").stderr
    combined = combine_with_postgresql(postgres, workdir, "1", "2")
    assert "nothing shows" in bbpipe("restore", combined, workdir / "3", workdir / "copy", DESPITE_DOUBT).stderr
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
@needs_17
def test_page_checksums_that_were_turned_on_end_a_chain(postgres, new_cluster, workdir):
    source, place = new_cluster(checksums=False), workdir / "place"
    fill(source, rows=5000)
    bbpipe("backup", source.dsn, place / "1")
    source.stop()
    source.run("pg_checksums", "--enable", "-N", "-D", source.datadir)
    source.start()
    assert (
        "turned on" in bbpipe("backup", source.dsn, place / "no", f"--incremental-from={place}/1", check=False).stderr
    )
    source.run("pg_basebackup", "-D", workdir / "stock", "-cfast", "-N", "-i", place / "1/backup_manifest")
    for command in (["verify", place / "1", workdir / "stock"], ["restore", place / "1", workdir / "stock", "no"]):
        result = bbpipe(*command, DESPITE_DOUBT, cwd=workdir, check=False)
        assert (result.returncode, "page checksums" in result.stderr) == (3, True)
    assert "taking a full backup: page checksums" in bbpipe("backup", source.dsn, place / "2", LATEST).stderr
    assert_place_restores(postgres, place, source)


@needs_17
@pytest.mark.parametrize("keeps_wal", [True, False])
@pytest.mark.parametrize("origin", ["backup", "cold copy"])
@pytest.mark.slow
def test_rule_9_standby_that_went_past_the_restored_primary_is_refused(origin, keeps_wal, source, new_cluster, workdir):
    """After a cold copy, the primary's summaries have no checkpoint that the standby lacks."""
    standby = source.make_standby()
    if origin == "backup":
        bbpipe("clone", source.dsn, workdir / "older")
    else:
        source.stop()
        snapshot(source, workdir / "older")
        source.start()
    source.sql("DELETE FROM t WHERE id > 3000")
    standby.wait_for_catchup(source)
    standby.stop()
    revived = new_cluster.adopt(workdir / "older")
    revived.sql("UPDATE u SET id = -id")
    if not keeps_wal:
        forget_wal(revived)
    before = listing(standby.datadir)
    result = bbpipe("refresh", revived.dsn, standby.datadir, check=False)
    assert (result.returncode, "diverged" in result.stderr, listing(standby.datadir)) == (1, True, before)


@pytest.mark.slow
@needs_17
def test_standby_with_no_evidence_needs_a_delta(postgres, source, revive, workdir):
    """Its restartpoint is where the restored primary has had a backup start too."""
    bbpipe("backup", source.dsn, workdir / "older")
    source.sql("DELETE FROM t WHERE id > 3000")
    standby = source.make_standby()
    standby.stop()
    revived = revive(workdir / "older")
    bbpipe("backup", revived.dsn, workdir / "newer")
    forget_wal(revived)
    before = listing(standby.datadir)
    result = bbpipe("refresh", revived.dsn, standby.datadir, check=False)
    assert result.returncode == 1
    assert "nothing shows" in result.stderr
    assert listing(standby.datadir) == before
    bbpipe("refresh", revived.dsn, standby.datadir, "--delta")
    (standby.datadir / "standby.signal").unlink()
    assert_restores(postgres, standby.datadir, revived)


@pytest.mark.slow
@needs_17
def test_fresh_restore_of_an_abandoned_backup_is_not_taken_for_a_young_copy(postgres, source, revive, workdir):
    """Its files are younger than the server's postmaster, but its rows are not."""
    bbpipe("backup", source.dsn, workdir / "older")
    source.sql("DELETE FROM t WHERE id > 3000")
    source.run("pg_basebackup", "-D", workdir / "abandoned", "-Ft", "-cfast", "-N")
    time.sleep(1)  # A backup's start is known in whole seconds.
    revived = revive(workdir / "older")
    bbpipe("backup", revived.dsn, workdir / "newer")
    forget_wal(revived)
    bbpipe("restore", workdir / "abandoned", workdir / "copy")
    before = listing(workdir / "copy")
    result = bbpipe("refresh", revived.dsn, workdir / "copy", check=False)
    assert result.returncode == 1
    assert "nothing shows" in result.stderr
    assert listing(workdir / "copy") == before
    bbpipe("refresh", revived.dsn, workdir / "copy", "--delta")
    (workdir / "copy/standby.signal").unlink()
    assert_restores(postgres, workdir / "copy", revived)


@needs_17
@pytest.mark.parametrize("summarizes", ["on", "off"])
def test_standby_of_a_restarted_primary_keeps_its_files(summarizes, postgres, source):
    standby = source.make_standby(settings={"summarize_wal": summarizes})
    source.sql("UPDATE t SET id = -id")
    standby.restartpoint(source)
    standby.stop()
    forget_wal(source.start())
    assert bbpipe("refresh", source.dsn, standby.datadir, "--json").report["kept_files"] > 400
    assert_restores(postgres, standby.datadir, source)


@pytest.mark.slow
@needs_17
@pytest.mark.parametrize("is_restored", [True, False])
def test_rule_9_broken_clone_trusts_its_files_only_for_a_descendant(is_restored, postgres, source, revive, workdir):
    bbpipe("backup", source.dsn, workdir / "older")
    source.sql("DELETE FROM t WHERE id > 3000")
    break_once_kept("clone", source, workdir / "copy", source.path_of("t"))
    if is_restored:
        source = revive(workdir / "older")
        with held("clone", source, workdir / "same start") as run:
            run.interrupt()
    forget_wal(source.start())
    result = bbpipe("clone", source.dsn, workdir / "copy", "--json")
    assert (result.report["kept_files"] > 0, "by comparing" in result.stderr) == (True, is_restored)
    assert "bbpipe.journal" not in os.listdir(workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)
