"""`bbpipe merge`. A wrong page would pass every checksum of the new backup, so these compare rows."""

import json
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import bbpipe as api
from bbpipe.formats.map.blocks import BLOCK_BYTES
from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.relations import incremental_path
from bbpipe.repository.backup import Backup
from bbpipe.repository.merged import record_of_merge
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.filters.pack import PATCH_FRAME_BYTES
from harness.account import give_to_server, make_server_dir, scratch_dir
from harness.archiving import archive_now
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import Running, bbpipe
from harness.images import tmpfs
from harness.lives import QUIET, fill
from harness.proof import assert_restores, verify_tars, verifybackup
from harness.release import SECOND_RELEASE, release_program
from harness.streams import flip_bit
from harness.waiting import wait_until
from harness.workloads import Churn, fill_shrinkable, shrink_then_copy

LATEST, QUICK, SLOW = "--incremental-from=latest", "--set=io.sync=off", "--max-rate=200kB/s"


def back_up(source, place, *options, **settings):
    report = bbpipe("backup", source.dsn, f"{place}/{{time}}", LATEST, QUICK, "--json", *options, **settings).report
    return SimpleNamespace(**report)


def merge(*arguments, **settings):
    return SimpleNamespace(**bbpipe("merge", *arguments, QUICK, "--json", **settings).report)


def change(source, mark):
    source.sql(f"UPDATE t SET filler = '{mark}' WHERE id % 700 = {mark}")


def stored(location):
    return Backup.find(Folder(str(location)))


def listed_files(location):
    files = json.loads(Path(location, "backup_manifest").read_text())["Files"]
    return {each["Path"]: each for each in files if not each["Path"].startswith("pg_wal/")}


def names_in(place):
    return sorted(path.name for path in place.iterdir() if not path.name.startswith("bbpipe-"))


@pytest.fixture
def source(new_cluster):
    fill(cluster := new_cluster(settings=QUIET, initdb_args=SMALL_SEGMENTS))
    return cluster


@pytest.fixture(scope="module")
def three(postgres):
    """A full backup and two incrementals, uncompressed. Each has pages of `t` that no later one replaces."""
    with scratch_dir() as home, Cluster.create(postgres, home / "source", QUIET, SMALL_SEGMENTS) as cluster:
        fill(cluster)
        for number in range(3):
            cluster.sql(f"UPDATE t SET filler = 'x' WHERE id = {5000 * number + 1}")
            back_up(cluster, home / "place", "--local")
        yield SimpleNamespace(place=home / "place", digest=cluster.digest(), path=cluster.path_of("t").encode())


@pytest.fixture
def chain(three, workdir):
    subprocess.run(["cp", "-a", three.place, workdir / "chain"], check=True)
    return [workdir / "chain" / name for name in names_in(three.place)]


def flip(backup, offset):
    (backup / "base.tar").write_bytes(flip_bit((backup / "base.tar").read_bytes(), offset))


