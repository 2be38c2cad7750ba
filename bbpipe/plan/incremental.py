"""Plans an incremental backup over replication, with the guards against the faults of stock incrementals."""

from collections.abc import Iterator
from contextlib import suppress

from bbpipe.plan.base import Plan
from bbpipe.plan.parent import Parent, ServerState, choose_parent
from pgformats.manifest import ManifestDecoder, ManifestEncoder
from pgformats.relations import RelationFork, is_visibility_map
from pipeline.context import Context
from pipeline.errors import RunError
from stages.facts import ClusterInfo
from stages.files.mend import Mend
from stages.files.sink import FileSink
from stages.server import commands
from stages.server.connection import Connection
from stages.server.endpoint import Endpoint
from stages.server.sql import connect_for_sql
from stages.server.summaries import limits_at_start, read_limits

_FAULT = "so if a table was truncated by VACUUM and grew again, deleted rows can come back in this incremental backup"


def find_parent(plan: Plan, endpoint: Endpoint) -> Parent | None:
    def look_at_server() -> ServerState:
        connection = Connection(endpoint, None)
        system_id, history = commands.identify(connection).system_id, commands.current_history(connection)
        with suppress(RunError):
            sql = connect_for_sql(endpoint, system_id, None)
            connection.pgconn.finish()
            return ServerState(system_id, history, sql, has_sql=True)
        return ServerState(system_id, history, connection, has_sql=False)

    return choose_parent(plan, look_at_server)


def manifest_to_upload(parent: Parent) -> Iterator[bytes]:
    """The server sends whole what the manifest lacks. Some versions miss changes to visibility maps otherwise."""
    decoder, encoder = ManifestDecoder(), ManifestEncoder(parent.summary.system_id)
    for chunk in parent.manifest.chunks():
        files = (file for file in decoder.feed(chunk) if not is_visibility_map(file.path))
        if piece := b"".join(map(encoder.add, files)):
            yield piece
    yield encoder.finish(decoder.finish().wal_ranges)


def warn_unmended(plan: Plan) -> None:
    plan.warn(f"the server stores or compresses the files itself, {_FAULT}", "let the client do that")


def mended(plan: Plan, endpoint: Endpoint, parent: Parent, sink: FileSink, context: Context) -> FileSink:
    source, system_id = plan.job.source, context.wait(ClusterInfo).system_id
    try:
        with connect_for_sql(endpoint, system_id, context) as connection:
            read_limits(connection, [])
    except RunError as error:
        hint = f"let this role connect to a database, and name it in source.dsn ({error.message})"
        context.warn(f"the WAL summaries cannot be read without SQL access, {_FAULT}", hint)
        return sink

    def find_limits() -> dict[RelationFork, int]:
        with connect_for_sql(endpoint, system_id, context) as connection:
            return limits_at_start(connection, parent.summary.start, context)

    encoder = ManifestEncoder(system_id, encode_paths=source.manifest == "force-encode")
    return Mend(sink, find_limits, source.manifest_checksums, encoder)
