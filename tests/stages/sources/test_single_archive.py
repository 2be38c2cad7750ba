"""A single tar shows its manifest last. What that says still decides whether the restore finishes."""

from harness.command import bbpipe
from harness.streams import flip_bit


def test_stream_without_a_manifest_is_refused_until_accepted(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT 7")
    stream = bbpipe("backup", source.dsn, "-", "--set=source.manifest=off").stdout_bytes
    refused = bbpipe("restore", "-", workdir / "copy", input=stream, check=False)
    assert refused.returncode == 1
    assert "--accept no-manifest" in refused.stderr
    assert not (workdir / "copy/global/pg_control").exists()
    bbpipe("restore", "-", workdir / "copy", "--accept=no-manifest", input=stream)
    assert new_cluster.adopt(workdir / "copy").value("TABLE t") == 7


def test_stream_with_damaged_pages_is_refused_until_accepted(new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 1000)")
    path = source.datadir / source.path_of("t")
    source.stop()
    path.write_bytes(flip_bit(path.read_bytes(), 4000))
    stream = bbpipe("backup", source.start().dsn, "-", "--allow-damaged-pages", check=False).stdout_bytes
    refused = bbpipe("restore", "-", workdir / "copy", input=stream, check=False)
    assert refused.returncode == 3
    assert "--accept damaged-pages" in refused.stderr
    assert "damaged pages" in bbpipe("restore", "-", workdir / "copy", "--accept=damaged-pages", input=stream).stderr