@pytest.mark.parametrize("way", [[], ["--compare"]], ids=["default", "compared"])
def test_merged_backup_is_an_ordinary_full_one_that_the_next_builds_on(way, postgres, source, place, workdir):
    source.add_tablespace("far", workdir / "far")
    source.sql("CREATE TABLE away TABLESPACE far AS SELECT generate_series(1, 50000) AS id")
    fill_shrinkable(source)
    for name in ("dropped", "emptied", "grown"):
        fill(source, name, 3000)
    back_up(source, place, "--compress=zstd")
    change(source, 1)
    source.sql("DROP TABLE dropped; TRUNCATE emptied; UPDATE away SET id = 0 WHERE id % 9000 = 0")
    source.sql("CREATE TABLE born TABLESPACE far AS SELECT generate_series(1, 50000) AS id")
    shrink_then_copy(source)
    back_up(source, place, "--local", "--compress=pages", *way)
    change(source, 2)
    source.sql("INSERT INTO grown SELECT id, 'z' FROM generate_series(1, 90000) id; CREATE TABLE dropped AS SELECT 1")
    source.sql("DELETE FROM born WHERE id % 20000 = 0")
    last = back_up(source, place, "--compress=lz4", *way)

    report = merge(place)

    assert (report.path, report.merged, report.backup) == (f"{last.path}-merged", report.path, last.path)
    merged, newest = stored(report.path), stored(last.path)
    assert merged.archives[MAIN].compression == "lz4"
    assert merged.label.parent_start is None
    assert merged.map.seed == newest.map.seed
    for name in ("start", "end", "started_seconds", "ended_seconds", "witness", "has_wal"):
        assert getattr(merged.record, name) == getattr(newest.record, name)
    assert merged.record.id != newest.record.id
    files = listed_files(report.path)
    assert {each.get("Checksum-Algorithm") for each in files.values()} == {"CRC32C"}
    assert files.keys() == {path.replace("INCREMENTAL.", "") for path in listed_files(last.path)}
    verify_tars(postgres, Path(report.path))
    for name in names_in(place)[:3]:
        shutil.rmtree(place / name)
    bbpipe("verify", place)
    bbpipe("restore", place, workdir / "merged", "--tablespace-dir", workdir / "spaces", QUICK)
    assert_restores(postgres, workdir / "merged", source, check_indexes=postgres.major >= 14)

    change(source, 3)
    following = back_up(source, place, *way)
    assert following.parent == report.path
    assert following.compared is (bool(way) or postgres.major < 17)
    assert following.warnings == []
    assert listed_files(following.path)[incremental_path(source.path_of("t").encode()).decode()]["Size"] < 1 << 20
    bbpipe("restore", place, workdir / "next", "--tablespace-dir", workdir / "next-spaces", QUICK)
    assert_restores(postgres, workdir / "next", source)


@pytest.mark.slow
@pytest.mark.pg(15)
@pytest.mark.parametrize("readers", [1, 3])
def test_long_chain_of_a_changing_server_merges_to_the_bytes_that_a_restore_gives(
    readers, postgres, source, place, workdir
):
    source.add_tablespace("far", workdir / "far")
    churn, methods = Churn(source, readers, "far"), ["none", "pages", "lz4", "gzip:1", "zstd"]
    for number in range(8):
        churn.steps(6)
        hashes = ["--set=target.range_hashes=false"] if number == 7 else []
        back_up(source, place, f"--compress={methods[number % 5]}", *hashes, *(["--local"] if number % 2 else []))
    bbpipe("restore", place, workdir / "a/data", "--tablespace-dir", workdir / "a/spaces", QUICK, "--set=io.readers=3")
    merge(place, f"--set=io.readers={readers}")
    bbpipe("verify", place)
    bbpipe("restore", place, workdir / "b/data", "--tablespace-dir", workdir / "b/spaces", QUICK)
    subprocess.run(["diff", "-r", "-x", "backup_manifest", workdir / "a/data", workdir / "b/data"], check=True)
    give_to_server(workdir / "b")
    assert_restores(postgres, workdir / "b/data", source, check_indexes=True)


def test_full_backup_and_merged_chain_leave_nothing_to_do(chain):
    place = chain[0].parent
    full = merge(chain[0])
    assert (full.path, full.merged, full.not_merged) == (None, None, f"{chain[0]} is a full backup")
    assert merge(place, "--dry-run").merged is None
    assert len(names_in(place)) == 3

    assert merge(chain[1]).merged == f"{chain[1]}-merged"
    assert "is merged already" in merge(chain[1]).not_merged
    assert merge(place).merged == f"{chain[2]}-merged"
    assert "nothing to merge" in bbpipe("merge", place).stderr
    order = [each["location"] for each in bbpipe("list", place, "--json").report]
    assert order == [str(chain[0]), str(chain[1]), f"{chain[1]}-merged", str(chain[2]), f"{chain[2]}-merged"]


