"""Incremental backups that find their pages by comparing. A wrong page passes every checksum, so these compare rows."""

import json
import random
import shutil
import subprocess
import sys

import pytest

from bbpipe.formats.pages import unpack
from bbpipe.repository.backup import Backup
from bbpipe.repository.stores.folder import Folder
from harness.account import give_to_server
from harness.command import bbpipe
from harness.lives import QUIET, fill, pass_segments
from harness.proof import assert_restores, assert_sound, combine_by_hand, combine_with_postgresql, verify_tars
from harness.relay import Relay
from harness.workloads import Churn, fill_shrinkable, shrink_then_copy

SOURCES = {"replication": [], "sql": ["--connections=3"], "local": ["--local"]}
LATEST = "--incremental-from=latest"
each_source = pytest.mark.parametrize("way", SOURCES.values(), ids=SOURCES)


@pytest.fixture
def plain_server(postgres, new_cluster):
    """Makes servers that have no WAL summaries, as by default."""
    off = {"summarize_wal": "off"} if postgres.major >= 17 else {}
    return lambda **options: new_cluster(settings={**QUIET, **off}, **options)


def back_up(source, path, *options, **settings):
    return bbpipe("backup", source.dsn, path, *options, "--json", **settings).report


def stored_sizes(backup):
    return {file["Path"]: file["Size"] for file in json.loads((backup / "backup_manifest").read_text())["Files"]}


def incremental_name(path):
    return "/INCREMENTAL.".join(path.rsplit("/", 1))


@each_source
def test_only_the_changed_pages_are_stored_and_every_way_restores_them(way, postgres, plain_server, workdir):
    source = plain_server()
    fill(source)
    fill_shrinkable(source)
    for name in ("dropped", "emptied", "grown"):
        fill(source, name, 3000)
    back_up(source, workdir / "1", *way)
    source.sql("UPDATE t SET filler = 'a' WHERE id % 5000 = 1; DROP TABLE dropped; TRUNCATE emptied")
    shrink_then_copy(source)
    report = back_up(source, workdir / "2", LATEST, *way)
    assert (report["parent"], report["compared"], report["warnings"]) == (str(workdir / "1"), True, [])
    # The header, ten pages with old rows, and perhaps two more for the new ones.
    assert 11 <= stored_sizes(workdir / "2")[incremental_name(source.path_of("t"))] // 8192 <= 13

    source.sql("INSERT INTO grown SELECT id, 'z' FROM generate_series(1, 90000) id; CREATE TABLE dropped AS SELECT 1")
    back_up(source, workdir / "3", LATEST, *way)
    assert stored_sizes(workdir / "3")[incremental_name(source.path_of("t"))] == 12
    verify_tars(postgres, workdir / "3")
    bbpipe("verify", workdir / "3")
    bbpipe("restore", workdir / "3", workdir / "restored")
    assert_restores(postgres, workdir / "restored", source, check_indexes=postgres.major >= 14)
    with source.adopt(postgres, combine_by_hand(postgres, workdir, "1", "2", "3")) as copy:
        assert copy.digest() == source.digest()
    if postgres.major >= 17:
        assert_restores(postgres, combine_with_postgresql(postgres, workdir, "1", "2", "3"), source)


@pytest.mark.slow
@pytest.mark.pg(15)
def test_chain_of_all_sources_and_formats_while_the_server_changes(postgres, plain_server, workdir):
    source, place = plain_server(), workdir / "place"
    source.add_tablespace("far", workdir / "space")
    churn = Churn(source, seed=7, tablespace="far")
    ways = [*SOURCES.values()] * 2
    back_up(source, place / "0", "--compress=pages")
    for number, (way, method) in enumerate(
        zip(ways, ["pages", "lz4", "gzip", "none", "zstd", "pages"], strict=True), 1
    ):
        churn.steps(4)
        with churn.running():
            assert back_up(source, place / str(number), LATEST, f"--compress={method}", *way)["compared"]
    assert back_up(source, place / "last", LATEST, "--set=source.manifest_checksums=sha256", "--local")["compared"]
    bbpipe("verify", place)
    bbpipe("restore", place, workdir / "copy", "--tablespace-dir", workdir / "spaces")
    assert_sound(postgres, workdir / "copy", source)


