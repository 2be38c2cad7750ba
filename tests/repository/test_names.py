"""Names in a place that are not UTF-8, or that only look like bbpipe's own."""

import os

import pytest

from bbpipe.repository.claim import remove_unfinished
from bbpipe.repository.place import Place
from bbpipe.repository.stores.folder import Folder
from harness.archiving import archive_now, recovered
from harness.command import bbpipe
from harness.lives import fill

LATIN_1 = os.fsdecode(b"caf\xe9")
ARABIC_ONE = "\N{ARABIC-INDIC DIGIT ONE}"


def test_name_that_is_not_utf8_is_carried_whole(workdir):
    folder = Folder(str(workdir)).child(LATIN_1)
    folder.make()
    for content in (b"first", b"second"):
        folder.put(LATIN_1, content)
    assert os.listdir(os.fsencode(workdir) + b"/caf\xe9") == [b"caf\xe9"]
    assert list(folder.items("caf")) == [LATIN_1]
    assert folder.get(LATIN_1) == b"second"
    folder.remove([LATIN_1])
    assert folder.items() == {}


def test_files_that_resemble_archives_outlast_an_unfinished_backup(workdir):
    strangers = {f"{ARABIC_ONE}.tar", "base.tar.\N{LATIN SMALL LETTER E WITH ACUTE}", f"base.tar.{LATIN_1}"}
    for name in (*strangers, "base.tar.unfinished"):
        (workdir / name).touch()
    remove_unfinished(Folder(str(workdir)))
    assert set(os.listdir(workdir)) == strangers


@pytest.mark.slow
def test_place_with_such_names_is_listed_expired_and_restored(server, place, postgres, workdir):
    old, new = place / LATIN_1 / "old", place / LATIN_1 / f"new {LATIN_1}"
    bbpipe("backup", server.dsn, old)
    bbpipe("backup", server.dsn, new)
    fill(server, rows=100)
    archive_now(server)
    wal = min(place.glob("bbpipe-wal/*/0*"))
    strangers = [
        *(folder / LATIN_1 for folder in (place, old, new, wal)),
        old / f"1{ARABIC_ONE}.tar",
        wal / f"{wal.name}00000001.{LATIN_1}.{'0' * 16}.spare",
    ]
    for path in strangers:
        path.touch()
        os.utime(path, (0, 0))

    assert len(bbpipe("list", place, "--json").report) == 2
    assert bbpipe("expire", place, "--keep=1", "--json").report["removed"] == [f"{place}/caf\\xe9/old"]
    assert [path for path in strangers if not path.exists()] == []
    assert not (old / "backup_manifest").exists()
    bbpipe("restore", place, workdir / "copy", "--no-archive")
    with recovered(postgres, workdir / "copy") as copy:
        assert copy.digest() == server.digest()


def test_backup_of_unknown_cluster_is_not_counted_in_a_place_whose_name_begins_alike(workdir):
    (workdir / "db/bbpipe-wal/1").mkdir(parents=True)
    (workdir / "db2/night").mkdir(parents=True)
    (workdir / "db2/night/base.tar").write_bytes(b"cut short")
    clusters = Place(Folder(str(workdir))).clusters
    assert {each.system_id: len(each.backups) for each in clusters} == {1: 0, None: 1}
