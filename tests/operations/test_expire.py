"""Nightly backups, and the removal of old ones."""

import os
import re
import shlex
import time

import pytest

from harness.checkout import CHECKOUT
from harness.command import Running, bbpipe
from harness.proof import assert_restores
from harness.relay import Relay
from harness.trees import listing
from harness.waiting import wait_until

CONFIGS = CHECKOUT / "configs"
pytestmark = pytest.mark.pg(17)


@pytest.mark.slow
def test_nightly_service_for_several_nights(s3, postgres, new_cluster, workdir):
    source, place = new_cluster(), s3.place()
    config = (CONFIGS / "nightly.toml").read_text().replace("/backups/db1", place)
    (workdir / "nightly.toml").write_text(config.replace("host=/var/run/postgresql user=postgres", source.socket_dsn))
    unit = (CONFIGS / "bbpipe-nightly.service").read_text()
    commands = [
        shlex.split(line)[1:] for line in re.findall("^ExecStart=(.*)", unit.replace("/etc/bbpipe", str(workdir)), re.M)
    ]
    for night in range(6):
        source.sql(f"CREATE TABLE night{night} AS SELECT generate_series(1, 1000)")
        a_week_has_passed = ["--set=source.full_after_days=0"] * (night in (2, 4))
        said = bbpipe(*commands[0], *a_week_has_passed, env=s3.env).stderr
        assert ("taking a full backup" in said) == (night in (0, 2, 4))
        bbpipe(*commands[1], env=s3.env)
        time.sleep(0.3)
    assert len(bbpipe("list", place, "--json", env=s3.env).report) == 6
    bbpipe(*commands[1], "--keep=2", "--keep-days=1e-9", "--keep-weekly=0", "--keep-monthly=0", env=s3.env)
    assert [row["incremental"] for row in bbpipe("list", place, "--json", env=s3.env).report] == [False, True] * 2
    bbpipe("restore", place, workdir / "copy", env=s3.env)
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
def test_expire_keeps_chains_strangers_and_what_is_being_written(new_cluster, workdir):
    source, other = new_cluster(), new_cluster(fresh=True)

    def back_up(name, parent=None, cluster=source):
        more = [f"--incremental-from={workdir / parent}"] if parent else []
        bbpipe("backup", cluster.dsn, workdir / name, "--compress=lz4", *more)

    back_up("other cluster", cluster=other)
    source.run("pg_basebackup", "-D", workdir / "plain", "-cfast", "-N")
    back_up("plain+1", "plain")
    back_up("old")
    back_up("old+1", "old")
    back_up("new")
    back_up("old+2, the latest", "old+1")
    (workdir / "notes").mkdir()
    for stranger in ("notes/base.txt", "plain/base/mine.txt"):
        (workdir / stranger).write_text("not bbpipe's")
    before = listing(workdir)

    planned = bbpipe("expire", workdir, "--keep=1", "--dry-run", "--json").report
    assert (planned["removed"], listing(workdir)) == ([f"{workdir}/plain", f"{workdir}/plain+1"], before)
    assert bbpipe("expire", workdir, "--keep=1", "--json").report["removed"] == planned["removed"]
    assert set(listing(workdir / "plain")) == {"base", "base/mine.txt"}
    assert not (workdir / "plain+1").exists()
    bbpipe("verify", workdir / "old+2, the latest")

    (workdir / "running").mkdir()
    (workdir / "running/base.tar.unfinished").touch()
    time.sleep(1.1)
    back_up("newest")
    assert bbpipe("expire", workdir, "--keep=1", "--json").report["removed"] == [f"{workdir}/new"]
    (workdir / "running/base.tar.unfinished").unlink()
    bbpipe("expire", workdir, "--keep=1")
    assert set(os.listdir(workdir)) == {"newest", "notes", "other cluster", "plain", "running"}
    assert bbpipe("expire", workdir, "--keep=0", check=False).returncode == 2


@pytest.mark.parametrize("form", ["-Ft", "-Fp"])
@pytest.mark.sampled
def test_expire_keeps_the_older_parent_of_a_running_incremental(form, new_cluster, workdir):
    source = new_cluster()
    for name in ("1", "2", "3"):
        bbpipe("backup", source.dsn, workdir / name)
    arguments = [form, "-cfast", "-i", workdir / "1/backup_manifest", "-D", workdir / "4"]
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=1 << 20) as relay,
        Running("-d", relay.dsn, *arguments, program="bbpipe-basebackup") as running,
    ):
        wait_until((workdir / "4" / ("backup_label" if form == "-Fp" else "base.tar.unfinished")).exists, "the copy")
        assert bbpipe("expire", workdir, "--keep=1", "--json").report["removed"] == [f"{workdir}/2"]
        relay.resume()
        assert running.wait().returncode == 0
    bbpipe("restore", workdir / "4", workdir / "copy")


def test_interrupted_removal_is_unfinished_and_is_completed(primary, workdir):
    for name in "12":
        bbpipe("backup", primary.dsn, workdir / name)
    (workdir / "1/expired.unfinished").touch()
    (workdir / "1/base.tar").unlink()
    assert [row["finished"] for row in bbpipe("list", workdir, "--json").report] == [False, True]
    bbpipe("expire", workdir, "--keep=5")
    assert os.listdir(workdir) == ["2"]
