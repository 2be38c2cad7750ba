"""A place outlives its worst member, and expire removes no backup that is needed."""

import os
import shutil
import threading
import time
from contextlib import suppress

import pytest
from msgspec.structs import replace

from bbpipe.operations import expire
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.expiry import Expiry
from bbpipe.repository.names import WAL_ARCHIVE_NAME
from bbpipe.repository.place import Place
from bbpipe.repository.record import ORDER_STEP_SECONDS, add_record, find_record
from bbpipe.repository.retention import RetentionRules
from bbpipe.repository.stores.folder import Folder
from harness.command import bbpipe
from harness.lives import QUIET, fill, pass_segments
from harness.marks import status_findings, ways_on
from harness.proof import assert_restores
from harness.unreliable import unreliable
from histories.clock import clock_environment, find_libfaketime

LATEST = "--incremental-from=latest"


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings=QUIET)
    fill(cluster, rows=1000)
    return cluster


def stock_backup(cluster, path, *options):
    cluster.run("pg_basebackup", "-D", path, "-cfast", "-N", *options)


def removed(place, keep, **options):
    report = bbpipe("expire", place, f"--keep={keep}", "--json", **options).report
    return [os.path.basename(location) for location in report["removed"]]


def problems(place, **options):
    return {
        os.path.basename(row["location"]): row["problem"] for row in bbpipe("list", place, "--json", **options).report
    }


@pytest.mark.parametrize("maker", ["bbpipe", "-Ft", "-Ft -z", "-Fp", "-Ft -z -Xfetch"])
@pytest.mark.slow
def test_each_cluster_in_a_folder_keeps_its_own(maker, postgres, source, new_cluster, workdir):
    """Before PostgreSQL 17 a manifest does not name its cluster."""
    other = new_cluster(fresh=True)
    for name, cluster in (("only", other), ("1", source), ("2", source), ("3", source)):
        if maker == "bbpipe":
            bbpipe("backup", cluster.dsn, workdir / name, "--compress=lz4")
        else:
            stock_backup(cluster, workdir / name, *maker.split())
    can_tell = postgres.major >= 17 or "fetch" not in maker
    assert removed(workdir, 2) == (["1"] if can_tell else [])
    assert ("there is also cluster" in bbpipe("verify", workdir).stderr) == can_tell


@pytest.mark.parametrize("maker", ["bbpipe", "pg_basebackup"])
def test_missing_archive_of_an_empty_tablespace_is_damage(maker, source, workdir):
    oid, backup = source.add_tablespace("space", workdir / "space"), workdir / "backup"
    if maker == "bbpipe":
        bbpipe("backup", source.dsn, backup)
    else:
        stock_backup(source, backup, "-Ft")
    (backup / f"{oid}.tar").unlink()
    assert problems(backup) == {"backup": f"{oid}.tar is missing"}
    for command in (["verify", backup], ["restore", backup, workdir / "copy", f"-T{workdir}/space={workdir}/new"]):
        result = bbpipe(*command, check=False)
        assert (result.returncode, f"{oid}.tar is missing" in result.stderr) == (3, True)


@pytest.mark.slow
@pytest.mark.pg(17)
def test_damaged_full_backup_is_not_built_on_and_does_not_count(postgres, source, workdir):
    oid, place = source.add_tablespace("space", workdir / "space"), workdir / "place"
    source.sql("ALTER TABLE t SET TABLESPACE space")
    for name, options in (("1", []), ("2", [LATEST]), ("3", []), ("4", [LATEST])):
        bbpipe("backup", source.dsn, place / name, *options)
    (place / f"3/{oid}.tar").unlink()
    assert [name for name, problem in problems(place).items() if problem] == ["3", "4"]
    assert "damaged" in bbpipe("list", place).stdout
    assert removed(place, 1) == []
    assert bbpipe("verify", place, check=False).returncode == 3
    result = bbpipe("restore", place, workdir / "copy", check=False)
    assert (result.returncode, f"to take {place}/2" in result.stderr) == (3, True)
    assert "taking a full backup" in bbpipe("backup", source.dsn, place / "5", LATEST).stderr
    assert removed(place, 1) == ["1", "2"]
    bbpipe("restore", place, workdir / "copy", f"-T{workdir}/space={workdir}/new")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize(
    ("maker", "name", "how"),
    [
        ("bbpipe", "pg_wal.tar", "lost"),
        ("bbpipe", "base.tar", "cut"),
        ("bbpipe", "backup_manifest", "cut"),
        ("clone", "pg_wal/0*", "lost"),
        ("-Ft", "base.tar", "cut"),
        ("-Ft", "base.tar", "lost"),
        ("-Fp", "base/1/1259", "lost"),
    ],
)
@pytest.mark.sampled
def test_visibly_incomplete_backup_does_not_count(maker, name, how, source, workdir):
    bbpipe("backup", source.dsn, workdir / "sound")
    if maker.startswith("-F"):
        stock_backup(source, workdir / "newer", maker)
    else:
        bbpipe("clone" if maker == "clone" else "backup", source.dsn, workdir / "newer")
    path = min((workdir / "newer").glob(name))
    if how == "lost":
        path.unlink()
    else:
        # It ends in zeros, as a whole tar does.
        path.write_bytes(path.read_bytes()[: 3 * 8192] + bytes(1024))
    assert {name: bool(problem) for name, problem in problems(workdir).items()} == {"sound": False, "newer": True}
    assert removed(workdir, 1) == []


