"""Replay makes a tablespace at the path that it had, whatever lies there. This sees that the path is the copy's."""

import os
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.plan.base import Plan
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.recovery.model import Route
from bbpipe.repository.recovery.passed import stop_before


def new_tablespaces(plan: Plan, route: Route) -> Iterator[Finding]:
    target = plan.job.target
    last_lsn = route.reach.lsn if route.reach.stop.is_inclusive else route.reach.lsn - 1
    made = route.way.passed.new_tablespaces(last_lsn) if route.way and not target.sandboxed else []
    prefix = f"PG_{route.backup.major}_" if made and route.backup.major else "PG_"
    for path, lsn in {os.fsdecode(each.path): each.lsn for each in reversed(made)}.items():
        if os.path.realpath(path) in _own_paths(plan, route):
            continue
        message, choices = f"recovery will make a tablespace in {path}", [stop_before(lsn, "the CREATE TABLESPACE")]
        facts, names = {"path": path}, _names_in(path)
        if any(name.startswith(prefix) for name in names or ()):
            hint = "if no server uses that, move it away; if one does, restore on another host"
            message += ", and would overwrite the one that is there"
            yield Finding(Code.NEW_TABLESPACE, message, hint, facts=facts, choices=choices)
        elif not (path in target.tablespaces.values() or ((target.replace or target.standby) and names == [])):
            hint = "that path cannot be changed, and must be an empty folder of the server's account before it starts"
            yield Finding(Code.NEW_TABLESPACE, message, hint, "let it use that folder", facts, choices)


def _own_paths(plan: Plan, route: Route) -> set[str]:
    """The tablespaces that the directory has before a delta, and those that the restore is to write."""
    target, links = plan.job.target, os.path.join(plan.job.target.path, "pg_tblspc")
    paths = [os.path.join(links, name) for name in _names_in(links) or ()] if target.delta else []
    if plan.workdir:
        paths += map(os.fsdecode, plan.workdir.state.roots.values())
    if not target.tablespace_dir:
        stored = map(os.fsdecode, route.backup.backup.tablespaces.values())
        paths += (target.tablespaces.get(path, path) for path in stored if not target.delta)
    return set(map(os.path.realpath, paths))


def _names_in(folder: str) -> list[str] | None:
    with suppress(OSError):
        return os.listdir(folder)
    return None
