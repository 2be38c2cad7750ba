"""Replay makes a tablespace at the path that it had, whatever lies there. This sees that the path is the copy's."""

import os
from contextlib import suppress
from dataclasses import replace

from bbpipe.plan.base import Plan
from bbpipe.repository.findings import Finding
from bbpipe.repository.recovery.model import Route


def on_this_host(plan: Plan, route: Route, finding: Finding) -> Finding | None:
    """What a new tablespace means for this copy. None if the folder is the copy's own."""
    target, path = plan.job.target, str(finding.facts["path"])
    if target.sandboxed or os.path.realpath(path) in _own_paths(plan, route):
        return None
    names, prefix = _names_in(path), f"PG_{route.backup.major}_" if route.backup.major else "PG_"
    if any(name.startswith(prefix) for name in names or ()):
        message = f"{finding.message}, and would overwrite the one that is there"
        hint = "if no server uses that, move it away; if one does, restore on another host"
        return replace(finding, message=message, hint=hint, if_accepted=None)
    is_named = path in target.tablespaces.values() or ((target.replace or target.standby) and names == [])
    return None if is_named else finding


def _own_paths(plan: Plan, route: Route) -> set[str]:
    """The tablespaces that the directory has before a delta, and those that the restore is to write."""
    target, links = plan.job.target, os.path.join(plan.job.target.path, "pg_tblspc")
    paths = [os.path.join(links, name) for name in _names_in(links) or ()] if plan.job.kind.is_delta else []
    if plan.workdir:
        paths += map(os.fsdecode, plan.workdir.state.roots.values())
    if not target.tablespace_dir:
        stored = map(os.fsdecode, route.backup.stored.tablespaces.values())
        paths += (target.tablespaces.get(path, path) for path in stored if not plan.job.kind.is_delta)
    return set(map(os.path.realpath, paths))


def _names_in(folder: str) -> list[str] | None:
    with suppress(OSError):
        return os.listdir(folder)
    return None