@pytest.mark.parametrize("wrong", ["server ahead", "both ahead", "both behind", "pg_basebackup ahead"])
@pytest.mark.slow
def test_wrong_clock_does_not_change_the_order(wrong, postgres, source, workdir):
    if not find_libfaketime():
        pytest.skip("needs libfaketime")
    place, environment = workdir / "place", clock_environment(365 if "ahead" in wrong else -365)
    for name in "123":
        is_wrong = name == ("1" if "ahead" in wrong else "3")
        source.start(environment=environment if is_wrong else {})
        source.sql(f"DELETE FROM t WHERE id = {name}")
        if "pg_basebackup" in wrong:
            stock_backup(source, place / name, "-Ft")
        else:
            bbpipe("backup", source.dsn, place / name, env=environment if is_wrong and "both" in wrong else {})
    assert list(problems(place)) == ["1", "2", "3"]
    assert "the clock disagrees" in bbpipe("restore", place, workdir / "copy").stderr
    assert_restores(postgres, workdir / "copy", source)
    assert removed(place, 1) == ["1", "2"]


def set_client_clock(backup, seconds, follows_seconds):
    with open(backup / "backup_manifest", "r+b") as manifest:
        record = replace(find_record(manifest.read()), client_seconds=seconds, follows_seconds=follows_seconds)
        assert add_record(manifest, record, record.parts)


@pytest.mark.slow
@pytest.mark.parametrize("maker", ["pg_basebackup", "clone"])
def test_backups_of_one_second_keep_their_order(maker, source, workdir):
    """The tar backups record that they follow their neighbours. The third has only its time, in whole seconds."""
    place = workdir / "place"
    for name in "1234":
        source.sql(f"DELETE FROM t WHERE id = {name}")
        if name != "3":
            bbpipe("backup", source.dsn, place / name)
        elif maker == "clone":
            bbpipe("clone", source.dsn, place / name)
        else:
            stock_backup(source, place / name, "-Ft")
    second = int(Place(Folder(str(place / "3"))).catalog.backups[0].order_seconds)
    if maker == "clone":
        set_client_clock(place / "3", second, None)
    for name, follows_seconds in (("1", 0), ("2", second), ("4", second + ORDER_STEP_SECONDS)):
        set_client_clock(place / name, second, follows_seconds)
    assert list(problems(place)) == ["1", "2", "3", "4"]
    shutil.rmtree(place / "4")
    assert f"taking {place}/3" in bbpipe("verify", place).stderr
    assert removed(place, 1) == ["1", "2"]


def test_backups_of_one_second_keep_their_order_across_a_restore(source, new_cluster, workdir):
    """The later one has the lower LSN, and a clone does not look at its neighbours."""
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "1")
    pass_segments(source, 3)
    bbpipe("backup", source.dsn, place / "abandoned")
    bbpipe("restore", place / "1", workdir / "revived")
    bbpipe("clone", new_cluster.adopt(workdir / "revived").dsn, place / "2")
    abandoned, revived = (find_record((place / name / "backup_manifest").read_bytes()) for name in ("abandoned", "2"))
    assert revived.client_seconds % 1
    set_client_clock(place / "abandoned", (int(revived.client_seconds) + revived.client_seconds) / 2, 0)
    set_client_clock(place / "1", int(abandoned.client_seconds) - 1, 0)
    assert list(problems(place)) == ["1", "abandoned", "2"]


