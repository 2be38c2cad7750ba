"""Single files and pages come out of any stored chain just as a restore gives them, or not at all."""

import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.errors import DamageError, RunError, UsageError
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.backup import Backup
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.files.cache import ENTRY_BYTES, Cache
from bbpipe.repository.files.chain import ChainReader
from bbpipe.repository.stores.folder import Folder
from harness.account import make_server_dir, scratch_dir
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.release import SECOND_RELEASE, release_program
from histories.server import drop_templates

CHANGED_BY_RESTORE = {"backup_label", "backup_manifest", "postgresql.auto.conf"}
STOCK_FORMS = ["-Fp", "-Ft", "-Ft -Z1"]
OWN_FORMS = ["--local", "--compress=gzip:1", "--compress=lz4 --set=target.range_hashes=false", "--compress=pages"]
ENCRYPTED_FORMS = ["", "--compress=zstd:1 --connections=2", "--compress=pages --local"]
RELATION = b"base/5/100"
LABEL = (
    "START WAL LOCATION: 0/{0}000028 (file 00000001000000000000000{0})\nCHECKPOINT LOCATION: 0/{0}000060\n"
    "BACKUP METHOD: streamed\nBACKUP FROM: primary\nSTART TIME: 2026-01-01 00:00:00 UTC\nLABEL: x\nSTART TIMELINE: 1\n"
)


class CountingFolder(Folder):
    def __init__(self, path):
        super().__init__(str(path))
        self.reads = []

    def read(self, piece):
        self.reads.append(piece)
        return super().read(piece)


def reader_of(*paths, keyring=NO_KEYS, **options):
    return ChainReader([Backup.find(Folder(str(path)), keyring) for path in paths], **options)


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        [byte] = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def files_in(copy):
    paths = [*copy.rglob("*"), *copy.glob("pg_tblspc/*/*/*/*")]
    names = {str(path.relative_to(copy)) for path in paths if path.is_file()} - CHANGED_BY_RESTORE
    return sorted(name for name in names if not name.startswith("pg_wal/"))


def change_tables(server, chance):
    for name in ("t0", "t1", "t2", "t3"):
        statements = [
            f"INSERT INTO {name} SELECT n, md5(n::text) FROM generate_series(1, {chance.randrange(9000)}) n",
            f"UPDATE {name} SET id = id WHERE id % 997 = {chance.randrange(997)}",
            f"DELETE FROM {name} WHERE ctid >= '({chance.randrange(100, 300)},0)'",
            f"VACUUM {name}",
        ]
        for statement in statements if chance.random() < 0.6 else chance.sample(statements, 1):
            server.sql(statement)
    server.sql("DROP TABLE IF EXISTS short_lived; CREATE TABLE short_lived AS SELECT 1")


@pytest.mark.pg(17)
@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_random_chain_reads_as_it_restores(seed, key, new_cluster, workdir):
    chance, is_encrypted = random.Random(seed), seed % 2 == 0
    forms = [*ENCRYPTED_FORMS] if is_encrypted else [*STOCK_FORMS, *OWN_FORMS]
    chance.shuffle(forms)
    # bbpipe doubts whatever builds on an incremental of pg_basebackup's.
    writing, reading = ([key.encrypt_to], [key.identity]) if is_encrypted else [["--accept=may-lack-rows"]] * 2
    server, space, chain = new_cluster(initdb_args=SMALL_SEGMENTS), workdir / "space", []
    drop_templates(server)
    server.sql("ALTER SYSTEM SET wal_keep_size = '1GB'")
    server.sql("SELECT pg_reload_conf()")
    server.add_tablespace("space", space)
    for number in range(4):
        rows = "SELECT n AS id, md5(n::text) FROM generate_series(1, 40000) n"
        server.sql(f"CREATE TABLE t{number} TABLESPACE {'space' if number % 2 else 'pg_default'} AS {rows}")
    for form in forms:
        path = make_server_dir(workdir / "place") / str(len(chain))
        if form in STOCK_FORMS:
            parent = [f"--incremental={each}/backup_manifest" for each in chain[-1:]]
            mapping = [f"-T{space}={space}{path.name}"] if form == "-Fp" else []
            server.run("pg_basebackup", "-D", path, "-cfast", "-N", *form.split(), *parent, *mapping)
        else:
            parent = [f"--incremental-from={each}" for each in chain[-1:]]
            bbpipe("backup", server.dsn, path, *form.split(), *parent, *writing)
        chain.append(path)
        change_tables(server, chance)
    copy, keyring = workdir / "copy", Keyring(identity_paths=[str(key.path)])
    old_space = Backup.find(Folder(str(chain[-1])), keyring).tablespaces.popitem()[1].decode()
    bbpipe("restore", chain[-1], copy, f"-T{old_space}={workdir}/copy-space", *reading)
    reader = reader_of(*chain, keyring=keyring, cache_bytes=16 * MIB)

    def compare(name):
        content, path, own_chance = (copy / name).read_bytes(), name.encode(), random.Random(name)
        first, count = own_chance.randrange(len(content) // PAGE_BYTES + 2), own_chance.randrange(40)
        assert reader.size(path) == len(content), name
        assert reader.read_pages(path, first, count) == content[first * PAGE_BYTES :][: count * PAGE_BYTES], name
        assert reader.read_file(path) == content, name
        assert reader.cached_bytes <= 16 * MIB

    names = files_in(copy)
    assert len([name for name in names if name.startswith("pg_tblspc/")]) >= 2
    # A compressed archive without a map is decompressed anew for each step back, so only some files come out of order.
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(compare, chance.sample(names, 30)))
    for name, _ in Backup.find(Folder(str(chain[0])), keyring).open_files(Cache(0, len)).listing().sizes():
        if name.decode() in names:
            compare(names.pop(names.index(name.decode())))
    for name in names:
        compare(name)
    assert reader.size(server.path_of("short_lived").encode()) is None
    assert reader.damaged_maps == {}


