"""Plans the session and the lanes of a source that reads a running server file by file, in whatever way."""

from functools import partial
from typing import TYPE_CHECKING

from bbpipe.config import Job
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.pipeline.stage import stage_numbers
from bbpipe.pipeline.throttle import Throttle
from bbpipe.plan.base import Flow, Plan, TargetPlan
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.lineage import archived_wal_links, look_at_server, plan_lineage
from bbpipe.plan.settle import algorithm_of
from bbpipe.plan.wal import stall_seconds
from bbpipe.repository.listing import Listing
from bbpipe.server.sql import connect_for_sql, system_id_of
from bbpipe.stages.filters.describe import Describe
from bbpipe.stages.filters.journal.others import JournalOthers
from bbpipe.stages.filters.wal_check import RequireWal
from bbpipe.stages.sinks.chain import Link
from bbpipe.stages.sources.live.cluster import LiveCluster
from bbpipe.stages.sources.live.copier import CopySettings
from bbpipe.stages.sources.live.files import ClusterFiles
from bbpipe.stages.sources.live.inventory import Copied
from bbpipe.stages.sources.live.lane import ReadLane
from bbpipe.stages.sources.live.lead import LeadLive
from bbpipe.stages.sources.live.survey import PageSurvey
from bbpipe.stages.sources.live.work import Division, WorkList
from bbpipe.workdir.delta.own_pages import LentPages
from bbpipe.workdir.earlier import settle_restart
from bbpipe.workdir.workdir import Approach

if TYPE_CHECKING:
    from bbpipe.plan.delta import DeltaPlan


def splits_files(job: Job) -> bool:
    """Whether several lanes can share a file. The CRC32Cs of its ranges can be combined, but no SHA can."""
    return algorithm_of(job) in ("none", "crc32c")


def plan_delta(plan: Plan) -> "DeltaPlan | None":
    """Hold what the target directory has against the server. Return the plan to compare it, if that is its approach."""
    workdir = plan.workdir
    if not workdir or workdir.approach is Approach.FRESH:
        return None
    # These are imported here so that other jobs, which do not need them, start sooner.
    from bbpipe.plan.delta import DeltaPlan
    from bbpipe.workdir.delta.server_rules import settle_against_server

    if plan.job.kind.is_delta:
        with look_at_server(plan) as server:
            settle_against_server(workdir, server, plan.warn, is_forced=plan.job.target.force)
        return DeltaPlan(plan)
    with connect_for_sql(choose_server(plan), None, None) as connection:
        settle_restart(workdir, system_id_of(connection))
    if workdir.approach is not Approach.COMPARED:
        return None
    plan.notice("going on from the files that are already there, by comparing their pages over SQL connections")
    return DeltaPlan(plan)


class LivePlan:
    def __init__(self, plan: Plan, target: TargetPlan, delta: "DeltaPlan | None", *, streams_wal: bool) -> None:
        """Connect the target. Unless the source `streams_wal`, the session fetches the WAL, if the job wants any."""
        self._plan = plan
        self._delta = delta
        fetches_wal = plan.job.wal.method != "none" and not streams_wal
        self._flow = Flow(lanes=plan.tuning.lanes, has_session=True, streams_wal=streams_wal, fetches_wal=fetches_wal)
        self.inlets = target.connect(self._flow)

    def add_stages(self, files: ClusterFiles, *, count_bytes: int, lent: LentPages | None = None) -> None:
        """`lent` is where the readers of `files` put the directory's pages, if they compare them themselves."""
        plan, parent, job, inlets = self._plan, self._plan.parent, self._plan.job, self.inlets
        in_turns, fetches = inlets.turns_ahead is not None, self._flow.fetches_wal
        division = Division(task_bytes=inlets.task_bytes, splits=splits_files(job), splits_unaligned=in_turns)
        settings = CopySettings(
            work=WorkList(division),
            algorithm=algorithm_of(job),
            throttle=Throttle(job.source.max_rate),
            count_bytes=count_bytes,
        )
        results: Mailbox[Copied] = Mailbox(Copied)
        survey = PageSurvey(parent.comparison, settings.throttle) if parent and parent.comparison else None
        noting: list[Link] = [partial(JournalOthers, journal=plan.workdir.journal)] if plan.workdir else []
        if self._delta:
            noting.insert(0, self._delta.filter(lent))
        for number, lane in zip(stage_numbers(len(inlets.lanes)), inlets.lanes, strict=True):
            sink = lane.behind(*noting)
            plan.graph.add(
                ReadLane(
                    number=number,
                    files=files,
                    settings=settings,
                    results=results,
                    survey=survey,
                    in_turns=in_turns,
                    sink=sink,
                )
            )

        assert inlets.session
        cluster = LiveCluster(choose_server(plan), files, needs_replication=job.wal.method != "none")
        sink = inlets.session.behind(*noting)
        if lineage := plan_lineage(plan):
            sink = sink.behind(partial(Describe, lineage=lineage, source=cluster))
        sink = sink.behind(*archived_wal_links(plan))
        wal = inlets.wal.behind(partial(RequireWal, verifies=job.wal.verify)) if inlets.wal and fetches else None
        plan.graph.add(
            LeadLive(
                cluster=cluster,
                label=job.source.label,
                fast_checkpoint=job.source.checkpoint == "fast",
                estimate_size=job.source.estimate_size,
                verify_pages=job.source.verify_pages,
                allows_damage=job.source.allow_damaged_pages,
                manifest=job.source.manifest,
                wal_method="fetch" if fetches else "stream" if self._flow.streams_wal else "none",
                holds_wal=fetches and (job.wal.temporary_slot or not files.are_read_by_server),
                in_turns=in_turns,
                posts_conninfo=job.target.standby,
                parent_start=parent.link.start if parent else None,
                parent=Listing(parent.manifest) if parent and not survey else None,
                survey=survey,
                judged_postmaster=parent.summarized.postmaster if parent and parent.summarized else None,
                present=self._delta.present if self._delta else None,
                takes_other_files=not (plan.workdir and plan.workdir.state.has_own_configuration),
                outside_files=plan.outside_files,
                settings=settings,
                results=results,
                stall_seconds=stall_seconds(job, inlets),
                sink=sink,
                wal_sink=wal,
            )
        )
