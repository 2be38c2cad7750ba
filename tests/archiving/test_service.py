"""The service loses nothing that it has reported as flushed, whatever becomes of it, the server or the store."""

import io
import signal
import time
from types import NoneType

import pytest

from bbpipe.formats.frames import Method
from bbpipe.repository.stores.folder import Folder
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import Offer, WalIntake
from bbpipe.repository.wal.taken import OtherWalError
from harness.archiving import await_flush, recovered, service, stored_names
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import bbpipe
from harness.images import loop_image
from harness.lives import QUIET, fill, forget_wal, snapshot
from harness.unreliable import unreliable
from harness.waiting import wait_until

SENT = "SELECT FROM pg_stat_replication WHERE flush_lsn IS NOT NULL AND sent_lsn >= pg_current_wal_flush_lsn()"
SLOT_LSN = "SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = 'archive'"


@pytest.fixture
def source(new_cluster):
    return new_cluster(settings=QUIET, initdb_args=SMALL_SEGMENTS)


def assert_recovers(postgres, place, copy, digest):
    report = bbpipe("restore", place, copy, "--target-latest", "--json").report
    with recovered(postgres, copy) as server:
        assert server.digest() == digest
    return report


@pytest.mark.slow
def test_it_takes_up_an_earlier_backup_outlives_restarts_and_stores_the_last_commit(postgres, source, workdir):
    place = workdir / "place"
    bbpipe("backup", source.dsn, place / "base")
    fill(source, "before", 5000)
    with service(source.dsn, place, "--set=archive.partial_seconds=1000") as running:
        for mode in ("fast", "immediate"):
            fill(source, mode, 5000)
            source.stop(mode)
            source.start()
            wait_until(lambda: source.sql(SENT), "the service to be back")
        source.sql("CREATE TABLE last AS SELECT 1 AS one")
        wait_until(lambda: source.sql(SENT), "the commit to be sent")
        digest = source.digest()
        time.sleep(0.2)
        running.send_signal(signal.SIGTERM)
        assert running.wait().returncode == 0
    assert sum(name.endswith(".partial") for name in stored_names(place)) == 1
    assert_recovers(postgres, place, workdir / "copy", digest)


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.needs("xfs_io")
def test_kills_and_a_power_cut_lose_nothing_that_was_reported(postgres, source, workdir):
    with loop_image() as image:
        place = image.path / "place"
        for number in range(3):
            with service(source.dsn, place) as running:
                if not number:
                    bbpipe("backup", source.dsn, place / "base", "--set=wal.method=none")
                fill(source, f"t{number}", 20_000)
                if number == 2:
                    await_flush(source)
                    image.shut_down()
                running.kill()
        image.remount()
        assert_recovers(postgres, place, workdir / "copy", source.digest())
        bbpipe("verify", place)


def test_nothing_is_reported_while_the_store_is_out(source, s3):
    place, is_out = s3.place(), False
    with (
        unreliable(s3, lambda method, path: "503" if is_out else None) as flaky,
        service(source.dsn, place, "--set=s3.retry_seconds=0.5", env=flaky.env) as running,
    ):
        await_flush(source)
        is_out = True
        written_lsn = source.value("SELECT pg_current_wal_insert_lsn()")
        fill(source, rows=20_000)
        wait_until(lambda: "gave up" in running.stderr, "the service to give up once")
        assert source.value(f"SELECT ({SLOT_LSN}) <= %s::pg_lsn", [written_lsn])
        is_out = False
        await_flush(source)
    [archive] = bbpipe("list", place, "--wal", "--json", env=s3.env).report
    assert (archive["gaps"], archive["problem"]) == ([], None)


@pytest.mark.slow
def test_gap_is_filled_if_the_new_primary_has_it_and_else_named(postgres, source, workdir):
    place = workdir / "place"
    standby = source.make_standby(settings={"wal_keep_size": "1GB"})
    with service(source.dsn, place):
        bbpipe("backup", source.dsn, place / "base")
        await_flush(source)
    fill(source, "missed", 20_000)
    standby.wait_for_catchup(source)
    source.stop("immediate")
    standby.promote()
    fill(standby, "later", 10_000)
    with service(standby.dsn, place) as running:
        await_flush(standby)
        assert "warning" not in running.stderr
    assert assert_recovers(postgres, place, workdir / "copy", standby.digest())["recovery"]["timeline"] == 2

    standby.sql("SELECT pg_drop_replication_slot('archive')")
    standby.stop()
    with Cluster.adopt(postgres, standby.datadir) as server:
        fill(server, "lost", 10_000)
        forget_wal(server)
        with service(server.dsn, place) as running:
            await_flush(server)
            assert "which the server no longer has" in running.stderr
    assert "gap: 00000002" in bbpipe("list", place).stdout


