"""Has the user say what a copy is for, before anything is copied, if it would start as a primary that archives."""

from typing import TYPE_CHECKING

from bbpipe.config import Job
from bbpipe.pgconf.amendment import Purpose
from bbpipe.pgconf.archiving import role_question, would_archive
from bbpipe.pipeline.errors import UsageError, spell_set
from bbpipe.plan.base import Plan

if TYPE_CHECKING:
    from bbpipe.repository.known_backup import KnownBackup


def purpose_of(job: Job) -> Purpose:
    target = job.target
    if target.verbatim or (job.source.incremental_from and not (target.standby or target.no_archive)):
        return Purpose.BACKUP
    if target.no_archive:
        return Purpose.SEPARATE
    return Purpose.REPLACEMENT if target.replace else Purpose.UNSAID


def lacks_role(job: Job) -> bool:
    """Whether the job makes a data directory that a server can start on, and does not say what that is for."""
    target = job.target
    has_own_archive = any(name.lower() == "archive_command" for name in target.recovery)
    is_exempt = target.standby or target.sandboxed or job.kind.is_refresh or has_own_archive
    return job.kind.makes_directory and purpose_of(job) is Purpose.UNSAID and not is_exempt


def require_role_for_backup(plan: Plan, newest: "KnownBackup") -> None:
    if not lacks_role(plan.job):
        return
    archives = newest.record.archives if newest.record else None
    if archives is None:
        archives = _shown_by_files(plan, newest)
    if archives is not False:
        UsageError.raise_for([role_question(is_certain=bool(archives))])


def warn_of_lone_standby(plan: Plan) -> None:
    """For a restore, once its recovery is planned. A standby that reads the place's archive is not alone."""
    names = {name.lower() for name in plan.recovery.settings}
    if plan.recovery.standby and names.isdisjoint({"primary_conninfo", "restore_command"}):
        plan.warn(
            "the copy will start as a standby, but this job names no server for it to follow",
            "unless the backup's own configuration names the right one, "
            f"{spell_set('target.recovery.primary_conninfo')}",
        )


def _shown_by_files(plan: Plan, backup: "KnownBackup") -> bool | None:
    from bbpipe.plan.stored_config import stored_configuration
    from bbpipe.repository.place import Place

    configuration = stored_configuration(backup.stored)
    if configuration is None:
        # The run itself reports the damage. If it is a salvage, its copy does not archive.
        return False
    archives = would_archive(configuration)
    if archives is False and configuration.value("archive_command"):
        # If that command has been at work, archive_mode is set on the server's command line.
        return Place(backup.stored.store.parent()).cluster_of_chain([backup]).archive is not None
    return archives
