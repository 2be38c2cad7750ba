"""The steps of a drill, in their order."""

import os
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.operations.drill.checks import check_relations, release_locks, run_query
from bbpipe.operations.drill.programs import find_programs
from bbpipe.operations.drill.sandbox import Sandbox
from bbpipe.operations.drill.scratch import Scratch, scratch_in, server_owner
from bbpipe.operations.drill.server import PrivateServer
from bbpipe.operations.drill.server_settings import parse_own_settings
from bbpipe.operations.requests import Audience, DrillRequest
from bbpipe.operations.results import DrillReport
from bbpipe.operations.settings import job_of, place_of
from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pipeline.errors import (
    EXIT_FAILED,
    EXIT_NO_IDENTITY,
    EXIT_SIGNAL_BASE,
    EXIT_USAGE,
    BbpipeError,
    DamageError,
    Problem,
    RunError,
    UsageError,
    as_expected,
    encodable,
)
from bbpipe.pipeline.messages import Failure, Notice
from bbpipe.plan.holds import end_holds_of_copy
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.recovery.goal import goal_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.logbook import DrillEntry, Logbook
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.goal import LATEST
from bbpipe.repository.recovery.rivals import cluster_for
from bbpipe.runner.report import Report


class Rehearsal:
    """The constructor raises for all that would keep this host from any drill. That says nothing of the backups."""

    def __init__(self, request: DrillRequest, audience: Audience) -> None:
        location = os.fspath(request.place) if request.place else place_of(request, request.place)
        self._request = request
        self._audience = audience
        self._report = DrillReport()
        self._own_settings = parse_own_settings(request.setting)
        self._owner = server_owner(os.fspath(request.scratch), request.owner)
        self._job = job_of(request, {"source": {"type": "backup", "path": [location]}, "target": {"type": "directory"}})
        location = absolute_location(self._job.source.path[-1])
        if self._job.target.recovery or Location(location).is_single_tar:
            raise UsageError(
                "a drill recovers only from a place's own backups and WAL", "name a place, without target.recovery"
            )
        store = store_at(location, self._job)
        is_named = Backup.find(store) is not None
        self._job = replace(self._job, source=replace(self._job.source, wal_archive=not request.no_wal_archive))
        goal = goal_of(self._job, is_named=is_named)
        self._is_partial = goal.point != LATEST or goal.timeline is not None or is_named or bool(self._job.source.at)
        """Whether the user has asked for less than the plain restore."""
        place = Place(store, is_recent=not (self._is_partial or goal.system_id))
        if not ((cluster := cluster_for(place.clusters, goal)) and cluster.backups):
            raise RunError(f"{location} holds no finished backup", "see what is there with `bbpipe list`")
        self._backup: KnownBackup = cluster.backups[-1]
        """The backup that is tried."""
        try:
            self._require_means(is_backup_known=is_named or not self._is_partial)
        except BbpipeError as error:
            message = f"the drill cannot start on this host, so no backup was tried: {error.message}"
            raise type(error)(message, error.hint) from None

    def _require_means(self, *, is_backup_known: bool) -> None:
        if major := self._backup.major:
            find_programs(major, self._request.bindir)
        Sandbox.require_support(self._owner, is_started_by_root=not os.geteuid())
        if is_backup_known and self._backup.stored.is_encrypted:
            keyring = keyring_of(self._job, reads=True)
            if not keyring.identities():
                raise keyring.no_identity(self._backup.location, [])

    def run(self) -> DrillReport:
        report, self._began = self._report, time.monotonic()
        with scratch_in(os.fspath(self._request.scratch), self._owner, keeps=self._request.keep) as scratch:
            try:
                if restored := self._restore(scratch):
                    self._try_server(scratch, restored)
                    DamageError.raise_for(restored.alarms)
            except (BbpipeError, OSError) as cause:
                error = as_expected(cause, "drill", lambda text: None)
                self._audience.observe(Failure.of(error))
                report.exit_code, report.errors = error.exit_code, error.problems
            finally:
                end_holds_of_copy(self._backup, str(scratch.data))
            report.ok, report.seconds = not report.exit_code, self._seconds()
            if self._request.keep:
                report.kept = encodable(str(scratch.path))
                self._say(f"the copy and the server's log are kept in {scratch.path}")
        # A missing identity says nothing of the backups. One that is given, but does not open them, does.
        lacks_identity = report.exit_code == EXIT_NO_IDENTITY and not self._job.encryption.identity
        is_verdict = not (lacks_identity or report.exit_code == EXIT_USAGE or report.exit_code > EXIT_SIGNAL_BASE)
        if is_verdict and not (self._request.no_record or self._backup.stored.store.is_past):
            self._record()
        return report

    def _restore(self, scratch: Scratch) -> Report | None:
        """Return the restore's report, or None if it has failed, and has shown why."""
        report, restored = self._report, self._audience.watch(self._restoring_job(scratch))
        if restored.backup and (backup := Backup.find(store_at(restored.backup, self._job))):
            self._backup = KnownBackup.of(backup)
        report.backup, report.recovery, report.warnings = restored.backup, restored.recovery, restored.warnings
        report.findings = restored.findings
        report.exit_code, report.errors = restored.exit_code, restored.errors
        report.restore_seconds = self._seconds() if restored.ok else None
        return restored if restored.ok else None

    def _restoring_job(self, scratch: Scratch) -> Job:
        """Whatever a config file says, all goes into the scratch folder."""
        job, owner = self._job, self._owner
        target = replace(
            job.target,
            path=str(scratch.data),
            tablespaces={},
            tablespace_dir=str(scratch.tablespaces),
            owner=f"{owner.uid}:{owner.gid}",
            action=None,
            standby=False,
            delta=False,
            replace=False,
            no_archive=True,
            sandboxed=True,
        )
        return replace(job, target=target, wal=replace(job.wal, dir=None))

    def _try_server(self, scratch: Scratch, restored: Report) -> None:
        request, report, recovery = self._request, self._report, restored.recovery
        programs = find_programs(int((scratch.data / "PG_VERSION").read_text()), request.bindir)
        sandbox = Sandbox(scratch, [programs.prefix, *map(Path, request.read_only)])
        with ExitStack() as cleanup:
            server = PrivateServer(programs, sandbox, scratch, self._own_settings, cleanup)
            self._say(f"starting PostgreSQL {programs.major} in a sandbox")
            goes_on = recovery and recovery.lsn != restored.end_lsn
            server.recover(parse_lsn(recovery.lsn) if recovery and goes_on else None, self._say)
            report.recovery_time_seconds = self._seconds()
            server.let_in_checks()
            release_locks(server)
            self._say("checking all tables and indexes")
            report.checked_by = check_relations(server, programs)
            if request.query is not None:
                report.query_rows = run_query(server, request.dbname, request.query)

    def _record(self) -> None:
        report, backup = self._report, self._backup
        # Further errors quote the server's log, and so perhaps a row. Even the first may, unless it is a finding.
        error = report.errors[0].message if report.errors else None
        if error and backup.stored.is_encrypted and report.restore_seconds is not None and not report.errors[0].code:
            error = "the copy did not pass; the drill's own output says why"
        entry = DrillEntry(
            ended_seconds=time.time(),
            host=socket.gethostname(),
            ok=report.ok,
            backup=backup.location,
            seconds=report.seconds,
            recovery_time_seconds=report.recovery_time_seconds,
            error=error,
            is_partial=self._is_partial,
        )
        try:
            if not backup.system_id:
                raise backup.stored.damage("its cluster cannot be told")
            logbook = Logbook(Place.around(backup.stored.store).store)
            last = logbook.last_drill(backup.system_id) if entry.is_partial else None
            if last and not (last.ok or last.is_partial):
                self._say("this drill is not recorded, since a fuller one has failed before it")
            else:
                logbook.add_drill(backup.system_id, entry)
        except BbpipeError as cause:
            hint = "let this user write to the place, or give --no-record"
            problem = Problem(f"the drill's result is not recorded: {cause.message}", hint)
            self._audience.show_problem("error", problem)
            report.errors.append(problem)
            report.ok, report.exit_code = False, report.exit_code or EXIT_FAILED

    def _seconds(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def _say(self, text: str) -> None:
        self._audience.observe(Notice("notice", text))
