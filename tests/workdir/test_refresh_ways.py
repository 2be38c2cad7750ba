"""A plain `refresh` goes by WAL summaries where it can, compares pages where that is safe, and otherwise refuses."""

import re
import shutil

import pytest

from harness.account import give_to_server
from harness.command import Running, bbpipe
from harness.lives import forget_wal
from harness.proof import verifybackup
from harness.trees import contents
from harness.waiting import wait_until

MIB = 1 << 20


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off", "wal_keep_size": "256MB"})
    cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 20000) AS id")
    return cluster


@pytest.fixture
def stale(source):
    standby = source.make_standby()
    standby.restartpoint(source)
    standby.stop()
    source.sql("UPDATE t SET id = -id WHERE id % 5000 = 0; CREATE TABLE later AS SELECT 1")
    return standby


def stop_summarizing(postgres, cluster):
    """Gives what a refresh then says of the summaries."""
    if postgres.major < 17:
        return "has no WAL summaries"
    cluster.sql("ALTER SYSTEM SET summarize_wal = off")
    cluster.sql("SELECT pg_reload_conf()")
    wait_until(lambda: cluster.value("SHOW summarize_wal") == "off", "the summarizer to stop")
    return "summarize_wal is off"


def assert_streams(standby, source):
    source.sql("INSERT INTO t VALUES (0)")
    standby.start().wait_for_catchup(source)
    assert standby.digest() == source.digest()


def refusal(dsn, directory):
    before = contents(directory)
    result = bbpipe("refresh", dsn, directory, check=False)
    assert result.returncode == 1
    assert "refresh --delta" in result.stderr
    assert contents(directory) == before
    return result.stderr


@pytest.mark.pg(17)
def test_it_goes_by_summaries_and_compares_once_they_are_gone(source, stale):
    assert "summaries show what has changed" in bbpipe("refresh", source.dsn, stale.datadir, "--dry-run").stderr
    bbpipe("backup", source.dsn, source.datadir.with_name("summarized"))
    summaries = source.datadir / "pg_wal/summaries"
    end = int(source.value("SELECT redo_lsn - '0/0' FROM pg_control_checkpoint()"))
    wait_until(lambda: list(summaries.glob(f"*{end:016X}.summary")), "the summary")
    for path in summaries.glob("*.summary"):
        path.unlink()
    source.sql("CHECKPOINT")
    said = bbpipe("refresh", source.dsn, stale.datadir).stderr
    assert "the WAL summaries cannot be used" in said
    assert "by comparing their pages" in said
    assert_streams(stale, source)


def test_comparing_says_why_and_spares_what_a_refresh_spares(postgres, source, stale):
    cause, directory = stop_summarizing(postgres, source), stale.datadir
    own = {"server.key": "key", "base/1/mine": "mine", "base/1/extension": "outdated and longer"}
    for name, content in own.items():
        (directory / name).write_text(content)
        give_to_server(directory / name)
    (source.datadir / "base/1/extension").write_text("new")
    (source.datadir / "server.key").write_text("the source's")
    stale.configure({"work_mem": "7MB", "recovery_target_name": "never"})
    before = contents(directory)
    bbpipe("refresh", source.dsn, directory, "--dry-run")
    assert contents(directory) == before

    result = bbpipe("refresh", source.dsn, directory, "--json")
    assert cause in result.stderr
    assert "by comparing their pages" in result.stderr
    assert result.report["received_bytes"] < 8 * MIB
    assert {name: (directory / name).read_text() for name in own} == own | {"base/1/extension": "new"}
    assert [path.read_text() for path in directory.glob("bbpipe*/base/1/*")] == [own["base/1/extension"]]
    verifybackup(postgres, directory)
    assert_streams(stale, source)
    assert stale.value("SHOW work_mem") == "7MB"
    assert stale.value("SHOW recovery_target_name") == "never"


def test_killed_comparison_is_finished_by_the_same_command(postgres, source, stale):
    stop_summarizing(postgres, source)
    source.sql("CREATE TABLE large AS SELECT generate_series(1, 100000)")
    with Running("refresh", source.dsn, stale.datadir, "--set=source.max_rate=32KiB/s") as running:
        wait_until(lambda: not (stale.datadir / "global/pg_control").exists(), "the directory to be unstartable")
        running.kill()
    assert "by comparing their pages" in bbpipe("refresh", source.dsn, stale.datadir).stderr
    assert_streams(stale, source)


