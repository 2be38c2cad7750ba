"""What several lanes store together is one standard archive, and each lane does its share."""

import os
import subprocess
import threading
import zlib

import pytest

from bbpipe.formats.map.blocks import MEMBER_PATH
from bbpipe.pipeline.quantities import MIB
from harness.account import give_to_server, scratch_dir
from harness.cluster import Cluster
from harness.command import bbpipe
from harness.proof import assert_restores, verify_tars
from harness.unreliable import unreliable

FOUR_LANES = {"sql": ["--connections=4"], "local": ["--local", "--set=io.readers=4", "--set=io.cpu_weight=100"]}
DECOMPRESSORS = {"none": "cat", "lz4": "lz4 -dc", "zstd:1": "zstd -dc", "gzip:1": "gzip -dc"}


@pytest.fixture(scope="module")
def source(postgres):
    """It has a tablespace, an empty one, and a large file of an odd size that does not compress."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {"autovacuum": "off"}) as cluster:
        cluster.add_tablespace("space", home / "space")
        cluster.add_tablespace("unused", home / "unused")
        cluster.run("pgbench", "-iq", "-s3", "--index-tablespace=space")
        (cluster.datadir / "odd").write_bytes(os.urandom(11 * MIB + 777))
        give_to_server(cluster.datadir)
        yield cluster


def restore(source, location, home, **options):
    moves = [f"-T{source.datadir.parent}/{name}={home}/{name}" for name in ("space", "unused")]
    bbpipe("restore", location, home / "copy", *moves, **options)
    assert (home / "copy/odd").read_bytes() == (source.datadir / "odd").read_bytes()
    assert_restores(source.postgres, home / "copy", source)


def last_file(names):
    return [name for name in names.split() if name != MEMBER_PATH][-1]


def shares(report, role):
    counts = [stage["bytes"] for stage in report["stages"] if stage["name"].rpartition("-")[0] == role]
    return [count / sum(counts) for count in counts]


@pytest.mark.needs("lz4", "zstd")
@pytest.mark.parametrize(
    ("kind", "method"), [("sql", "none"), ("sql", "gzip:1"), ("local", "lz4"), ("local", "zstd:1")]
)
@pytest.mark.sampled
def test_folder_has_one_standard_archive_for_each_tablespace(kind, method, postgres, source, workdir):
    options = [*FOUR_LANES[kind], f"--compress={method}", "--set=io.cpus.read=0", "--set=io.cpus.write-2=0", "--json"]
    report = bbpipe("backup", source.dsn, workdir / "backup", *options).report
    for role in ("read", "splice" if method == "none" else "compress", "write"):
        assert len(found := shares(report, role)) == 4
        assert min(found) > 0
    [archive] = (workdir / "backup").glob("base.tar*")
    script = f"{DECOMPRESSORS[method]} <{archive} | tar -t"
    members = subprocess.run(["bash", "-o", "pipefail", "-c", script], capture_output=True, check=True)
    assert (members.stderr, last_file(members.stdout)) == (b"", b"global/pg_control")
    content = archive.read_bytes()
    if method == "gzip:1":
        (member := zlib.decompressobj(31)).decompress(content)
        assert (member.eof, member.unused_data) == (True, b"")
    verify_tars(postgres, workdir / "backup")
    restore(source, workdir / "backup", workdir)


def test_sha_checksums_keep_each_file_in_one_lane(postgres, source, workdir):
    options = ["--connections=3", "--set=source.manifest_checksums=sha256", "--set=io.memory=8MiB"]
    assert "one at a time" in bbpipe("backup", source.dsn, workdir / "backup", *options).stderr
    restore(source, workdir / "backup", workdir)


def test_numbered_objects_of_several_uploaders_make_one_archive(s3, source, workdir):
    place, options = s3.place(), [*FOUR_LANES["local"], "--set=s3.max_parts=2", "--json"]
    report = bbpipe("backup", source.dsn, place, *options, env=s3.env).report
    assert len(shares(report, "upload")) == 4
    names = [name for name in s3.keys(place) if name.startswith("base.tar")]
    joined = b"".join(s3.get(place, name) for name in names)
    members = subprocess.run(["tar", "-t"], input=joined, capture_output=True, check=True)
    assert (len(names) > 3, members.stderr, last_file(members.stdout)) == (True, b"", b"global/pg_control")
    assert not s3.uploads(place)
    restore(source, place, workdir, env=s3.env)


@pytest.mark.slow
def test_stored_backup_is_packed_anew_by_several_lanes(postgres, s3, source, workdir):
    def copy(origin, place, method):
        job = ["source.type=backup", f"source.path={origin}", "target.type=tar", f"target.path={place}", "io.readers=3"]
        options = [f"--set={each}" for each in [*job, f"target.compression={method}"]]
        report = bbpipe("run", "-c", "/dev/null", *options, "--json", env=s3.env).report
        assert sum(share > 0 for share in shares(report, "read")) > 1
        return report

    moves = [f"-T{source.datadir.parent}/{name}={workdir}/plain-{name}" for name in ("space", "unused")]
    bbpipe("clone", source.dsn, workdir / "plain", *moves)
    copy(workdir / "plain", workdir / "pages", "pages")
    bbpipe("verify", workdir / "pages")
    bbpipe("backup", source.dsn, workdir / "first", "--compress=pages", *FOUR_LANES["sql"])
    copy(workdir / "first", place := s3.place(), "none")
    copy(place, workdir / "gzip", "gzip:1")
    verify_tars(postgres, workdir / "gzip")
    restore(source, workdir / "gzip", workdir)


def test_sixteen_parts_are_in_flight_by_default(s3, new_cluster, workdir):
    source, place = new_cluster(), s3.place()
    with (source.datadir / "large").open("wb") as file:
        file.truncate(140 * MIB)
    give_to_server(source.datadir)

    waiting, enough = [], threading.Event()

    def hold_parts_until_sixteen_wait(method, path):
        if "base.tar" in path and "partNumber" in path:
            waiting.append(path)
            if len(waiting) >= 16:
                enough.set()
            assert enough.wait(20)

    with unreliable(s3, hold_parts_until_sixteen_wait) as relay:
        bbpipe("backup", source.dsn, place, "--set=s3.retry_seconds=0", "--set=s3.sign_parts=true", env=relay.env)
