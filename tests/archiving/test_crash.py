"""A crash in the middle of a record leaves its start in the archive, and the server writes over its rest."""

import os
import signal
from contextlib import nullcontext

import pytest

from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.wal import segment_name
from harness.archiving import archive_now, await_flush, pushing_to, recovered, service, stored_names, switch_wal
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.images import MIB
from harness.lives import QUIET
from harness.waiting import wait_until

# With so few buffers, a session writes all of a long record but its last pages, which it leaves to the WAL writer.
SETTINGS = {**QUIET, "wal_buffers": "64kB", "wal_writer_delay": "10s", "restart_after_crash": "off"}
WRITER = "FROM pg_stat_activity WHERE backend_type = 'walwriter'"


def crash_inside_a_record(source, place):
    """The archive has two segments of the record by then. Gives the file of the third, which was never flushed."""
    switch_wal(source)
    wait_until(lambda: source.value(f"SELECT lower(wait_event) = 'walwritermain' {WRITER}"), "an idle WAL writer")
    writer = source.value(f"SELECT pid {WRITER}")
    os.kill(writer, signal.SIGSTOP)
    try:
        session = source.connect()
        session.execute("BEGIN; INSERT INTO t VALUES ('never committed')")
        emit = "SELECT pg_logical_emit_message(true, '', repeat('x', %s))::text"
        end_lsn = parse_lsn(session.execute(emit, [5 * MIB // 2]).fetchone()[0])
        wait_until(lambda: segment_name(1, end_lsn - MIB, MIB) in stored_names(place), "the record's start", 60)
    finally:
        os.kill(writer, signal.SIGKILL)
    source.stop("immediate")
    session.close()
    return source.datadir / "pg_wal" / segment_name(1, end_lsn, MIB)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["push", "service"])
def test_crash_inside_a_record_that_spans_segments_is_archived_and_recovered(
    way, postgres, new_cluster, place, workdir
):
    """The server writes over the record from the middle of a segment, and then over another from a segment's start."""
    source = new_cluster(settings=SETTINGS | (pushing_to(place) if way == "push" else {}), initdb_args=SMALL_SEGMENTS)
    with service(source.dsn, place) if way == "service" else nullcontext():
        source.sql("CREATE TABLE t AS SELECT 'before' AS moment")
        bbpipe("backup", source.dsn, place / "base")
        crash_inside_a_record(source, place)
        source.start().sql("INSERT INTO t VALUES ('between')")
        crash_inside_a_record(source, place).unlink()
        source.start().sql("INSERT INTO t VALUES ('after')")
        if way == "push":
            archive_now(source)
        else:
            await_flush(source)
    bbpipe("verify", place)
    bbpipe("restore", place, workdir / "copy", "--target-latest", "--no-archive")
    with recovered(postgres, workdir / "copy") as copy:
        assert copy.sql("SELECT * FROM t") == [("before",), ("between",), ("after",)]
        assert copy.log().count("skipped missing contrecord") == 2
