"""No wrong block is kept or made up. Only rows can show that, and reading the source first would hide it."""

import json
import os
import random
import struct

import pytest

from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.relations import SEGMENT_BLOCKS, incremental_path
from bbpipe.pgformats.tar import Kind
from harness.breaks import break_once_kept
from harness.command import bbpipe
from harness.lives import QUIET, before_query, fill, shrink_across_checkpoints
from harness.proof import assert_restores, combine_with_postgresql
from harness.relay import Message, Relay
from harness.streams import edit_backup, member
from harness.trees import listing

pytestmark = pytest.mark.pg(17)
TABLES, ROWS = [f"t{number}" for number in range(8)], 10_000
UNSUMMED = "--set=source.manifest_checksums=none"


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings=QUIET)
    for table in TABLES:
        fill(cluster, table, ROWS)
    return cluster


@pytest.fixture
def stopped_standby(source):
    standby = source.make_standby()
    standby.restartpoint(source)
    standby.stop()
    return standby


def shrink_all(source):
    for table in TABLES:
        shrink_across_checkpoints(source, table, ROWS)


@pytest.mark.slow
def test_truncation_and_growth_in_different_summaries(postgres, source, stopped_standby, workdir):
    bbpipe("backup", source.dsn, workdir / "full")
    break_once_kept("clone", source, workdir / "resumed", source.path_of(TABLES[-1]))
    shrink_all(source)
    ways = {"more": [], "packed": ["--set=source.compression=gzip:1"], "local": ["--local"]}
    for name, options in ways.items():
        said = bbpipe("backup", source.dsn, workdir / name, f"--incremental-from={workdir}/full", *options).stderr
        assert "warning" not in said
        assert "warning" not in bbpipe("restore", workdir / name, workdir / f"copies/{name}").stderr
    assert bbpipe("clone", source.dsn, workdir / "resumed", "--json").report["kept_files"]
    assert bbpipe("refresh", source.dsn, stopped_standby.datadir, "--json").report["kept_files"]
    combined = combine_with_postgresql(postgres, workdir, "full", "more")
    for copy in (*(workdir / "copies").iterdir(), combined, workdir / "resumed", stopped_standby.datadir):
        assert_restores(postgres, copy, source)


@pytest.mark.parametrize("command", ["backup", "refresh"])
@pytest.mark.slow
def test_truncation_after_the_manifest_was_uploaded(command, postgres, source, stopped_standby, workdir):
    bbpipe("backup", source.dsn, workdir / "full")
    with before_query(source, b"BASE_BACKUP", lambda: shrink_all(source)) as relay:
        if command == "backup":
            bbpipe("backup", relay.dsn, workdir / "more", "--incremental-from=latest")
            bbpipe("restore", workdir / "more", copy := workdir / "copy")
        else:
            bbpipe("refresh", relay.dsn, copy := stopped_standby.datadir)
    assert_restores(postgres, copy, source)


def leaving_out_blocks(postgres, source, table):
    name = incremental_path(source.path_of(table).encode())

    def edit(whole):
        [length] = struct.unpack_from("<I", whole, 512 + 8)
        return member(Kind.FILE, name, encode_header(IncrementalHeader(length, [])))

    return edit_backup(source.port, postgres.major, name, edit)


def test_server_that_leaves_out_a_changed_block_is_caught(postgres, source, stopped_standby, workdir):
    bbpipe("backup", source.dsn, workdir / "full")
    source.sql("UPDATE t0 SET id = 0 WHERE id = 5000")
    unlisted = "--set=source.manifest=off"
    with leaving_out_blocks(postgres, source, "t0") as relay:
        for target, attempts in ((workdir / "more", 4), ("-", 1)):
            options = [f"--incremental-from={workdir}/full", unlisted, "--progress=json"]
            result = bbpipe("backup", relay.dsn, target, *options, check=False)
            report = json.loads(result.stderr.splitlines()[-1])
            assert (result.returncode, report["attempts"], "left out blocks" in result.stderr) == (1, attempts, True)
        assert os.listdir(workdir) == ["full"]
        assert bbpipe("refresh", relay.dsn, stopped_standby.datadir, unlisted, "--json").report["attempts"] == 2
    stopped_standby.start().wait_for_catchup(source)
    assert stopped_standby.digest() == source.digest()


@pytest.mark.parametrize("reads_back", ["false", "true"])
def test_rule_10_refresh_fetches_a_file_that_was_cut(reads_back, postgres, source, stopped_standby):
    os.truncate(stopped_standby.datadir / source.path_of("t0"), 10 * 8192)
    source.sql("UPDATE t1 SET filler = 'new' WHERE id % 70 = 0")
    result = bbpipe("refresh", source.dsn, stopped_standby.datadir, f"--set=target.read_back={reads_back}", "--json")
    assert (result.report["attempts"], "shorter here" in result.stderr) == (2, True)
    assert result.report["kept_files"] > 400
    assert_restores(postgres, stopped_standby.datadir, source)


