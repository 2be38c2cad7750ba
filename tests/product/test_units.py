"""systemd itself orders the example units against each distribution's server."""

import os
import re
import shutil
import subprocess

import pytest

from harness.checkout import CHECKOUT

pytestmark = pytest.mark.needs("systemd-analyze", "pg_createcluster")
DEBIANS = "postgresql@18-main.service"
OTHERS = ["postgresql-13.service", "postgresql-19.service", "patroni.service"]


def earlier_units(workdir):
    """By unit, those that start before it and stop after it."""
    units = ["bbpipe-archive.service", "bbpipe-nightly.service", "postgresql.service", "system-postgresql.slice"]
    for name in units[:2]:
        shutil.copy(CHECKOUT / "configs" / name, workdir)
    for name in OTHERS:
        (workdir / name).write_text("[Service]\nExecStart=/bin/true\n")
    env = os.environ | {"SYSTEMD_UNIT_PATH": f"{workdir}:", "SYSTEMD_LOG_LEVEL": "debug"}
    command = ["systemd-analyze", "verify", "--man=no", *units, DEBIANS, *OTHERS]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "ordering cycle" not in done.stderr
    parts = re.split(r"-> Unit (\S+):", done.stdout)
    return {name: re.findall(r"\sAfter: (\S+)", text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}


def test_archiving_service_stops_after_the_server_and_a_backup_starts_after_it(workdir):
    earlier = earlier_units(workdir)

    def is_before(first, second):
        return first in earlier[second] or any(first in earlier.get(each, []) for each in earlier[second])

    for server in (DEBIANS, *OTHERS):
        assert is_before("bbpipe-archive.service", server)
        assert is_before(server, "bbpipe-nightly.service")
