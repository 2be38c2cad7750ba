"""Every way of writing a tar backup gives it a map that says what standard tools find in its archives."""

import io
import random
import subprocess
import tarfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from bbpipe.contracts.directives import TurnBegins, TurnEnds
from bbpipe.contracts.sink import Discard
from bbpipe.formats.compression import Decompressor
from bbpipe.formats.map.blocks import MEMBER_PATH
from bbpipe.pgformats.archives import MAIN, WAL, Entry
from bbpipe.pgformats.incremental import IncrementalHeader, decode_header, encode_header
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline._native import array_hashes
from bbpipe.repository.backup import Backup
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.deferred.map_log import MapLog
from bbpipe.stages.filters.map_members import MapMembers
from harness.account import give_to_server, scratch_dir
from harness.cluster import Cluster
from harness.command import bbpipe, program_path
from harness.images import tmpfs
from harness.maps import StoredMap
from harness.proof import verify_tars

pytestmark = pytest.mark.needs("lz4", "zstd")
LARGE = b"large"
"""A file of several frames, which ends inside a page."""


@pytest.fixture(scope="module")
def source(postgres):
    with scratch_dir() as home, Cluster.create(postgres, home / "source") as cluster:
        cluster.add_tablespace("space", home / "space")
        cluster.sql("CREATE TABLE t TABLESPACE space AS SELECT generate_series(1, 20000) AS id")
        (cluster.datadir / LARGE.decode()).write_bytes(random.Random(0).randbytes(4999) * 1500)
        give_to_server(cluster.datadir)
        yield cluster


def stored_backup(folder: Path, keyring: Keyring = NO_KEYS) -> Backup:
    return Backup.find(Folder(str(folder)), keyring).decrypted


def assert_map_is_true(backup: Backup, *, has_hashes: bool = True) -> None:
    found = backup.map
    found.check()
    assert (found.seed is not None) == has_hashes
    for number in backup.archives.keys() - {WAL}:
        archive = backup.archives[number]
        tar = stored = archive.file.read(0, archive.file.size)
        if compression := archive.compression:
            command = [program_path("bbpipe-unpack")] if compression == "pages" else [compression, "-dc"]
            tar = subprocess.run(command, input=stored, capture_output=True, check=True).stdout
            for frame in found.frames(number):
                view = memoryview(stored)[frame.stored_offset :][: frame.stored_bytes]
                unpacked = b"".join(Decompressor(compression, span=True).feed(view))
                is_same = unpacked == tar[frame.tar_offset : frame.tar_offset + frame.tar_bytes]
                assert is_same
        with tarfile.open(fileobj=io.BytesIO(tar)) as listed:
            infos = listed.getmembers()
        if number == MAIN and compression in (None, "gzip"):
            assert infos.pop().name.encode() == MEMBER_PATH
        members = list(found.members(number))
        wanted = [(each.name.removeprefix("./").encode(), each.type, each.size, each.offset_data) for each in infos]
        assert [(each.path, each.kind.value, each.size, each.content_offset) for each in members] == wanted
        for member in members:
            content = memoryview(tar)[member.content_offset :][: member.size]
            pages = member.size // PAGE_BYTES if has_hashes and not member.path.startswith(b"pg_wal/") else 0
            hashes = array_hashes(content[: pages * PAGE_BYTES], pages, found.seed) if pages else b""
            assert found.hashes(member) == hashes
            is_incremental = member.path.rpartition(b"/")[2].startswith(b"INCREMENTAL.") and content[:1] == b"\x0d"
            assert member.incremental_header() == (decode_header(content, member.size) if is_incremental else None)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        "--compress=none --set=wal.method=fetch",
        "--compress=lz4",
        "--compress=pages --connections=3",
        "--compress=gzip:1 --local --set=io.readers=3",
        "--compress=none --connections=2",
    ],
)
def test_backup_has_a_true_map(options, postgres, source, workdir):
    bbpipe("backup", source.socket_dsn, workdir / "backup", *options.split())
    backup = stored_backup(workdir / "backup")
    assert_map_is_true(backup)
    if "pages" not in options:
        verify_tars(postgres, workdir / "backup")
    large = backup.map.find(MAIN, LARGE)
    _, *later_frames = backup.map.frames(MAIN, large.content_offset, large.content_offset + large.size)
    assert not any((frame.tar_offset - large.content_offset) % PAGE_BYTES for frame in later_frames)