def write_plain_backup(path, number, files, algorithm="crc32c"):
    """Backup 1 is a full one, and each other builds on the one before."""
    label = LABEL.format(number)
    if number > 1:
        label += f"INCREMENTAL FROM LSN: 0/{number - 1}000028\nINCREMENTAL FROM TLI: 1\n"
    encoder, manifest = ManifestEncoder(1), b""
    (path / "base/5").mkdir(parents=True)
    for name, content in {b"backup_label": label.encode(), **files}.items():
        (path / name.decode()).write_bytes(content)
        manifest += encoder.add(ManifestFile(name, len(content), algorithm, digest_of(algorithm, content)))
    (path / "backup_manifest").write_bytes(manifest + encoder.finish([WalRange(1, number << 24, (number << 24) + 99)]))
    return path


@pytest.mark.parametrize("seed", range(20))
def test_each_page_is_the_newest_or_zeros_past_a_truncation(seed, tmp_path):
    chance = random.Random(seed)
    pages = [chance.randbytes(PAGE_BYTES) for _ in range(chance.randrange(50))]
    chain = [write_plain_backup(tmp_path / "1", 1, {RELATION: b"".join(pages)})]
    for number in range(2, chance.randint(3, 6)):
        changed = {
            block: chance.randbytes(PAGE_BYTES) for block in sorted(chance.sample(range(60), chance.randrange(9)))
        }
        header = IncrementalHeader(chance.randrange(60), list(changed))
        kept = dict(enumerate(pages[: header.truncation_blocks])) | changed
        pages = [kept.get(block, bytes(PAGE_BYTES)) for block in range(header.result_blocks)]
        patch = {b"base/5/INCREMENTAL.100": encode_header(header) + b"".join(changed.values())}
        chain.append(write_plain_backup(tmp_path / str(number), number, patch))
    reader = reader_of(*chain, cache_bytes=chance.choice([0, MIB]))

    assert reader.read_file(RELATION) == b"".join(pages)
    for first, count in (chance.sample(range(65), 2) for _ in range(10)):
        assert reader.read_pages(RELATION, first, count) == b"".join(pages[first : first + count])


def test_what_cannot_be_vouched_for_is_refused(tmp_path):
    content, patch = random.Random(0).randbytes(MIB), encode_header(IncrementalHeader(1, []))
    full = write_plain_backup(tmp_path / "1", 1, {RELATION: content, b"base/5/101": b"lost"})
    second = write_plain_backup(tmp_path / "2", 2, {b"base/5/INCREMENTAL.102": patch})
    third = write_plain_backup(tmp_path / "3", 3, {})
    unsummed = write_plain_backup(tmp_path / "unsummed", 1, {RELATION: content}, "none")
    (full / "base/5/101").unlink()
    earlier = reader_of(full, cache_bytes=100_000)
    assert earlier.read_pages(RELATION, 0, 1) == content[:PAGE_BYTES]
    flip_byte(full / RELATION.decode(), MIB - 1)

    with pytest.raises(DamageError, match="what it held when it was checked"):
        earlier.read_pages(RELATION, 127, 1)
    with pytest.raises(DamageError, match="its checksum in the manifest"):
        reader_of(full).read_pages(RELATION, 0, 1)
    with pytest.raises(DamageError, match="is missing"):
        reader_of(full).size(b"base/5/101")
    with pytest.raises(DamageError, match="no earlier backup"):
        reader_of(full, second).size(b"base/5/102")
    with pytest.raises(FileNotFoundError):
        reader_of(full, second).read_pages(RELATION, 0, 1)
    with pytest.raises(UsageError, match="does not build on"):
        reader_of(full, third)
    with pytest.raises(UsageError, match="is an incremental backup"):
        reader_of(second)
    with pytest.raises(RunError, match="has no checksum"):
        reader_of(unsummed).read_file(RELATION)
    assert reader_of(unsummed, allows_unchecked=True).read_file(RELATION) == content