@pytest.mark.parametrize("checksums", [True, False])
@pytest.mark.sampled
def test_read_back_fetches_a_file_with_a_bad_page(checksums, postgres, new_cluster):
    source = new_cluster(settings=QUIET, checksums=checksums)
    damage = {"rubbish": (0, random.Random(1).randbytes(8192)), "half_new": (0, bytes(512))}
    if checksums:
        damage |= {"one_byte": (5000, b"?"), "future": (0, b"\x7f" * 8)}
    for table in damage:
        fill(source, table, 1000)
    standby = source.make_standby()
    standby.restartpoint(source)
    standby.stop()
    for table, (offset, data) in damage.items():
        with (standby.datadir / source.path_of(table)).open("r+b") as file:
            file.seek(3 * 8192 + offset)
            file.write(data)
    said = bbpipe("refresh", source.dsn, standby.datadir, "--set=target.read_back=true").stderr
    assert f"{len(damage)} file(s) must come whole" in said
    assert_restores(postgres, standby.datadir, source)


def test_length_past_a_segments_end_is_taken_as_that_end(postgres, source, workdir):
    """PostgreSQL 17.0 to 17.7 send it for the full segments before a truncation. Here a relay does."""
    name = incremental_path(source.path_of("t0").encode())
    too_long, no_map = encode_header(IncrementalHeader(SEGMENT_BLOCKS + 9, [])), "--set=target.verbatim=true"
    bbpipe("backup", source.dsn, workdir / "full")
    with edit_backup(source.port, postgres.major, name, lambda whole: member(Kind.FILE, name, too_long)) as relay:
        bbpipe("backup", relay.dsn, workdir / "more", "--incremental-from=latest", UNSUMMED, no_map)
    archive, mended = workdir / "more/base.tar", encode_header(IncrementalHeader(SEGMENT_BLOCKS, []))
    assert archive.read_bytes().count(mended) == 1
    # So it is stored where the server compresses, or where pg_basebackup took it.
    archive.write_bytes(archive.read_bytes().replace(mended, too_long))
    bbpipe("verify", workdir / "more")
    bbpipe("restore", workdir / "more", workdir / "copy")
    assert (workdir / "copy" / source.path_of("t0")).stat().st_size == 1 << 30

    archive.write_bytes(archive.read_bytes().replace(too_long, b"\0" + too_long[1:]))
    for command in (["verify", workdir / "more"], ["restore", workdir / "more", workdir / "refused"]):
        result = bbpipe(*command, check=False)
        assert (result.returncode, "magic number" in result.stderr) == (3, True)


def test_server_with_another_segment_size_is_copied_in_full_or_refused(source, stopped_standby, workdir):
    def built_otherwise(message):
        return Message(message.kind, message.body.replace(b"1GB", b"4GB"))

    bbpipe("backup", source.dsn, workdir / "place/full")
    before = listing(stopped_standby.datadir)
    with Relay(source.port, only="SHOW segment_size", rewrite_message=built_otherwise) as relay:
        results = [
            bbpipe("backup", relay.dsn, workdir / "place/next", "--incremental-from=latest", "--json"),
            bbpipe("clone", relay.dsn, workdir / "clone"),
            bbpipe("backup", relay.dsn, workdir / "no", f"--incremental-from={workdir}/place/full", check=False),
            bbpipe("refresh", relay.dsn, stopped_standby.datadir, check=False),
        ]
    assert [result.returncode for result in results] == [0, 0, 1, 1]
    assert all("another page or segment size" in result.stderr for result in results)
    assert (results[0].report["parent"], listing(stopped_standby.datadir)) == (None, before)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["refresh", "discard"])
def test_other_cluster_in_a_shared_tablespace_is_left_alone(command, postgres, source, workdir):
    source.add_tablespace("space", workdir / "space")
    source.sql("ALTER TABLE t0 SET TABLESPACE space")
    standby = source.make_standby()
    standby.restartpoint(source)
    standby.stop()
    [link] = (standby.datadir / "pg_tblspc").iterdir()
    other = link.resolve() / f"PG_{postgres.major - 1}_202307071"
    (other / "5").mkdir(parents=True)
    (other / "1").mkdir()
    for name in ("5/16384", "5/16384_vm"):
        (other / name).write_bytes(bytes(8192))
    before = listing(other)
    if command == "refresh":
        bbpipe("refresh", source.dsn, standby.datadir)
        assert_restores(postgres, standby.datadir, source)
    else:
        break_once_kept("refresh", source, standby.datadir, source.path_of("t0"))
        bbpipe("discard", standby.datadir)
        assert list(other.parent.iterdir()) == [other]
    assert listing(other) == before