def test_copy_gets_a_map_of_its_own_and_a_restore_gets_none(source, key, workdir):
    bbpipe("backup", source.dsn, workdir / "first", "--set=target.range_hashes=false")
    assert_map_is_true(stored_backup(workdir / "first"), has_hashes=False)
    bbpipe("copy", workdir / "first", workdir / "second", "--compress=zstd:1", "--set=io.readers=2", key.encrypt_to)
    assert_map_is_true(stored_backup(workdir / "second", Keyring([], [str(key.path)])))
    bbpipe("restore", workdir / "first", workdir / "copy", f"--set=target.tablespace_dir={workdir}/spaces")
    assert not (workdir / "copy" / MEMBER_PATH.decode()).exists()
    assert stored_backup(workdir / "copy").record.map is None


def test_lanes_may_share_a_file_and_its_header_and_end_their_turns_in_any_order(context):
    header = IncrementalHeader(9999, range(0, 4200, 2))
    content = encode_header(header).ljust(header.file_bytes, b"x")
    shared = Entry(MAIN, Kind.FILE, b"base/1/INCREMENTAL.8", len(content), 0o600)
    turns = [
        (Entry(16384, Kind.FILE, b"a", PAGE_BYTES + 1, 0o600), bytes(PAGE_BYTES + 1)),
        (replace(shared, part=range(PAGE_BYTES)), content[:PAGE_BYTES]),
        (replace(shared, part=range(PAGE_BYTES, len(content))), content[PAGE_BYTES:]),
        (Entry(MAIN, Kind.FILE, b"base/1/INCREMENTAL.9", 13, 0o600), b"only the name"),
        (Entry(16385, Kind.FILE, b"late", PAGE_BYTES, 0o600), bytes(PAGE_BYTES)),
    ]
    log = MapLog(2, seed=1)
    for lane in (1, 0):
        sink = MapMembers(Discard(context), context, log=log, lane=lane)
        for number in range(lane, len(turns), 2):
            entry, data = turns[number]
            sink.turn(TurnBegins(number))
            sink.open(entry)
            for piece in (data[:7], data[7:-1], data[-1:]):
                sink.write([memoryview(piece)])
            sink.close()
            sink.turn(TurnEnds())
    body = log.body(0, context)
    assert body.archives == [16384, MAIN]
    found = StoredMap(b"".join(body.pieces)).open()
    first, second = found.members(MAIN)
    assert list(first.incremental_header().blocks) == list(header.blocks)
    assert found.block_hashes(first) == array_hashes(b"x" * PAGE_BYTES, 1, log.seed) * len(header.blocks)
    assert second.incremental_header() is None


@pytest.mark.pg(17)
@pytest.mark.slow
def test_incremental_backup_has_a_true_map(new_cluster, workdir):
    source = new_cluster(settings={"summarize_wal": "on"})
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 20000) AS id")
    bbpipe("backup", source.dsn, workdir / "full", "--compress=lz4")
    source.sql("UPDATE t SET id = 0 WHERE id % 5000 = 1")
    bbpipe("backup", source.dsn, workdir / "next", f"--incremental-from={workdir}/full")
    backup = stored_backup(workdir / "next")
    assert_map_is_true(backup)
    assert any(header.blocks for each in backup.map.members(MAIN) if (header := each.incremental_header()))


@pytest.mark.root
def test_backup_is_finished_without_a_map_if_the_temporary_folder_is_full(source, workdir):
    with tmpfs(56 << 10) as small:
        result = bbpipe(
            "backup", source.dsn, workdir / "backup", "--compress=lz4", "--connections=2", env={"TMPDIR": small}
        )
    assert "this backup has no map" in result.stderr
    assert stored_backup(workdir / "backup").record.map is None
    bbpipe("verify", workdir / "backup")
