"""Chooses the sink that keeps a clone's journal."""

from bbpipe.pgformats.manifest import ManifestEncoder
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import TransientError
from bbpipe.plan.base import Plan
from bbpipe.stages.facts import ClusterInfo
from bbpipe.stages.filters.journal.cloning import Journaling
from bbpipe.stages.filters.journal.continuing import Continuing
from bbpipe.stages.filters.journal.manifest import ManifestRewrite
from bbpipe.stages.filters.journal.others import NoteOthers
from bbpipe.stages.server.beside import Beside
from bbpipe.stages.sink import FileSink
from bbpipe.stages.targets.finish.journaled import JournaledLayout


def journaling(plan: Plan, layout: JournaledLayout, beside: Beside, sink: FileSink, context: Context) -> FileSink:
    source, state = plan.job.source, layout.state
    algorithm = "none" if source.manifest == "off" else source.manifest_checksums
    if not layout.can_resume:
        return NoteOthers(layout.journal, sink, context)
    if not state.roots:
        return Journaling(layout.journal, state, beside, algorithm, sink, context)
    cluster = context.wait(ClusterInfo)
    if state.origin and cluster.system_id != state.origin.system_id:
        raise TransientError("source.dsn has just begun to lead to another cluster", "name just one server")
    encoder = ManifestEncoder(
        cluster.system_id if cluster.major >= 17 else None, encode_paths=source.manifest == "force-encode"
    )
    rewrite, reads_back = ManifestRewrite(sink, encoder, state), plan.job.target.read_back
    return Continuing(layout.journal, state, beside, algorithm, sink, context, rewrite, reads_back=reads_back)
