"""A test for each rule in docs/resume.md. `--group mutants` shows that each fails with its rule taken out.

Those of the last two rules are with their kind, in test_lineage.py and test_blocks.py.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness.breaks import break_once_kept, held, kept_paths
from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.proof import assert_restores, verifybackup
from harness.relay import Relay
from harness.streams import flip_bit
from harness.trees import listing
from harness.waiting import wait_until
from harness.workloads import fill_shrinkable, shrink_then_copy

pytestmark = pytest.mark.pg(17)
NO_RETRY = "--set=source.retries=0"


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off"})
    fill_shrinkable(cluster)
    return cluster


def change(cluster, mark):
    cluster.sql("UPDATE shrinkable SET filler = %s WHERE id %% 100 = 0", [mark])


def test_rule_1_truncation_then_growth(postgres, source, workdir):
    source.sql("CREATE ROLE plain LOGIN REPLICATION")
    role = "--set=source.options.user=plain"
    break_once_kept("clone", source, workdir, source.path_of("shrinkable"), role)
    shrink_then_copy(source)
    assert bbpipe("clone", source.dsn, workdir, role, "--json").report["kept_files"]
    assert_restores(postgres, workdir, source)


def test_rule_2_visibility_maps_come_whole(source, workdir):
    break_once_kept("clone", source, workdir, source.path_of("shrinkable"))
    names = []

    def note(message):
        names.append(message.body[1:101].partition(b"\0")[0])
        return message

    with Relay(source.port, only="BASE_BACKUP", rewrite_message=note) as relay:
        bbpipe("clone", relay.dsn, workdir)
    incremental = [name for name in names if b"/INCREMENTAL." in name]
    assert incremental
    assert not any(name.endswith(b"_vm") for name in incremental)


def test_rule_3_baseline_stays_the_oldest(postgres, source, workdir):
    """The second attempt keeps files of its own, and breaks off before it has come to the changed one."""
    space = workdir / "space"
    source.add_tablespace("comes_first", space)
    options = [f"-T{space}={workdir}/new"]
    break_once_kept("clone", source, workdir / "copy", source.path_of("shrinkable"), *options)
    change(source, "between")
    source.sql("CREATE TABLE early TABLESPACE comes_first AS SELECT 1")
    with held("clone", source, workdir / "copy", *options, after=b"backup_label") as run:
        wait_until(lambda: source.path_of("early") in kept_paths(workdir / "copy"), "the new table to be kept")
        run.interrupt()
    bbpipe("clone", source.dsn, workdir / "copy", *options)
    assert_restores(postgres, workdir / "copy", source)


def test_rule_3_file_whose_patch_is_cut_short_is_not_kept(postgres, source, workdir):
    break_once_kept("clone", source, workdir, path := source.path_of("shrinkable"))
    change(source, "between")
    with held("clone", source, workdir, after=path.replace("5/", "5/INCREMENTAL.", 1).encode()) as run:
        wait_until(lambda: path not in kept_paths(workdir), "the file to leave the journal", 10)
        run.interrupt()
    bbpipe("clone", source.dsn, workdir)
    assert_restores(postgres, workdir, source)


def test_rule_3_file_with_a_damaged_page_is_not_kept(source, workdir):
    file = source.datadir / (path := source.path_of("shrinkable"))
    source.stop()
    file.write_bytes(flip_bit(file.read_bytes(), 4000))
    source.start()
    with held("clone", source, workdir) as run:
        with pytest.raises(TimeoutError):
            wait_until(lambda: path in kept_paths(workdir), "it", 2)
        run.interrupt()
    assert bbpipe("clone", source.dsn, workdir, check=False).returncode == 3


def test_rule_4_failover_to_a_lagging_standby(postgres, source, workdir):
    standby = source.make_standby()
    with held("clone", source, workdir, after=b"backup_label") as run:
        standby.wait_for_catchup(source)
        standby.stop()
        change(source, "never reaches the standby")
        source.sql("CHECKPOINT")
        run.relay.has_stalled = False
        run.relay.resume()
        wait_until(lambda: source.path_of("shrinkable") in kept_paths(workdir), "the table to be kept")
        run.interrupt()
    source.stop()
    standby.start().promote()
    standby.sql("CREATE TABLE after AS SELECT generate_series(1, 900000)")
    bbpipe("clone", standby.dsn, workdir)
    assert_restores(postgres, workdir, standby)


def test_rule_5_directory_that_never_finished_recovery(postgres, source, workdir):
    with held(
        "clone", source, workdir / "copy", "--set=target.resume=false", after=source.path_of("shrinkable").encode()
    ) as run:
        run.relay.has_stalled = True
        # The server has sent the table's first pages, and pg_control is yet to be read.
        source.sql("UPDATE shrinkable SET filler = 'during the backup' WHERE id < 30")
        source.sql("CHECKPOINT")
        run.relay.resume()
        assert run.running.wait().returncode == 0
    shutil.copytree(workdir / "copy", workdir / "no end")
    (workdir / "no end/backup_manifest").unlink()
    assert "no manifest" in bbpipe("refresh", source.dsn, workdir / "no end", check=False).stderr
    bbpipe("refresh", source.dsn, workdir / "copy")
    assert_restores(postgres, workdir / "copy", source)


def test_rule_6_former_primary_on_the_same_timeline(source, new_cluster, workdir):
    bbpipe("clone", source.dsn, workdir)
    with new_cluster.adopt(workdir) as twin:
        change(twin, "its own")
        twin.stop()
        assert "former primary" in bbpipe("refresh", source.dsn, workdir, check=False).stderr
        (workdir / "standby.signal").touch()
        twin.start().stop()
    source.sql("CREATE TABLE after AS SELECT generate_series(1, 900000)")
    source.sql("CHECKPOINT")
    before = listing(workdir)
    assert "may have been a primary" in bbpipe("refresh", source.dsn, workdir, check=False).stderr
    assert listing(workdir) == before


@pytest.mark.slow
def test_rule_7_standby_that_is_behind_the_kept_files(postgres, source, workdir):
    standby = source.make_standby()
    with held("clone", source, workdir, after=b"backup_label") as run:
        standby.restartpoint(source)
        standby.sql("SELECT pg_wal_replay_pause()")
        change(source, "ahead of the standby")
        source.sql("CHECKPOINT")
        run.relay.has_stalled = False
        run.relay.resume()
        wait_until(lambda: source.path_of("shrinkable") in kept_paths(workdir), "the table to be kept")
        run.interrupt()
    kept = kept_paths(workdir)
    assert bbpipe("clone", standby.dsn, workdir, NO_RETRY, check=False).returncode == 1
    assert kept_paths(workdir) == kept
    standby.sql("SELECT pg_wal_replay_resume()")
    standby.restartpoint(source)
    assert bbpipe("clone", standby.dsn, workdir, "--json").report["kept_files"] == len(kept)
    assert_restores(postgres, workdir, source)


@pytest.mark.parametrize("reads_back", [False, True])
def test_rule_8_manifest_says_what_is_known(reads_back, postgres, source, workdir):
    patched, still = source.path_of("shrinkable"), "base/1/1259"
    with held("clone", source, workdir) as run:
        wait_until(lambda: {patched, still} <= kept_paths(workdir), "both files to be kept")
        run.interrupt()
    change(source, "between")
    report = bbpipe("clone", source.dsn, workdir, f"--set=target.read_back={str(reads_back).lower()}", "--json").report
    files = {file["Path"]: file for file in json.loads((workdir / "backup_manifest").read_text())["Files"]}
    assert report["kept_files"] + report["verified_files"] == sum(not path.startswith("pg_wal/") for path in files)
    assert min(report["kept_files"], report["verified_files"]) > 0
    assert ("Checksum" in files[patched], "Checksum" in files[still]) == (reads_back, True)
    verifybackup(postgres, workdir)


def test_kept_file_that_is_edited_between_runs_is_copied_again(postgres, source, workdir):
    edited = "base/1/1259"
    break_once_kept("clone", source, workdir, edited)
    with (workdir / edited).open("r+b") as file:
        file.write(bytes(8192))
    bbpipe("clone", source.dsn, workdir)
    assert (workdir / edited).read_bytes() == (source.datadir / edited).read_bytes()
    assert_restores(postgres, workdir, source)


NO_PROOF = ("bbpipe/server/lineage/proof.py", "    end, witness = past.end, past.witness", "    return _PROVED")
"""The proof of descent backs up several rules, so it has to go with them."""
MUTANTS = {
    "rule_9": [NO_PROOF],
    "rule_10": [("stages/filters/journal/continuing.py", "if self._lacks_pages(", "if False and self._lacks_pages(")],
    "rule_1_": [("bbpipe/server/changed_blocks.py", "self._limits[_key(relation)] = ", "")],
    "rule_2": [
        (
            "stages/filters/journal/server_voucher.py",
            "is_main_fork(entry.manifest_path)",
            'entry.path.startswith(b"base/") and b"." not in entry.path and b"V" not in entry.path',
        ),
        ("bbpipe/server/changed_blocks.py", "file.relation.fork == MAIN_FORK and ", ""),
    ],
    "rule_3_baseline": [
        ("stages/filters/journal/server_voucher.py", "self._state.baseline or ", ""),
        ("bbpipe/workdir/journal_format.py", "self.baseline or point", "point"),
    ],
    "rule_3_file_whose": [("stages/filters/journal/continuing.py", "self._journal.append([Dropped(path)])", "pass")],
    "rule_3_file_with": [("stages/filters/journal/journaling.py", "self._is_trusted = False", "pass")],
    "rule_4": [
        ("bbpipe/workdir/high_water.py", "return history.holds(high_water.point) and", "return True or"),
        NO_PROOF,
    ],
    "rule_5": [
        (
            "bbpipe/workdir/standby.py",
            "return label.start, summary.end",
            'return (parse_control(folder.read(Piece("global/pg_control", 0, 8192))).redo, summary.end)',
        )
    ],
    "rule_6": [
        ("bbpipe/workdir/clone_rules.py", "workdir.found_control and not summaries", "False and not summaries"),
        NO_PROOF,
    ],
    "rule_7": [
        ("bbpipe/workdir/clone_rules.py", "high_water.lsn > reached_lsn", "False"),
        ("stages/filters/journal/continuing.py", "ended.lsn < high_water.lsn", "False"),
        NO_PROOF,
    ],
    "rule_8": [
        (
            "stages/filters/journal/continuing.py",
            "KeptFile(whole_path(entry.manifest_path), self._patch.size)",
            "self._state.kept[whole_path(entry.manifest_path)]",
        )
    ],
}


def test_each_mutant_still_has_its_rule_to_take_out():
    changes = [change for changes in MUTANTS.values() for change in changes]
    assert [(path, rule) for path, rule, _ in changes if rule not in (CHECKOUT / path).read_text()] == []


@pytest.mark.on_demand("mutants")
@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught(name, workdir):
    for package in ("bbpipe", "stages", "repository", "pgformats", "pipeline"):
        shutil.copytree(
            CHECKOUT / package, workdir / package, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for path, rule, instead in MUTANTS[name]:
        text = (workdir / path).read_text()
        assert rule in text
        (workdir / path).write_text(text.replace(rule, instead))
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=line", CHECKOUT / "tests", "-k", f"test_{name}"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(workdir)}, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
