"""After a failover, the new primary's host is lost under load too. The shortest restore brings back all it archived."""

import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psycopg
import pytest

from bbpipe.pgformats.wal import parse_segment_name
from bbpipe.pipeline.quantities import MIB
from harness.account import make_server_dir
from harness.archiving import archive_now, pushing_to, recovered, stored_names
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe, process_tree
from harness.proof import amcheck
from harness.trees import is_running
from harness.waiting import wait_until

pytestmark = pytest.mark.slow

POSITION = "SELECT pg_current_wal_insert_lsn() - '0/0'"


class Order(NamedTuple):
    """A committed row. Its commit record lies between the two LSNs."""

    id: int
    before_lsn: int
    after_lsn: int


@contextmanager
def taking_orders(server, ids):
    """Commits one row after another, until the server dies. The block must kill it."""
    orders = []

    def work():
        with suppress(psycopg.OperationalError), server.connect() as connection:
            for number in ids:
                [(before_lsn,)] = connection.execute(POSITION)
                connection.execute("INSERT INTO orders VALUES (%s, repeat('x', 1900))", [number])
                [(after_lsn,)] = connection.execute(POSITION)
                orders.append(Order(number, before_lsn, after_lsn))

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield orders
        finally:
            server.stop("immediate")
        working.result()


def segment_starts(place, timeline):
    names = [name for name in stored_names(place) if len(name) == 24 and int(name[:8], 16) == timeline]
    return [parse_segment_name(name, MIB).lsn for name in names]


def archived_to(place, timeline):
    return segment_starts(place, timeline)[-1] + MIB


def lose_host(server):
    """Kills all of the server's processes at once, and takes its disk away."""
    pids = process_tree(server.pid)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    wait_until(lambda: not any(map(is_running, pids)), "the host's processes to end")
    shutil.rmtree(server.datadir)


def ids_in(server):
    return {number for (number,) in server.sql("SELECT id FROM orders")}


def test_host_is_lost_under_load_with_a_failover_behind_it(postgres, new_cluster, workdir):
    place, ids = make_server_dir(workdir / "place"), itertools.count()
    first = new_cluster(settings=pushing_to(place), initdb_args=SMALL_SEGMENTS)
    first.sql("CREATE TABLE orders (id int PRIMARY KEY, filler text)")
    archive_now(first)
    bbpipe("backup", first.dsn, f"{place}/{{time}}")
    bbpipe("clone", first.dsn, workdir / "second", "--standby", "--slot=second")
    second = new_cluster.adopt(workdir / "second")

    # The first primary dies with segments that only its standby has.
    first.sql("ALTER SYSTEM SET archive_command = 'false'")
    first.sql("SELECT pg_reload_conf()")
    with taking_orders(first, ids) as orders:
        wait_until(lambda: orders and orders[-1].after_lsn > orders[0].after_lsn + 3 * MIB, "some load")
        lose_host(first)
    second.promote()
    inherited = ids_in(second)
    with taking_orders(second, ids) as orders:
        wait_until(lambda: len(segment_starts(place, 2)) > 3, "some archived load")
        lose_host(second)
    end_lsn = archived_to(place, 2)
    archived = {order.id for order in orders if order.after_lsn <= end_lsn}
    assert inherited
    assert archived

    bbpipe("restore", place, workdir / "third", "--replace")
    with recovered(postgres, workdir / "third", settings={"hot_standby": "on"}) as third:
        restored = ids_in(third)
        assert (inherited | archived) - restored == set()
        # A push that was under way at the kill may have arrived since.
        end_lsn = archived_to(place, 2)
        assert restored & {order.id for order in orders if order.before_lsn >= end_lsn} == set()
        amcheck(third)
        third.sql("INSERT INTO orders VALUES (-1)")
        last = archive_now(third)
    assert last.startswith("00000003")
    assert last in stored_names(place)
    assert "all is well" in bbpipe("status", place).stdout

    bbpipe("restore", place, workdir / "fourth", "--no-archive")
    with recovered(postgres, workdir / "fourth") as fourth:
        assert ids_in(fourth) == restored | {-1}
