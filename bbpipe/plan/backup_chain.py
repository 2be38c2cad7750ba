"""Turns the locations that a user names into a chain of backups: one full, then its incrementals."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

from bbpipe.pipeline.errors import DamageError, RunError, UsageError, spell
from bbpipe.plan.base import Plan
from bbpipe.plan.holds import hold_chain
from bbpipe.plan.recovery.first_place import later_wal_in_first_place
from bbpipe.plan.recovery.foreign import ForeignTarget
from bbpipe.plan.recovery.goal import goal_of, uses_foreign_archive
from bbpipe.plan.recovery.settings import plan_recovery
from bbpipe.plan.recovery.tablespaces import on_this_host
from bbpipe.plan.stores import store_at
from bbpipe.plan.surviving import with_surviving_wal
from bbpipe.repository.backup import Backup
from bbpipe.repository.catalog import format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.encryption.unencrypted import plain_backups
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import DOUBTS
from bbpipe.repository.recovery.goal import LATEST, OWN_END, Goal
from bbpipe.repository.recovery.look import recover_from
from bbpipe.repository.recovery.model import Recovery, Route, recover
from bbpipe.repository.stores.base import Store

_ORDER_HINT = "name one full backup and then its incrementals, oldest first; `bbpipe list` shows each one's parent"


def find_chain(plan: Plan, *, with_ancestors: bool) -> list[KnownBackup]:
    """Return the backups to read, oldest first, and plan the recovery from them.

    `with_ancestors` adds those that the first one named builds on.
    """
    stores = [store_at(location, plan.job) for location in plan.job.source.path]
    if stores[1:] and not with_ancestors:
        raise UsageError("a chain can be combined only into a directory", "copy its backups one at a time")
    backups = [Backup.find(store, plan.keyring) for store in stores]
    goal = goal_of(plan.job, is_named=bool(backups[-1] or stores[1:]))
    plan.wants_every_commit = goal.point == LATEST
    if stores[1:] or backups[-1] or (plan.job.source.at and goal.point != OWN_END):
        named = [_named(plan, goal, store, stored) for store, stored in zip(stores, backups, strict=True)]
        chain = _with_ancestors(plan, named) if with_ancestors else named
        recovery = recover(_with_own_wal(plan, Place(stores[-1].parent(), plan.keyring).cluster_of_chain(chain)), goal)
    else:
        recovery = _recover_from_place(plan, goal, stores[0])
    route = _accepted_route(plan, recovery)
    chain = list(recovery.cluster.chain_of(route.backup)) if with_ancestors else [route.backup]
    if plain := plain_backups((each.stored for each in chain), plan.keyring):
        plan.weigh(*plain, can_go_on=False)
    if not backups[-1]:
        plan.notice(f"taking {route.backup.location}, which started at {format_time(route.backup.started_seconds)}")
    if len(chain) > len(stores):
        plan.notice(f"the chain is {', '.join(backup.location for backup in chain)}")
    _require_page_checksums(chain)
    plan.damaged_pages = next((each.damaged_pages for each in chain if each.damaged_pages is not None), None)
    plan.take_seed(chain[-1].record)
    plan_recovery(plan, goal, recovery.cluster, route)
    hold_chain(plan, chain)
    return chain


def _recover_from_place(plan: Plan, goal: Goal, place: Store) -> Recovery:
    recovery = recover_from(place, plan.keyring, goal, partial(_with_own_wal, plan))
    for problem in recovery.cluster.catalog.clock_problems():
        plan.warn(problem.message, problem.hint)
    if uses_foreign_archive(plan.job.target) and recovery.cluster.backups:
        early = ForeignTarget(plan.job.target).early_enough(recovery.cluster.backups)
        return recover(replace(recovery.cluster, backups=early), goal)
    return recovery


def _with_own_wal(plan: Plan, cluster: Cluster) -> Cluster:
    return replace(cluster, archive=with_surviving_wal(plan, cluster.archive)) if cluster.archive else cluster


def _accepted_route(plan: Plan, recovery: Recovery) -> Route:
    """Raise unless the findings let the job go on."""
    target, findings, route = plan.job.target, list(recovery.findings), recovery.route
    if plan.job.kind.makes_archives:
        # The copy carries its original's marks.
        findings = [each for each in findings if each.code not in DOUBTS]
    if route and plan.job.kind.is_restore:
        judged = (on_this_host(plan, route, each) if each.code is Code.NEW_TABLESPACE else each for each in findings)
        findings = list(filter(None, judged))
        if target.replace and plan.wants_every_commit:
            findings += later_wal_in_first_place(plan, recovery.cluster, route.backup)
        if uses_foreign_archive(target):
            findings += ForeignTarget(target).doubts(route.backup)
    # What the archive lacks, such a standby gets from its primary.
    has_primary = target.standby and not target.action and "primary_conninfo" in map(str.lower, target.recovery)
    plan.weigh(*findings, also_accepted=[Code.WAL_GAP] if has_primary else [], can_go_on=route is not None)
    assert route
    return route


def _named(plan: Plan, goal: Goal, store: Store, stored: Backup | None) -> KnownBackup:
    """The backup that one of the job's locations stands for. A place stands for its latest."""
    if stored is None:
        latest = Goal(point=OWN_END, system_id=goal.system_id, before_seconds=goal.before_seconds, needs_wal=False)
        recovery = recover_from(store, plan.keyring, replace(latest, insists=True))
        plan.weigh(*(each for each in recovery.findings if each.code not in DOUBTS), can_go_on=bool(recovery.route))
        assert recovery.route
        return recovery.route.backup
    if not stored.is_finished:
        raise RunError(
            f"{store.location} is an unfinished backup",
            "wait if it is still being written, or use another; `bbpipe list` shows the finished ones",
        )
    backup = KnownBackup.of(stored)
    if goal.system_id and backup.system_id not in (goal.system_id, None):
        hint = f"leave out {spell('source.cluster')}"
        raise UsageError(f"{store.location} is of the cluster {backup.system_id}", hint)
    return backup


