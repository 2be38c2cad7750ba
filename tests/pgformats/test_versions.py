"""One table knows what differs between PostgreSQL's versions, and a newer one is refused."""

import re
import subprocess
import time

import pytest

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.control import parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.versions import VERSIONS
from harness.archiving import archive_now
from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.marks import mark, recover
from harness.relay import Message, Relay
from harness.trees import listing


def test_newer_server_gets_a_clear_message(primary, workdir):
    def as_version_20(message):
        is_version = message.kind == b"S" and message.body.startswith(b"server_version\0")
        return Message(b"S", b"server_version\x0020.1\0") if is_version else message

    with Relay(primary.port, rewrite_message=as_version_20) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", check=False)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert "PostgreSQL 20, which is newer than this bbpipe" in result.stderr


def test_server_with_page_checksums_in_an_unknown_state_is_refused(primary, workdir):
    columns = []

    def half_way(message):
        if message.kind == b"T":
            columns.append(message.body)
        is_answer = message.kind == b"D" and b"data_checksums" in columns[-1]
        return Message(b"D", b"\0\1\0\0\0\x0dinprogress-on") if is_answer else message

    with Relay(primary.port, rewrite_message=half_way) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", check=False)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert "data_checksums = inprogress-on" in result.stderr


def test_control_file_reads_as_pg_controldata_shows_it(postgres, new_cluster):
    limits = {"max_connections": 31, "max_worker_processes": 7, "max_wal_senders": 9, "max_prepared_transactions": 3}
    server = new_cluster(settings=limits)
    server.stop()
    control = parse_control((server.datadir / "global/pg_control").read_bytes())
    output = subprocess.check_output([postgres.bin("pg_controldata"), server.datadir], text=True, env={"TZ": "UTC"})
    shown = {name: value.strip() for name, _, value in (line.partition(":") for line in output.splitlines())}

    assert control.major == postgres.major
    assert {name: getattr(control, name) for name in limits} == limits
    assert control.max_locks_per_transaction == VERSIONS[postgres.major].default_locks
    assert control.redo_lsn == parse_lsn(shown["Latest checkpoint's REDO location"])
    assert f"0:{control.checkpoint.next_xid}" == shown["Latest checkpoint's NextXID"]
    assert time.asctime(time.gmtime(control.checkpoint.seconds)) == shown["Time of latest checkpoint"]


def test_control_file_follows_pg_checksums_and_an_unknown_state_is_refused(postgres, new_cluster):
    """From 19, the file also has the state that initdb gave, which stays."""
    server = new_cluster(start=False)
    path = server.datadir / "global/pg_control"
    before = path.read_bytes()
    subprocess.run([postgres.bin("pg_checksums"), "--disable", "--no-sync", server.datadir], check=True)
    after = bytearray(path.read_bytes())
    assert [parse_control(bytes(each)).checksum_version for each in (before, after)] == [1, 0]

    end = VERSIONS[postgres.major].control_crc_offset
    after[max(offset for offset in range(end) if before[offset] != after[offset])] = 3
    after[end : end + 4] = digest_of("crc32c", after[:end])
    with pytest.raises(FormatError, match="page checksums in state 3"):
        parse_control(bytes(after))


def test_only_the_table_of_versions_compares_one_with_a_number():
    folders = ("bbpipe", "stages", "repository", "pgformats", "pipeline")
    modules = [path for folder in folders for path in (CHECKOUT / folder).rglob("*.py")]
    assert [path for path in modules if re.search(r"major *[<>=]=? *1\d\b", path.read_text())] == []
    assert len(modules) > 100


@pytest.mark.pg(19)
@pytest.mark.needs("bwrap")
def test_logical_decoding_that_comes_and_goes_and_repack_are_backed_up_and_replayed(postgres, server, place, workdir):
    """With wal_level = replica, a logical replication slot raises the effective level, as REPACK does for a while."""
    server.sql("ALTER TABLE marks ADD PRIMARY KEY (number)")
    mark(server, 1)
    bbpipe("backup", server.dsn, place / "a")
    server.sql("REPACK (CONCURRENTLY) marks")
    server.sql("SELECT pg_create_logical_replication_slot('changes', 'pgoutput')")
    assert server.value("SHOW effective_wal_level") == "logical"
    mark(server, 2)
    bbpipe("backup", server.dsn, place / "b", "--incremental-from", place / "a")
    server.sql("SELECT pg_drop_replication_slot('changes')")
    server.sql("REPACK (CONCURRENTLY) marks")
    mark(server, 3)
    archive_now(server)

    assert recover(postgres, place, workdir) == ("b", [1, 2, 3])
    query = "--query=SELECT count(*) = 3 FROM marks"
    bbpipe("drill", place, workdir / "scratch", "--bindir", postgres.bindir, query)
