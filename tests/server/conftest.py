"""Servers for the tests of how bbpipe connects."""

import pytest

from harness.account import scratch_dir
from harness.cluster import Cluster


@pytest.fixture(scope="module")
def pair(postgres):
    """A primary and its standby."""
    with scratch_dir() as home, Cluster.create(postgres, home / "first") as first:
        yield first, first.make_standby()