@pytest.mark.sampled
@each_source
def test_server_that_was_restored_to_an_earlier_state_needs_no_full_backup(way, postgres, new_cluster, workdir):
    first, place = new_cluster(settings=QUIET), workdir / "place"
    fill(first)
    back_up(first, place / "1")
    first.sql("UPDATE t SET filler = 'lost' WHERE id % 100 = 0; CREATE TABLE lost AS SELECT 1")
    pass_segments(first, 6)
    later = back_up(first, place / "2", LATEST)
    first.stop()
    bbpipe("restore", place / "1", workdir / "second")
    second = new_cluster.adopt(workdir / "second")
    second.sql("UPDATE t SET filler = 'kept' WHERE id % 777 = 0")
    report = back_up(second, place / "3", LATEST, *way)
    assert (report["parent"], report["compared"]) == (str(place / "2"), True)
    assert int(report["start_lsn"].partition("/")[2], 16) < int(later["start_lsn"].partition("/")[2], 16)
    second.sql("DELETE FROM t WHERE id < 50")
    assert back_up(second, place / "4", LATEST, *way)["compared"] == (postgres.major < 17)
    listed = bbpipe("list", place, "--json").report
    assert [row["parent"] for row in listed] == [None, *(str(place / name) for name in "123")]
    bbpipe("restore", place / "4", workdir / "copy")
    assert_restores(postgres, workdir / "copy", second)


@pytest.mark.slow
def test_failover_and_a_standby_need_no_full_backup(postgres, plain_server, workdir):
    first = plain_server()
    fill(first)
    second = first.make_standby()
    back_up(first, workdir / "1")
    first.sql("UPDATE t SET filler = 'a' WHERE id % 999 = 0")
    second.restartpoint(first)
    assert back_up(second, workdir / "2", LATEST, "--local")["compared"]
    second.promote()
    second.sql("UPDATE t SET filler = 'b' WHERE id % 1777 = 0")
    assert back_up(second, workdir / "3", LATEST)["compared"]
    bbpipe("restore", workdir / "3", workdir / "copy")
    assert_restores(postgres, workdir / "copy", second)


