"""Whole histories on real servers, from seeds. `tools/history SEED` plays one again, and prints its steps."""

import os
import re
from collections import Counter
from dataclasses import replace

import pytest

from harness.command import program_path
from harness.release import release_program
from histories.clock import find_libfaketime
from histories.oracle import Kind
from histories.places import FALSE_SUCCESS, REMOTE_TROUBLES, VANISHED_VOLUME, Volume
from histories.runner import prepared, run_seed, run_seeds, sharing
from histories.world import Count

pytestmark = pytest.mark.slow

FEW_SEEDS, FEWEST_SEEDS = range(1, 21), 4
SEEDS_TO_FIND_A_FAULT = range(1, 41)
"""A new step changes what each seed does, so no test relies on one certain seed."""
FEW_STORE_SEEDS = (3, 4, 14)
"""The number alone settles the place, the keys and the way of archiving. These have each place and each way."""
TRUSTING_RELEASE = "a519a8a"
"""It takes any 200 for the store's, and a bare mount point for a new place."""


@pytest.fixture(scope="module")
def setup(postgres):
    if not find_libfaketime():
        pytest.skip("needs libfaketime, which tools/test installs")
    with prepared(postgres, program_path()) as setup:
        yield setup


@pytest.fixture(scope="module")
def with_stores(setup, s3, az, keys):
    return sharing(setup, s3, az)


def busy_jobs():
    """A history spends some of its time waiting, so it takes more of them than there are CPUs to keep those busy."""
    return min(len(os.sched_getaffinity(0)) + 1, 8)


def assert_all_pass(outcomes):
    """Gives what they exercised."""
    failures = [f"{outcome.summary()}\n{outcome.story()}" for outcome in outcomes if outcome.failure]
    assert not failures, "\n\n".join(failures)
    return sum((outcome.tally for outcome in outcomes), Counter())


def first_failure(setup, is_wanted, seeds=SEEDS_TO_FIND_A_FAULT):
    outcomes = (run_seed(setup, seed) for seed in seeds)
    return next(filter(is_wanted, outcomes), None)


def wrapped_bbpipe(workdir, script):
    """A bbpipe that runs some lines of shell first."""
    program = workdir / "bbpipe"
    program.write_text(f'#!/bin/bash\n{script}\nexec "{program_path()}" "$@"\n')
    program.chmod(0o755)
    return program


@pytest.mark.timeout(600)
def test_every_copy_is_right_in_a_few_histories(setup):
    """Each version has other steps for a seed, so seeds are played until the main kinds of step have been taken."""
    wanted = {Count.OVER_SQL, Count.DELTA_REFRESHES, Count.DELTA_RESTORES, Count.RECOVERIES, Count.IN_PAGES}
    wanted |= {Count.PLAIN_RESTORES, Count.AGREEMENTS, Count.TAKEOVERS, Count.BYSTANDERS, Count.FED, Count.PREPARED}
    wanted |= {Count.COMPARED, Count.MERGES}
    if setup.postgres.major >= 17:
        wanted |= {Count.RESUMES}
    tally = Counter()
    for seed in FEW_SEEDS:
        tally += assert_all_pass([run_seed(setup, seed)])
        if seed >= FEWEST_SEEDS and wanted <= tally.keys():
            break
    assert wanted <= tally.keys()
    assert tally[Count.COPIES] >= 2 * seed


@pytest.mark.on_demand("histories")
@pytest.mark.timeout(3 * 3600)
def test_every_copy_is_right_in_300_histories(setup):
    tally = assert_all_pass(list(run_seeds(setup, range(1, 301), busy_jobs())))
    assert tally[Count.COPIES] >= 1200
    assert tally[Count.EXPIRED] >= 30
    assert tally[Count.CALENDARS] >= 30
    assert tally[Count.PINS] >= 10
    assert tally[Count.REMOVED] >= 5
    assert tally[Count.OVER_SQL] >= 150
    assert tally[Count.IN_PAGES] >= 200
    assert tally[Count.DELTA_REFRESHES] >= 100
    assert tally[Count.DELTA_RESTORES] >= 100
    assert tally[Count.RECOVERIES] >= 150
    assert tally[Count.PLAIN_RESTORES] >= 250
    assert tally[Count.AGREEMENTS] >= 300
    assert tally[Count.TAKEOVERS] >= 100
    assert tally[Count.BYSTANDERS] >= 300
    assert tally[Count.FED] >= 50
    assert tally[Count.PREPARED] >= 100
    assert tally[Count.UPGRADES] >= 10
    assert tally[Count.SPOILED] >= 10
    assert tally[Count.WAYS_ON] >= 50
    assert tally[Count.INCREMENTALS] >= 300
    assert tally[Count.COMPARED] >= 150
    assert tally[Count.STRANGERS] >= 20
    assert tally[Count.MERGES] >= 50
    assert tally[Count.ON_MERGED] >= 20
    if setup.postgres.major >= 17:
        assert tally[Count.AUDITS] >= 30
        assert tally[Count.RESUMES] >= 50
        assert tally[Count.REFRESHES] >= 50