@pytest.mark.slow
def test_after_a_restore_the_new_history_is_the_latest_and_the_old_one_stays(postgres, source, new_cluster, workdir):
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "1")
    pass_segments(source, 3)
    bbpipe("backup", source.dsn, place / "abandoned")
    bbpipe("restore", place / "1", workdir / "revived")
    revived = new_cluster.adopt(workdir / "revived")
    revived.sql("DELETE FROM t WHERE id > 10")
    bbpipe("backup", revived.dsn, place / "2")
    newer, further = ways_on(place, workdir, "rival-backup")
    assert f"{place}/abandoned" in further
    assert status_findings(place) == ["rival-backup"]
    bbpipe(*newer)
    assert_restores(postgres, workdir / "copy", revived)
    assert removed(place, 1) == ["1"]
    bbpipe("backup", revived.dsn, place / "3")
    assert status_findings(place) == []


@pytest.mark.slow
def test_future_clock_before_a_restore_does_not_bring_the_old_history_back(postgres, source, new_cluster, workdir):
    if not find_libfaketime():
        pytest.skip("needs libfaketime")
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "1", env=clock_environment(365))
    pass_segments(source, 3)
    bbpipe("clone", source.dsn, place / "abandoned")
    bbpipe("restore", place / "1", workdir / "revived")
    revived = new_cluster.adopt(workdir / "revived")
    revived.sql("DELETE FROM t WHERE id > 10")
    bbpipe("backup", revived.dsn, place / "2")
    assert list(problems(place)) == ["1", "abandoned", "2"]
    bbpipe("restore", place, workdir / "copy", "--accept=rival-backup")
    assert_restores(postgres, workdir / "copy", revived)
    bbpipe("clone", revived.dsn, place / "3")
    assert list(problems(place)) == ["1", "abandoned", "2", "3"]


def test_backup_without_a_manifest_is_not_dated_by_its_files(new_cluster, workdir):
    source = new_cluster(settings={"log_timezone": "Asia/Dubai"})
    bbpipe("backup", source.dsn, workdir / "old", "--set=source.manifest=off")
    bbpipe("backup", source.dsn, workdir / "new")
    for path in (workdir / "old").iterdir():
        os.utime(path, (time.time() + 60,) * 2)
    assert list(problems(workdir)) == ["old", "new"]


@pytest.mark.parametrize("later", ["no WAL", "stock, no WAL", pytest.param("doubtful", marks=pytest.mark.pg(17))])
@pytest.mark.slow
def test_last_backup_that_is_sure_to_restore_stays(later, source, workdir):
    place = workdir / "place"
    for name in ("old", "sure"):
        bbpipe("backup", source.dsn, place / name)
    if later == "no WAL":
        bbpipe("backup", source.dsn, place / "later", "--set=wal.method=none")
    elif later == "stock, no WAL":
        stock_backup(source, place / "later", "-Xnone")
    else:
        stock_backup(source, workdir / "stock", "-i", place / "sure/backup_manifest")
        bbpipe("restore", place / "sure", workdir / "stock", workdir / "combined", "--accept=may-lack-rows")
        bbpipe("restore", workdir / "combined", place / "later", "--set=target.type=tar")
    assert not any(problems(place).values())
    assert removed(place, 1) == ["old"]
    bbpipe("backup", source.dsn, place / "new")
    assert removed(place, 1) == ["sure", "later"]


@pytest.mark.slow
@pytest.mark.pg(17)
def test_backup_that_may_lack_rows_is_refused_until_accepted(postgres, source, workdir):
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "full")
    source.sql("DELETE FROM t WHERE id = 1")
    stock_backup(source, place / "unchecked", "-i", place / "full/backup_manifest")
    assert ways_on(place / "unchecked", workdir, "may-lack-rows")
    assert bbpipe("verify", place / "unchecked", check=False).returncode == 3
    bbpipe("verify", place / "unchecked", "--accept=may-lack-rows")
    assert status_findings(place) == ["may-lack-rows"]
    _, accepting = ways_on(place, workdir, "may-lack-rows")
    bbpipe(*accepting)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
@pytest.mark.pg(17)
def test_backup_that_was_moved_and_linked_back_is_seen_and_keeps_its_chain(postgres, source, workdir):
    place = workdir / "place"
    for name in "12":
        source.sql(f"DELETE FROM t WHERE id = {name}")
        bbpipe("backup", source.dsn, place / name, LATEST)
    (place / "2").symlink_to((place / "2").rename(workdir / "other disk"))
    (place / "another name").symlink_to("1")
    assert problems(place) == {"1": None, "2": None}
    bbpipe("restore", place, workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)
    bbpipe("backup", source.dsn, place / "3")
    assert removed(place, 1) == []