@pytest.fixture(scope="module")
def backups(primary):
    """The path of a large table, what it held, and a folder with one backup in three compressions."""
    with scratch_dir() as home:
        bbpipe("backup", primary.dsn, home / "pages", "--compress=pages", "--local")
        bbpipe("copy", home / "pages", home / "none", "--compress=none")
        bbpipe("copy", home / "none", home / "lz4", "--compress=lz4")
        bbpipe("restore", home / "none", home / "copy")
        table = primary.path_of("pgbench_accounts")
        yield table.encode(), (home / "copy" / table).read_bytes(), home


@pytest.mark.parametrize("name", ["none", "pages"])
def test_pages_take_one_request_and_are_then_cached(name, backups):
    table, content, home = backups
    store = CountingFolder(home / name)
    reader = ChainReader([Backup.find(store)])
    reader.read_pages(table, 0, 1)
    assert sum(piece.length for piece in store.reads) < 2 * MIB
    store.reads.clear()

    assert reader.read_pages(table, 1000, 1000) == content[1000 * PAGE_BYTES : 2000 * PAGE_BYTES]
    assert reader.read_pages(table, 1500, 3) == content[1500 * PAGE_BYTES : 1503 * PAGE_BYTES]
    assert len(store.reads) <= 2, "one for the hashes, and one for the frames"


@pytest.mark.parametrize("name", ["none", "lz4", "pages"])
def test_damaged_page_is_an_error_and_spares_the_others(name, backups, workdir):
    table, content, home = backups
    damaged = shutil.copytree(home / name, workdir / name)
    backup = Backup.find(Folder(str(damaged)))
    start = backup.map.find(0, table).content_offset + 1000 * PAGE_BYTES
    [frame] = backup.map.frames(0, start, start + 1)
    flip_byte(damaged / backup.archives[0].file.name, frame.stored_offset + frame.stored_bytes // 2)
    reader = reader_of(damaged)

    with pytest.raises(DamageError):
        reader.read_pages(table, 400, 1200)
    assert reader.read_pages(table, 2000, 9) == content[2000 * PAGE_BYTES : 2009 * PAGE_BYTES]


def test_label_is_read_despite_damage_later_in_its_frame(primary, workdir):
    bbpipe("backup", primary.dsn, workdir / "backup", "--compress=lz4", "--set=wal.method=none")
    frame = next(Backup.find(Folder(f"{workdir}/backup")).map.frames(0))
    with (workdir / "backup/base.tar.lz4").open("r+b") as archive:
        archive.seek(frame.stored_bytes - 1000)
        archive.write(b"\xff" * 1000)
    backup = Backup.find(Folder(f"{workdir}/backup"))

    assert backup.label.start == backup.record.start
    assert backup.tablespaces == {}


def test_damaged_map_costs_only_time(backups, workdir):
    table, content, home = backups
    damaged = shutil.copytree(home / "lz4", workdir / "lz4")
    pointer = Backup.find(Folder(str(damaged))).record.map
    flip_byte(damaged / "base.tar.lz4", pointer.offset + pointer.prefix_bytes)
    reader = reader_of(damaged)

    assert reader.read_file(table) == content
    assert reader.read_file(b"postgresql.conf") == (home / "copy/postgresql.conf").read_bytes()
    assert list(reader.damaged_maps) == [str(damaged)]


@pytest.mark.slow
def test_local_backup_of_an_earlier_release_is_read_by_its_spans(primary, workdir):
    options = ["--local", "--compress=lz4"]
    bbpipe("backup", primary.dsn, workdir / "old", *options, program=release_program(SECOND_RELEASE))
    bbpipe("restore", workdir / "old", workdir / "copy")
    store = CountingFolder(workdir / "old")
    backup = Backup.find(store)

    assert backup.label.start == backup.record.start
    assert backup.control.system_id == backup.record.system_id
    assert sum(piece.length for piece in store.reads if piece.name == b"base.tar.lz4") < backup.archives[0].file.size
    reader = ChainReader([backup], 8 * MIB)
    for name in ("postgresql.conf", primary.path_of("pgbench_accounts_pkey"), primary.path_of("pgbench_accounts")):
        assert reader.read_file(name.encode()) == (workdir / "copy" / name).read_bytes()


def test_cache_loads_once_for_all_threads_and_keeps_no_failure():
    cache, runs, start = Cache(10 * (ENTRY_BYTES + 1), len), [], threading.Barrier(4)

    def load(run):
        runs.append(run)
        if len(runs) == 1:
            raise RunError("the store is away")
        return [b"%d" % number for number in run]

    def get(_):
        start.wait()
        try:
            return cache.get_all(range(8), load)
        except RunError:
            return cache.get_all(range(8), load)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(get, range(4))) == [[b"%d" % number for number in range(8)]] * 4
    assert sorted(number for run in runs[1:] for number in run) == list(range(8))
    cache.get_all(range(8, 14), lambda run: [b"x"] * len(run))
    assert cache.held_bytes == 10 * (ENTRY_BYTES + 1)
