"""What a backup's map spares a restore, and what it costs if the map or a frame is damaged."""

import random
import subprocess
from types import SimpleNamespace

import pytest

from bbpipe.formats.map.blocks import BLOCK_BYTES, MEMBER_PATH
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.archives import MAIN
from bbpipe.repository.backup import Backup
from bbpipe.repository.stores.folder import Folder
from harness.account import scratch_dir
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.damage import put_rubbish
from harness.proof import assert_restores
from harness.streams import flip_bit

MIB = 1 << 20
READERS = "--set=io.readers=3"
QUICK = "--set=io.sync=off"


@pytest.fixture(scope="module")
def full(postgres):
    """A full backup in lz4. Its table `kept` has enough pages to be divided, and to fill a block of hashes."""
    with (
        scratch_dir() as home,
        Cluster.create(postgres, home / "source", {"autovacuum": "off"}, SMALL_SEGMENTS) as source,
    ):
        for name, rows in [("kept", 9000), ("dropped", 1200)]:
            source.sql(f"CREATE TABLE {name} (id int, mark int, filler text) WITH (fillfactor = 10)")
            filler = "(SELECT string_agg(md5(id || ' ' || n), '') FROM generate_series(1, 50) AS n)"
            source.sql(f"INSERT INTO {name} SELECT id, 0, {filler} FROM generate_series(1, {rows}) AS id")
        source.sql("VACUUM FREEZE kept")
        bbpipe("backup", source.dsn, home / "place/full", "--compress=lz4", QUICK)
        path = source.path_of("kept")
        content = (source.datadir / path).read_bytes()
        yield SimpleNamespace(source=source, folder=home / "place/full", path=path, content=content)


def mapped(folder):
    backup = Backup.find(Folder(str(folder)))
    return backup.map, backup.map_pointer, folder / backup.archives[MAIN].file.name


def flip(archive, offset):
    archive.write_bytes(flip_bit(archive.read_bytes(), offset))


def copy_of(full, workdir):
    subprocess.run(["cp", "-a", full.folder, workdir / "backup"], check=True)
    return workdir / "backup"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar*"))


@pytest.mark.parametrize("method", ["none", "lz4", "gzip:1"])
def test_map_is_not_restored_and_its_loss_costs_only_time(method, new_cluster, workdir):
    source, backup = new_cluster(), workdir / "backup"
    bbpipe("backup", source.dsn, backup, f"--compress={method}", QUICK)
    _, pointer, archive = mapped(backup)
    if method == "none":
        options = ["--accept=no-manifest", "--set=wal.method=none", QUICK]
        bbpipe("restore", "-", workdir / "piped", *options, input=archive.read_bytes())
        assert not (workdir / "piped" / MEMBER_PATH.decode()).exists()
    # This also hits the frame's or the block's own header, which a decompressor would trip over.
    for offset in (pointer.offset, pointer.offset + pointer.stored_bytes - 1):
        flip(archive, offset)

    assert "map is damaged" in bbpipe("restore", backup, workdir / "copy", READERS, QUICK).stderr
    assert not (workdir / "copy" / MEMBER_PATH.decode()).exists()
    result = bbpipe("verify", backup, "--json", check=False)
    assert result.returncode == 3
    assert ["map is damaged" in error["message"] for error in result.report["errors"]] == [True]


@pytest.mark.parametrize("method", ["none", "gzip:1"])
def test_verify_reports_damage_around_the_map_that_stops_tar(method, new_cluster, workdir):
    backup = workdir / "backup"
    bbpipe("backup", new_cluster().dsn, backup, f"--compress={method}", QUICK)
    _, pointer, archive = mapped(backup)
    content = archive.read_bytes()
    damaged = [content[: pointer.offset + 100]]
    if method != "none":
        # The header, the length of the map's first deflate block, and that of the archive's last.
        damaged += [flip_bit(content, offset) for offset in (0, pointer.offset + 1, len(content) - 10)]

    for each in damaged:
        archive.write_bytes(each)
        assert subprocess.run(["tar", "-tf", archive], capture_output=True).returncode
        assert bbpipe("verify", backup, check=False).returncode == 3
    archive.write_bytes(damaged[0])
    bbpipe("restore", backup, workdir / "copy", QUICK)


