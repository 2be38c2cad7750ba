"""Finds the parent for an incremental backup, and checks that the server descends from it."""

import os
import time
from contextlib import ExitStack, suppress

import msgspec

from bbpipe.config.kind import JobKind
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestSummary
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import BbpipeError, Choice, DamageError, RunError, TransientError, UsageError, encodable
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.plan.base import Plan
from bbpipe.plan.holds import hold_chain
from bbpipe.plan.lineage import look_at_server
from bbpipe.plan.place import place_of_target
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.catalog import CLOCK_SLACK_SECONDS, Catalog
from bbpipe.repository.completeness import missing_data
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.names import STORED_MANIFEST_NAME
from bbpipe.repository.place import Place
from bbpipe.repository.record import (
    MAX_ENDING_BYTES,
    BackupRecord,
    ParentLink,
    Witness,
    find_record,
    manifest_checksum,
)
from bbpipe.repository.stored_file import StoredFile, stored_file
from bbpipe.repository.stores.base import ClosedError, Store
from bbpipe.server import summaries
from bbpipe.server.beside import no_sql_access, require_usual_sizes
from bbpipe.server.changed_blocks import Changes
from bbpipe.server.history import MissingHistory
from bbpipe.server.lineage.proof import Descent, Judgement, Past, Server, judge
from bbpipe.server.lineage.wal_sources import wal_in_segments
from bbpipe.server.lineage.witness import postmaster_of, with_wal

LATEST = "latest"
_FULL_HINT = "build on another backup, or take a full one"


class Parent(msgspec.Struct, frozen=True, kw_only=True):
    manifest: StoredFile
    summary: ManifestSummary
    link: ParentLink
    postmaster: str | None
    """The server's start time when the parent was checked. It shows whether the server has restarted since."""
    truncations: Changes
    """The relations truncated since the parent's start, as far as the server's WAL summaries reach."""
    is_checked: bool
    """Whether the new backup's blocks can be checked against the WAL summaries."""
    doubt: str | None
    """Why the new backup may lack rows, or None if there is no such doubt."""
    is_encrypted: bool


class _Candidate(msgspec.Struct, frozen=True):
    manifest: StoredFile
    summary: ManifestSummary
    record: BackupRecord | None
    id: str | None
    backup: Backup | None
    """The backup that the manifest belongs to, or None if the manifest is stored apart from it."""


def choose_parent(plan: Plan, asked: str) -> Parent | None:
    """Return the backup to build on, or None for a full backup.

    With "latest", a parent that cannot be proved sound leads to a full backup, and to a notice that says why. A parent
    that the user has named is refused if it is unfit, and also if it is only in doubt, unless the user accepts that.
    """
    job = plan.job
    if asked != LATEST:
        parent: Parent | None = _named(plan, absolute_location(asked))
    elif not job.target.path or Location(job.target.path).is_stdio or job.kind is JobKind.SERVER_BACKUP:
        raise UsageError('"latest" means the latest beside the target, and this target has no place', "name a backup")
    else:
        parent = _latest(plan)
    if parent:
        location = parent.manifest.store.location
        plan.choices.append(f"incremental from: {location}")
        if parent.is_encrypted and not job.kind.keeps_nothing:
            plan.keyring.require_encryption(location, "a backup that builds on it")
    return parent


def _named(plan: Plan, location: str) -> Parent:
    name = STORED_MANIFEST_NAME
    if os.path.isfile(location) if Location(location).is_local else location.endswith(f"/{name}"):
        location, name = os.path.dirname(location), os.path.basename(location)
    candidate = _read_candidate(store_at(location, plan.job), name)
    is_stored = not plan.job.kind.keeps_nothing
    if candidate.backup and is_stored and not plan.job.target.verbatim:
        hold_chain(plan, _chain_at_hand(candidate.backup))
    with look_at_server(plan) as server:
        parent = _hold_against(plan, candidate, server)
    if parent.doubt and is_stored:
        plan.weigh(
            Finding(
                Code.MAY_LACK_ROWS,
                f"this incremental backup may lack rows: {parent.doubt}",
                if_accepted="take it all the same, marked so that a restore must accept that too",
                facts={"parent": encodable(location)},
                choices=[Choice("take a full backup", {"source.incremental_from": ""})],
            )
        )
    return parent


