"""No manifest covers WAL, so its records are checked by their own checksums. pg_waldump is the judge of that check."""

import random
import shutil
import signal
import subprocess

import pytest

from bbpipe.contracts.sink import Discard
from bbpipe.pgformats.archives import WAL, Entry
from bbpipe.pgformats.lsn import WalRange, format_lsn, parse_lsn
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.versions import VERSIONS
from bbpipe.pgformats.wal import segment_name, segments_of
from bbpipe.stages.filters.wal_check import WatchWal, wal_findings
from harness.cluster import SMALL_SEGMENTS
from harness.command import Running, bbpipe
from harness.images import MIB
from harness.proof import assert_restores
from harness.relay import Message, Relay
from harness.streams import flip_bit
from harness.waiting import wait_until

PAGE_BYTES = 8192
MARK = b"a record to damage"


@pytest.fixture
def source(new_cluster):
    settings = {"wal_keep_size": "1GB", "autovacuum": "off"}
    return new_cluster(initdb_args=SMALL_SEGMENTS, settings=settings)


def position(source):
    return parse_lsn(source.value("SELECT pg_current_wal_insert_lsn()::text"))


def emit(source, count):
    source.sql("SELECT pg_logical_emit_message(false, '', repeat('x', %s))", [count])


def leave_room(source, count):
    """Writes WAL until that many bytes of a segment are left."""
    while (room := -position(source) % MIB) != count:
        extra = room - count - 55
        emit(
            source, extra if 300 < extra < PAGE_BYTES - 200 and room < PAGE_BYTES else max(1000, extra * 9 // 10 - 999)
        )


def flushed_range(source, start):
    source.sql("SELECT pg_logical_emit_message(true, '', '')")
    return WalRange(1, start, parse_lsn(source.value("SELECT pg_current_wal_flush_lsn()::text")))


def findings(source_id, span, segments, generator):
    """The segments come in any order, and split anywhere."""
    watch = WatchWal(Discard(None), None, verifies=True)
    for name in generator.sample(sorted(segments), len(segments)):
        watch.open(Entry(WAL, Kind.FILE, name.encode(), MIB, 0o600))
        cuts = sorted(generator.randrange(generator.choice([99, MIB])) for _ in range(9))
        watch.write([memoryview(segments[name])[low:high] for low, high in zip([0, *cuts], [*cuts, MIB], strict=True)])
        watch.close()
    return wal_findings([span], MIB, source_id, watch.scans)


def read_wal(source, span):
    system_id = source.value("SELECT system_identifier FROM pg_control_system()")
    return system_id, {name: (source.datadir / "pg_wal" / name).read_bytes() for name in segments_of([span], MIB)}


@pytest.mark.slow
def test_check_agrees_with_pg_waldump(source, postgres, workdir):
    emit(source, 50_000)
    start = position(source)
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 9000)")
    emit(source, 5 * MIB // 2)
    leave_room(source, 8)
    emit(source, 100)
    leave_room(source, 16)
    source.sql("SELECT pg_switch_wal()")
    source.sql("DELETE FROM t")
    source.sql("SELECT pg_switch_wal()")
    span = flushed_range(source, start)
    emit(source, 50_000)
    flushed_range(source, start)
    (system_id, segments), generator = read_wal(source, span), random.Random(1)
    assert findings(system_id, span, segments, generator) == []
    for name, data in segments.items():
        (workdir / name).write_bytes(data)
    dump = [postgres.bin("pg_waldump"), "-qp", workdir, "-s", format_lsn(start), "-e", format_lsn(span.end_lsn)]
    first, verdicts = start - start % MIB, []
    for _ in range(400):
        lsn = generator.randrange(first, first + len(segments) * MIB)
        page, segment = lsn - lsn % PAGE_BYTES, lsn - lsn % MIB
        near = generator.choice([lsn, page, segment, segment + MIB - 32, start - 32, span.end_lsn - 32])
        lsn = min(near + generator.randrange(64), first + len(segments) * MIB - 1)
        name = segment_name(1, lsn, MIB)
        (workdir / name).write_bytes(damaged := flip_bit(segments[name], lsn % MIB, generator.randrange(8)))
        is_found = bool(findings(system_id, span, segments | {name: damaged}, generator))
        is_refused = subprocess.run(dump, capture_output=True).returncode != 0
        (workdir / name).write_bytes(segments[name])
        # A server checks more of a page's header than pg_waldump does.
        assert is_found == is_refused or (is_found and lsn % PAGE_BYTES < 40), format_lsn(lsn)
        verdicts.append(is_found)
    assert 50 < sum(verdicts) < 350


def test_record_that_a_crash_cut_off_is_no_damage(source, postgres):
    start = position(source)
    leave_room(source, 4000)
    emit(source, 20_000)
    last = segment_name(1, flushed_range(source, start).end_lsn, MIB)
    source.stop("immediate")
    (source.datadir / "pg_wal" / last).unlink()
    span = flushed_range(source.start(), start)
    system_id, segments = read_wal(source, span)
    flag = VERSIONS[postgres.major].wal_overwrite_flag
    assert segments[last][2] & flag, "the page is to say that it overwrites a record"
    assert findings(system_id, span, segments, random.Random(1)) == []


def test_absurd_range_and_name_are_quick_to_refuse():
    name = "F" * 24
    assert len(findings(1, WalRange(1, 0, 1 << 63), {name: bytes(MIB)}, random.Random(1))) == 21


def back_up_around_mark(source, dsn, *arguments, meanwhile=lambda: None):
    """The marked record is written while the backup runs."""
    with Running("backup", dsn, *arguments, "--set=source.max_rate=12MB/s") as running:
        wait_until(lambda: list(arguments[0].glob("base.tar*")), "the copy to start")
        running.signal_stage(stage := "session" if "--local" in arguments else "receive", signal.SIGSTOP)
        source.sql("SELECT pg_logical_emit_message(true, '', %s::bytea)", [MARK])
        meanwhile()
        running.signal_stage(stage, signal.SIGCONT)
        return running.wait()


def spoil(data):
    return data.replace(MARK, flip_bit(MARK, 3))


@pytest.mark.parametrize("method", ["stream", "fetch", "local"])
@pytest.mark.sampled
def test_damaged_wal_fails_the_backup(method, source, workdir):
    def spoil_source():
        source.sql("SELECT pg_switch_wal()")
        for path in (source.datadir / "pg_wal").glob("0*"):
            if MARK in (data := path.read_bytes()):
                path.write_bytes(spoil(data))

    with Relay(source.port, rewrite_message=lambda message: Message(message.kind, spoil(message.body))) as relay:
        if method == "local":
            result = back_up_around_mark(source, source.dsn, workdir / "backup", "--local", meanwhile=spoil_source)
        else:
            result = back_up_around_mark(source, relay.dsn, workdir / "backup", f"--set=wal.method={method}")
    assert (result.returncode, "is damaged at" in result.stderr, (workdir / "backup").exists()) == (3, True, False)


@pytest.mark.parametrize("form", ["tar", "plain", "one tar"])
@pytest.mark.slow
def test_damaged_wal_fails_verify_and_restore(form, source, postgres, workdir):
    backup = workdir / "backup"
    assert back_up_around_mark(source, source.dsn, backup).returncode == 0
    if form != "tar":
        bbpipe("restore", backup, workdir / "plain")
        shutil.rmtree(backup)
        backup = workdir / "plain"
    [path] = [path for path in backup.rglob("*") if path.is_file() and MARK in path.read_bytes()]
    if form == "tar":
        bbpipe("restore", backup, workdir / "sound")
        assert_restores(postgres, workdir / "sound", source)
    path.write_bytes(spoil(path.read_bytes()))
    if form == "one tar":
        subprocess.run(["tar", "-cf", backup := workdir / "one.tar", "-C", workdir / "plain", "."], check=True)
    for command in (["verify", backup], ["restore", backup, workdir / "copy"]):
        result = bbpipe(*command, check=False)
        assert (result.returncode, "is damaged at" in result.stderr, (workdir / "copy").exists()) == (3, True, False)
    bbpipe("verify", backup, "--set=wal.verify=false")


def test_changed_end_of_the_backup_is_damage(primary, workdir):
    """With an earlier end, too little WAL would be streamed."""
    rows = []

    def rewrite(message):
        rows.extend([message] * (message.kind == b"D" and b"/" in message.body))
        if len(rows) == 2 and message is rows[1]:
            return Message(b"D", rows[0].body)
        return message

    with Relay(primary.port, only="BASE_BACKUP", rewrite_message=rewrite) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", check=False)
    assert (result.returncode, "name different WAL" in result.stderr) == (3, True)