def test_merge_goes_where_it_is_told_and_copy_still_keeps_a_chain(three, chain, postgres, workdir):
    place = chain[0].parent
    job = api.Job(
        api.Source(type="backup", path=[str(place)], merge=True, manifest_checksums="sha256"),
        api.Target(type="tar", path=f"{workdir}/second/{{time}}", compression="gzip"),
    )
    report = api.run(job)
    assert report.ok, report.errors
    assert report.path.endswith("Z-merged")
    assert {each["Checksum-Algorithm"] for each in listed_files(report.path).values()} == {"SHA256"}
    bbpipe("restore", workdir / "second", workdir / "copy", QUICK)
    assert_restores(postgres, workdir / "copy", three.digest)

    piped = bbpipe("merge", place, "--to=-").stdout_bytes
    bbpipe("restore", "-", workdir / "piped", QUICK, input=piped)
    assert_restores(postgres, workdir / "piped", three.digest)
    assert stored(merge(chain[0], "--to", workdir / "lone").path).record.id == stored(chain[0]).record.id
    assert len(bbpipe("copy", chain[2], f"{workdir}/third/{{time}}", "--json").report["copied_backups"]) == 3


@pytest.mark.parametrize("layer", range(3))
def test_damage_in_any_backup_is_exit_3_and_leaves_nothing(layer, three, chain, workdir):
    member = stored(chain[layer]).map.find(MAIN, incremental_path(three.path) if layer else three.path)
    flip(chain[layer], member.content_offset + (8192 if layer else 40 * 8192) + 5000)

    for arguments in (["merge", chain[2]], ["restore", chain[2], workdir / "copy"]):
        result = bbpipe(*arguments, QUICK, check=False)
        assert result.returncode == 3
        assert f"{chain[layer]}: " in result.stderr
        assert three.path.rpartition(b"/")[2].decode() in result.stderr
    assert len(names_in(chain[0].parent)) == 3
    assert not (workdir / "copy/global/pg_control").exists()

    result = bbpipe("restore", chain[2], workdir / "salvaged", "--salvage", QUICK, check=False)
    assert result.returncode == 3
    assert (workdir / "salvaged" / three.path.decode()).stat().st_size > 40 * 8192


def test_chain_that_lacks_a_backup_is_not_exchanged_for_an_older_one(chain):
    shutil.rmtree(chain[1])
    result = bbpipe("merge", chain[0].parent, check=False)
    assert result.returncode in (1, 3)
    assert "no such backup" in result.stderr


@pytest.mark.parametrize("part", ["hashes", "root"])
def test_damaged_map_of_an_incremental_costs_only_time(part, three, chain, postgres, workdir):
    pointer = stored(chain[1]).map_pointer
    flip(chain[1], pointer.offset + (0 if part == "hashes" else min(pointer.body_bytes, BLOCK_BYTES) - 1))
    result = bbpipe("merge", chain[2], QUICK, "--json")
    assert "map is damaged" in result.stderr
    bbpipe("restore", result.report["path"], workdir / "copy", QUICK)
    assert_restores(postgres, workdir / "copy", three.digest)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_merge_loses_nothing_and_the_next_run_clears_up(number, three, chain, postgres, workdir):
    place, target = chain[0].parent, Path(f"{chain[2]}-merged")
    with Running("merge", place, SLOW) as running:
        wait_until(lambda: any(target.glob("base.tar*")), "the merge to write")
        running.kill() if number == signal.SIGKILL else running.send_signal(number)
        assert running.wait().returncode
    assert target.exists() == (number == signal.SIGKILL)
    assert bbpipe("verify", place, "--json").report["backup"] == str(chain[2])

    assert merge(place).merged == str(target)
    assert bbpipe("restore", place, workdir / "copy", QUICK, "--json").report["backup"] == str(target)
    assert_restores(postgres, workdir / "copy", three.digest)


def test_backup_taken_during_a_merge_stays_the_latest_and_expire_spares_the_chain(postgres, source, place, workdir):
    first = back_up(source, place)
    change(source, 1)
    second = back_up(source, place)
    with Running("merge", place, "--max-rate=8MB/s", "--json") as running:
        wait_until(lambda: any(Path(f"{second.path}-merged").glob("base.tar*")), "the merge to write")
        running.signal_stage("read", signal.SIGSTOP)
        change(source, 2)
        third = back_up(source, place)
        assert third.parent == second.path
        full = back_up(source, place, "--full")
        bbpipe("expire", place, "--keep=1")
        assert Path(first.path).exists()
        assert Path(second.path).exists()
        shutil.rmtree(full.path)
        if not Path(third.path).exists():
            third = back_up(source, place)
        running.signal_stage("read", signal.SIGCONT)
        assert running.wait().returncode == 0

    order = [each["location"] for each in bbpipe("list", place, "--json").report]
    assert order == [first.path, second.path, f"{second.path}-merged", third.path]
    bbpipe("expire", place, "--keep=1")
    assert bbpipe("restore", place, workdir / "copy", QUICK, "--json").report["backup"] == third.path
    assert_restores(postgres, workdir / "copy", source)
    assert back_up(source, place).parent == third.path


