"""A job goes into the planner, and a graph comes out. Planning starts no stage and writes nothing."""

import os
from typing import get_args

import pytest

from bbpipe.config.job import SourceType
from bbpipe.config.load import convert_job, with_settings
from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.base import source_planner
from bbpipe.plan.planner import make_plan
from bbpipe.plan.settle import ONLY_FOR_SOURCES
from harness.account import scratch_dir
from harness.command import bbpipe

CLONE = "source.type=replication source.dsn=host=/nowhere target.type=directory target.path={here}/copy"
BACKUP = f"{CLONE} target.type=tar"
RESTORE = "source.type=backup source.path={stored} target.type=directory target.path={here}/copy"


@pytest.fixture(scope="module")
def stored(primary):
    with scratch_dir() as home:
        bbpipe("backup", primary.dsn, home / "backup")
        yield home / "backup"


@pytest.fixture
def plan(stored, s3, workdir, monkeypatch):
    """Takes a job as the words of --set options."""
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)

    def plan(settings):
        words = settings.format(here=workdir, stored=stored, bucket=s3.place()).split()
        words.append(f"s3.endpoint={s3.env['AWS_ENDPOINT_URL']}")
        return make_plan(convert_job(with_settings({"io": {"writers": 1, "memory": "16MiB"}}, words)))

    return plan


@pytest.mark.parametrize(
    ("job", "stages"),
    [
        (CLONE, "receive parse write wal wal-write finish"),
        (f"{CLONE} io.writers=2 wal.method=fetch", "receive parse write-1 write-2 finish"),
        (f"{BACKUP} target.compression=lz4", "receive parse compress write wal wal-write finish"),
        (f"{BACKUP} target.compression=gzip", "receive parse compress write wal wal-compress wal-write finish"),
        (f"{BACKUP} target.path={{bucket}}", "receive parse upload wal wal-upload"),
        (f"{BACKUP} target.path=- target.compression=zstd", "receive parse compress output wal"),
        ("source.type=replication source.dsn=host=/nowhere target.type=blackhole", "receive parse wal"),
        ("source.type=replication source.dsn=host=/nowhere target.type=server-blackhole", "receive parse"),
        (
            f"{CLONE} source.type=sql source.connections=2",
            "read-1 read-2 write-1 write-2 session session-write wal wal-write finish",
        ),
        (
            f"{BACKUP} source.type=sql source.connections=2 wal.method=fetch",
            "read-1 read-2 splice-1 splice-2 write session session-splice wal-write finish",
        ),
        (f"{RESTORE} io.readers=1", "read write finish"),
        (f"{RESTORE} io.readers=2", "read-1 read-2 write-1 write-2 finish"),
        (f"{RESTORE} source.path=-", "read write finish"),
        (f"{RESTORE} target.type=tar target.path={{bucket}}", "read upload"),
        (f"{RESTORE} io.readers=2 target.type=tar", "read-1 read-2 splice-1 splice-2 write session-splice finish"),
        ("source.type=backup source.path={stored} target.type=blackhole io.readers=2", "read-1 read-2"),
    ],
)
def test_job_gets_its_stages_in_the_order_of_its_data_and_within_its_memory(job, stages, plan, workdir):
    graph = plan(job).graph
    assert [stage.name for stage in graph.stages] == stages.split()
    assert len({ring.name for ring in graph.rings}) == len(graph.rings)
    # A store takes no part under 5 MiB, and each stream needs two.
    assert sum(ring.memory_bytes for ring in graph.rings) <= (24 if "wal-upload" in stages else 16) << 20
    assert os.listdir(workdir) == []


def names_of(links):
    return [getattr(link, "func", link).__name__ for link in links]


CHECKS = "VerifyAtEnd RequireManifest RequireWholeControl"


@pytest.mark.parametrize(
    ("job", "filters"),
    [
        (CLONE, f"{CHECKS} Describe Journaling JournalOthers RouteToRoots"),
        (f"{CLONE} target.resume=false", f"{CHECKS} Describe RouteToRoots"),
        (f"{CLONE} target.resume=false source.manifest=off", "RequireWholeControl RouteToRoots"),
        (BACKUP, f"{CHECKS} Describe WatchConfiguration MapMembers Pack Unfinished"),
        (f"{BACKUP} target.path={{bucket}} target.standby=true", f"{CHECKS} Describe AddRecovery MapMembers Pack"),
        (
            f"{BACKUP} target.path=- wal.method=fetch",
            "VerifyAtEnd RequireManifest RequireWal RequireWholeControl Describe WatchConfiguration OneArchive Pack",
        ),
    ],
)
def test_parse_gets_a_finished_chain_in_which_checks_come_before_changes(job, filters, plan):
    parse = plan(job).graph.stages[1]
    assert names_of([*parse.filters, *parse.sink.links]) == filters.split()


def test_each_reader_of_a_restore_checks_first_and_journals_last(plan):
    for reader in plan(f"{RESTORE} io.readers=2").graph.stages[:2]:
        [reading] = (each.reading for each in reader.input.rounds)
        filters = "VerifyAtOnce WatchEssentials ReportDamage Journaling JournalOthers RouteToRoots"
        assert names_of([*reading.filters, *reader.sink.links]) == filters.split()


@pytest.mark.parametrize("target", ["target.type=directory", "target.type=tar", "target.type=tar target.path={bucket}"])
def test_replication_slot_is_dropped_before_the_note_that_names_it(target, plan):
    slot_step, _ = plan(f"{CLONE} {target} wal.slot=s1 wal.create_slot=true").graph.undo_steps
    assert slot_step.__self__.name == "s1"


def test_named_replication_slot_waits_for_durable_wal(plan):
    *_, wal, _ = plan(f"{BACKUP} target.path={{bucket}} wal.slot=s1").graph.stages
    assert wal.awaits_durable
    assert names_of(wal.sink.links) == ["RequireWal", "Pack", "EndObjects"]


def test_each_type_of_source_has_a_planner_and_each_setting_a_source():
    assert all(map(source_planner, get_args(SourceType)))
    assert all(ONLY_FOR_SOURCES.values())
    assert {name for names in ONLY_FOR_SOURCES.values() for name in names} == set(get_args(SourceType))


def test_each_writer_has_a_ring_of_its_own_and_the_finisher_hears_from_all(plan):
    *_, first, second, _, wal_writer, finish = plan(f"{CLONE} io.writers=2").graph.stages
    assert len({first.ring, second.ring, wal_writer.ring}) == 3
    assert finish.lanes == [[first.done, second.done], [wal_writer.done]]


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (f"{CLONE} target.path=s3://bucket/x", "must be a local path"),
        (f"{CLONE} source.pgdata=/x", "source.pgdata does not apply"),
        (f"{CLONE} wal.dir={{here}}/copy", "wal.dir is the data directory"),
        (f"{CLONE} io.cpus.upload=0", "no stage of this job"),
        (f"{BACKUP} target.path=- wal.method=stream source.compression=gzip", "cannot be streamed"),
        (f"{BACKUP} target.path=- wal.slot=s1", "stdout cannot promise"),
        (f"{BACKUP} target.path={{bucket}} source.manifest=off", "a backup in S3 needs a manifest"),
        (f"{RESTORE} wal.slot=s1", "wal.slot does not apply"),
    ],
)
def test_job_that_cannot_work_is_refused(job, said, plan):
    with pytest.raises(UsageError, match=said):
        plan(job)