def test_map_vouches_for_pages_that_the_manifest_has_no_checksum_for(new_cluster, workdir):
    source, backup = new_cluster(), workdir / "backup"
    bbpipe("backup", source.dsn, backup, "--compress=none", "--set=source.manifest_checksums=none", QUICK)
    backup_map, _, archive = mapped(backup)
    path = source.path_of("pg_proc")
    flip(archive, backup_map.find(MAIN, path.encode()).content_offset + 3 * 8192 + 5000)

    for command in ("restore", "copy"):
        result = bbpipe(command, backup, workdir / command, QUICK, check=False)
        assert result.returncode == 3
        assert f'page 3 of "{path}" does not match its hash' in result.stderr


def test_hashes_that_the_map_has_lost_are_made_again(full, workdir):
    backup, directory = copy_of(full, workdir), workdir / "directory"
    bbpipe("restore", backup, directory, READERS, QUICK)
    backup_map, pointer, archive = mapped(backup)
    block = backup_map.find(MAIN, full.path.encode()).first_hash * HASH_BYTES // BLOCK_BYTES + 1
    flip(archive, pointer.offset + block * (pointer.prefix_bytes + BLOCK_BYTES) + 100)
    for page in (3, 4500, 8990):
        put_rubbish(directory / full.path, page, random.Random(0))

    said = bbpipe("restore", backup, directory, "--delta", READERS).stderr

    assert "map is damaged" in said
    assert "read and compared" not in said
    is_right = (directory / full.path).read_bytes() == full.content
    assert is_right


def test_damaged_frame_is_named_and_costs_a_salvage_only_itself(full, workdir):
    backup = copy_of(full, workdir)
    backup_map, _, archive = mapped(backup)
    member = backup_map.find(MAIN, full.path.encode())
    frame = next(backup_map.frames(MAIN, member.content_offset + member.size // 2))
    flip(archive, frame.stored_offset)

    for name, options in [("refused", []), ("copy", ["--salvage"])]:
        result = bbpipe("restore", backup, workdir / name, READERS, QUICK, *options, check=False)
        assert result.returncode == 3
        assert f'in "{full.path}", which lacks {frame.tar_bytes} bytes' in result.stderr

    start = frame.tar_offset - member.content_offset
    wanted = full.content[:start] + bytes(frame.tar_bytes) + full.content[start + frame.tar_bytes :]
    is_right = (workdir / "copy" / full.path).read_bytes() == wanted
    assert is_right


@pytest.mark.pg(17)
def test_chain_fetches_no_frame_that_is_replaced_or_held(full, postgres, workdir):
    source, newer, copy = full.source, full.folder.with_name("newer"), workdir / "copy"
    backup_map, _, _ = mapped(full.folder)
    kept, dropped = (backup_map.find(MAIN, source.path_of(name).encode()) for name in ("kept", "dropped"))
    source.sql("UPDATE kept SET mark = 1 WHERE id BETWEEN 2000 AND 6000 OR id % 500 = 0; DROP TABLE dropped")
    bbpipe("backup", source.dsn, newer, "--incremental-from=latest", "--compress=pages", QUICK)

    def bytes_inside(start, stop):
        frames = backup_map.frames(MAIN, start, stop)
        return sum(each.stored_bytes for each in frames if start <= each.tar_offset <= stop - each.tar_bytes)

    replaced_bytes = bytes_inside(kept.content_offset + 2000 * 8192, kept.content_offset + 6000 * 8192)
    gone_bytes = bytes_inside(dropped.content_offset, dropped.end_offset)
    assert min(replaced_bytes, gone_bytes) > MIB
    everything = bbpipe("verify", newer, "--json").report["received_bytes"]
    assert everything >= size_of(full.folder) + size_of(newer) - 100

    report = bbpipe("restore", newer, copy, "--json", "--set=io.readers=1", QUICK).report
    assert report["received_bytes"] < everything - replaced_bytes - gone_bytes
    restored_bytes = sum(path.stat().st_size for path in copy.rglob("*") if path.is_file())
    assert report["written_bytes"] <= restored_bytes

    for page in (100, 4000):
        put_rubbish(copy / full.path, page, random.Random(0))
    delta = bbpipe("restore", newer, copy, "--delta", "--json", READERS).report
    assert delta["received_bytes"] < report["received_bytes"] / 3
    assert_restores(postgres, copy, source)
