"""Plans an incremental backup: finds its parent, and guards against the faults of stock incrementals."""

import os
from collections.abc import Iterator

from bbpipe.plan.base import Plan
from bbpipe.plan.settle import STDIO, absolute_location, is_local
from bbpipe.plan.stores import store_at
from pgformats.errors import FormatError
from pgformats.label import WalPoint
from pgformats.manifest import ManifestDecoder, ManifestEncoder, ManifestSummary
from pgformats.relations import VISIBILITY_FORK, RelationFork, parse_relation_path
from pipeline.context import Context
from pipeline.errors import DamageError, RunError, UsageError
from stages.facts import BackupStarted, ClusterInfo, TimelineHistory
from stages.files.mend import Mend
from stages.files.sink import MANIFEST_NAME, FileSink
from stages.parse import Parse
from stages.receive import Receive
from stages.server.summaries import connect_for_sql, read_limits, summaries_between
from stages.storage.base import Piece, StoredFile
from stages.stored.chain import latest_in

LATEST = "latest"
_FAULT = "so if a table was truncated by VACUUM and grew again, deleted rows can come back in this incremental backup"


def plan_incremental(plan: Plan, receive: Receive, parse: Parse) -> None:
    manifest = parent_manifest(plan)
    summary = read_summary(manifest)
    plan.choices.append(f"incremental from: {manifest.store.location}")
    receive.parent_manifest = lambda: _without_visibility_maps(manifest, summary)
    if parse.stores_compressed or not parse.gets_data:
        plan.warn(f"the server stores or compresses the files itself, {_FAULT}", "let the client do that")
        return
    oldest = min(summary.wal_ranges, key=lambda each: each.start_lsn)
    baseline, source = WalPoint(oldest.timeline, oldest.start_lsn), plan.job.source

    def amend(sink: FileSink, context: Context) -> FileSink:
        system_id = context.wait(ClusterInfo).system_id

        def find_limits() -> dict[RelationFork, int]:
            started = context.wait(BackupStarted)
            summaries = summaries_between(
                baseline, WalPoint(started.timeline, started.lsn), context.wait(TimelineHistory)
            )
            with connect_for_sql(receive.endpoint, system_id, context) as connection:
                return read_limits(connection, summaries)

        try:
            with connect_for_sql(receive.endpoint, system_id, context) as connection:
                read_limits(connection, "false")
        except RunError as error:
            hint = f"let this role connect to a database, and name it in source.dsn ({error.message})"
            context.warn(f"the WAL summaries cannot be read without SQL access, {_FAULT}", hint)
            return sink
        encoder = ManifestEncoder(system_id, encode_paths=source.manifest == "force-encode")
        return Mend(sink, find_limits, source.manifest_checksums, encoder)

    parse.amend = amend


def parent_manifest(plan: Plan) -> StoredFile:
    job = plan.job
    if job.source.incremental_from == LATEST:
        if job.target.path in ("", STDIO) or job.target.type == "server":
            raise UsageError(
                '"latest" means the latest beside the target, and this target has no place', "name a backup"
            )
        location = latest_in(store_at(job.target.path, job.s3).parent(), None).store.location
    else:
        location = absolute_location(job.source.incremental_from or "")
    name = MANIFEST_NAME
    if os.path.isfile(location) if is_local(location) else location.endswith(f"/{name.decode()}"):
        location, name = os.path.dirname(location), os.fsencode(os.path.basename(location))
    store = store_at(location, job.s3)
    if not (item := store.items().get(name)):
        raise RunError(f"{location} has no backup_manifest", "name a finished backup that has a manifest")
    return StoredFile(store, (Piece(name, 0, item.size),))


def read_summary(manifest: StoredFile) -> ManifestSummary:
    decoder, where = ManifestDecoder(), f"{manifest.store.location}/{os.fsdecode(manifest.name)}"
    try:
        for chunk in manifest.chunks():
            decoder.feed(chunk)
        summary = decoder.finish()
    except FormatError as error:
        raise DamageError(f"{where}: {error}", "build on another backup, or take a full one") from None
    if summary.system_id is None:
        raise RunError(f"{where} is from before PostgreSQL 17, which brought incremental backup", "take a full backup")
    return summary


def _without_visibility_maps(manifest: StoredFile, summary: ManifestSummary) -> Iterator[bytes]:
    """The server sends whole what the manifest lacks. Some versions miss changes to visibility maps otherwise."""
    decoder, encoder = ManifestDecoder(), ManifestEncoder(summary.system_id)
    for chunk in manifest.chunks():
        files = (file for file in decoder.feed(chunk) if not _is_visibility_map(file.path))
        if piece := b"".join(map(encoder.add, files)):
            yield piece
    yield encoder.finish(decoder.finish().wal_ranges)


def _is_visibility_map(path: bytes) -> bool:
    return b"_vm" in path and bool((file := parse_relation_path(path)) and file.relation.fork == VISIBILITY_FORK)
