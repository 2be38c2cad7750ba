"""One bad page need not leave a site without a backup, and never costs it the last sound one."""

import json
import random
import time

import pytest

from bbpipe.pgformats.backup_warnings import damaged_page
from bbpipe.pgformats.wire import ServerReport
from harness.archiving import archive_now
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.damage import put_rubbish
from harness.marks import mark, marking_server, recover, status_findings, ways_on
from harness.proof import verifybackup

ALLOW = "--allow-damaged-pages"


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(initdb_args=SMALL_SEGMENTS, settings={"autovacuum": "off"})
    cluster.sql("CREATE TABLE bad AS SELECT generate_series(1, 5000) AS n; CREATE TABLE good AS TABLE bad")
    return cluster


def damage(source):
    path = source.path_of("bad")
    source.stop()
    for block in (3, 11):
        put_rubbish(source.datadir / path, block, random.Random(block))
        # A page from the future would be excused.
        with (source.datadir / path).open("r+b") as file:
            file.seek(block * 8192)
            file.write(bytes(8))
    source.start()
    return {path: [3, 11]}


@pytest.mark.slow
@pytest.mark.parametrize("way", [[], ["--local"], ["--connections=2"]], ids=["replication", "local", "sql"])
def test_backup_is_finished_and_marked_and_restores_once_accepted(way, postgres, source, new_cluster, place, workdir):
    bbpipe("backup", source.dsn, place / "sound", "--compress=lz4")
    blocks = damage(source)
    result = bbpipe("backup", source.dsn, place / "marked", "--compress=lz4", ALLOW, *way, "--json", check=False)
    assert (result.returncode, result.report["damaged_pages"]) == (3, blocks)
    listed = bbpipe("list", place, "--json").report[-1]
    assert (listed["finished"], listed["damaged_pages"]) == (True, blocks)
    assert listed["doubt"] is None

    sound, accepting = ways_on(place, workdir, "damaged-pages")
    assert f"{place}/sound" in sound
    restored = bbpipe(*accepting)
    assert f'is damaged: its source had damaged pages ("{next(iter(blocks))}", block 3, 11)' in restored.stderr
    verifybackup(postgres, workdir / "copy")
    assert new_cluster.adopt(workdir / "copy").value("SELECT count(*) FROM good") == 5000

    piped = bbpipe("backup", source.dsn, "-", "--compress=lz4", ALLOW, *way, check=False)
    assert piped.returncode == 3
    assert (
        "damaged pages"
        in bbpipe("restore", "-", workdir / "piped", "--accept=damaged-pages", input=piped.stdout_bytes).stderr
    )


def test_sound_backup_is_taken_if_its_wal_reaches_as_far(postgres, new_cluster, place, workdir):
    source = marking_server(new_cluster, place)
    source.sql("CREATE TABLE bad AS SELECT generate_series(1, 5000) AS n")
    bbpipe("backup", source.dsn, place / "sound", "--compress=lz4")
    damage(source)
    assert bbpipe("backup", source.dsn, place / "marked", "--compress=lz4", ALLOW, check=False).returncode == 3
    mark(source, 1)
    archive_now(source)
    assert recover(postgres, place, workdir) == ("sound", [1])
    assert status_findings(place) == ["backup-passed-over"]


@pytest.mark.slow
def test_marked_backups_never_push_out_the_last_sound_one(source, s3, key):
    place, options = s3.place(), {"env": s3.env, "check": False}
    backup = [
        "--compress=lz4",
        f"--encrypt-to={key.recipient}",
        ALLOW,
        "--incremental-from=latest",
        "--set=source.full_after_days=0",
    ]
    codes = [bbpipe("backup", source.dsn, f"{place}/0", *backup, **options).returncode]
    damage(source)
    codes += [bbpipe("backup", source.dsn, f"{place}/{name}", *backup, **options).returncode for name in "12"]
    assert codes == [0, 3, 3]
    time.sleep(1)  # A backup's end is recorded as the next whole second.
    assert bbpipe("expire", place, "--keep-days=0.0000001", "--dry-run", "--json", **options).report["removed"] == [
        f"{place}/1"
    ]
    assert bbpipe("expire", place, "--keep=1", "--json", **options).report["removed"] == [f"{place}/1"]
    assert bbpipe("verify", place, f"--identity={key.path}", **options).returncode == 3
    status = bbpipe("status", place, "--json", **options)
    assert (status.returncode, status.report["clusters"][0]["last_good_backup"]["location"]) == (1, f"{place}/0")


@pytest.mark.pg(17)
def test_nothing_builds_on_a_marked_backup_and_its_copy_keeps_the_mark(source, place, workdir):
    blocks = damage(source)
    refused = bbpipe("backup", source.dsn, workdir / "unfinished", "--compress=lz4", check=False)
    assert (refused.returncode, f"give {ALLOW}" in refused.stderr) == (3, True)
    bbpipe("backup", source.dsn, place / "a", "--compress=lz4", ALLOW, check=False)
    named = bbpipe("backup", source.dsn, place / "b", "--incremental-from", place / "a", "--dry-run", check=False)
    assert (named.returncode, "would inherit" in named.stderr) == (1, True)
    assert (
        "taking a full backup"
        in bbpipe("backup", source.dsn, place / "b", "--incremental-from=latest", "--dry-run").stderr
    )
    bbpipe("copy", place, workdir / "second")
    assert json.loads(bbpipe("list", workdir / "second", "--json").stdout)[0]["damaged_pages"] == blocks


@pytest.mark.parametrize("path", ["./base/5/16384.1", "/mnt/space/PG_18_202506291/5/16384_vm"])
def test_damaged_page_is_read_from_a_warning_in_any_language(path):
    def found(text):
        return damaged_page(ServerReport(False, "WARNING", "01000", text, None, None, "basebackup.c", "sendFile"))

    generator = random.Random(18)
    for _ in range(200):
        block, sums = generator.randrange(1 << 17), [f"{generator.randrange(1 << 16):X}" for _ in "ab"]
        for form in (
            'bad "{}", page {}: is {} not {}',
            "Fehler »{}«, Block {}: {}, aber {}",
            "« {} », n° {} : {} / {}",
            '"{}"の{}で: {}が{}です',
        ):
            assert found(form.format(path, block, *sums)) == (path.removeprefix("./").encode(), block)
    assert found(f'file "{path}" has 12 failures in all') is None
    assert found("17 failures in all") is None
