"""A standby that reads the archive follows failovers, and its promotion drops nothing that the archive has."""

import shlex

import pytest

from harness.archiving import WAL_PROGRAM, archive_now, stored_path
from harness.command import program_path
from harness.marks import mark, marking_server, marks_in
from harness.waiting import wait_until


@pytest.fixture
def place(workdir):
    return workdir / "place"


def fetching_from(place, *options):
    return shlex.join([str(program_path(WAL_PROGRAM)), "fetch", str(place), *options]) + " %f %p"


def fed_standby(primary, place, *options):
    """A stopped standby that will read only the archive."""
    standby = primary.make_standby()
    standby.stop()
    set_on(standby, primary_conninfo="", restore_command=fetching_from(place, *options))
    return standby


def set_on(server, **settings):
    with (server.datadir / "postgresql.auto.conf").open("a") as file:
        file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())


def await_marks(server, marks):
    wait_until(lambda: marks_in(server)[-1:] >= marks[-1:], f"mark {marks[-1]}", 20)
    assert marks_in(server) == marks, server.log()


def fail_over_past_fork(first, place):
    """Both servers commit after the fork. The archive gets the new history, but no segment of its timeline."""
    second = first.make_standby()
    mark(first, 1)
    archive_now(first)
    mark(first, 2)
    second.wait_for_catchup(first)
    second.promote()
    wait_until(stored_path(place, "00000002.history").exists, "the history")
    for number in (3, 4):
        mark(first, number)
        archive_now(first)
    mark(second, 10)
    return second


@pytest.mark.parametrize("was", ["down", "paused"])
def test_standby_does_not_replay_what_the_old_primary_wrote_past_the_fork(was, place, new_cluster):
    first = marking_server(new_cluster, place, wal_keep_size="100MB")
    late = fed_standby(first, place)
    if was == "paused":
        late.start().sql("SELECT pg_wal_replay_pause()")
    second = fail_over_past_fork(first, place)
    late.sql("SELECT pg_wal_replay_resume()") if was == "paused" else late.start()
    await_marks(late, [1, 2])
    archive_now(second)
    await_marks(late, [1, 2, 10])


def test_standby_that_is_kept_on_its_timeline_gets_all_of_it(place, new_cluster):
    first = marking_server(new_cluster, place, wal_keep_size="100MB")
    late = fed_standby(first, place)
    set_on(late, recovery_target_timeline="current")
    fail_over_past_fork(first, place)
    await_marks(late.start(), [1, 2, 3, 4])
