"""The directory target."""

import math
import os
import re
from contextlib import suppress
from itertools import chain
from pathlib import Path

from bbpipe.config.kind import JobKind
from bbpipe.contracts.roles import Role
from bbpipe.contracts.tenure import NoTenure
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.errors import UsageError, spell
from bbpipe.pipeline.memory import round_up
from bbpipe.plan.base import Flow, Inlets, Plan, TargetPlan
from bbpipe.plan.role import lacks_role, purpose_of
from bbpipe.plan.targets.writers import Writers
from bbpipe.repository.location import Location
from bbpipe.stages.filters.configuration import RequireRole
from bbpipe.stages.filters.route import RouteToRoots
from bbpipe.stages.targets.finish.directory import DirectoryLayout
from bbpipe.stages.targets.finish.journaled import JournaledLayout
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.startable import Startable
from bbpipe.workdir.journal_format import State

_VERSION_FOLDER = re.compile(r"PG_\d+_\d{9}")


class _Directory(TargetPlan):
    unpacks = True

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._writers = Writers(plan)

    def connect(self, flow: Flow) -> Inlets:
        lanes = self._writers.lanes(flow.lanes)
        session = self._writers.small_lane(Role.SESSION_WRITE).behind(RouteToRoots) if flow.has_session else None
        wal = self._writers.small_lane(Role.WAL_WRITE) if flow.has_wal_chain else None
        job = self._plan.job
        if lacks_role(job) and not job.source.salvage and any(Location(path).is_single_tar for path in job.source.path):
            lanes = [lane.behind(RequireRole) for lane in lanes]
        layout = self._layout()
        self._writers.finish_with(layout)
        self._plan.graph.undo_steps.append(layout.undo)
        return Inlets(
            lanes=[lane.behind(RouteToRoots) for lane in lanes],
            wal=wal,
            session=session,
            task_bytes=round_up(Inlets.task_bytes, math.lcm(self._plan.tuning.write_bytes, PAGE_BYTES)),
            tenure=self._plan.workdir or NoTenure(),
            is_durable=self._plan.job.io.sync != "off",
        )

    def _layout(self) -> Layout:
        job, site, workdir = self._plan.job, self._writers.site, self._plan.workdir
        state = workdir.state if workdir else State()
        directory = DirectoryLayout(
            site=site,
            startable=Startable(
                site=site,
                recovery=self._plan.recovery,
                purpose=purpose_of(job),
                has_own_configuration=state.has_own_configuration,
                drops_own_targets=job.kind is JobKind.DELTA_REFRESH,
                follows_source=job.target.standby,
                source_archive=self._plan.source_archive,
                accepted=job.source.accept,
                archived_checkpoint=self._plan.archived_checkpoint,
            ),
            wal_path=os.fsencode(job.wal.dir) if job.wal.dir else None,
            mapping={os.fsencode(old): os.fsencode(new) for old, new in job.target.tablespaces.items()},
            tablespace_dir=os.fsencode(job.target.tablespace_dir) if job.target.tablespace_dir else None,
            foreseen_tablespaces=self._plan.tablespaces,
            foreseen_bytes=self._plan.estimated_bytes if self._plan.is_dry_run else None,
            earlier_roots=state.roots,
            carried_wal=self._plan.carried_wal,
        )
        if not workdir:
            return directory
        expects_slot = bool(job.wal.slot)
        if workdir.present is not None:
            from bbpipe.stages.targets.finish.delta import DeltaLayout

            return DeltaLayout(directory=directory, workdir=workdir, expects_slot=expects_slot, present=workdir.present)
        return JournaledLayout(directory=directory, workdir=workdir, expects_slot=expects_slot)


def plan_target(plan: Plan) -> TargetPlan:
    job = plan.job
    if job.wal.dir in (job.target.path, os.path.join(job.target.path, "pg_wal")):
        hint = "leave it out, or name another directory"
        raise UsageError(f"{spell('wal.dir')} is the data directory, or its pg_wal", hint)
    if job.target.tablespace_dir:
        _refuse_used_tablespace(job.target.tablespace_dir)
    return _Directory(plan)


def _refuse_used_tablespace(folder: str) -> None:
    """Whoever drops or cleans up that tablespace would take the copy's files along."""
    real = Path(os.path.realpath(folder))
    with suppress(OSError):
        for path in chain([real], real.parents, real.iterdir()):
            if _VERSION_FOLDER.fullmatch(path.name):
                raise UsageError(
                    f"{spell('target.tablespace_dir')} is in another cluster's tablespace: it has its files in {path}",
                    "name a folder of the copy's own",
                )
