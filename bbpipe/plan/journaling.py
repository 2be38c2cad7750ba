"""Chooses the sink that keeps a clone's journal."""

from bbpipe.plan.base import Plan
from pgformats.manifest import ManifestEncoder
from pipeline.context import Context
from pipeline.errors import TransientError
from stages.facts import ClusterInfo
from stages.files.sink import FileSink
from stages.resume.cloning import Journaling
from stages.resume.continuing import Continuing
from stages.resume.layout import JournaledLayout
from stages.resume.manifest import ManifestRewrite
from stages.resume.others import NoteOthers
from stages.server.beside import Beside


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
