"""A host without the identity compares with an encrypted parent, and the store learns no hash."""

import shutil

import pytest

from bbpipe.formats.map.hashes import hashes_of
from bbpipe.pgformats.control import nonce_in
from bbpipe.repository.backup import Backup
from bbpipe.repository.stores.folder import Folder
from harness.command import bbpipe
from harness.lives import QUIET, fill
from harness.proof import assert_restores


def compare(dsn, path, *options, **settings):
    return bbpipe("backup", dsn, path, "--compare", "--json", *options, **settings)


def test_nonce_is_the_one_that_postgresql_shows(primary):
    shown = primary.run("pg_controldata", "-D", primary.datadir).stdout
    assert f" {nonce_in((primary.datadir / 'global/pg_control').read_bytes()).hex()}\n" in shown


@pytest.mark.parametrize("way", [[], ["--connections=2"], ["--local"]], ids=["replication", "sql", "local"])
def test_host_without_the_identity_compares_and_stores_no_hash(way, postgres, new_cluster, workdir, key):
    source, place = new_cluster(settings=QUIET), workdir / "place"
    fill(source)
    for name in "123":
        source.sql(f"UPDATE t SET filler = '{name}' WHERE id % 5000 = {name}")
        report = compare(source.dsn, place / name, key.encrypt_to, *way).report
        assert report["compared"] is (None if name == "1" else True)
    seed = Backup.find(Folder(str(place / "1"))).record.hash_seed
    page_hash = hashes_of((source.datadir / source.path_of("t")).read_bytes()[50 * 8192 :][:8192], seed)
    assert page_hash in key.decrypt((place / "1/backup_map.age").read_bytes())
    for content in (path.read_bytes() for path in place.rglob("*") if path.is_file()):
        assert page_hash not in content
        assert page_hash.hex().encode() not in content
    bbpipe("restore", place, workdir / "copy", key.identity)
    assert_restores(postgres, workdir / "copy", source)


def test_role_that_may_read_no_file_gets_the_key_from_a_base_backup_once(postgres, new_cluster, workdir, key):
    source, home = new_cluster(), {"XDG_STATE_HOME": workdir / "state"}
    source.sql("CREATE ROLE copier LOGIN REPLICATION")
    dsn = source.dsn.replace("user=postgres", "user=copier")
    results = [compare(dsn, workdir / "place" / name, key.encrypt_to, env=home) for name in "123"]
    assert [result.report["compared"] for result in results] == [None, True, True]
    assert ["took a whole base backup" in result.stderr for result in results] == [False, True, False]
    [memo] = (workdir / "state/bbpipe").glob("*nonce*")
    assert memo.stat().st_mode & 0o777 == 0o600
    bbpipe("restore", workdir / "place", workdir / "copy", key.identity)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.sampled
@pytest.mark.parametrize("fault", ["swapped", "cut", "lost"])
def test_map_that_is_not_the_parents_own_is_never_compared_with(fault, postgres, new_cluster, workdir, key):
    source, place = new_cluster(settings=QUIET), workdir / "place"
    fill(source)
    compare(source.dsn, place / "1", key.encrypt_to)
    source.sql("UPDATE t SET filler = 'a' WHERE id = 9")
    compare(source.dsn, place / "2", key.encrypt_to)
    copy = place / "2/backup_map.age"
    if fault == "swapped":
        shutil.copy(place / "1/backup_map.age", copy)
    elif fault == "cut":
        copy.write_bytes(copy.read_bytes()[:-20])
    else:
        copy.unlink()
    bbpipe("restore", place, workdir / "copy", key.identity)
    assert_restores(postgres, workdir / "copy", source)
    result = compare(source.dsn, place / "3", key.encrypt_to)
    assert result.report["parent"] is None
    assert "taking a full backup" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "az"])
def test_copies_in_a_store_serve_as_parents_and_expire_whole(store, request, postgres, new_cluster, workdir, key):
    server = request.getfixturevalue(store)
    source, as_is, anew = new_cluster(settings=QUIET), server.place(), server.place()
    fill(source)
    for name in "12":
        compare(source.dsn, workdir / "place" / name, key.encrypt_to)
    bbpipe("copy", workdir / "place", as_is, env=server.env)
    bbpipe("copy", workdir / "place", anew, key.identity, key.encrypt_to, "--compress=lz4", env=server.env)
    source.sql("UPDATE t SET filler = 'a' WHERE id % 999 = 0")
    for number, place in enumerate((as_is, anew)):
        assert compare(source.dsn, f"{place}/3", key.encrypt_to, env=server.env).report["parent"] == f"{place}/2"
        assert compare(source.dsn, f"{place}/4", key.encrypt_to, env=server.env).report["parent"] == f"{place}/3"
        bbpipe("restore", place, workdir / f"copy{number}", key.identity, env=server.env)
        assert_restores(postgres, workdir / f"copy{number}", source)
    bbpipe("backup", source.dsn, f"{anew}/5", key.encrypt_to, env=server.env)
    bbpipe("expire", anew, "--keep=1", env=server.env)
    # Only an empty prefix takes a backup.
    bbpipe("backup", source.dsn, f"{anew}/3", key.encrypt_to, env=server.env)
