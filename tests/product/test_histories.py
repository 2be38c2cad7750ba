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
from histories.runner import prepared, run_seed, run_seeds
from histories.world import Count

FEW_SEEDS, FEWEST_SEEDS = range(1, 21), 4
SEEDS_TO_FIND_A_FAULT = range(1, 41)
"""A new step changes what each seed does, so no test relies on one certain seed."""


@pytest.fixture(scope="module")
def setup(postgres):
    if not find_libfaketime():
        pytest.skip("needs libfaketime, which tools/test installs")
    with prepared(postgres, program_path()) as setup:
        yield setup


def assert_all_pass(outcomes):
    """Gives what they exercised."""
    failures = [f"{outcome.summary()}\n{outcome.story()}" for outcome in outcomes if outcome.failure]
    assert not failures, "\n\n".join(failures)
    return sum((outcome.tally for outcome in outcomes), Counter())


def first_failure(setup, is_wanted):
    outcomes = (run_seed(setup, seed) for seed in SEEDS_TO_FIND_A_FAULT)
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
    wanted = {Count.OVER_SQL, Count.DELTA_REFRESHES, Count.DELTA_RESTORES, Count.RECOVERIES}
    wanted |= {Count.PLAIN_RESTORES, Count.AGREEMENTS, Count.TAKEOVERS, Count.BYSTANDERS, Count.FED, Count.PREPARED}
    if setup.postgres.major >= 17:
        wanted |= {Count.INCREMENTALS, Count.RESUMES}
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
    # A history spends some of its time waiting, so one more than there are CPUs keeps them busy.
    jobs = min(len(os.sched_getaffinity(0)) + 1, 8)
    tally = assert_all_pass(list(run_seeds(setup, range(1, 301), jobs)))
    assert tally[Count.COPIES] >= 1200
    assert tally[Count.EXPIRED] >= 30
    assert tally[Count.OVER_SQL] >= 150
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
    if setup.postgres.major >= 17:
        assert tally[Count.INCREMENTALS] >= 300
        assert tally[Count.RESUMES] >= 50
        assert tally[Count.REFRESHES] >= 50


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


@pytest.mark.pg(17)
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
def test_a_bbpipe_that_takes_only_full_backups_does_not_pass(setup, workdir):
    program = wrapped_bbpipe(workdir, 'set -- "${@/--incremental-from=latest/--json}"')
    assert first_failure(replace(setup, program=program), lambda outcome: outcome.kind is Kind.NEEDLESS_FULL)


@pytest.mark.pg(17)
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
def test_histories_find_the_truncation_fault_of_the_first_release(setup):
    def lost_rows_of_a_vacuumed_table(outcome):
        loss = outcome.kind is Kind.BAD_COPY and re.search(r"(t\d+) lacks [1-9]", outcome.failure)
        return loss and f"VACUUM {loss[1]}" in outcome.steps

    old = replace(
        setup, program=release_program(), has_sql_source=False, omitted_steps=frozenset({"turn_checksums_on"})
    )
    assert first_failure(old, lost_rows_of_a_vacuumed_table)


@pytest.mark.pg(17)
@pytest.mark.on_demand("histories")
@pytest.mark.timeout(1200)
def test_histories_find_the_lineage_fault_of_the_first_release(setup):
    # Without these steps, none of that release's other faults can spoil a copy.
    omitted = frozenset({"turn_checksums_on", "shrink_and_regrow", "vacuum"})
    old = replace(setup, program=release_program(), has_sql_source=False, omitted_steps=omitted)
    assert first_failure(old, lambda outcome: outcome.kind is Kind.BAD_LINEAGE)
