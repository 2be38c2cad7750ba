"""Configuration outside the data directory goes into a copy, and a server starts on that as it is."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.gathered_settings import ConfigurationPaths, Gathering
from bbpipe.pgformats.settings import read_configuration
from harness.account import give_to_server, make_server_dir, scratch_dir
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.proof import assert_restores

WAYS = {"replication": [], "local": ["--local"], "sql": ["--connections=2"]}


@pytest.fixture(scope="module")
def debian(postgres):
    """As on Debian, with a stale postgresql.conf in the data directory, which an earlier restore would leave."""
    with scratch_dir() as home, Cluster.create(postgres, home / "data", {}, SMALL_SEGMENTS, start=False) as made:
        etc = make_server_dir(home / "etc/conf.d").parent
        own_paths = {"data_directory": made.datadir, "hba_file": etc / "pg_hba.conf", "external_pid_file": home / "pid"}
        made.configure({**own_paths, "work_mem": "5MB", "include_dir": "conf.d"})
        for name in ("postgresql.conf", "pg_hba.conf", "pg_ident.conf"):
            shutil.move(made.datadir / name, etc)
        (etc / "conf.d/site.conf").write_text("work_mem = 6MB\r\ninclude '../../more'")
        (home / "more").write_text("cluster_name = 'gathered'\nrecovery_target_name = 'old'\n")
        (made.datadir / "postgresql.conf").write_text("work_mem = 1MB\n")
        if postgres.major >= 16:
            (etc / "pg_hba.conf").rename(etc / "rules")
            (etc / "pg_hba.conf").write_text('include "rules" # all of them\n')
        give_to_server(home)
        with Cluster.adopt(postgres, etc) as cluster:
            cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 100) AS n; CREATE ROLE plain LOGIN REPLICATION")
            yield cluster


def assert_starts_by_itself(postgres, copy, source):
    assert_restores(postgres, copy, source)
    with Cluster.adopt(postgres, copy) as server:
        names = ("work_mem", "cluster_name", "data_directory", "hba_file", "recovery_target_name")
        assert [server.value(f"SHOW {name}") for name in names] == [
            "6MB",
            "gathered",
            str(copy),
            f"{copy}/pg_hba.conf",
            "",
        ]
    assert (source.datadir.parent / "pid").read_text().strip() == str(source.pid)


@pytest.mark.parametrize("way", WAYS)
def test_restored_backup_starts_with_the_sources_configuration(way, postgres, debian, workdir):
    assert "warning" not in bbpipe("backup", debian.dsn, workdir / "place/a", *WAYS[way]).stderr
    if postgres.major >= 17:
        bbpipe("backup", debian.dsn, workdir / "place/b", "--incremental-from=latest", "--compress=lz4", *WAYS[way])
    assert "warning" not in bbpipe("restore", workdir / "place", workdir / "copy").stderr
    assert_starts_by_itself(postgres, workdir / "copy", debian)


@pytest.mark.parametrize("way", ["replication", "sql"])
def test_clone_starts_with_it_too(way, postgres, debian, workdir):
    bbpipe("clone", debian.dsn, workdir / "copy", *WAYS[way])
    assert_starts_by_itself(postgres, workdir / "copy", debian)


def test_role_that_may_not_read_it_is_told_and_the_grants_in_the_docs_do(postgres, debian, workdir):
    debian.sql("GRANT pg_read_all_settings TO plain")
    assert "is not copied" in bbpipe("clone", f"{debian.dsn} user=plain", workdir / "copy", "--dry-run").stderr
    debian.sql(
        "GRANT pg_read_server_files TO plain; GRANT EXECUTE ON FUNCTION pg_ls_dir(text, boolean, boolean), "
        "pg_stat_file(text, boolean), pg_read_binary_file(text, bigint, bigint, boolean) TO plain"
    )
    bbpipe("clone", f"{debian.dsn} user=plain", workdir / "copy")
    assert_starts_by_itself(postgres, workdir / "copy", debian)


class MemoryFiles(dict):
    def read(self, path):
        return self.get(path)

    def names_in(self, folder):
        return [os.path.basename(path) for path in self if os.path.dirname(path) == folder] or None


LINES = st.sampled_from(
    [b"a = 1", b"a = 2\r", b"b 'x # y'", b"# include 'one'", b"INCLUDE = 'one'", b"include_dir d", b"include '/e/two'"]
)
CONTENTS = st.lists(LINES | st.binary(max_size=12), max_size=4).map(b"\n".join)


@given(st.lists(CONTENTS, min_size=6, max_size=6))
def test_gathered_file_sets_what_the_original_files_do(contents):
    names = [b"/e/main", b"/e/one", b"/e/two", b"/e/d/b.conf", b"/e/d/a.conf", b"/e/hba"]
    files = MemoryFiles(zip(names, contents, strict=True))
    paths = ConfigurationPaths(data_directory=b"/data", config_file=b"/e/main", hba_file=b"/e/hba", ident_file=b"/e/i")
    try:
        gathered = MemoryFiles(Gathering(paths, files).contents)
    except FormatError as error:
        assert "nested too deeply" in str(error)
        return
    original, copy = read_configuration(files, main=b"/e/main"), read_configuration(gathered)
    assert [(each.name, each.value) for each in copy.settings] == [
        (each.name, each.value) for each in original.settings
    ]
