"""The example nightly job, run through a cluster's life, leaves just the backups that its rules name."""

import shutil
import tomllib
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import pytest

from harness.archiving import archive_now, pushing_to, recovered
from harness.checkout import CHECKOUT
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.lives import fill
from harness.marks import marking_server
from harness.nights import Nights
from harness.postgres import DEFAULT_MAJOR, find_postgres
from harness.upgrade import pg_upgrade
from histories.clock import find_libfaketime

pytestmark = pytest.mark.skipif(not find_libfaketime(), reason="needs libfaketime")

PERIODS = {"keep_weekly": "%G-%V", "keep_monthly": "%Y-%m", "keep_yearly": "%Y"}


@dataclass(eq=False)
class Taken:
    path: str
    day: date
    parent: "Taken | None"
    digest: str
    postgres: object


def named_by(rules, taken):
    """`taken` has all backups that there have ever been, in their order. A merged one follows its origin."""
    # The job runs at noon and takes a moment, so the backup of just that many days ago may fall on either side.
    start = taken[-1].day - timedelta(rules["keep_days"])
    sure = {each for each in taken if each.day > start} | set([each for each in taken if each.day <= start][-1:])
    edge = {each for each in taken if each.day == start} | set([each for each in taken if each.day < start][-1:])
    for rule, form in PERIODS.items():
        last_of = {each.day.strftime(form): each for each in taken}
        sure |= {last_of[period] for period in sorted(last_of)[-rules[rule] :]}
        if len(last_of) < rules[rule]:
            sure.add(taken[0])
    return with_ancestors(sure), with_ancestors(sure | edge)


def with_ancestors(backups):
    paths = set()
    for backup in backups:
        while backup:
            paths.add(backup.path)
            backup = backup.parent
    return paths


@pytest.mark.parametrize(
    ("count", "step_days"),
    [
        pytest.param(20, 5, marks=pytest.mark.slow, id="some nights"),
        pytest.param(731, 1, marks=[pytest.mark.on_demand("soak"), pytest.mark.timeout(7200)], id="two years"),
    ],
)
def test_nightly_job_with_failovers_and_an_upgrade(count, step_days, new_cluster, place, workdir):
    text = (CHECKOUT / "configs/nightly.toml").read_text().replace("/backups/db1", str(place))
    text = text.replace("[retention]\n", "[retention]\nkeep_yearly = 3\n")
    if step_days > 1:
        text = text.replace("after_incrementals = 14", "after_incrementals = 4")
    (config := workdir / "nightly.toml").write_text(text)
    rules, taken = tomllib.loads(text)["retention"], []
    nights = Nights(marking_server(new_cluster, place), place)
    fill(nights.server, rows=5000)

    def fail_over(day, stack):
        old = nights.server
        archive_now(old)
        standby = old.make_standby(workdir / f"standby-{day}")
        stack.callback(standby.close)
        standby.stop()
        nights.server = standby
        nights.go_to(day)
        standby.wait_for_catchup(old)
        archive_now(old)
        standby.wait_for_catchup(old)
        old.stop("immediate")
        standby.promote()

    def upgrade(day, stack):
        old = nights.server
        old.stop()
        newer = find_postgres(max(DEFAULT_MAJOR, old.postgres.major))
        new = Cluster.create(newer, workdir / "upgraded", initdb_args=SMALL_SEGMENTS, fresh=True, start=False)
        pg_upgrade(old, stack.enter_context(new))
        new.configure(pushing_to(place))
        nights.server = new
        nights.go_to(day)

    events = {count // 5: fail_over, count // 2: fail_over, count * 3 // 5: upgrade, count * 9 // 10: fail_over}
    with ExitStack() as stack:
        for night in range(count):
            day = date(2036, 11, 20) + timedelta(night * step_days)
            nights.go_to(day)
            if event := events.get(night):
                event(day, stack)
            server = nights.server
            server.sql(f"UPDATE t SET filler = '{night}' WHERE id % 997 = {night}; DELETE FROM t WHERE id = {night}")
            nights.write()
            report = nights.run("run", "--config", config, f"--set=source.dsn={server.dsn}", "--json").report
            assert report["findings"] == []
            assert report["parent"] == (taken[-1].path if taken and event is not upgrade else None)
            digest = server.digest()
            taken.append(Taken(report["path"], day, taken[-1] if report["parent"] else None, digest, server.postgres))
            if report["merged"]:
                taken.append(Taken(report["merged"], day, None, digest, server.postgres))
            archive_now(server)
            expired = nights.run("expire", "--config", config, "--json").report
            kept, (least, most) = {each["location"] for each in expired["kept"]}, named_by(rules, taken)
            assert least <= kept <= most, (
                day,
                least - kept,
                [each for each in expired["kept"] if each["location"] not in most],
            )

        nights.write()
        assert {str(path) for path in place.glob("20*")} == kept
        assert nights.run("verify", place, "--all", "--json").report["findings"] == []
        print(f"{len(taken)} backups were made, and {len(kept)} are left")
        restorable = [(each.path, each.digest, each.postgres) for each in taken if each.path in kept]
        for location, digest, postgres in [*restorable, (place, nights.server.digest(), nights.server.postgres)]:
            nights.run("restore", location, workdir / "copy", "--no-archive")
            with recovered(postgres, workdir / "copy") as copy:
                assert copy.digest() == digest, Path(location).name
            shutil.rmtree(workdir / "copy")