def _chain_at_hand(backup: Backup) -> list[KnownBackup]:
    """The backup and its ancestors, oldest first. The user may keep some of those elsewhere."""
    chain = [KnownBackup.of(backup)]
    if chain[0].parent:
        with suppress(ClosedError):
            catalog = Place.around(backup.store).with_neighbours(chain[0])
            while parent := catalog.parent_of(chain[0]):
                chain.insert(0, parent)
    return chain


def _series_of_target(plan: Plan) -> tuple[str, Catalog]:
    """Name the series into which the job writes, and give the catalog of just its backups."""
    place, target = place_of_target(plan), store_at(plan.job.target.path, plan.job)
    if not place.store.exists():
        return place.location, Catalog([])
    series = place.series_of(target)
    backups = [each for each in place.catalog.backups if place.series_of(each.stored.store) == series]
    return series, Catalog(backups, place.catalog.unseen)


def _latest(plan: Plan) -> Parent | None:
    series, catalog = _series_of_target(plan)
    for problem in catalog.problems():
        plan.warn(problem.message, problem.hint)
    with ExitStack() as stack:
        try:
            server = stack.enter_context(look_at_server(plan))
        except MissingHistory as missing:
            # Only this error leads to a full backup. Any other failure to connect would stop a full backup too.
            plan.notice(f"taking a full backup: {missing.message}")
            return None
        try:
            backup = _end_of_usable_chain(plan, catalog, server.cluster.system_id, series)
            hold_chain(plan, catalog.chain(backup))
            parent = _hold_against(plan, _read_candidate(backup.stored.store, STORED_MANIFEST_NAME), server)
            if parent.doubt:
                raise RunError(parent.doubt)
        except TransientError:
            raise
        except BbpipeError as error:
            plan.notice(f"taking a full backup: {error.message}")
            return None
    return parent


def _end_of_usable_chain(plan: Plan, catalog: Catalog, system_id: int, series: str) -> KnownBackup:
    """Return this cluster's latest backup, or raise a RunError that says why a full backup is needed instead."""
    latest = catalog.latest(system_id=system_id)
    if latest is None or latest.is_restored:
        others = ", only of another cluster" if latest is None and catalog.latest() else ""
        raise RunError(f"{series} holds no finished backup{others}")
    if flaw := catalog.flaw(latest):
        raise RunError(f"the latest backup, {latest.location}, is damaged, or its chain is: {flaw}")
    chain = catalog.chain(latest)
    for backup in chain:
        if backup.doubt:
            raise RunError(f"{backup.location} may lack rows: {backup.doubt}")
    full_after_days, now_seconds = plan.job.source.full_after_days, time.time()
    age_seconds = now_seconds - min(chain[0].started_seconds, chain[0].order_seconds)
    if full_after_days is not None and age_seconds < -CLOCK_SLACK_SECONDS:
        raise RunError("the last one is dated in the future, so its age is not known")
    if full_after_days is not None and max(0, age_seconds) >= full_after_days * DAY_SECONDS:
        raise RunError(f"the last one is {max(0, age_seconds) / DAY_SECONDS:.1f} days old")
    return latest


def _read_candidate(store: Store, name: str) -> _Candidate:
    if not (item := store.items().get(name)):
        raise RunError(f"{store.location} has no backup_manifest", "name a finished backup that has a manifest")
    manifest, decoder, ending = stored_file(store, {name: item}, name), ManifestDecoder(), b""
    where = f"{store.location}/{name}"
    try:
        for chunk in manifest.chunks():
            decoder.feed(chunk)
            ending = (ending + chunk)[-MAX_ENDING_BYTES:]
        summary, record = decoder.finish(), find_record(ending)
    except FormatError as error:
        raise DamageError(f"{where}: {error}", _FULL_HINT) from None
    if summary.system_id is None:
        message = f"incremental backups need PostgreSQL {Since.INCREMENTAL_BACKUP}, and {where} is of an older server"
        raise RunError(message, "take a full backup")
    backup = Backup.find(store) if name == STORED_MANIFEST_NAME else None
    if backup and not (backup.archives or backup.is_plain):
        backup = None
    if backup and (missing := missing_data(backup)):
        raise DamageError(f"{store.location}: {missing[0]}", _FULL_HINT)
    return _Candidate(manifest, summary, record, record.id if record else manifest_checksum(ending), backup)


