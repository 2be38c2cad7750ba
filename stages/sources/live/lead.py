"""The stage that leads the backup of a running server: it holds the session, and lists the files for the lanes."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from bbpipe.contracts.directives import TurnBegins
from bbpipe.contracts.facts import (
    BackupEnded,
    BackupStarted,
    ClusterInfo,
    PagesChecked,
    Phase,
    PrimaryConninfo,
    Step,
    Tablespace,
    TimelineHistory,
)
from bbpipe.contracts.roles import Role
from bbpipe.pgconf.files import may_be_configuration
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.label import (
    LABEL_PATH,
    TABLESPACE_MAP_PATH,
    format_tablespace_map,
    parse_label,
    with_incremental_lines,
)
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.manifest import ManifestEncoder
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wal import History, history_name
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.sharing import Mailbox, await_mail
from bbpipe.pipeline.stage import Stage
from bbpipe.repository.listing import Listing
from bbpipe.server import summaries
from bbpipe.server.commands import describe_cluster
from bbpipe.server.history import MissingHistory
from bbpipe.server.landmark import await_wal_connection
from bbpipe.server.lineage.proof import require_same_postmaster
from bbpipe.stages.comparing.audit import Audited
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sources.live.cluster import LiveCluster
from bbpipe.stages.sources.live.copier import Copier, CopySettings, Given
from bbpipe.stages.sources.live.increment import Increment
from bbpipe.stages.sources.live.inventory import Copied, Inventory
from bbpipe.stages.sources.live.lane import WorkListed
from bbpipe.stages.sources.live.survey import PageSurvey, SurveyListed
from bbpipe.stages.sources.live.wal import WalFetcher
from bbpipe.stages.sources.live.walk import DataDirectory
from bbpipe.stages.sources.live.work import WorkItem, WorkList
from bbpipe.stages.verdicts.stall import bounded_stall
from bbpipe.workdir.delta.present import Present

Message = TypeVar("Message")

_USUAL_FOLDERS = (b"log", b"pg_log", b"conf.d")
"""Any other folder may hold an extension's data."""


