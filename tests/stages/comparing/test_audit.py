"""--compare says so if the WAL summaries have missed a page, and is silent about harmless differences."""

import struct

import pytest

from bbpipe.pgformats.checksums import digest_of
from harness.command import bbpipe
from harness.lives import QUIET, fill
from harness.proof import assert_restores
from harness.waiting import wait_until
from harness.workloads import Churn

pytestmark = pytest.mark.pg(17)
WAYS = {"replication": [], "sql": ["--connections=2"], "local": ["--local"]}
LATEST = "--incremental-from=latest"


def missed(result):
    return [each["facts"] for each in result.report["findings"] if each["code"] == "missed-pages"]


def change_unseen(source, statement):
    """Make a change, and replace its WAL summaries by ones that list nothing."""
    folder = source.datadir / "pg_wal/summaries"

    def summarize():
        source.sql("CHECKPOINT")
        state = "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()"
        wait_until(lambda: source.value(state), "the summarizer")

    summarize()
    before = set(folder.iterdir())
    source.sql(statement)
    summarize()
    empty = struct.pack("<I", 0x652B137B) + bytes(24)
    for path in set(folder.iterdir()) - before:
        path.write_bytes(empty + digest_of("crc32c", empty))


@pytest.mark.sampled
@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_change_that_an_earlier_backup_missed_is_reported_and_mended(way, checksums, postgres, new_cluster, workdir):
    source, place = new_cluster(settings=QUIET, checksums=checksums), workdir / "place"
    fill(source)
    bbpipe("backup", source.dsn, place / "1")
    bbpipe("backup", source.dsn, place / "2", LATEST)
    change_unseen(source, "DELETE FROM t WHERE id IN (1, 20000)")
    assert not bbpipe("backup", source.dsn, place / "3", LATEST, "--json").report["compared"]
    bbpipe("restore", place / "3", workdir / "wrong")
    assert new_cluster.adopt(workdir / "wrong").value("SELECT count(*) FROM t") == 50_000

    result = bbpipe("backup", source.dsn, place / "4", "--compare", "--json", *way)
    [facts] = missed(result)
    assert facts["pages"] >= 2
    assert "the WAL summaries do not list them" in result.stderr
    assert [bool(row["doubt"]) for row in bbpipe("list", place, "--json").report] == [False, False, True, False]
    assert "may lack rows" in bbpipe("restore", place / "3", workdir / "refused", check=False).stderr
    bbpipe("restore", place, workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)
    assert not missed(bbpipe("backup", source.dsn, place / "5", "--compare", "--json", *way))


def test_page_that_was_changed_without_wal_is_reported(postgres, new_cluster, workdir):
    source = new_cluster(settings=QUIET)
    fill(source)
    path = source.datadir / source.path_of("t")
    bbpipe("backup", source.dsn, workdir / "1")
    source.stop()
    path.write_bytes(path.read_bytes().replace(b"x" * 200, b"y" * 200, 1))
    for action in ("--disable", "--enable"):
        source.run("pg_checksums", action, "-N", "-D", source.datadir)
    source.start()
    result = bbpipe("backup", source.dsn, workdir / "2", "--compare", "--json")
    assert missed(result) == [{"pages": 1, "missed_lsn": None}]
    assert f'{source.path_of("t")}" block 0' in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("checksums", [True, False])
def test_ordinary_life_raises_no_alarm(checksums, new_cluster, workdir):
    source = new_cluster(checksums=checksums)
    source.pgbench_init(1)
    source.sql("CREATE TABLE hinted AS SELECT id, point(id, id) p, ARRAY[id] a FROM generate_series(1, 30000) id")
    for index in ("spgist (p)", "gist (p)", "gin (a)", "brin (id)", "hash (id)", "btree (id)"):
        source.sql(f"CREATE INDEX ON hinted USING {index}")
    source.sql("CREATE SEQUENCE numbers")
    churn, standby = Churn(source, seed=3), source.make_standby()
    bbpipe("backup", source.dsn, workdir / "0")
    for number, way in enumerate([*WAYS.values()] * 2):
        if number == 2:
            source.stop("immediate")
            source.start()
        if number == 4:
            standby.wait_for_catchup(source)
            standby.promote()
            churn.cluster = source = standby
        source.sql("INSERT INTO hinted SELECT nextval('numbers'), point(1, n), '{1}' FROM generate_series(1, 900) n")
        source.sql(f"DELETE FROM hinted WHERE id % 900 = {number}")
        with churn.running(), source.pgbench_load():
            assert bbpipe("backup", source.dsn, workdir / f"{number}a", LATEST, "--json", *way).report["parent"]
            source.sql("SELECT count(*) FROM hinted")
            source.sql("VACUUM hinted")
        # The audit takes a database that is made anew under its old OID during this backup for a damaged one.
        with churn.running(databases=False), source.pgbench_load():
            result = bbpipe("backup", source.dsn, workdir / f"{number}b", "--compare", "--json", *way)
        assert "no audit" not in result.stderr
        assert not missed(result), result.stderr


def chain_with_a_miss(new_cluster, place):
    source = new_cluster(settings=QUIET)
    fill(source, rows=9000)
    bbpipe("backup", source.dsn, place / "1")
    change_unseen(source, "DELETE FROM t WHERE id = 1")
    bbpipe("backup", source.dsn, place / "2", LATEST)
    return source


def test_miss_from_before_a_merge_marks_the_merged_backup(new_cluster, place):
    source = chain_with_a_miss(new_cluster, place)
    bbpipe("merge", place)
    bbpipe("backup", source.dsn, place / "3", "--compare")
    doubts = {row["name"]: bool(row["doubt"]) for row in bbpipe("list", place, "--json").report}
    assert doubts == {"1": False, "2": True, "2-merged": True, "3": False}


@pytest.mark.slow
def test_mark_lasts_for_as_long_as_the_backup_that_lacks_rows(new_cluster, place, workdir):
    source = chain_with_a_miss(new_cluster, place)
    bbpipe("pin", place / "2")
    bbpipe("backup", source.dsn, place / "3", "--compare")
    bbpipe("merge", place)
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == []
    assert "its audit is all" in bbpipe("remove", place / "3", check=False).stderr
    assert "may lack rows" in bbpipe("restore", place / "2", workdir / "copy", check=False).stderr
    bbpipe("unpin", place / "2")
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == [str(place / name) for name in "123"]


def test_job_that_compares_does_so_before_it_merges(new_cluster, place):
    source, settings = new_cluster(), ["--set=source.compare_after_days=7", "--set=merge.after_incrementals=2"]
    reports = [bbpipe("backup", source.dsn, place / name, LATEST, *settings, "--json").report for name in "1234"]
    assert [report["compared"] for report in reports] == [None, False, True, False]
    assert reports[2]["merged"]


@pytest.mark.parametrize("way", WAYS)
def test_database_that_was_made_anew_under_its_old_oid_raises_no_alarm(way, new_cluster, workdir):
    source = new_cluster(checksums=True)
    source.sql("CREATE DATABASE extra OID 99999")
    source.sql("CREATE TABLE t AS SELECT 1", dbname="extra")
    bbpipe("backup", source.dsn, workdir / "0")
    source.sql("DROP DATABASE extra")
    source.sql("CREATE DATABASE extra OID 99999 STRATEGY file_copy")
    result = bbpipe("backup", source.dsn, workdir / "1", "--compare", "--json", *WAYS[way])
    assert "no audit" not in result.stderr
    assert not missed(result), result.stderr
