"""Finds the parent for an incremental backup, and decides how the changes since then are to be found."""

import os
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import msgspec

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.formats.map.hashes import new_seed
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pipeline.errors import (
    BbpipeError,
    Choice,
    DamageError,
    RedoError,
    RunError,
    TransientError,
    UsageError,
    encodable,
)
from bbpipe.pipeline.files import lies_below
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.plan.base import Plan
from bbpipe.plan.by_summaries import Summarized, hold_against_summaries
from bbpipe.plan.candidate import Candidate
from bbpipe.plan.holds import hold_chain
from bbpipe.plan.lineage import look_at_server
from bbpipe.plan.place import place_of_target
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.catalog import CLOCK_SLACK_SECONDS, Catalog
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.names import STORED_MANIFEST_NAME
from bbpipe.repository.place import Place
from bbpipe.repository.record import FullReading, ParentLink
from bbpipe.repository.stored_file import StoredFile
from bbpipe.repository.stores.base import ClosedError
from bbpipe.server.history import MissingHistory
from bbpipe.server.lineage.proof import Server
from bbpipe.server.summaries import NoSummarizer

if TYPE_CHECKING:
    from bbpipe.stages.comparing.comparison import PageComparison

LATEST = "latest"


class Parent(msgspec.Struct, frozen=True, kw_only=True):
    """Either `summarized` or `comparison` says how the changes are found."""

    manifest: StoredFile
    summary: ManifestSummary
    link: ParentLink
    is_encrypted: bool
    reading: FullReading
    summarized: Summarized | None
    comparison: "PageComparison | None"

    @property
    def doubt(self) -> str | None:
        """Why the new backup may lack rows, or None if there is no such doubt."""
        return self.summarized.doubt if self.summarized else None