@pytest.mark.pg(17)
@pytest.mark.slow
def test_comparing_mends_a_chain_that_may_lack_rows(postgres, new_cluster, workdir):
    """pg_basebackup's incremental brings deleted rows back, and neither of its backups has a map."""
    source = new_cluster()
    fill_shrinkable(source)
    source.run("pg_basebackup", "-D", workdir / "1", "-cfast", "-N", "-Ft", "-z")
    shrink_then_copy(source)
    source.run("pg_basebackup", "-D", workdir / "2", "-cfast", "-N", "-i", workdir / "1/backup_manifest")
    result = bbpipe("backup", source.dsn, workdir / "3", f"--incremental-from={workdir}/2")
    assert "so all of it was read" in result.stderr
    assert bbpipe("restore", workdir / "2", workdir / "doubtful", check=False).returncode == 1
    assert not bbpipe("verify", workdir / "3", "--json").report["findings"]
    bbpipe("restore", workdir / "3", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.sampled
@pytest.mark.parametrize("lack", ["no hashes", "damaged map", "server compresses"])
def test_latest_takes_a_full_backup_if_it_cannot_compare_and_a_named_parent_is_read_or_refused(
    lack, postgres, plain_server, workdir
):
    if lack == "server compresses" and postgres.major < 15:
        lack = "no hashes"
    source, options = plain_server(), ["--set=source.compression=gzip"] * (lack == "server compresses")
    back_up(source, workdir / "a/1", "--compress=lz4", f"--set=target.range_hashes={lack != 'no hashes'}".lower())
    if lack == "damaged map":
        with (workdir / "a/1/base.tar.lz4").open("r+b") as file:
            file.seek(Backup.find(Folder(str(workdir / "a/1"))).map_pointer.offset + 100)
            file.write(b"rubbish")
    source.sql("CREATE TABLE t AS SELECT 1")
    result = bbpipe("backup", source.dsn, workdir / "a/2", LATEST, *options, "--json")
    assert result.report["parent"] is None
    assert "taking a full backup" in result.stderr
    result = bbpipe("backup", source.dsn, workdir / "a/3", f"--incremental-from={workdir}/a/1", *options, check=False)
    assert result.returncode == {"no hashes": 0, "damaged map": 3, "server compresses": 1}[lack]
    bbpipe("restore", workdir / "a", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


def test_full_overrides_the_config_and_compare_implies_latest(plain_server, workdir):
    source, config = plain_server(), workdir / "job.toml"
    config.write_text(
        f'[source]\ntype = "local"\ndsn = "{source.dsn}"\nincremental_from = "latest"\ncompare_after_days = 7\n'
        f'[target]\ntype = "tar"\npath = "{workdir}/place/{{time}}"\n'
    )
    reports = [bbpipe("run", "--config", config, "--json", *flags).report for flags in ([], ["--full"], [])]
    assert [report["parent"] for report in reports] == [None, None, reports[1]["path"]]
    assert all(report["priority"] for report in reports)
    assert back_up(source, workdir / "place/named", "--compare")["parent"] == reports[2]["path"]
    assert bbpipe("run", "--config", config, "--full", "--compare", check=False).returncode == 2


@pytest.mark.pg(17)
def test_job_compares_once_the_last_reading_of_all_pages_is_old_enough(new_cluster, workdir):
    source = new_cluster()
    back_up(source, workdir / "1")
    assert not back_up(source, workdir / "2", LATEST, "--set=source.compare_after_days=1")["compared"]
    assert back_up(source, workdir / "3", LATEST, "--set=source.compare_after_days=0")["compared"]
    back_up(source, workdir / "4", LATEST)
    first, second, third, fourth = (Backup.find(Folder(str(workdir / name))).record for name in "1234")
    assert first.reading.seconds == second.reading.seconds == int(first.client_seconds)
    assert third.reading.seconds == fourth.reading.seconds == int(third.client_seconds)


def test_over_sql_only_the_changed_pages_cross_the_link(plain_server, workdir):
    source = plain_server()
    fill(source, rows=300_000)
    full = back_up(source, workdir / "1", "--connections=2")
    source.sql("UPDATE t SET filler = 'a' WHERE id % 9000 = 1")
    with Relay(source.port) as relay:
        dsn = f"host=127.0.0.1 port={relay.port} user=postgres"
        report = bbpipe("backup", dsn, workdir / "2", LATEST, "--connections=2", "--json").report
    segment_bytes = 16 << 20
    assert report["compared"]
    assert report["received_bytes"] - segment_bytes < full["bytes"] / 50


@each_source
def test_page_that_is_damaged_after_the_parent_was_taken_is_found(way, plain_server, workdir):
    source = plain_server()
    fill(source)
    back_up(source, workdir / "1")
    with (source.datadir / source.path_of("t")).open("r+b") as file:
        file.seek(20 * 8192 + 5000)
        file.write(b"rubbish")
    result = bbpipe("backup", source.dsn, workdir / "2", LATEST, *way, check=False)
    assert result.returncode == 3
    assert "block 20" in result.stderr


@pytest.mark.slow
def test_many_changed_pages_of_one_file_wait_in_a_temporary_file(postgres, plain_server, workdir, key):
    source = plain_server()
    fill(source, rows=200_000)
    back_up(source, workdir / "1", key.encrypt_to)
    source.sql("UPDATE t SET filler = 'a' WHERE id % 100 = 1")
    assert back_up(source, workdir / "2", LATEST, key.encrypt_to)["compared"]
    bbpipe("restore", workdir / "2", workdir / "copy", key.identity)
    assert_restores(postgres, workdir / "copy", source)


def test_no_server_starts_on_an_incremental_backup_and_no_wrong_chain_is_combined(postgres, plain_server, workdir):
    source = plain_server()
    for name in "123":
        back_up(source, workdir / name, LATEST)
        (workdir / f"u{name}").mkdir(0o700)
        subprocess.run(["tar", "-xf", workdir / name / "base.tar", "-C", workdir / f"u{name}"], check=True)
        shutil.copy(workdir / name / "backup_manifest", workdir / f"u{name}")
    give_to_server(workdir / "u2")
    with source.adopt(postgres, workdir / "u2", start=False) as copy, pytest.raises(Exception, match="backup"):
        copy.start()

    def combine(*names):
        command = [sys.executable, "-IS", unpack.__file__, "--combine", *(workdir / f"u{name}" for name in names)]
        return subprocess.run(command, capture_output=True, text=True)

    for names in ("13", "23", "21"):
        assert combine(*names).returncode == 3
    manifest = workdir / "u1/backup_manifest"
    own_id = Backup.find(Folder(str(workdir / "1"))).record.id
    manifest.write_text(manifest.read_text().replace(own_id, random.Random(1).randbytes(16).hex()))
    assert "does not build on" in combine("1", "2").stderr


@pytest.mark.sampled
@each_source
def test_every_target_and_way_to_take_the_wal(way, postgres, plain_server, workdir):
    source, plain = plain_server(), "--set=target.type=directory"
    fill(source, rows=9000)
    back_up(source, workdir / "1", plain, *way)
    for number, options in enumerate([[plain], ["--set=wal.method=fetch"], ["--set=source.manifest=force-encode"]], 2):
        source.sql(f"UPDATE t SET filler = 'a' WHERE id = {number}000")
        assert back_up(source, workdir / "planned", LATEST, "--dry-run", *options, *way)["compared"]
        assert back_up(source, workdir / str(number), LATEST, *options, *way)["compared"]
    source.sql("UPDATE t SET filler = 'b' WHERE id = 1")
    piped = bbpipe("backup", source.dsn, "-", f"--incremental-from={workdir}/4", *way).stdout_bytes
    (workdir / "5").mkdir(0o700)
    subprocess.run(["tar", "-x", "-C", workdir / "5"], input=piped, check=True)
    bbpipe("restore", workdir / "5", workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


def test_chain_with_a_tablespace_is_combined_only_once_that_is_linked(postgres, plain_server, workdir):
    source = plain_server()
    oid = source.add_tablespace("far", workdir / "space")
    source.sql("CREATE TABLE t TABLESPACE far AS SELECT generate_series(1, 9000) AS id")
    back_up(source, workdir / "1")
    source.sql("UPDATE t SET id = 0 WHERE id = 1")
    back_up(source, workdir / "2", LATEST)
    for name in "12":
        for archive, folder in (("base", workdir / f"u{name}"), (oid, workdir / f"space{name}")):
            folder.mkdir(0o700)
            subprocess.run(["tar", "-xf", workdir / name / f"{archive}.tar", "-C", folder], check=True)
        shutil.copy(workdir / name / "backup_manifest", workdir / f"u{name}")
    command = [sys.executable, "-IS", unpack.__file__, "--combine", workdir / "u1", workdir / "u2"]
    assert "link it there" in subprocess.run(command, capture_output=True, text=True).stderr
    for name in "12":
        (workdir / f"u{name}/pg_tblspc/{oid}").symlink_to(workdir / f"space{name}")
    subprocess.run(command, check=True)
    assert (workdir / "u2" / source.path_of("t")).read_bytes() == (source.datadir / source.path_of("t")).read_bytes()