@pytest.mark.root
@pytest.mark.timeout(900)
def test_no_acknowledged_wal_is_lost_in_a_few_histories_with_store_trouble(with_stores):
    tally = assert_all_pass(list(run_seeds(with_stores, FEW_STORE_SEEDS, len(FEW_STORE_SEEDS))))
    wanted = {Count.TROUBLES, Count.FAILED_REQUESTS, Count.PROMISES, Count.ENCRYPTED, Count.KEY_CHANGES}
    assert wanted <= tally.keys()
    assert tally[Count.PLAIN_RESTORES] >= len(FEW_STORE_SEEDS)


@pytest.mark.root
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(3 * 3600)
def test_no_acknowledged_wal_is_lost_in_100_histories_with_store_trouble(with_stores):
    tally = assert_all_pass(list(run_seeds(with_stores, range(1, 101), busy_jobs() + 1)))
    assert tally[Count.TROUBLES] >= 200
    assert tally[Count.FAILED_REQUESTS] >= 500
    assert tally[Count.PROMISES] >= 1500
    assert tally[Count.ENCRYPTED] >= 500
    assert tally[Count.KEY_CHANGES] == 50
    assert tally[Count.PLAIN_RESTORES] >= 100
    assert tally[Count.AGREEMENTS] >= 70
    assert tally[Count.TROUBLED_RECOVERIES] >= 10
    assert tally[Count.FAILOVERS] >= 20
    assert tally[Count.KILLED] >= 20
    assert tally[Count.LOST_SLOTS] >= 10
    assert tally[Count.EXPIRED] >= 10


@pytest.mark.root
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("trouble", "seeds"),
    [(FALSE_SUCCESS, range(1, 100, 12)), (VANISHED_VOLUME, range(9, 100, 12))],
    ids=["false 200", "vanished volume"],
)
def test_histories_find_the_lost_wal_of_an_earlier_release(trouble, seeds, with_stores):
    """No keys change in these seeds, so that release's other faults stay out of the way."""
    omitted = frozenset(each.name for each in (*REMOTE_TROUBLES, *Volume.troubles) if each != trouble)
    old = replace(
        with_stores, program=release_program(TRUSTING_RELEASE), has_pages=False, has_upkeep=False, omitted_steps=omitted
    )
    assert first_failure(
        old, lambda outcome: outcome.kind is Kind.LOST and "has acknowledged" in outcome.failure, seeds
    )


def test_a_bbpipe_that_always_refuses_does_not_pass(setup, workdir):
    program = wrapped_bbpipe(workdir, """echo '{"errors": [{"message": "no"}]}'; exit 1""")
    assert run_seed(replace(setup, program=program), 1).kind is Kind.REFUSAL


FLAWS = {
    "drops archived commits": (
        '[[ $1 = restore && $2 = */backups && "$*" != *--target-* ]] && set -- "$@" --no-wal-archive',
        Kind.BAD_COPY,
    ),
    "lets a separate copy archive": ('set -- "${@/--no-archive/--replace}"', Kind.SPOILED_ARCHIVE),
    "keeps a successor from archiving": ('set -- "${@/--replace/--no-archive}"', Kind.JAM),
    "has a status that finds nothing": (
        """[[ $1 = status ]] && echo '{"ok": true, "clusters": []}' && exit""",
        Kind.DISAGREEMENT,
    ),
    "ignores what a printed command adds": (
        'while [[ ${*: -2:1} = --@(accept|cluster|target-timeline) ]]; do set -- "${@:1:$#-2}"; done',
        Kind.DEAD_END,
    ),
}


@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_bbpipe_does_not_pass(flaw, setup, workdir):
    script, kind = FLAWS[flaw]
    assert first_failure(replace(setup, program=wrapped_bbpipe(workdir, script)), lambda outcome: outcome.kind is kind)


@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
def test_a_bbpipe_that_takes_only_full_backups_does_not_pass(setup, workdir):
    program = wrapped_bbpipe(workdir, 'set -- "${@/--incremental-from=latest/--json}"')
    assert first_failure(replace(setup, program=program), lambda outcome: outcome.kind is Kind.NEEDLESS_FULL)


def of_first_release(setup, omitted_steps):
    lacks = {"has_sql_source": False, "has_pages": False, "has_upkeep": False}
    return replace(setup, program=release_program(), omitted_steps=omitted_steps, **lacks)


@pytest.mark.pg(17)
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
def test_histories_find_the_truncation_fault_of_the_first_release(setup):
    def lost_rows_of_a_vacuumed_table(outcome):
        loss = outcome.kind is Kind.BAD_COPY and re.search(r"(t\d+) lacks [1-9]", outcome.failure)
        return loss and f"VACUUM {loss[1]}" in outcome.steps

    old = of_first_release(setup, frozenset({"turn_checksums_on"}))
    assert first_failure(old, lost_rows_of_a_vacuumed_table)


@pytest.mark.pg(17)
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
def test_histories_find_the_lineage_fault_of_the_first_release(setup):
    # Without these steps, none of that release's other faults can spoil a copy.
    omitted = frozenset({"turn_checksums_on", "shrink_and_regrow", "vacuum"})
    old = of_first_release(setup, omitted)
    assert first_failure(old, lambda outcome: outcome.kind is Kind.BAD_LINEAGE)
