"""Sees that a replacement which is restored from a second place misses nothing that the first place still has."""

import subprocess
from contextlib import suppress
from itertools import takewhile

from bbpipe.pgconf.wal_call import find_wal_call
from bbpipe.pipeline.errors import BbpipeError, Choice
from bbpipe.plan.base import Plan
from bbpipe.plan.stored_config import stored_configuration
from bbpipe.plan.stores import store_at
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location
from bbpipe.repository.marker import is_copy_of, read_marker
from bbpipe.repository.place import Place
from bbpipe.repository.wal.archive import StoredSegment, WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import timeline_of

_MOUNT_SECONDS = 5


def later_wal_in_first_place(plan: Plan, cluster: Cluster, backup: KnownBackup) -> list[Finding]:
    """The copy will archive there. That place may well be lost, so no trouble with it is an error."""
    with suppress(BbpipeError, OSError, ValueError, subprocess.SubprocessError):
        may_be_copy = not cluster.index or ((marker := read_marker(cluster.home)) and marker.copied_from)
        if not (cluster.system_id and may_be_copy and (location := _archive_place(backup, cluster))):
            return []
        first = store_at(location, plan.job)
        with first.hurried():
            index = Index(WalArchive(first, cluster.system_id))
            if not ((theirs := index.newest()) and _has_more(index, theirs, cluster, backup)):
                return []
        return [
            Finding(
                Code.WAL_GAP,
                f"{cluster.home.location} is a copy of {location}, which has later WAL, up to {theirs.segment}",
                "a server that goes without that WAL needs another archive_command before it starts",
                "lose the commits that only the first place has",
                {"place": location},
                [Choice("restore from the first place", {"source.path": location})],
            )
        ]
    return []


def _has_more(first: Index, newest: StoredSegment, cluster: Cluster, backup: KnownBackup) -> bool:
    place = first.archive.place
    if cluster.index and (ours := cluster.index.newest()):
        return (newest.segment, newest.rank) > (ours.segment, ours.rank) and is_copy_of(cluster.home, place)
    # A place that was copied before any WAL was archived does not say where from. The backups show that.
    segments = first.descending(timeline_of(newest.segment))
    commits = first.last_commits(takewhile(lambda each: first.end_of(each) > backup.reached_lsn, segments))
    is_ahead = commits and commits.last_lsn >= backup.reached_lsn
    return bool(is_ahead) and any(each.system_id == cluster.system_id for each in Place(place).catalog.backups)


def _archive_place(backup: KnownBackup, cluster: Cluster) -> str | None:
    """Where the backup's archive_command stores, if that can be read with this job's settings."""
    configuration = stored_configuration(backup.stored)
    if not (call := configuration and find_wal_call(configuration.value("archive_command"), "push")):
        return None
    place = call.location
    if not Location(place).is_local:
        return place if Location(place).scheme == Location(cluster.home.location).scheme else None
    # A look at a dead network mount never returns, so another process takes the first.
    subprocess.run(["test", "-d", place], check=True, timeout=_MOUNT_SECONDS)
    return place