def make_read_only(server):
    server.sql("ALTER SYSTEM SET default_transaction_read_only = on")
    server.sql("SELECT pg_reload_conf()")


@pytest.mark.parametrize(
    ("rows", "go_on", "cause"),
    [
        (10_000, lambda twin: fill(twin, "other", 30_000), "two servers"),
        (30_000, lambda twin: twin.sql("CREATE TABLE other ()"), "this primary is only at"),
        pytest.param(30_000, make_read_only, "this primary is only at", marks=pytest.mark.pg(14)),
    ],
    ids=["past the archive", "behind it", "behind it and read-only"],
)
def test_copy_that_went_its_own_way_stops_the_service(rows, go_on, cause, source, new_cluster, workdir):
    source.stop()
    twin = new_cluster.adopt(snapshot(source, workdir / "twin"))
    source.start()
    with service(source.dsn, workdir / "place"):
        fill(source, rows=rows)
        await_flush(source)
    stored = stored_names(workdir / "place")
    go_on(twin)
    with service(twin.dsn, workdir / "place") as running:
        result = running.wait(30)
    assert (result.returncode, cause in result.stderr) == (3, True)
    assert stored_names(workdir / "place") == stored


@pytest.mark.parametrize("megabytes", [64, pytest.param(1024, marks=pytest.mark.on_demand("large"))])
def test_large_segments(megabytes, postgres, new_cluster, workdir):
    sizes = {"min_wal_size": f"{2 * megabytes}MB", "max_wal_size": "4GB", **QUIET}
    source = new_cluster(settings=sizes, initdb_args=[f"--wal-segsize={megabytes}"])
    with service(source.dsn, workdir / "place"):
        bbpipe("backup", source.dsn, workdir / "place/base", "--set=wal.method=none")
        fill(source, rows=1000)
        await_flush(source)
    assert_recovers(postgres, workdir / "place", workdir / "copy", source.digest())


def test_wrong_settings_end_it_at_once(source, workdir):
    for arguments, code, cause in (
        ([source.dsn, workdir], 2, "--slot"),
        ([source.dsn, workdir, "--slot=Bad Name"], 2, "not valid"),
        ([source.dsn, "-", "--slot=a"], 2, "only into a place"),
        ([f"{source.dsn} user=nobody", workdir, "--slot=a"], 1, "does not exist"),
        ([source.dsn, "/dev/null/place", "--slot=a"], 1, "Not a directory"),
    ):
        result = bbpipe("archive", *arguments, check=False)
        assert (result.returncode, cause in result.stderr) == (code, True), result.stderr
    assert not source.sql("SELECT FROM pg_replication_slots")


@pytest.mark.parametrize("is_same", [True, False])
def test_unfinished_segment_is_compared_with_a_fuller_copy(is_same, source, new_cluster, workdir):
    source.sql("SELECT pg_switch_wal()")
    source.stop()
    other = source if is_same else new_cluster.adopt(snapshot(source, workdir / "twin"))
    source.start()
    other.sql("CREATE TABLE early ()")
    [[name, length]] = other.sql("SELECT * FROM pg_walfile_name_offset(pg_current_wal_flush_lsn())")
    start = (other.datadir / "pg_wal" / name).read_bytes()[:length]
    source.sql("CREATE TABLE late (); SELECT pg_switch_wal()")
    whole = (source.datadir / "pg_wal" / name).read_bytes()

    archive = WalArchive(
        Folder(str(workdir / "place")), source.value("SELECT system_identifier FROM pg_control_system()")
    )
    intake = WalIntake(archive, Method("zstd", 1), len(whole), 1, 1)

    def offer(content):
        return intake.add(Offer(name, io.BytesIO(content).readinto), None).stored

    assert offer(whole).result().is_complete
    assert isinstance(offer(start).exception(), NoneType if is_same else OtherWalError)