@dataclass(kw_only=True)
class LeadLive(Stage):
    """It fetches any WAL while the lanes work, and then gives its own sink the label, pg_control and the manifest."""

    cluster: LiveCluster
    label: str
    fast_checkpoint: bool
    estimate_size: bool
    verify_pages: bool
    allows_damage: bool
    manifest: Literal["on", "off", "force-encode"]
    wal_method: Literal["stream", "fetch", "none"]
    holds_wal: bool
    """Whether the session's temporary replication slot is to keep the WAL until it is fetched."""
    in_turns: bool
    """Whether the target packs the files. The session then gives the configuration files, and the tablespace map."""
    posts_conninfo: bool
    parent_start: WalPoint | None
    """The start of the backup that an incremental one builds on."""
    parent: Listing | None
    """That backup's manifest, if the WAL summaries are to say what has changed."""
    survey: PageSurvey | None
    """It is set if the pages are to be compared instead."""
    judged_postmaster: str | None
    """The postmaster that the planner has held against the parent, if the backup relies on that."""
    present: Present | None
    """The target directory's files, if they are to be compared."""
    takes_other_files: bool
    """False if the target keeps its own configuration, certificates and logs."""
    outside_files: Mapping[bytes, bytes]
    """The configuration from outside the data directory, by the names that it gets in the copy."""
    settings: CopySettings
    results: Mailbox[Copied]
    stall_seconds: float
    """How long the target may stall while the session holds WAL."""
    sink: Chain
    wal_sink: Chain | None
    """It is set if the WAL is fetched."""
    role: Role = Role.SESSION

    def prepare(self, context: Context) -> None:
        self.cluster.open(context)
        session = self.cluster.session
        if self.holds_wal:
            session.hold_wal()
        session.connection.relay_login_warnings(context)
        context.post(describe_cluster(session.connection))
        if self.judged_postmaster:
            require_same_postmaster(session.connection, self.judged_postmaster)
        if self.posts_conninfo:
            context.post(PrimaryConninfo(session.connection.standby_conninfo()))

    def run(self, context: Context) -> None:
        self._context, self._sink = context, self.sink.build(context)
        self._copier = Copier(self.settings, self.cluster.reader, self._sink, None, context)
        cluster, began_seconds = self.cluster, time.time()
        start, history = self._start()
        tablespaces = cluster.files.tablespaces()
        self._wal = WalFetcher(cluster, start, self.wal_sink.build(context), context) if self.wal_sink else None
        with bounded_stall(self.stall_seconds if self.holds_wal else 0, context):
            self._copy_files(start, history, tablespaces)
            for path, content in self.outside_files.items():
                self._put(path, content, began_seconds)

            # On a standby, recovery takes its end from this copy, so it must be later than every other file.
            control, _ = cluster.read_control()
            label, ranges = self._stop(start)
            if self._wal:
                self._wal.take_rest(ranges)
        self._put(LABEL_PATH, label, began_seconds)
        if self.in_turns:
            self._put(TABLESPACE_MAP_PATH, format_tablespace_map(tablespaces), began_seconds)
        self._put(CONTROL_PATH, control, time.time())
        context.post(BackupEnded(ranges[-1].end_lsn, ranges[-1].timeline))
        if self.manifest != "off":
            self._inventory.give_manifest(self._sink, ranges[::-1], self._mode)
        context.post(Phase(Step.FINISHING))
        self._sink.finish()

    def _start(self) -> tuple[WalPoint, History]:
        context, session = self._context, self.cluster.session
        if not self.holds_wal:
            session.release_wal()
        if self.wal_method == "stream":
            await_wal_connection(session.connection, context)
        context.post(Phase(Step.CHECKPOINT if self.fast_checkpoint else Step.SPREAD_CHECKPOINT))
        start_lsn = session.start(self.label, fast=self.fast_checkpoint)
        timeline = int(session.connection.value("SELECT timeline_id FROM pg_control_checkpoint()"))
        history = self._history_at_start(timeline)
        if self.wal_method == "stream":
            content = self.cluster.reader.read(b"pg_wal/" + history_name(timeline).encode())
            context.post(TimelineHistory(timeline, content or b""))
        return WalPoint(history.timeline_at(start_lsn), start_lsn), history

    def _stop(self, start: WalPoint) -> tuple[bytes, list[WalRange]]:
        """End the backup, and give its label and the WAL that it needs."""
        session = self.cluster.session
        stopped = session.stop(wait_for_archiving=self.wal_method == "none")
        if parse_label(stopped.label).start != start:
            raise RunError("the server's timeline changed while the backup was starting", "run again")
        newest = session.connection.value(
            "SELECT greatest(timeline_id, min_recovery_end_timeline) "
            "FROM pg_control_checkpoint(), pg_control_recovery()"
        )
        label = stopped.label
        if self.parent_start:
            label = with_incremental_lines(label, self.parent_start, session.major)
        return label, self.cluster.history(int(newest)).ranges(start, stopped.lsn)

    def _copy_files(self, start: WalPoint, history: History, tablespaces: dict[int, bytes]) -> None:
        cluster, context, work = self.cluster, self._context, self.settings.work
        own_work = WorkList(replace(work.division, splits=False))
        files = self._walk(tablespaces, self._increment(start, history), sizes := Counter[int]())
        if self.survey:
            for file in files:
                self.survey.work.add(file)
            self._announce(start, tablespaces, sizes)
            self._await_survey(self.survey)
            self._list(self.survey.narrowed_files(), own_work)
        else:
            self._list(files, own_work)
            self._announce(start, tablespaces, sizes)
        tasks = work.close()
        if self.verify_pages and cluster.control.checksum_version:
            context.post(PagesChecked(self.allows_damage))
        context.post(WorkListed(tasks))

        system_id = context.wait(ClusterInfo).manifest_system_id
        encoder = ManifestEncoder(system_id, encode_paths=self.manifest == "force-encode")
        self._inventory = Inventory(work.batches(), encoder, self.settings.algorithm)
        self._await_lanes()
        if self.in_turns:
            self._sink.turn(TurnBegins(tasks))
        own_work.close()
        for task, given in self._copier.copy(iter(own_work.take_task, None)):
            self._inventory.enter_batch(task.batch, given)

    def _increment(self, start: WalPoint, history: History) -> Increment | None:
        if not self.parent:
            return None
        spans = summaries.spans_since(self.parent.summary, start, history)
        connection = self.cluster.session.connection
        with connection.patiently():
            return Increment(summaries.read_changes(connection, history, spans, self._context), self.parent)

    def _walk(
        self, tablespaces: dict[int, bytes], increment: Increment | None, sizes: Counter[int]
    ) -> Iterator[WorkItem]:
        """Yield the files, and add up the size of each archive if that is wanted."""
        cluster = self.cluster
        major, catalog_version, left_out = cluster.session.major, cluster.control.catalog_version, list[bytes]()
        leave_out = None if self.takes_other_files else left_out.append
        directory = DataDirectory(cluster.files, major, catalog_version, tablespaces, self._context.warn, leave_out)
        for file in directory.walk():
            self._context.check()
            if file.archive == MAIN and file.path in self.outside_files:
                continue
            if increment:
                increment.narrow(file)
            if self.present:
                self.present.expect(file.entry().manifest_path)
            if self.estimate_size:
                sizes[file.archive] += file.size
            yield file
        if folders := ", ".join(shown(path) for path in left_out if path not in _USUAL_FOLDERS):
            self._context.notice(f"these folders of the source are not PostgreSQL's own, and are not copied: {folders}")

    def _list(self, files: Iterator[WorkItem], own_work: WorkList) -> None:
        for file in files:
            is_own = self.in_turns and may_be_configuration(file.entry())
            (own_work if is_own else self.settings.work).add(file)

    def _announce(self, start: WalPoint, tablespaces: dict[int, bytes], sizes: Counter[int]) -> None:
        status = self.cluster.files.status(b".")
        directory_mode = 0o750 if status and status.st_mode & 0o070 else 0o700
        self._mode = directory_mode & 0o666
        spaces = [Tablespace(oid, location, sizes[oid]) for oid, location in tablespaces.items()]
        self._context.post(BackupStarted(start.lsn, start.timeline, spaces, sizes[MAIN] or None, directory_mode))
        self._context.post(Phase(Step.COPYING))

    def _await_survey(self, survey: PageSurvey) -> None:
        tasks, audited = survey.work.close(), Audited()
        self._context.post(SurveyListed(tasks))
        while tasks:
            for report in self._mail(survey.reports):
                tasks, audited = tasks - report.tasks, audited.joined(report.audited)
        if survey.comparison.audit:
            audited.announce(self._context)

    def _await_lanes(self) -> None:
        while not self._inventory.is_complete:
            for copied in self._mail(self.results):
                self._context.spoiled |= copied.is_spoiled
                self._inventory.take(copied)

    def _mail(self, mailbox: Mailbox[Message]) -> Iterator[Message]:
        """Serve the lanes for a moment, and give what they have sent. The loss of the session fails the run at once."""
        files = self.cluster.files
        if not (self._wal and self._wal.take_finished()):
            await_mail([mailbox, *filter(None, [files.requests])], self._context)
        self.cluster.session.connection.notice_loss(0)
        files.serve()
        while message := mailbox.take():
            yield message

    def _put(self, path: bytes, content: bytes, modified_seconds: float) -> None:
        entry = Entry(MAIN, Kind.FILE, path, len(content), self._mode, modified_seconds=modified_seconds)
        self._sink.open(entry)
        self._sink.write([memoryview(content)])
        self._sink.close()
        self._inventory.enter(entry, Given(len(content), digest_of(self.settings.algorithm, content)))

    def _history_at_start(self, timeline: int) -> History:
        """A full backup needs nothing of the timelines before the one on which it starts."""
        try:
            return self.cluster.history(timeline)
        except MissingHistory as missing:
            if self.parent:
                raise
            missing.warn_of_copy(self._context)
            self.cluster.do_without_history(timeline)
            return self.cluster.history(timeline)