def test_merge_of_backups_without_wal_recovers_through_the_archive(postgres, server, new_cluster, place, workdir):
    fill(server)
    for number in range(2):
        change(server, number)
        back_up(server, place, "--set=wal.method=none")
    merged = merge(place).merged
    assert not stored(merged).record.has_wal
    change(server, 2)
    archive_now(server)
    assert bbpipe("restore", place, workdir / "copy", "--no-archive", QUICK, "--json").report["backup"] == merged
    verifybackup(postgres, workdir / "copy", "--no-parse-wal")
    copy = new_cluster.adopt(workdir / "copy")
    wait_until(lambda: not copy.value("SELECT pg_is_in_recovery()"), "recovery to end")
    assert copy.digest() == server.digest()


@pytest.mark.parametrize("way", [[], ["--local"]], ids=["replication", "local"])
def test_incremental_file_has_small_frames_that_start_at_its_pages(way, source, place):
    back_up(source, place)
    source.sql("UPDATE t SET filler = 'y' WHERE id % 70 = 0")
    backup_map = stored(back_up(source, place, "--compress=lz4", *way).path).map
    member = backup_map.find(MAIN, incremental_path(source.path_of("t").encode()))
    _, *frames = backup_map.frames(MAIN, member.content_offset, member.end_offset - 8192)
    assert len(frames) > 16
    assert {(frame.tar_offset - member.content_offset) % 8192 for frame in frames} == {0}
    assert max(frame.tar_bytes for frame in frames[:-1]) <= PATCH_FRAME_BYTES


@pytest.mark.root
def test_spool_without_room_fails_with_a_hint_and_leaves_nothing(source, place):
    back_up(source, place)
    source.sql("UPDATE t SET filler = 'y' WHERE id % 70 = 0")
    back_up(source, place, "--set=target.range_hashes=false")
    with tmpfs(1 << 20) as small:
        result = bbpipe("merge", place, env={"TMPDIR": small}, check=False)
    assert result.returncode == 1
    assert "set TMPDIR to a folder with room" in result.stderr
    assert len(names_in(place)) == 2


def test_series_with_folders_below_the_time_goes_on_from_its_merge(source, place):
    paths = [bbpipe("backup", source.dsn, place / "{time}/db", LATEST, "--json").report["path"] for _ in range(2)]
    merged = merge(place).merged
    assert merged == paths[1].replace("Z/db", "Z-merged/db")
    assert bbpipe("backup", source.dsn, place / "{time}/db", LATEST, "--json").report["parent"] == merged


@pytest.mark.parametrize("store", ["s3", "az"])
def test_encrypted_chain_in_a_store_merges_with_the_identity_alone(store, request, postgres, source, workdir, key):
    server = request.getfixturevalue(store)
    place, env = server.place(), server.env
    for number in range(3):
        change(source, number)
        last = back_up(source, place, key.encrypt_to, "--compress=pages", "--compare", env=env)
    assert bbpipe("merge", place, env=env, check=False).returncode == 4

    assert merge(place, key.identity, env=env).merged == f"{last.path}-merged"

    names = [name.rpartition("/")[2] for name in server.keys(f"{last.path}-merged")]
    assert {name for name in names if not name.endswith(".age")} == {"backup_manifest"}
    change(source, 3)
    assert back_up(source, place, key.encrypt_to, "--compare", env=env).parent == f"{last.path}-merged"
    bbpipe("restore", place, workdir / "copy", key.identity, QUICK, env=env)
    assert_restores(postgres, workdir / "copy", source)


