"""pg_hosts.conf, and the certificates that it names, work in a copy as they did in its source."""

import os
import shutil

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.hosts import hosts_lines
from bbpipe.pgformats.settings import read_configuration
from harness.account import give_to_server, make_server_dir
from harness.certificates import make_certificates
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.proof import verifybackup

SNI = {"ssl": "on", "ssl_sni": "on"}


@pytest.fixture
def source(new_cluster):
    """It has no server.crt, so only pg_hosts.conf can let it start with TLS."""
    made = new_cluster(settings=SNI, initdb_args=SMALL_SEGMENTS, start=False)
    made.certificates = make_certificates(made.datadir / "t l s")
    return made


def assert_serves_certificate(server, authority):
    with psycopg.connect(
        server.dsn, host="localhost", hostaddr="127.0.0.1", sslmode="verify-full", sslrootcert=str(authority)
    ) as connection:
        assert connection.pgconn.ssl_in_use


@pytest.mark.pg(19)
def test_paths_into_the_data_directory_become_the_copys_own(postgres, source, new_cluster, workdir):
    home, copy = source.datadir, workdir / "copy"
    (home / "hosts.d").mkdir()
    (home / "names").write_text(f"include_dir {home}/hosts.d\n")
    (home / "hosts.d/a.conf").write_text(
        f'other, localhost "{home}/t l s/server.crt" \\\n "{home}/t l s/server.key" "" # ours\n'
        f'* "t l s/client.crt" "{home}/t l s/client.key"'
    )
    source.configure({"hosts_file": home / "names"})
    give_to_server(home)
    assert "warning" not in bbpipe("backup", source.start().dsn, workdir / "backup").stderr
    source.stop()
    shutil.rmtree(home)

    assert "warning" not in bbpipe("restore", workdir / "backup", copy).stderr
    verifybackup(postgres, copy)
    assert_serves_certificate(new_cluster.adopt(copy), copy / "t l s/ca.crt")


@pytest.mark.pg(19)
def test_file_outside_the_data_directory_is_gathered_and_a_delta_leaves_it(source, new_cluster, workdir):
    etc, copy = make_server_dir(workdir / "etc"), workdir / "copy"
    (etc / "hosts").write_text("include more")
    (etc / "more").write_text('localhost "t l s/server.crt" "t l s/server.key"')
    source.configure({"hosts_file": etc / "hosts"})
    give_to_server(source.datadir)
    assert "warning" not in bbpipe("clone", source.start().dsn, copy, "--standby", "--slot=copy").stderr
    shutil.rmtree(etc)
    standby = new_cluster.adopt(copy)
    assert_serves_certificate(standby, source.certificates.ca)

    standby.stop()
    own = (copy / "pg_hosts.conf").read_bytes()
    source.sql("CREATE TABLE t AS SELECT 1")
    bbpipe("refresh", source.dsn, copy, "--delta")
    assert (copy / "pg_hosts.conf").read_bytes() == own
    standby.start().wait_for_catchup(source)
    assert standby.digest() == source.digest()


@pytest.mark.pg(19)
def test_certificate_outside_the_data_directory_is_named(source, workdir):
    outside = shutil.copy(source.certificates.server_cert, workdir)
    (source.datadir / "pg_hosts.conf").write_text(f'* {outside} "t l s/server.key"')
    give_to_server(source.datadir)
    said = bbpipe("backup", source.start().dsn, workdir / "backup").stderr
    assert f'the configuration names "{outside}", outside the data directory' in said
    assert "lacks" not in said


class OneFile:
    def __init__(self, content):
        self._content = content

    def read(self, path):
        return self._content if path == b"pg_hosts.conf" else None

    def names_in(self, folder):
        return None


def lines_of(content):
    return hosts_lines(read_configuration(OneFile(content)))


@given(st.lists(st.sampled_from([b"a", b" ", b'"', b",", b"#", b"\\", b"\n", b"include ", b"pg_hosts.conf", b"\xff"])))
def test_any_text_is_read_and_each_line_is_found_again_by_its_span(pieces):
    content = b"".join(pieces)
    for line in lines_of(content):
        assert lines_of(content[slice(*line.span)])[0].fields == line.fields


@given(st.binary(min_size=1).filter(lambda path: b"\n" not in path))
def test_any_path_that_is_written_reads_back(path):
    [line] = lines_of(b"a,  b certificate key authority command on")
    [changed] = lines_of(line.with_paths({2: path}))
    assert changed.paths == {1: "certificate", 2: os.fsdecode(path), 3: "authority"}
