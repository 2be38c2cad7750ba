"""Reads a stopped standby's directory as if it were what an earlier attempt had left."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pgformats.archives import WAL
from bbpipe.pgformats.control import SHUT_DOWN_IN_RECOVERY, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH, parse_label
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.relations import PAGE_BYTES, is_main_fork
from bbpipe.pgformats.wal import History, segment_start
from bbpipe.pgformats.wal.events import Checkpoint
from bbpipe.pgformats.wal.reader import Reader, Stop, fates
from bbpipe.pgformats.wal.records import ONLINE_CHECKPOINT, SHUTDOWN_CHECKPOINT
from bbpipe.pipeline._native import syncfs
from bbpipe.pipeline.errors import BbpipeError, RunError
from bbpipe.pipeline.files import exists, opened
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.backup import Backup
from bbpipe.repository.listing import read_summary
from bbpipe.repository.names import STORED_MANIFEST_NAME
from bbpipe.repository.record import Witness
from bbpipe.repository.stored_file import stored_file
from bbpipe.repository.stores.folder import Folder
from bbpipe.server.history import read_history
from bbpipe.server.lineage.wal_sources import wal_in_directory
from bbpipe.server.lineage.witness import summaries_in_directory
from bbpipe.workdir.high_water import high_water_on
from bbpipe.workdir.journal_format import Origin, State
from bbpipe.workdir.kept import KeptFile
from bbpipe.workdir.tree import own_files
from bbpipe.workdir.workdir import Workdir

_STEP_BYTES = 1 << 20
"""The size of the smallest WAL segment, so that no step crosses from one into the next."""


def take_standby(workdir: Workdir) -> None:
    """Give the workdir the standby's files as its state. This changes nothing, but locks the directory."""
    workdir.take_data_directory("check the path, or clone instead")
    state, directory, where = workdir.state, workdir.path, os.fsdecode(workdir.path)
    if exists(os.path.join(directory, b"postmaster.pid")):
        raise RunError(
            f"a server is running on {where}, or has crashed there (it has a postmaster.pid)",
            "stop it cleanly",
        )
    try:
        control = parse_control(workdir.found_control or b"")
        has_label = exists(os.path.join(directory, LABEL_PATH))
        baseline, newest = _age_of_backup(directory) if has_label else _age_of_standby(control)
        history = read_history(directory, newest.timeline)
        if not has_label and _has_overwritten_wal(state.roots[WAL], history, control):
            raise RunError(
                "its WAL is not what it has replayed, so it has probably diverged from the server it follows"
            )
    except (FormatError, RunError, FileNotFoundError) as error:
        raise RunError(f"cannot refresh {where}: {error}") from None
    state.origin = Origin(
        control.system_id, bool(control.checksum_version), has_own_configuration=True, major=control.major
    )
    state.baseline = baseline
    # The standby may have run with fsync off.
    for path in state.roots.values():
        with opened(path) as fd:
            syncfs(fd)
    high_water = high_water_on(history, newest)
    for main_fork in _main_forks(state):
        state.kept.add(main_fork, high_water)
    state.witness = _witness_of_backup(directory)
    if not has_label:
        # The standby has gone on from that backup, and has summarized what it replayed if summarize_wal was on.
        known, state.witness = state.witness.summaries, Witness(postmaster=state.witness.postmaster)
        with suppress(FileNotFoundError, FormatError):
            own = summaries_in_directory(state.roots[WAL], history, newest.lsn, known)
            state.witness = replace(state.witness, summaries=own)


def _age_of_standby(control: ControlFile) -> tuple[WalPoint, WalPoint]:
    """Two points: all of the standby's files are at least as new as the first, and none is newer than the second."""
    if control.state != SHUT_DOWN_IN_RECOVERY:
        raise RunError("it was not shut down as a standby, so it may be a former primary with changes of its own")
    if control.backup_start_lsn or control.backup_end_required:
        raise RunError("it never finished the recovery of the backup that it came from")
    return control.redo, max(control.redo, control.minimum_recovery, key=lambda point: point.lsn)


def _has_overwritten_wal(folder: bytes, history: History, control: ControlFile) -> bool:
    """Whether the WAL from the last restartpoint to the end of replay is seen not to be the WAL that was replayed.

    A standby streams from the start of its last segment. If it has diverged on the same timeline, the server's WAL so
    replaces its own, and would pass for proof that the two agree. But then a checkpoint is missing, or the records do
    not lead to the end. Or there is the checkpoint at which that server went its own way, and no restartpoint at it.
    """
    checkpoint, end_lsn, segment_bytes = control.checkpoint, control.minimum_recovery_lsn, control.wal_segment_bytes
    if not checkpoint or end_lsn <= checkpoint.lsn:
        return False
    read, start_lsn = wal_in_directory(folder, history, segment_bytes), segment_start(checkpoint.lsn, _STEP_BYTES)
    reader = Reader(start_lsn, fates([SHUTDOWN_CHECKPOINT, ONLINE_CHECKPOINT]), segment_bytes=segment_bytes)
    found = []
    for lsn in range(start_lsn, end_lsn, _STEP_BYTES):
        timeline = history.timeline_at(min(end_lsn, segment_start(lsn, segment_bytes) + segment_bytes) - 1)
        if not (data := read(WalRange(timeline, lsn, min(end_lsn, lsn + _STEP_BYTES)))):
            return False
        for stretch in reader.feed(data):
            if stretch.stop is Stop.FAULT and reader.loop.fault_lsn >= checkpoint.lsn:
                return True
            found += [
                Checkpoint.parse(each.lsn, each.main_data, control.major)
                for each in stretch.records
                if each.lsn == checkpoint.lsn or (each.lsn > checkpoint.lsn and each.kind == SHUTDOWN_CHECKPOINT)
            ]
    return found != [checkpoint] or reader.loop.lsn != end_lsn or reader.edges.tail is not None


def _age_of_backup(directory: bytes) -> tuple[WalPoint, WalPoint]:
    """As `_age_of_standby`, for a copy on which no server has run.

    Its pg_control is newer than its files, and so is no guide.
    """
    folder = Folder(os.fsdecode(directory))
    label = parse_label(folder.read(Piece(LABEL_PATH, 0, 1 << 20)))
    manifest = stored_file(folder, folder.items(), STORED_MANIFEST_NAME)
    if label.parent_start:
        raise RunError("it is an incremental backup")
    summary = read_summary(manifest) if manifest.parts else None
    if not summary or summary.start != label.start:
        raise RunError("it has a backup_label, and no manifest that says where that backup ends")
    return label.start, summary.end


def _witness_of_backup(directory: bytes) -> Witness:
    """The witness of the backup that the directory came from, if its manifest is still there."""
    with suppress(BbpipeError):
        backup = Backup.find(Folder(os.fsdecode(directory)))
        if backup and backup.record:
            return backup.record.witness
    return Witness()


def started_seconds_of_backup(directory: bytes) -> float:
    """When the backup that the directory came from started, by its server's clock. 0 if its manifest is gone."""
    with suppress(BbpipeError):
        if backup := Backup.find(Folder(os.fsdecode(directory))):
            return backup.glimpse.started_seconds or 0
    return 0


def _main_forks(state: State) -> Iterator[KeptFile]:
    """The files that may be kept."""
    for path, entry in own_files(state):
        if is_main_fork(path) and (size := entry.stat().st_size) > 0 and size % PAGE_BYTES == 0:
            yield KeptFile(path, size)
