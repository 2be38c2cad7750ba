"""The rules for which files a resumed clone, or the refresh of a standby, may keep."""

import os
import time

from msgspec.structs import replace

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.relations import parse_relation_path
from bbpipe.pgformats.wal import NO_END
from bbpipe.pipeline.errors import NotYetError, RunError, TransientError, spell
from bbpipe.pipeline.files import exists
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.repository.record import Witness
from bbpipe.server import summaries
from bbpipe.server.beside import no_sql_access, require_usual_sizes
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.grants import may_read_files
from bbpipe.server.lineage.proof import Descent, Past, Server, judge
from bbpipe.server.lineage.servers import server_over_replication, server_over_sql
from bbpipe.server.lineage.wal_sources import wal_in_directory
from bbpipe.server.lineage.witness import postmaster_of, server_witness, with_wal
from bbpipe.workdir.earlier import Say, announce, other_origin
from bbpipe.workdir.high_water import is_on
from bbpipe.workdir.journal_format import Dropped, Origin, State, Witnessed
from bbpipe.workdir.standby import started_seconds_of_backup
from bbpipe.workdir.tree import has_paged_files
from bbpipe.workdir.workdir import Approach, Sequel, Workdir


class _Unfit(RunError):
    """The copy differs from the source in a way that only the user may decide to undo."""


def settle_clone(workdir: Workdir, endpoint: Endpoint, say: Say) -> Approach:
    """Choose the quickest safe approach, and drop from the state whatever that cannot bring up to date."""
    state, cause = workdir.state, None
    is_intact = workdir.found_control is not None
    with server_over_replication(endpoint) as server:
        cluster, origin = server.cluster, state.origin
        is_same = bool(origin and origin.system_id == cluster.system_id and not origin.backups)
        if is_intact and not is_same:
            hint = f"check {spell('source.dsn')} and the path"
            raise RunError("the standby has another system identifier than the source", hint)
        if origin and not is_same:
            raise other_origin(workdir, "cluster")
        try:
            if state.kept or is_intact:
                _check_files(workdir, server, say)
        except TransientError:
            raise
        except RunError as error:
            if is_intact and isinstance(error, _Unfit):
                raise RunError(f"cannot refresh the standby: {error.message}") from None
            cause = error.message
        if cause and is_intact:
            _require_safe_to_compare(workdir, endpoint, cause)
        if cause or not state.kept:
            state.forget_files()
        compares = not state.kept and _can_compare(workdir, server)
    origin = origin or Origin(cluster.system_id)
    state.origin = replace(origin, has_page_checksums=cluster.has_page_checksums, major=cluster.major)
    if cause:
        say(f"the WAL summaries cannot be used: {cause}" if compares else f"starting over: {cause}")
    if not state.kept:
        return Approach.COMPARED if compares else Approach.RESTARTED
    if is_intact:
        say("the source's WAL summaries show what has changed, so only those blocks are fetched")
    announce(state, say)
    return Approach.RESUMED


def _can_compare(workdir: Workdir, server: Server) -> bool:
    if not (workdir.sequel is Sequel.RESUME and server.sql and server.cluster.has_usual_sizes):
        return False
    return has_paged_files(workdir.state.roots) and may_read_files(server.sql)


def _require_safe_to_compare(workdir: Workdir, endpoint: Endpoint, cause: str) -> None:
    """Comparing overwrites whatever differs, so the source must be seen to have all that the standby has.

    `cause` says why the WAL summaries cannot be used.
    """
    from bbpipe.workdir.delta.server_rules import own_changes

    refusal = f"cannot refresh the standby by WAL summaries ({cause}), nor by comparing pages"
    try:
        with server_over_sql(endpoint) as server:
            require_usual_sizes(server.cluster)
            finding = own_changes(workdir, server)
    except TransientError:
        raise
    except RunError as error:
        raise RunError(f"{refusal}: {error.message}", error.hint) from None
    if finding:
        raise RunError(f"{refusal}: it {finding}")


