"""What the server is to compress with is for the server to judge."""

import subprocess

import pytest

from harness.command import bbpipe

STAND_IN = {"program": "bbpipe-basebackup", "check": False}


@pytest.mark.pg(15)
@pytest.mark.parametrize("spec", ["gzip:", "gzip:LEVEL=1", "gzip:level=1 ", "gzip:1', WAL) --", "none:1"])
def test_server_judges_its_compression_spec(spec, primary, workdir):
    options = ["-d", primary.dsn, "-D", workdir / "copy", "-cfast", "-Ft", f"--compress=server-{spec}"]
    stock = subprocess.run(primary.command("pg_basebackup", *options), capture_output=True, text=True)
    answer = stock.stderr.splitlines()[0].partition("ERROR:")[2]
    result = bbpipe(*options, **STAND_IN)
    assert (result.returncode, "compression" in answer, answer in result.stderr) == (1, True, True), result.stderr


def test_pages_is_refused_as_pg_basebackup_refuses_it(workdir):
    result = bbpipe("-h", "/nowhere", "-D", workdir / "copy", "-Ft", "-Z", "pages", **STAND_IN)
    assert result.returncode == 1
    assert 'unrecognized compression algorithm: "pages"' in result.stderr
