"""Plans an incremental backup over replication, with the guards against the faults of stock incrementals."""

from collections.abc import Iterator

from bbpipe.pgformats.changes import Changes
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestEncoder, ManifestFile
from bbpipe.pgformats.relations import parse_relation_path
from bbpipe.pipeline.context import Context
from bbpipe.plan.base import Plan
from bbpipe.plan.parent import Parent, choose_parent
from bbpipe.stages.filters.mend import Mend
from bbpipe.stages.server.beside import Beside
from bbpipe.stages.server.endpoint import Endpoint
from bbpipe.stages.server.lineage.proof import require_same_run
from bbpipe.stages.server.lineage.servers import server_over_replication
from bbpipe.stages.server.summaries import changes_at_start
from bbpipe.stages.sink import FileSink


def find_parent(plan: Plan, endpoint: Endpoint) -> Parent | None:
    return choose_parent(plan, lambda: server_over_replication(endpoint))


def manifest_to_upload(parent: Parent) -> Iterator[bytes]:
    """The server sends whole what the manifest lacks, and looks for nothing in it but relation files."""

    def may_come_in_part(entry: ManifestFile) -> bool:
        file = parse_relation_path(entry.path)
        return file is not None and parent.truncations.may_ask_server(file)

    decoder, encoder = ManifestDecoder(), ManifestEncoder(parent.summary.system_id)
    for chunk in parent.manifest.chunks():
        if piece := b"".join(map(encoder.add, filter(may_come_in_part, decoder.feed(chunk)))):
            yield piece
    yield encoder.finish(decoder.finish().wal_ranges)


def mended(plan: Plan, beside: Beside, parent: Parent, may_change: bool, sink: FileSink, context: Context) -> FileSink:
    source = plan.job.source
    beside.open(context)
    require_same_run(beside.connection, parent.postmaster)

    def find_changes() -> Changes:
        return changes_at_start(beside.connection, parent.summary.start, context)

    encoder = ManifestEncoder(parent.summary.system_id, encode_paths=source.manifest == "force-encode")
    return Mend(sink, find_changes, source.manifest_checksums, encoder if may_change else None)