def _check_files(workdir: Workdir, server: Server, say: Say) -> None:
    """Drop the kept files that are in doubt. Raise RunError if there is cause to keep none."""
    state, history = workdir.state, server.history
    assert state.origin and state.baseline
    if state.origin.has_page_checksums != server.cluster.has_page_checksums:
        raise _Unfit("page checksums are on in one of the source and the copy, and off in the other")
    require_usual_sizes(server.cluster)
    if not (sql := server.sql):
        raise no_sql_access(server.sql_refusal or "")
    summaries.require_summarizer(sql)
    _drop_dead_files(state, server, say)
    summaries.await_summarizer(sql, state.baseline.lsn)
    truncations, _ = summaries.read_so_far(sql, history, state.baseline, only_truncations=True)
    # A former primary has a checkpoint of its own, which the source's summaries know nothing of.
    if workdir.found_control and not summaries.is_boundary(summaries.available(sql, history), state.baseline):
        raise RunError(
            f"its last restartpoint, {format_lsn(state.baseline.lsn)}, is no checkpoint in the source's WAL summaries, "
            "so it may have been a primary"
        )
    verdict = judge(server, _past(workdir, server, sql))
    if verdict.descent is Descent.DISPROVED:
        raise _Unfit(f"the copy and the source have diverged: {verdict.reason}")
    if verdict.descent is Descent.UNKNOWN:
        raise RunError(f"nothing shows that the source descends from this copy: {verdict.reason}")
    state.apply(Witnessed(server_witness(sql, history, NO_END)))
    for path in state.kept:
        if not ((file := parse_relation_path(path)) and truncations.may_ask_server(file)):
            state.apply(Dropped(path))


def _drop_dead_files(state: State, server: Server, say: Say) -> None:
    """Drop the files that may hold changes from a timeline that the server has left."""
    assert state.baseline
    history, reached_lsn = server.history, server.reached_lsn
    doubtful = {
        each
        for each in state.kept.high_waters
        if not (each and is_on(history, each) and (server.is_standby or each.point.lsn <= reached_lsn))
    }
    if doubtful == state.kept.high_waters or not history.holds(state.baseline):
        raise _Unfit("the files here hold changes that the source does not have: their timelines have diverged")
    if doubtful:
        count_before = len(state.kept)
        for file, its_high_water in state.kept.with_high_waters():
            if its_high_water in doubtful:
                state.apply(Dropped(file.path))
        lost = count_before - len(state.kept)
        say(f"{lost:,} files hold changes from a timeline that the source has left, and are copied again")
    if (high_water := state.high_water) and high_water.lsn > reached_lsn:
        raise NotYetError(
            f"the source has replayed up to {format_lsn(reached_lsn)}, but the files here are as new as "
            f"{format_lsn(high_water.lsn)}",
            "wait for it to catch up, and run again",
        )


def _past(workdir: Workdir, server: Server, sql: Connection) -> Past:
    """The stretch of history that the kept files are from, with the evidence that the server can be held against."""
    state, history, segment_bytes = workdir.state, server.history, server.cluster.wal_segment_bytes
    witness = state.witness or Witness()
    if not witness.postmaster and _has_been_up_since_copying(workdir, sql):
        witness = replace(witness, postmaster=postmaster_of(sql))
    assert state.baseline and state.high_water
    # The witness may be younger than all the files. A server that shares its later point shares theirs too.
    later = (WalPoint(each.timeline, each.end_lsn + 1) for each in witness.summaries)
    end = max(
        [state.high_water, *(point for point in later if history.holds(point) and point.lsn <= server.reached_lsn)],
        key=lambda point: point.lsn,
    )
    read_wal = wal_in_directory(state.roots[WAL], history, segment_bytes)
    return Past(state.baseline, end, with_wal(witness, read_wal, history, state.baseline, end, segment_bytes), read_wal)


def _has_been_up_since_copying(workdir: Workdir, sql: Connection) -> bool:
    """Whether the server has run since before the copy was made, and so cannot have been restored since.

    This is for a copy that names no postmaster. Each host's clock measures only a duration, so they need not agree.
    """
    names = (LABEL_PATH, LABEL_PATH + b".old") if workdir.found_control else (JOURNAL_NAME,)
    paths = filter(exists, (os.path.join(workdir.path, name) for name in names))
    age_seconds = max((time.time() - os.stat(path).st_mtime for path in paths), default=-1)
    [[up_seconds]] = sql.query("SELECT extract(epoch FROM now() - pg_postmaster_start_time())")
    # A standby may have been restored from a backup that is far older than its files.
    is_older = not workdir.found_control or int(float(postmaster_of(sql))) <= started_seconds_of_backup(workdir.path)
    return is_older and 0 <= age_seconds < float(up_seconds or 0)
