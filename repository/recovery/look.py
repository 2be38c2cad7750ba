"""Asks the model about a place, and reads no more of the place than the answer needs."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from bbpipe.pipeline.errors import RunError
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.findings import Code
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import DOUBTS
from bbpipe.repository.recovery.goal import LATEST, Goal
from bbpipe.repository.recovery.model import Recovery, recover
from bbpipe.repository.recovery.rivals import cluster_for
from bbpipe.repository.stores.base import Store

SETTLE_SECONDS = 3
"""Segments are pushed side by side, so a gap in WAL that is younger than this may be about to close."""


def recover_from(
    store: Store, keyring: Keyring, goal: Goal, extended: Callable[[Cluster], Cluster] = lambda cluster: cluster
) -> Recovery:
    """The recovery of the one cluster that the goal means. `extended` may add WAL that lies outside the place."""

    def ask(place: Place) -> list[Recovery]:
        if cluster := cluster_for(place.clusters, goal):
            return [recover(extended(cluster), goal)]
        RunError.raise_for(place.catalog.unseen)
        what = f"nothing of the cluster {goal.system_id}" if place.clusters else "no finished backup"
        raise RunError(f"{store.location} holds {what}", "see what is there with `bbpipe list`")

    return _look(store, keyring, goal, ask)[1][0]


def recover_each(store: Store, keyring: Keyring, goal: Goal) -> tuple[Place, list[Recovery]]:
    """The recovery of each cluster that is in use, or of the one that the goal names."""

    def ask(place: Place) -> list[Recovery]:
        if goal.system_id:
            return [recover(each, goal) for each in place.clusters if each.system_id == goal.system_id]
        return [recover(each, goal) for each in place.clusters if each.is_in_use]

    return _look(store, keyring, goal, ask)


def recover_again(cluster: Cluster, goal: Goal) -> Recovery:
    """The recovery from the backups that are known already, through the archive as it is now."""
    # A copy of a cluster has no index yet, and so lists the archive afresh.
    if _has_fresh_gap(recovery := recover(replace(cluster), goal)):
        time.sleep(SETTLE_SECONDS)
        return recover(replace(cluster), goal)
    return recovery


def _look(
    store: Store, keyring: Keyring, goal: Goal, ask: Callable[[Place], list[Recovery]]
) -> tuple[Place, list[Recovery]]:
    is_recent = goal.point == LATEST and goal.before_seconds == math.inf and goal.timeline is None
    answers = ask(place := Place(store, keyring, is_recent=is_recent and not goal.system_id))
    if place.survey.deferred and any(map(_may_gain_from_older_backups, answers)):
        answers = ask(place := Place(store, keyring))
    if any(map(_has_fresh_gap, answers)):
        time.sleep(SETTLE_SECONDS)
        answers = ask(place := Place(store, keyring, is_recent=bool(place.survey.deferred)))
    return place, answers


def _may_gain_from_older_backups(recovery: Recovery) -> bool:
    return not recovery.route or any(each.code in (*DOUBTS, Code.WAL_GAP) for each in recovery.findings)


def _has_fresh_gap(recovery: Recovery) -> bool:
    if not (recovery.route and recovery.route.reach.is_short and (index := recovery.cluster.index)):
        return False
    is_missing = any(each.code is Code.WAL_GAP and "segment" in each.facts for each in recovery.findings)
    newest = index.newest()
    return bool(is_missing and newest and abs(time.time() - newest.item.modified_seconds) < SETTLE_SECONDS)
