"""Plays the history of each seed, and collects what came of it."""

import os
import shutil
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.account import SCRATCH_ROOT, make_server_dir
from harness.azure import AzureServer, azure_server
from harness.postgres import Postgres
from harness.s3 import S3Server, s3_server
from histories import oracle, store_oracle
from histories.oracle import Fault, Kind
from histories.server import make_template
from histories.steps import deltas, merges, retention, takeovers, troubles, upgrades  # noqa: F401 (they add their steps to COPIES)
from histories.steps.archiving import archive_wal
from histories.steps.copies import COPIES, backup_on_latest, full_backup, resume_clone
from histories.steps.events import EVENTS, found_cluster
from histories.steps.recoveries import check_place, recover, recover_to_the_end
from histories.steps.writes import WRITES
from histories.world import Count, Setup, World

ROUNDS = 6
"""Each ends with a command of bbpipe's. Those, and the restores that check them, are nearly all of the cost."""
TROUBLED_ROUNDS = 3
MEMORY_ROOT, MEMORY_NEEDED_BYTES = Path("/dev/shm"), 4 << 30


@dataclass(frozen=True)
class Outcome:
    seed: int
    steps: list[str]
    tally: Counter[Count]
    seconds: float
    cpu_seconds: float
    failure: str | None
    kind: Kind | None
    """None if it passed, or if the failure is not one that the oracle found."""

    def summary(self) -> str:
        verdict = f"FAILED, {self.failure.splitlines()[0]}" if self.failure else "ok"
        cost = f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU"
        return f"seed {self.seed}: {verdict} ({self.tally[Count.COPIES]} copies, {cost})"

    def story(self) -> str:
        return "\n".join([*self.steps, self.failure or "all is well"])


def play(world: World) -> None:
    """Raises `Fault` at the first promise that bbpipe breaks."""
    found_cluster(world)
    full_backup(world)
    for _ in range(ROUNDS):
        # Some rounds write nothing, since an idle server has faults of its own.
        most_writes = 2 if world.chance(0.85) else 0
        WRITES.play(world, times=world.random.randint(0, most_writes))
        EVENTS.play(world, times=world.random.choice([0, 1, 1, 2]))
        WRITES.play(world, times=world.random.randint(0, most_writes))
        COPIES.play(world)
        if world.has_sql_source and world.chance(0.3):
            recover(world)
    if world.broken_clone:
        WRITES.play(world, times=2)
        resume_clone(world)
    world.say("check the backups that are left")
    check_place(world)
    if world.has_sql_source:
        recover_to_the_end(world)


def play_with_trouble(world: World) -> None:
    """The same, for the family whose store has trouble. Its first use is calm: no one could tell a bare mount point."""
    world.omitted_steps |= troubles.UNFIT_STEPS
    found_cluster(world)
    archive_wal(world)
    troubles.try_backup(world, full_backup)
    if world.chance(0.5):
        WRITES.play(world)
        troubles.try_backup(world, full_backup if world.chance(0.7) else backup_on_latest)
    round_of_new_keys = world.random.randrange(TROUBLED_ROUNDS) if world.keys.may_change else None
    for number in range(TROUBLED_ROUNDS):
        if number == round_of_new_keys:
            troubles.change_keys(world)
        _play_troubled_round(world)

    archive_wal(world)
    for backup in world.troubled_backups:
        if backup in world.backups:
            oracle.check_backup(world, backup)
    if not world.backups_that_reach():
        troubles.try_backup(world, full_backup)
    recover_to_the_end(world)
    troubles.stop_everything(world)
    store_oracle.check_nothing_is_left(world)
    store_oracle.check_promises(world, again=True)
    world.tally[Count.FAILED_REQUESTS] = world.place.failed_requests


def _play_troubled_round(world: World) -> None:
    if world.chance(0.85) and (trouble := troubles.choose_trouble(world)):
        world.begin_trouble(trouble)
    WRITES.play(world, times=world.random.randint(0, 2))
    if world.chance(0.5):
        troubles.offer_wal(world)
    troubles.MISHAPS.play(world, times=world.random.choice([0, 1, 1, 2]))
    WRITES.play(world)
    troubles.offer_wal(world)
    is_job_calm = world.chance(0.3)
    if not is_job_calm:
        troubles.JOBS.play(world)
    # Later, an archiver might fill a gap that it has acknowledged.
    store_oracle.check_promises(world)
    world.end_trouble()
    if is_job_calm or world.chance(0.5):
        archive_wal(world)
        store_oracle.check_promises(world)
    if is_job_calm:
        troubles.CALM_JOBS.play(world)
        world.end_trouble()


def run_seed(setup: Setup, seed: int, *, keep_failed: bool = False) -> Outcome:
    started, cpu_before = time.monotonic(), _cpu_seconds()
    home = _new_home()
    failure, kind = None, None
    try:
        with ExitStack() as cleanup:
            world = World(setup, seed, home, cleanup)
            try:
                (play_with_trouble if setup.stores else play)(world)
            except Fault as fault:
                failure, kind = str(fault), fault.kind
            except Exception as error:
                failure = f"a step could not be taken: {error!r:.200}\n{traceback.format_exc()}"
    finally:
        if failure and keep_failed:
            failure += f"\nits files are in {home}"
        else:
            shutil.rmtree(home)
    return Outcome(seed, world.log, world.tally, time.monotonic() - started, _cpu_seconds() - cpu_before, failure, kind)


def run_seeds(setup: Setup, seeds: Iterable[int], jobs: int, *, keep_failed: bool = False) -> Iterator[Outcome]:
    """In the order of the seeds, `jobs` at a time."""
    with ProcessPoolExecutor(jobs) as pool:
        yield from pool.map(partial(run_seed, setup, keep_failed=keep_failed), seeds)


@contextmanager
def prepared(postgres: Postgres, program: Path) -> Iterator[Setup]:
    template = _new_home()
    try:
        make_template(postgres, template)
        yield Setup(postgres, program, template)
    finally:
        shutil.rmtree(template)


@contextmanager
def with_stores(setup: Setup) -> Iterator[Setup]:
    with s3_server() as s3, azure_server() as azure:
        yield sharing(setup, s3, azure)


def sharing(setup: Setup, s3: S3Server, azure: AzureServer) -> Setup:
    """For the family whose store has trouble. It leaves out the servers' clients, which cannot be pickled."""
    return replace(setup, stores=(replace(s3), replace(azure)))


def _new_home() -> Path:
    """In memory if there is room. No history cuts the power, so a disk would only make it slower."""
    has_room = MEMORY_ROOT.is_dir() and shutil.disk_usage(MEMORY_ROOT).free > MEMORY_NEEDED_BYTES
    home = Path(tempfile.mkdtemp(prefix="history-", dir=MEMORY_ROOT if has_room else SCRATCH_ROOT))
    home.chmod(0o755)
    return make_server_dir(home)


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
