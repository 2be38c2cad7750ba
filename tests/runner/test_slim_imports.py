"""The supervisor's slim psycopg is slim, and lacks nothing."""

import subprocess
import sys

from psycopg import pq

SCRIPT = f"""
import sys
from bbpipe.runner.slim_imports import import_slim_psycopg

import_slim_psycopg()
import bbpipe.plan.sources.local, bbpipe.plan.sources.replication, bbpipe.plan.targets.directory
from psycopg import OperationalError, pq

assert pq.__impl__ == {pq.__impl__!r}
assert not {{"psycopg.connection", "asyncio.base_events", "importlib.metadata"}} & sys.modules.keys()

import asyncio, psycopg

assert psycopg.Connection.OperationalError is OperationalError
assert asyncio.run(asyncio.sleep(0, "slept")) == "slept"
assert not hasattr(psycopg, "nothing")
"""


def test_stages_need_only_a_part_of_psycopg_and_the_rest_still_loads():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