def _with_ancestors(plan: Plan, named: list[KnownBackup]) -> list[KnownBackup]:
    for parent, child in pairwise(named):
        _require_parent(plan, parent, child)
    if not (first := named[0]).parent:
        return named
    return [*Place.around(first.stored.store, plan.keyring).with_neighbours(first).chain(first), *named[1:]]


def _require_parent(plan: Plan, parent: KnownBackup, child: KnownBackup) -> None:
    """Raise unless `child` builds on `parent`."""
    for backup in (parent, child):
        if backup.start is None:
            raise backup.stored.damage(backup.trouble or "it cannot be read")
    link = child.parent
    if link is None:
        raise UsageError(f"{child.location} is a full backup, so it cannot follow {parent.location}", _ORDER_HINT)
    is_alike = parent.start == link.start and len({parent.system_id, child.system_id} - {None}) <= 1
    if is_alike and link.id in (None, parent.id):
        return
    # pg_combinebackup gives a backup a new manifest, and so another identity.
    if is_alike and not parent.record and link.end and parent.end_lsn in (None, link.end.lsn):
        message = f"nothing shows that {parent.location} is the backup that {child.location} builds on"
        hint = "it has the right LSNs, but another manifest; that is to be expected only if it was combined or repacked"
        plan.weigh(Finding(Code.MAY_LACK_ROWS, message, hint, "take it for that backup"))
        return
    raise UsageError(f"{child.location} does not build on {parent.location}", _ORDER_HINT)


def _require_page_checksums(chain: list[KnownBackup]) -> None:
    """Refuse a chain in which page checksums were turned on between two backups.

    The readers detect this too, even in backups that have no record, but only once they have read everything.
    """
    newest = chain[-1].record
    for backup in chain:
        if newest and newest.has_page_checksums and backup.record and not backup.record.has_page_checksums:
            raise DamageError(
                f"{backup.location} has no page checksums, but {chain[-1].location} has",
                "they were turned on in between; restore a backup from before that, or a later full one",
            )