def test_restored_directory_and_second_copy_do_not_push_a_backup_out(source, workdir):
    for name in "12":
        bbpipe("backup", source.dsn, workdir / name)
    shutil.copytree(workdir / "2", workdir / "2 again")
    assert removed(workdir, 2) == []
    bbpipe("restore", workdir / "2", workdir / "about to be started")
    assert removed(workdir, 1) == ["1"]


@pytest.mark.pg(17)
def test_expire_stops_if_a_chain_breaks_while_it_looks(source, workdir):
    for name, options in (("old", []), ("new", []), ("new+1", [LATEST])):
        bbpipe("backup", source.dsn, workdir / name, *options)

    def look():
        return Expiry(Place(Folder(str(workdir))), RetentionRules(keep=1))

    first = look()
    assert [member.location for member in first.going] == [f"{workdir}/old"]
    (workdir / "new/base.tar").unlink()
    with pytest.raises(RunError, match="nothing was removed"):
        expire._check_again(first, look())


@pytest.mark.parametrize("fault", ["archived", "absent", "middle object lost", "last object lost"])
@pytest.mark.slow
def test_one_bad_old_backup_is_reported_and_the_rest_work(fault, s3, postgres, source, workdir):
    place = s3.place()
    bbpipe("backup", source.dsn, f"{place}/bad", "--set=s3.max_object_size=5MiB", env=s3.env)
    numbered = [name for name in s3.keys(f"{place}/bad") if name.startswith("base.tar.0")]
    if "lost" in fault:
        s3.delete(f"{place}/bad", numbered[0 if "middle" in fault else -1])
    time.sleep(1)  # A backup that cannot be read may build on any that started within its own second.
    bbpipe("backup", source.dsn, f"{place}/old", env=s3.env)

    def choose(method, path):
        return fault if "/bad/" in path and "lost" not in fault else None

    with unreliable(s3, choose) as store:
        bbpipe("backup", source.dsn, f"{place}/new", env=store.env)
        result = bbpipe("backup", source.dsn, f"{place}/newest", LATEST, "--json", env=store.env)
        assert (bool(result.report["parent"]), "bad cannot be used" in result.stderr) == (postgres.major >= 17, True)
        assert [name for name, problem in problems(place, env=store.env).items() if problem] == ["bad"]
        assert removed(place, 1 if postgres.major >= 17 else 2, env=store.env) == ["old"]
        assert bbpipe("verify", f"{place}/bad", env=store.env, check=False).returncode == (3 if "lost" in fault else 1)
        bbpipe("restore", place, workdir / "copy", env=store.env)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("maker", ["bbpipe", pytest.param("pg_basebackup", marks=pytest.mark.pg(17))])
@pytest.mark.slow
def test_list_takes_few_requests_for_each_backup_and_several_at_once(maker, s3, source, workdir):
    place, count = s3.place(), 12
    if maker == "bbpipe":
        bbpipe("backup", source.dsn, workdir / "one", "--compress=lz4", "--set=wal.method=fetch")
    else:
        stock_backup(source, workdir / "one", "-Ft", "-z")
    for number in range(count):
        for path in (workdir / "one").iterdir():
            s3.put(f"{place}/{number}", path.name, path.read_bytes())
    requests, company = [], threading.Barrier(4)

    def note(method, path):
        requests.append(path)
        # This passes only if four of them are in flight at once.
        if path.endswith("backup_manifest"):
            with suppress(threading.BrokenBarrierError):
                company.wait(30)

    with unreliable(s3, note) as store:
        assert list(problems(place, env=store.env).values()) == [None] * count
    # Nothing marks this place, so its pins and its archive are sought above it too.
    assert (company.broken, len(requests)) == (False, 17 + (2 * count if maker == "bbpipe" else 3 * count + 1))


@pytest.mark.slow
def test_restore_seeks_the_place_once_for_a_chain_whose_names_have_no_time(s3, source, workdir):
    place, requests = s3.place(), []
    bbpipe("backup", source.dsn, f"{place}/0", "--set=wal.method=fetch", env=s3.env)
    for number in range(1, 4):
        bbpipe("backup", source.dsn, f"{place}/{number}", "--set=wal.method=fetch", LATEST, env=s3.env)

    def searches(name):
        requests.clear()
        with unreliable(s3, lambda method, path: requests.append(path)) as store:
            bbpipe("restore", f"{place}/{name}", workdir / name, "--no-archive", env=store.env)
        return sum(WAL_ARCHIVE_NAME in path for path in requests)

    assert 0 < searches("1") == searches("3")
