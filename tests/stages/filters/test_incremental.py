"""Incremental backups and chains. A wrong block passes every checksum, so these compare rows."""

import json
import shutil

import pytest

from harness.command import bbpipe
from harness.proof import assert_restores, combine_with_postgresql
from harness.workloads import fill_shrinkable, shrink_then_copy

pytestmark = pytest.mark.pg(17)


@pytest.mark.slow
@pytest.mark.parametrize("sql_access", [True, False])
def test_deleted_rows_do_not_come_back_after_truncation_and_growth(sql_access, postgres, new_cluster, workdir):
    """Without SQL access the mending is off, and that shows the fault to be real."""
    source = new_cluster()
    if not sql_access:
        source.set_hba("host replication all 127.0.0.1/32 trust")
    fill_shrinkable(source)
    bbpipe("backup", source.dsn, workdir / "full")
    shrink_then_copy(source)
    accepted = [] if sql_access else ["--accept=may-lack-rows"]
    # With the manifest alone, there is nothing to compare with.
    manifest = shutil.copy(workdir / "full/backup_manifest", workdir / "saved")
    result = bbpipe("backup", source.dsn, workdir / "more", f"--incremental-from={manifest}", *accepted)
    assert ("deleted rows can come back" in result.stderr) != sql_access
    assert (
        "may lack rows" in bbpipe("restore", workdir / "more", workdir / "restored", *accepted).stderr
    ) != sql_access
    for copy in (workdir / "restored", combine_with_postgresql(postgres, workdir, "full", "more")):
        if sql_access:
            assert_restores(postgres, copy, source)
        else:
            assert new_cluster.adopt(copy).value("SELECT count(*) FROM shrinkable") > 10_400


def test_visibility_maps_come_whole_and_other_forks_do_not(new_cluster, workdir):
    source = new_cluster()
    fill_shrinkable(source)
    path = source.value("SELECT pg_relation_filepath('shrinkable')")
    bbpipe("backup", source.dsn, workdir / "full")
    bbpipe("backup", source.dsn, workdir / "more", f"--incremental-from={workdir}/full/backup_manifest")
    paths = {file["Path"] for file in json.loads((workdir / "more/backup_manifest").read_text())["Files"]}
    assert {f"{path}_vm", path.replace("5/", "5/INCREMENTAL.", 1)} <= paths
    assert not any("INCREMENTAL" in each and each.endswith("_vm") for each in paths)


@pytest.mark.slow
def test_chain_of_mixed_formats_under_every_kind_of_change(postgres, new_cluster, workdir):
    source = new_cluster()
    source.pgbench_init(2)
    for name in ("dropped", "emptied", "rewritten", "shrunk", "grown"):
        source.sql(f"CREATE TABLE {name} AS SELECT generate_series(1, 50000) AS id")
    source.sql("CREATE DATABASE doomed")
    bbpipe("backup", source.dsn, workdir / "a/1", "--compress=zstd")
    for change in ("DROP TABLE dropped", "TRUNCATE emptied", "VACUUM FULL rewritten", "DROP DATABASE doomed"):
        source.sql(change)
    source.sql("DELETE FROM shrunk WHERE id > 9000; UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 997 = 0")
    source.sql("VACUUM shrunk")
    source.run("pg_basebackup", "-D", workdir / "2", "-cfast", "-N", "-i", workdir / "a/1/backup_manifest")
    source.sql("CREATE TABLE dropped AS SELECT 'anew'; INSERT INTO grown SELECT generate_series(1, 9000)")
    source.sql("INSERT INTO shrunk SELECT generate_series(1, 999)")
    source.sql("UPDATE pgbench_accounts SET abalance = 2 WHERE aid % 1499 = 0")
    source.sql("CREATE DATABASE born STRATEGY file_copy")
    accept = "--accept=may-lack-rows"
    bbpipe("backup", source.dsn, workdir / "b/3", "--compress=lz4", f"--incremental-from={workdir}/2", accept)

    chain = [workdir / "a/1", workdir / "2", workdir / "b/3"]
    bbpipe("verify", *chain, accept)
    bbpipe("restore", *chain, workdir / "copy", "--set=io.readers=3", accept)
    assert not list((workdir / "copy").rglob("INCREMENTAL.*"))
    assert_restores(postgres, workdir / "copy", source, check_indexes=True)

    parents = {row["location"]: row["parent"] for row in bbpipe("list", workdir, "--json").report}
    assert [parents[str(each)] for each in chain] == [None, str(chain[0]), str(chain[1])]
    for wrong, said in (([0, 2], "does not build on"), ([1, 0], "is a full backup"), ([2], "no such backup")):
        result = bbpipe("restore", *(chain[number] for number in wrong), workdir / "refused", check=False)
        assert (result.returncode in (1, 2), said in result.stderr, (workdir / "refused").exists()) == (
            True,
            True,
            False,
        )


def test_file_that_the_full_backup_has_lost_is_damage(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 9000) AS id")
    source.run("pg_basebackup", "-D", workdir / "full", "-cfast", "-N")
    source.sql("UPDATE t SET id = 0 WHERE id = 1")
    source.run("pg_basebackup", "-D", workdir / "more", "-cfast", "-N", "-i", workdir / "full/backup_manifest")
    (workdir / "full" / source.path_of("t")).unlink()
    result = bbpipe(
        "restore", workdir / "full", workdir / "more", workdir / "copy", "--accept=may-lack-rows", check=False
    )
    assert result.returncode == 3
    assert f'"{source.path_of("t")}" is missing' in result.stderr
    assert not (workdir / "copy").exists()


@pytest.mark.slow
def test_chain_across_a_promotion(postgres, new_cluster, workdir):
    first = new_cluster()
    fill_shrinkable(first)
    second = first.make_standby()
    bbpipe("backup", first.dsn, workdir / "full")
    second.wait_for_catchup(first)
    second.promote()
    shrink_then_copy(second)
    bbpipe("backup", second.dsn, workdir / "more", "--incremental-from=latest")
    bbpipe("restore", workdir / "more", workdir / "copy")
    assert_restores(postgres, workdir / "copy", second)


@pytest.mark.modern_compression
def test_incremental_without_a_manifest_and_one_that_the_server_compresses(new_cluster, workdir):
    source = new_cluster()
    bbpipe("backup", source.dsn, workdir / "full")
    source.sql("CREATE TABLE t AS SELECT 1")
    settings = ["--set=source.manifest=off", "--set=source.compression=lz4"]
    assert bbpipe("backup", source.dsn, workdir / "more", "--incremental-from=latest", *settings, "--json").report[
        "parent"
    ]
    bbpipe("restore", workdir / "more", workdir / "copy", "--accept=may-lack-rows", "--accept=no-manifest")
    assert new_cluster.adopt(workdir / "copy").digest() == source.digest()


def test_parent_of_another_cluster_is_refused_before_the_checkpoint(primary, new_cluster, workdir):
    bbpipe("backup", primary.dsn, workdir / "full")
    result = bbpipe(
        "backup", new_cluster(fresh=True).dsn, workdir / "more", f"--incremental-from={workdir}/full", check=False
    )
    assert (result.returncode, "system identifier" in result.stderr) == (1, True)
