"""A server that has lost its timeline's history file can still be copied in full."""

import pytest

from harness.account import scratch_dir
from harness.cluster import Cluster
from harness.command import bbpipe, plain_run
from harness.proof import assert_restores

LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.fixture(scope="module")
def forgetful(postgres):
    """A server on its second timeline that has lost that timeline's history file, and a backup from before."""
    with scratch_dir() as home, Cluster.create(postgres, home / "first") as first:
        server = first.make_standby()
        server.promote()
        server.sql("CREATE TABLE t AS SELECT 1")
        bbpipe("clone", server.dsn, home / "earlier", "--set=io.sync=off")
        (server.datadir / "pg_wal/00000002.history").unlink()
        yield server, home / "earlier"


@pytest.mark.parametrize("options", [[], FETCH, LOCAL], ids=["stream", "fetch", "local"])
@pytest.mark.sampled
def test_full_copy_needs_no_history_file(options, postgres, forgetful, workdir):
    source, _ = forgetful
    result = bbpipe(*plain_run(source.dsn, workdir / "copy", *options))
    assert "lacks pg_wal/00000002.history" in result.stderr
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.pg(17)
@pytest.mark.parametrize("options", [[], LOCAL], ids=["replication", "local"])
def test_incremental_names_the_missing_history_file(options, forgetful, workdir):
    source, earlier = forgetful
    arguments = plain_run(source.dsn, workdir / "copy", f"--set=source.incremental_from={earlier}", *options, "--json")
    [error] = bbpipe(*arguments, check=False).report["errors"]
    assert ("pg_wal/00000002.history" in error["message"], "put that file back" in error["hint"]) == (True, True)
    said = bbpipe("backup", source.dsn, workdir / "place/1", "--incremental-from=latest", *options).stderr
    assert "taking a full backup" in said
