"""Which of a place's clusters is meant, and what speaks against taking it for the only one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bbpipe.pipeline.errors import Choice
from bbpipe.repository.catalog import format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.recovery.expired import without_only_parents
from bbpipe.repository.recovery.goal import OWN_END, Goal


def cluster_for(clusters: Sequence[Cluster], goal: Goal) -> Cluster | None:
    """The one with the last backup before the goal, among those that were still in use then."""
    clusters = _joined([each for each in clusters if goal.system_id in (None, each.system_id)])
    seconds = min(goal.point.seconds, goal.before_seconds)
    live = [each for each in clusters if goal.system_id or not _is_succeeded_by(each, goal)] or clusters

    def recency(cluster: Cluster) -> tuple[bool, int]:
        early = [each for each in cluster.backups if each.started_seconds <= seconds and each.system_id]
        if goal.before_seconds < math.inf:
            early = without_only_parents(cluster, early)
        backups = early or cluster.backups
        return bool(early), cluster.catalog.backups.index(backups[-1]) if backups else -1

    if not (chosen := max(live, key=recency, default=None)):
        return None
    elsewhere = [each for each in live if each.home.location != chosen.home.location and each.backups]
    chosen.rivals = [*(each for each in chosen.rivals if not goal.system_id), *elsewhere]
    return chosen


def other_clusters(cluster: Cluster, goal: Goal) -> Iterator[Finding]:
    for problem in cluster.catalog.unseen:
        yield Finding(Code.UNSEEN_BACKUPS, problem.message, problem.hint, "go by the backups that can be seen")
    seconds = min(goal.point.seconds, goal.before_seconds)
    rivals = [each for each in cluster.rivals if not goal.system_id or each.system_id == goal.system_id]
    if goal.point.kind != "latest":
        # Of a cluster that has no backup from before the goal, nothing could be had.
        rivals = [each for each in rivals if each.backups and each.backups[0].started_seconds <= seconds]
    if not (rivals and cluster.backups):
        return
    choices = [_choice_of(each, [cluster, *rivals]) for each in (cluster, *rivals) if each.backups]
    rival = max(rivals, key=lambda each: each.active_seconds)
    used = f"in use until {format_time(rival.active_seconds)}"
    if rival.backups:
        message = f"there is also cluster {rival.system_id}, {used}, with backups such as {rival.backups[-1].location}"
        hint = "give each a place of its own; if one is retired, tell `bbpipe expire` so with --accept other-cluster"
    else:
        assert rival.archive
        message = f"{rival.archive.store.location} has the WAL of another cluster, {used}, of which there is no backup"
        hint = "after pg_upgrade, take a backup at once: without one, no commit since the upgrade can be recovered"
    yield Finding(Code.OTHER_CLUSTER, message, hint, choices[0].outcome, {"system_id": str(rival.system_id)}, choices)


def _is_succeeded_by(cluster: Cluster, goal: Goal) -> bool:
    if goal.point == OWN_END and goal.before_seconds < math.inf:
        # The successor's early backups may have expired, and a monthly one of this cluster be the last that is left.
        return any(
            without_only_parents(heir, [each for each in heir.backups if each.started_seconds <= goal.before_seconds])
            for heir in cluster.successors()
        )
    seconds = min(goal.point.seconds, goal.before_seconds)
    return cluster.successor is not None and (cluster.successor.first_backup_seconds or 0) <= seconds


def _joined(clusters: list[Cluster]) -> list[Cluster]:
    """Backups of one cluster in several folders are one series, if no archive tells them apart."""
    if len({each.system_id for each in clusters}) != 1 or not clusters[1:] or any(each.archive for each in clusters):
        return clusters
    backups = {backup for each in clusters for backup in each.backups}
    return [replace(clusters[0], backups=[each for each in clusters[0].catalog.backups if each in backups])]


def _choice_of(cluster: Cluster, among: Sequence[Cluster]) -> Choice:
    settings = {}
    if any(each.home.location != cluster.home.location for each in among):
        settings["source.path"] = cluster.home.location
    if not settings or sum(each.home.location == cluster.home.location for each in among) > 1:
        settings["source.cluster"] = str(cluster.system_id)
    version = f" (PostgreSQL {cluster.major})" if cluster.major else ""
    used = f"in use until {format_time(cluster.active_seconds)}"
    return Choice(f"take cluster {cluster.system_id}{version} in {cluster.home.location}, {used}", settings)