def _hold_against(plan: Plan, candidate: _Candidate, server: Server) -> Parent:
    """Check the candidate against the server, and return it as a parent.

    Evidence that the server does not descend from the candidate raises an error. A mere lack of evidence is noted in
    the parent's `doubt`.
    """
    summary, where = candidate.summary, candidate.manifest.store.location
    summaries.require_summarizer(server.connection)
    require_usual_sizes(server.cluster)
    if summary.system_id != server.cluster.system_id:
        raise RunError(f"{where} is of another cluster: it has another system identifier", _FULL_HINT)
    if candidate.record and candidate.record.damaged_pages is not None:
        raise RunError(f"{where} has damaged pages, which a backup that builds on it would inherit", _FULL_HINT)
    had_page_checksums = _had_page_checksums(candidate)
    if server.cluster.has_page_checksums and had_page_checksums is False:
        raise RunError(f"page checksums have been turned on since {where}", summaries.FULL_BACKUP_HINT)
    verdict = judge(server, _past(candidate, server))
    if verdict.descent is Descent.DISPROVED:
        raise RunError(f"the server does not descend from {where}: {verdict.reason}", _FULL_HINT)
    if verdict.descent is Descent.PROVED and server.cluster.has_page_checksums and had_page_checksums is None:
        verdict = Judgement(Descent.UNKNOWN, "whether it had page checksums, as the server has, cannot be told")

    doubts = []
    truncations = summaries.read_truncations(server.sql, server.history, summary.start) if server.sql else Changes()
    unchecked = "its blocks cannot be checked, so after a VACUUM rows can be lost and deleted rows can come back"
    if server.sql_refusal is not None:
        doubts.append(f"{no_sql_access(server.sql_refusal).message}; {unchecked}")
    elif plan.job.kind is JobKind.SERVER_BACKUP:
        doubts.append(f"the server stores it; {unchecked}")
    is_checked = not doubts and plan.job.kind is not JobKind.SERVER_TRIAL
    if verdict.descent is Descent.UNKNOWN:
        doubts.append(f"nothing shows that the server descends from {where}: {verdict.reason}")
    if candidate.record and candidate.record.doubt:
        doubts.append("it builds on a backup that may lack rows")
    elif not candidate.record and candidate.backup and candidate.backup.label.parent_start:
        doubts.append("it builds on an incremental backup that was never checked")
    return Parent(
        manifest=candidate.manifest,
        summary=summary,
        link=ParentLink(candidate.id, summary.start, summary.end),
        postmaster=postmaster_of(server.sql) if server.sql else None,
        truncations=truncations,
        is_checked=is_checked,
        doubt="; and ".join(doubts) or None,
        is_encrypted=bool(candidate.record and candidate.record.encrypted),
    )


def _had_page_checksums(candidate: _Candidate) -> bool | None:
    if candidate.record:
        return candidate.record.has_page_checksums
    control = candidate.backup.control if candidate.backup else None
    return bool(control.checksum_version) if control else None


def _past(candidate: _Candidate, server: Server) -> Past:
    start, end, backup = candidate.summary.start, candidate.summary.end, candidate.backup
    witness = candidate.record.witness if candidate.record else Witness()
    # If the witness has no samples, they can be taken from the backup's own WAL. Finding that WAL in archives costs a
    # pass over them, so first check that the server still has WAL to compare it with.
    if backup and not witness.samples and server.history.holds(end) and end.lsn <= server.reached_lsn:
        segment_bytes = server.cluster.wal_segment_bytes
        if backup.is_plain or server.read_wal(WalRange(end.timeline, end.lsn - 1, end.lsn)):
            read_wal = wal_in_segments(backup.read_wal_segment, server.history, segment_bytes)
            witness = with_wal(witness, read_wal, server.history, start, end, segment_bytes)
    return Past(start, end, witness)