def choose_parent(plan: Plan, asked: str) -> Parent | None:
    """Return the backup to build on, or None for a full backup.

    With "latest", a parent that neither summaries nor comparing can build on soundly leads to a full backup, and to a
    notice that says why. One that the user has named is refused, unless it is only in doubt and the user accepts that.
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
        plan.choices.append(f"incremental from: {location}, by {'comparing' if parent.comparison else 'WAL summaries'}")
        if parent.is_encrypted and not job.kind.keeps_nothing:
            plan.keyring.require_encryption(location, "a backup that builds on it")
    return parent


def _named(plan: Plan, location: str) -> Parent:
    name = STORED_MANIFEST_NAME
    if os.path.isfile(location) if Location(location).is_local else location.endswith(f"/{name}"):
        location, name = os.path.dirname(location), os.path.basename(location)
    candidate = Candidate.read(store_at(location, plan.job), name)
    is_stored, source = not plan.job.kind.keeps_nothing, plan.job.source
    # bbpipe-basebackup does as pg_basebackup would, and looks at nothing but the one backup.
    may_compare = source.compare or not plan.job.target.verbatim
    if candidate.backup:
        candidate.chain = _chain_at_hand(candidate.backup) if may_compare else [KnownBackup.of(candidate.backup)]
        if is_stored and may_compare:
            hold_chain(plan, candidate.chain)
    plan.take_seed(candidate.record)
    with look_at_server(plan) as server:
        if may_compare:
            parent = _hold_against(plan, candidate, server, must_compare=source.compare, is_named=True)
        else:
            candidate.require_fit(server)
            parent = _parent(candidate, hold_against_summaries(candidate, server, plan.job.kind, for_audit=False), None)
    if candidate.backup and plan.job.kind.makes_archives and may_compare:
        _tell_of_other_place(plan, candidate.backup)
    if parent.doubt and is_stored:
        plan.weigh(
            Finding(
                Code.MAY_LACK_ROWS,
                f"this incremental backup may lack rows: {parent.doubt}",
                if_accepted="take it all the same, marked so that a restore must accept that too",
                facts={"parent": encodable(location)},
                choices=[Choice("take a full backup", {"source.full": "true"})],
            )
        )
    return parent


def _tell_of_other_place(plan: Plan, parent: Backup) -> None:
    with suppress(ClosedError):
        place = Place.around(parent.store)
        if not (place.is_presumed or lies_below(plan.job.target.path, place.location)):
            hint = "`bbpipe pin` the parent for as long as you need this backup"
            plan.notice(f"the parent lies in {place.location}, and `expire` there cannot see this backup", hint)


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
            hold_chain(plan, chain := catalog.chain(backup))
            candidate = Candidate.read(backup.stored.store, STORED_MANIFEST_NAME)
            candidate.chain = chain
            plan.take_seed(candidate.record)
            must_compare = plan.job.source.compare or _is_due_to_compare(plan.job, candidate)
            parent = _hold_against(plan, candidate, server, must_compare=must_compare, is_named=False)
        except TransientError:
            raise
        except BbpipeError as error:
            plan.notice(f"taking a full backup: {error.message}")
            plan.hash_seed = new_seed()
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
    full = catalog.chain(latest)[0]
    if age := _is_older(min(full.started_seconds, full.order_seconds), plan.job.source.full_after_days):
        raise RunError(f"the last one is {age}")
    return latest


def _is_due_to_compare(job: Job, candidate: Candidate) -> bool:
    """A job that compares at all also does so just before a merge, which would make a missed page last."""
    if (days := job.source.compare_after_days) is None:
        return False
    return len(candidate.chain) == job.merge.after_incrementals or bool(_is_older(candidate.reading.seconds, days))


def _is_older(since_seconds: float, days: float | None) -> str | None:
    """If so many days may have passed since then, words that say how old it is."""
    age_seconds = time.time() - since_seconds
    if days is not None and age_seconds < -CLOCK_SLACK_SECONDS:
        return "dated in the future, so its age is not known"
    if days is not None and max(0, age_seconds) >= days * DAY_SECONDS:
        return f"{max(0, age_seconds) / DAY_SECONDS:.1f} days old"
    return None


def _hold_against(plan: Plan, candidate: Candidate, server: Server, *, must_compare: bool, is_named: bool) -> Parent:
    """Take the summaries where they leave no doubt, and otherwise compare. Raise if neither can be done.

    Only a parent that `is_named` is given with a doubt, for the user to accept.
    """
    candidate.require_fit(server)
    summarized, obstacle = _try_summaries(plan, candidate, server, for_audit=must_compare)
    is_sound = summarized is not None and not summarized.doubt
    if is_sound and not (obstacle or must_compare):
        return _parent(candidate, summarized, None)
    # These are imported here so that a backup by the summaries, which does not need them, starts sooner.
    from bbpipe.plan.by_comparing import audit_of, hashes_of_chain
    from bbpipe.stages.comparing.comparison import PageComparison

    try:
        hashes = hashes_of_chain(plan, candidate, server, may_read=is_named)
    except (TransientError, RedoError):
        raise
    except BbpipeError as error:
        if must_compare or not obstacle:
            raise
        if is_sound or (summarized and is_named):
            return _parent(candidate, summarized, None)
        failure = DamageError if isinstance(error, DamageError) else RunError
        raise failure(f"{obstacle.message}; and {error.message}", error.hint) from None
    if obstacle and not isinstance(obstacle, NoSummarizer):
        plan.notice(
            f"comparing all pages{', with no audit of the summaries' if must_compare else ''}: {obstacle.message}"
        )
    audit = audit_of(candidate, server, summarized) if summarized and is_sound and must_compare else None
    return _parent(candidate, None, PageComparison(hashes, audit))


def _try_summaries(
    plan: Plan, candidate: Candidate, server: Server, *, for_audit: bool
) -> tuple[Summarized | None, BbpipeError | None]:
    """What the summaries give, if anything, and what speaks against using them."""
    try:
        summarized = hold_against_summaries(candidate, server, plan.job.kind, for_audit=for_audit)
    except TransientError:
        raise
    except BbpipeError as error:
        return None, error
    if summarized.doubt:
        return summarized, RunError(summarized.doubt)
    if server.is_standby and summarized.until_lsn < candidate.summary.end.lsn:
        return summarized, RunError(f"this standby has had no checkpoint since the end of {candidate.location}")
    return summarized, None


def _parent(candidate: Candidate, summarized: Summarized | None, comparison: "PageComparison | None") -> Parent:
    summary = candidate.summary
    return Parent(
        manifest=candidate.manifest,
        summary=summary,
        link=ParentLink(candidate.id, summary.start, summary.end, is_compared=comparison is not None),
        is_encrypted=bool(candidate.record and candidate.record.encrypted),
        reading=candidate.reading,
        summarized=summarized,
        comparison=comparison,
    )