def test_rows_of_its_own_are_refused_with_and_without_the_sources_wal(postgres, source, stale):
    """It was a primary for a while, on the source's timeline, and looks like a standby again."""
    stop_summarizing(postgres, source)
    signal = (stale.datadir / "standby.signal").rename(stale.datadir / "no signal")
    stale.start().sql("CREATE TABLE only_here AS SELECT 1")
    stale.stop()
    signal.rename(stale.datadir / "standby.signal")
    stale.configure({"restore_command": "false"})
    (stale.datadir / "postgresql.auto.conf").write_text("")
    stale.start().stop()
    source.sql("CREATE TABLE large AS SELECT generate_series(1, 100000)")
    assert "it has diverged" in refusal(source.dsn, stale.datadir)
    source.sql("ALTER SYSTEM SET wal_keep_size = 0")
    source.sql("SELECT pg_reload_conf()")
    forget_wal(source)
    assert "it may have diverged" in refusal(source.dsn, stale.datadir)


@pytest.mark.slow
def receive_in_vain(standby, server):
    """The standby gets the server's WAL, over its own last segment, and cannot replay it."""
    # A summarizer that fails at such WAL would hold up the shutdown for ten seconds.
    quiet = "summarize_wal = off" if standby.postgres.major >= 17 else ""
    (standby.datadir / "postgresql.auto.conf").write_text(f"primary_conninfo = '{server.dsn}'\n{quiet}")
    standby.start()
    has_received = "SELECT pg_last_wal_receive_lsn() > pg_last_wal_replay_lsn()"
    wait_until(lambda: standby.value(has_received), "the server's WAL")
    standby.stop()


def test_rows_of_its_own_are_refused_after_the_sources_wal_has_replaced_its_own(source, stale):
    signal = (stale.datadir / "standby.signal").rename(stale.datadir / "no signal")
    stale.start().sql("CREATE TABLE only_here AS SELECT 1")
    stale.stop()
    signal.rename(stale.datadir / "standby.signal")
    source.sql("CREATE TABLE large AS SELECT generate_series(1, 10000)")
    receive_in_vain(stale, source)
    assert "its WAL is not what it has replayed" in refusal(source.dsn, stale.datadir)


def split_on_one_timeline(source, stale, *statements):
    """Gives a server that was started without its signal file, and lacks the statements, which `stale` has replayed."""
    heir = source.make_standby()
    stale.start().restartpoint(source)
    heir.restartpoint(source)
    heir.stop()
    for statement in statements:
        source.sql(statement)
    end = source.value("SELECT pg_current_wal_flush_lsn()::text")
    wait_until(lambda: stale.value("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [end]), "the replay")
    source.stop("immediate")
    stale.stop()
    (heir.datadir / "standby.signal").unlink()
    return heir.start()


def test_replayed_rows_that_the_source_lacks_are_refused_after_its_wal_has_replaced_theirs(source, stale):
    heir = split_on_one_timeline(source, stale, "UPDATE t SET id = 0 WHERE id = 777")
    heir.sql("CREATE TABLE large AS SELECT generate_series(1, 10000)")
    receive_in_vain(stale, heir)
    assert "its WAL is not what it has replayed" in refusal(heir.dsn, stale.datadir)


def test_segments_that_end_in_the_same_zeros_are_compared_whole(postgres, source, stale):
    """Both have switched WAL. The standby's WAL ends there at first, and then goes on with the source's."""
    heir = split_on_one_timeline(source, stale, "UPDATE t SET id = 0 WHERE id = 777", "SELECT pg_switch_wal()")
    stop_summarizing(postgres, heir)
    heir.sql("SELECT pg_switch_wal()")
    heir.sql("CREATE TABLE large AS SELECT generate_series(1, 10000)")
    assert "it has diverged" in refusal(heir.dsn, stale.datadir)
    receive_in_vain(stale, heir)
    assert "it has diverged" in refusal(heir.dsn, stale.datadir)


def test_comparing_is_refused_for_missing_grants_unarchived_wal_and_a_dead_timeline(postgres, source, stale):
    stop_summarizing(postgres, source)
    source.sql("CREATE ROLE plain LOGIN REPLICATION")
    assert re.search("GRANT .*;", refusal(f"{source.dsn} user=plain dbname=postgres", stale.datadir))

    segment = min(stale.datadir.glob("pg_wal/0*"))
    ready = shutil.copy("/dev/null", stale.datadir / f"pg_wal/archive_status/{segment.name}.ready")
    assert "has WAL that it has not archived" in refusal(source.dsn, stale.datadir)
    ready.unlink()

    stale.start().wait_for_catchup(source)
    successor = source.make_standby()
    successor.promote()
    source.sql("INSERT INTO t VALUES (0)")
    stale.wait_for_catchup(source)
    stale.stop()
    stop_summarizing(postgres, successor)
    assert "it has diverged" in refusal(successor.dsn, stale.datadir)