def test_merge_shuts_no_recipient_out_and_is_never_plain(source, place, keys):
    both = [keys[0].encrypt_to, keys[1].encrypt_to]
    for _ in range(2):
        back_up(source, place, *both)
    assert bbpipe("merge", place, keys[2].identity, check=False).returncode == 4
    result = bbpipe("merge", place, keys[0].identity, "--allow-plain", check=False)
    assert result.returncode == 2
    assert "also encrypted to" in result.stderr
    merged = merge(place, keys[0].identity, *both).merged
    bbpipe("verify", merged, keys[1].identity)


@pytest.mark.pg(17)
@pytest.mark.parametrize("form", [["-Fp"], ["-Ft", "--gzip", "--manifest-checksums=none"]], ids=["plain", "gzip"])
def test_chain_of_pg_basebackup_merges_and_keeps_its_doubt(form, postgres, source, place, workdir):
    for number in range(3):
        change(source, number)
        parent = ["-i", place / f"{number - 1}/backup_manifest"] if number else []
        source.run("pg_basebackup", "-D", place / str(number), "-cfast", "-N", *form, *parent)
    merged = merge(place, "--set=io.readers=2").merged

    assert merged == f"{place}/2-merged"
    assert {each["Checksum-Algorithm"] for each in listed_files(merged).values()} == {"CRC32C"}
    verify_tars(postgres, Path(merged))
    assert "may lack rows" in bbpipe("restore", merged, workdir / "copy", check=False).stderr
    bbpipe("restore", merged, workdir / "copy", "--accept=may-lack-rows", QUICK)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.pg(17)
@pytest.mark.parametrize("forms", ["tp", "pp", "pt"])
def test_tablespace_inside_the_data_directory_merges_unless_it_has_left_base_tar(
    forms, postgres, source, place, workdir
):
    source.sql("ALTER SYSTEM SET allow_in_place_tablespaces = on")
    with source.connect() as connection:
        connection.execute("SET allow_in_place_tablespaces = on")
        connection.execute("CREATE TABLESPACE inside LOCATION ''")
    source.sql("ALTER TABLE t SET TABLESPACE inside")
    for number, form in enumerate(forms):
        change(source, number)
        parent = ["-i", place / "0/backup_manifest"] if number else []
        source.run("pg_basebackup", "-D", place / str(number), "-cfast", "-N", f"-F{form}", *parent)

    result = bbpipe("merge", place, QUICK, check=False)

    if forms == "pt":
        assert result.returncode == 1
        assert "take a full backup" in result.stderr
    else:
        assert result.returncode == 0, result.stderr
        verify_tars(postgres, place / "1-merged")
    bbpipe("restore", place, workdir / "copy", "--accept=may-lack-rows", QUICK)
    assert_restores(postgres, workdir / "copy", source)


def test_killed_restore_of_a_chain_goes_on_with_what_it_has(postgres, source, place, workdir):
    for name in "abc":
        fill(source, name, 20_000)
    back_up(source, place)
    for number in range(2):
        for name in "abct":
            source.sql(f"UPDATE {name} SET filler = '{number}' WHERE id % 700 = {number}")
        back_up(source, place, f"--set=target.range_hashes={str(not number).lower()}")
    copy, options = workdir / "copy", ["--set=io.readers=1"]
    first = copy / source.path_of("t")
    with Running("restore", place, copy, "--max-rate=5MB/s", *options) as running:
        wait_until(lambda: first.exists() and first.name.encode() in (copy / "bbpipe.journal").read_bytes(), "a file")
        running.kill()

    assert bbpipe("restore", place, copy, "--json", *options).report["kept_files"]
    assert_restores(postgres, copy, source)


@pytest.mark.slow
@pytest.mark.pg(17)
def test_encrypted_chain_of_an_earlier_release_merges(postgres, source, place, workdir, key):
    for number in range(3):
        change(source, number)
        arguments = [source.dsn, place / str(number), LATEST, "--compress=lz4", key.encrypt_to]
        bbpipe("backup", *arguments, program=release_program(SECOND_RELEASE))
    assert stored(place / "2").record.parent

    result = bbpipe("merge", place, key.identity, "--json", env={"TMPDIR": make_server_dir(workdir / "tmp")})
    assert any(
        f"spool for incremental backups without a map of hashes: in {workdir}/tmp" in each
        for each in result.report["plan"]
    )
    bbpipe("restore", result.report["merged"], workdir / "copy", key.identity, QUICK)
    assert_restores(postgres, workdir / "copy", source)


