"""Plays seeded histories on real servers, and checks each copy that bbpipe makes. BBPIPE_TEST_PG picks the version."""

import argparse
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness.command import program_path
from harness.postgres import find_postgres, forget_callers_servers
from harness.release import FIRST_RELEASE, release_program
from histories.clock import find_libfaketime
from histories.runner import Outcome, prepared, run_seeds, with_stores
from histories.world import Count


def seed_range(text: str) -> range:
    first, _, last = text.partition("..")
    seeds = range(int(first), int(last or first) + 1)
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} holds no seed")
    return seeds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/history", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seed_range, metavar="N[..M]", help="a seed, or a range with both ends")
    parser.add_argument("-j", "--jobs", type=int, default=1, help="how many histories to play at a time")
    parser.add_argument("-v", "--verbose", action="store_true", help="also print the steps of a history that passes")
    parser.add_argument("--keep-failed", action="store_true", help="keep the files of a history that fails")
    parser.add_argument(
        "--stores",
        action="store_true",
        help="play the family with S3, Azure, a volume, encryption and trouble in the store; it needs root",
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--program", type=Path, default=program_path(), help="the bbpipe to test")
    which.add_argument("--release", metavar="COMMIT", help="test the bbpipe of that commit, such as aa07e96")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.stores and os.geteuid():
        parser.error("--stores mounts a volume, so it needs root")
    if not options.program.is_file():
        parser.error(f"there is no program {options.program}")
    return options


def print_tally(outcomes: Sequence[Outcome]) -> None:
    failed = [outcome.seed for outcome in outcomes if outcome.failure]
    cpu_seconds = sum(outcome.cpu_seconds for outcome in outcomes) / len(outcomes)
    print(f"\n{len(outcomes) - len(failed)} of {len(outcomes)} histories passed, at {cpu_seconds:.1f} s of CPU each")
    for count in Count:
        print(f"{sum(outcome.tally[count] for outcome in outcomes):6} {count.value}")
    if failed:
        print("failed seeds:", *failed)


def main() -> int:
    options = parse_arguments()
    forget_callers_servers()
    # Under nohup or a shell's &, SIGINT is ignored. bbpipe would inherit that, and no clone could be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A run that is told to end removes its files, as after Ctrl-C. They would otherwise go on taking up memory.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not find_libfaketime():
        print("libfaketime is missing, so no clock will be wrong, and each seed gives other steps", file=sys.stderr)
    program = release_program(options.release) if options.release else options.program.absolute()
    seeds = [seed for seeds in options.seeds for seed in seeds]
    outcomes = []
    with prepared(find_postgres(), program) as current, ExitStack() as servers:
        setup = replace(current, has_pages=not options.release, has_upkeep=not options.release)
        setup = replace(setup, has_sql_source=options.release != FIRST_RELEASE)
        if options.stores:
            setup = servers.enter_context(with_stores(setup))
        print(f"{program} on PostgreSQL {setup.postgres.version}", flush=True)
        for outcome in run_seeds(setup, seeds, options.jobs, keep_failed=options.keep_failed):
            print(outcome.summary(), flush=True)
            if outcome.failure or options.verbose:
                print(textwrap.indent(outcome.story(), "    "), flush=True)
            outcomes.append(outcome)
    print_tally(outcomes)
    return 1 if any(outcome.failure for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
