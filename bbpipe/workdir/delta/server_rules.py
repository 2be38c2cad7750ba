"""The rules for a delta from a server: which directories it refuses, and whose WAL it keeps."""

import os
from collections.abc import Callable

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.wal import history_name
from bbpipe.pipeline.errors import RunError, spell_set
from bbpipe.server.lineage.proof import Server
from bbpipe.workdir.delta.divergence import find_parting, lead_over
from bbpipe.workdir.delta.own_wal import DIVERGED, UNARCHIVED, ends_in, has_damaged, has_unarchived, new_aside_name
from bbpipe.workdir.delta.rules import adopt, control_of
from bbpipe.workdir.journal_format import DeltaBegun, Origin
from bbpipe.workdir.workdir import Workdir

_UNARCHIVED = "has WAL that it has not archived"
Warn = Callable[[str, str], None]
"""Gives the user a warning, with its hint."""


def settle_against_server(workdir: Workdir, server: Server, warn: Warn, *, is_forced: bool) -> None:
    cluster, state, where = server.cluster, workdir.state, os.fsdecode(workdir.path)
    adopt(workdir, Origin(cluster.system_id, cluster.has_page_checksums, major=cluster.major), "the source")
    if workdir.found_control is None:
        return
    ends = _ends_of_wal(workdir)
    end = ends[-1]
    if (lead := lead_over(server, end)) and not is_forced:
        raise RunError(
            f"{where} is ahead of the source: it {lead}",
            "check that the hosts are not swapped, and let a source that is a standby catch up; "
            f"to give up what only this directory has, {spell_set('target.force')}",
        )
    if end.timeline > max(server.history.ends):
        warn(
            f"timeline {end.timeline} is given up",
            f"if the archive of its restore_command has {history_name(end.timeline)}, the standby will try to follow "
            "that timeline; then set recovery_target_timeline = 'current'",
        )
    divergence = _divergence(workdir, server, ends)
    if divergence or has_unarchived(state.roots[WAL]):
        state.delta = DeltaBegun(new_aside_name(DIVERGED if divergence else UNARCHIVED))
        aside = os.fsdecode(os.path.join(state.roots[WAL], state.delta.wal_aside))
        hint = "remove that folder once it is not needed; pg_waldump reads it"
        warn(f"{where} {divergence or _UNARCHIVED}; its WAL goes to {aside}", hint)


def own_changes(workdir: Workdir, server: Server) -> str | None:
    """Say what an untouched directory has, or may have, that the source lacks, in words that can follow "it"."""
    ends = _ends_of_wal(workdir)
    if lead := lead_over(server, ends[-1]):
        return lead
    finding, control = _divergence(workdir, server, ends), control_of(workdir)
    # After a WAL switch of its own, it may have received the source's next segments, which it could not replay.
    if not finding and control and control.minimum_recovery_lsn:
        finding = _divergence(workdir, server, [control.minimum_recovery])
    return finding or (_UNARCHIVED if has_unarchived(workdir.state.roots[WAL]) else None)


def _divergence(workdir: Workdir, server: Server, ends: list[WalPoint]) -> str | None:
    """Say how the directory has, or may have, diverged from the source. Return None if it has not.

    Each of its timelines is looked at, since one that now follows the source may still hold the dead end of an earlier
    one.
    """
    wal_folder, parting = workdir.state.roots[WAL], None
    for end in ends:
        if (parting := find_parting(server, workdir.path, wal_folder, end)) and parting.is_certain:
            lost = f"a delta loses what it has from there to {format_lsn(end.lsn)}"
            return f"has diverged from the source at {_shown(parting.point)}, and {lost}"
    if has_damaged(wal_folder):
        return "may have diverged from the source, which its damaged WAL cannot show"
    if parting:
        return f"may have diverged before {_shown(parting.point)}, which the source no longer has the WAL to show"
    return None


def _shown(point: WalPoint) -> str:
    return f"{format_lsn(point.lsn)} on timeline {point.timeline}"


def _ends_of_wal(workdir: Workdir) -> list[WalPoint]:
    """How far the directory has come on each of its timelines, oldest first."""
    points = ends_in(workdir.state.roots[WAL])
    if control := control_of(workdir):
        points += [control.redo, control.minimum_recovery]
    points.sort(key=lambda point: (point.timeline, point.lsn))
    return list({point.timeline: point for point in points if point.timeline}.values())