def test_merge_is_marked_with_the_damaged_pages_of_all_its_backups(chain):
    marks = [{"a": [1, 7]}, None, {"a": [3], "b": []}]
    backups = [SimpleNamespace(damaged_pages=each, order_seconds=1.0) for each in marks]
    record = stored(chain[2]).record
    assert record_of_merge(record, backups).damaged_pages == {"a": [1, 3, 7], "b": []}
    assert record_of_merge(record, backups[1:2]).damaged_pages is None


def nightly(source, place, workdir, *lines):
    config = workdir / "nightly.toml"
    config.write_text(
        f'[source]\ntype = "local"\ndsn = "{source.dsn}"\nincremental_from = "latest"\n'
        f'[target]\ntype = "tar"\npath = "{place}/{{time}}"\ncompression = "lz4"\n'
        '[io]\nsync = "off"\n' + "\n".join(lines)
    )
    return f"--config={config}"


def test_job_merges_its_chain_at_a_length_or_a_size(postgres, source, place, workdir):
    config, reports = nightly(source, place, workdir, "[merge]", "after_incrementals = 2"), []
    for number in range(4):
        change(source, number)
        reports.append(bbpipe("run", config, "--json").report)
    assert [each["merged"] for each in reports] == [None, None, f"{reports[2]['path']}-merged", None]
    assert reports[3]["parent"] == reports[2]["merged"]

    assert "1 of 2 incremental backups" in merge(config).not_merged
    assert merge(config, "--set=merge.after_size=1GB").merged is None
    assert merge(config, "--set=merge.after_size=100kB").merged == f"{reports[3]['path']}-merged"
    last = bbpipe("run", config, "--json", "--set=merge.after_size=1", "--set=merge.after_backup=false").report
    assert last["merged"] is None
    asked = merge(config, "--now", "--set=merge.give_way=true")
    assert asked.merged == f"{last['path']}-merged"
    assert asked.priority not in (None, "normal")
    bbpipe("restore", place, workdir / "copy", QUICK)
    assert_restores(postgres, workdir / "copy", source)


def test_failed_merge_fails_the_job_and_leaves_the_backup(source, place, workdir):
    config = nightly(source, place, workdir, "[merge]", "after_incrementals = 1")
    full = Path(bbpipe("run", config, "--json", "--set=target.compression=none").report["path"])
    flip(full, stored(full).map.find(MAIN, source.path_of("t").encode()).content_offset + 5000)

    result = bbpipe("run", config, "--json", check=False)

    assert result.returncode == 3
    assert f"the backup {result.report['path']} is finished, but its chain is not merged" in result.stderr
    assert [each["finished"] for each in bbpipe("list", place, "--json").report] == [True, True]
    assert not list(place.glob("bbpipe-log/failure*"))


def test_host_without_the_identity_says_so_first_and_another_merges(source, place, workdir, key):
    encryption = ["[encryption]", f'recipients = ["{key.recipient}"]', f'identity = ["{workdir}/key.txt"]']
    config = nightly(source, place, workdir, "[merge]", "after_incrementals = 1", *encryption)
    for _ in range(2):
        result = bbpipe("run", config, "--json")
        assert "this host cannot merge" in result.stderr.splitlines()[0]
    assert result.report["parent"]
    assert result.report["merged"] is None

    shutil.copy(key.path, workdir / "key.txt")
    assert merge(config).merged == f"{result.report['path']}-merged"
    assert bbpipe("run", config, "--json").report["merged"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "no place was given"),
        (["-"], "a single tar has no chain"),
        (["/b", "--to="], "--to is empty"),
        (["/b", "--set=source.salvage=true"], "does not apply to a merge"),
        (["/b", "--set=merge.after_incrementals=0"], "merge.after_incrementals has a value"),
    ],
)
def test_bad_usage_is_exit_2(arguments, said):
    result = bbpipe("merge", *arguments, check=False)
    assert result.returncode == 2
    assert said in result.stderr
