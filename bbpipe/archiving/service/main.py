"""bbpipe archive: streams WAL into a place until it is stopped."""

import argparse
import os
import signal
import time
from typing import NoReturn

from bbpipe.archiving.service.former import FormerPrimaries
from bbpipe.archiving.service.start import choose_start, hold_slot, refuse_primary_behind, store_histories
from bbpipe.archiving.service.stream import SegmentStream
from bbpipe.commands.asking import may_ask_for_password
from bbpipe.commands.running import fail
from bbpipe.config import Job
from bbpipe.config.load import convert_job, merged
from bbpipe.display.base import Display
from bbpipe.operations.settings import values_of
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.wal import parse_segment_size
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import (
    BbpipeError,
    NoPasswordError,
    Problem,
    RunError,
    TransientError,
    UsageError,
    as_expected,
)
from bbpipe.pipeline.host.state import state_folder
from bbpipe.plan.compression import archive_method
from bbpipe.plan.endpoint import endpoint_of
from bbpipe.plan.intake import archive_to_write
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.settle import slot_problems
from bbpipe.plan.stores import store_at
from bbpipe.repository.findings import unknown_codes
from bbpipe.repository.location import Location
from bbpipe.server.commands import identify
from bbpipe.server.connection import Connection
from bbpipe.server.errors import UNDEFINED_FILE, ServerError

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 5.0
REMINDER_SECONDS = 60.0


class _Stopped(BaseException):
    """A stop signal has come while there was nothing to store."""


def main(options: argparse.Namespace) -> NoReturn:
    given = {"source": {"dsn": options.dsn}, "wal": {"slot": options.slot} if options.slot is not None else {}}
    job = convert_job(merged(values_of(options, given), {"source": {"type": "replication"}, "target": {"type": "tar"}}))
    if job.wal.slot is None:
        raise UsageError("a replication slot must hold the WAL until it is archived", "name one with --slot")
    UsageError.raise_for([*slot_problems(job.wal.slot), *unknown_codes(job.source.accept)])
    location = Location.parse(options.location)
    if location.is_stdio or not location.text:
        raise UsageError("WAL can be archived only into a place", "name the folder or prefix of the cluster's backups")
    service, code = ArchiveService(job, job.wal.slot, location.text), 0
    try:
        service.run()
    except _Stopped:
        pass
    except Exception as error:
        if isinstance(error, NoPasswordError) and may_ask_for_password(options):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            raise
        code = fail(as_expected(error, "service", lambda text: None), options)
    # An ordinary exit would wait for the threads that are sitting out a store's outage.
    os._exit(code)


class ArchiveService:
    def __init__(self, job: Job, slot: str, place: str) -> None:
        self._job = job
        self._slot = slot
        self._place = store_at(place, job)
        self._keyring = keyring_of(job, reads=False)
        self._endpoint = endpoint_of(job.source)
        self._method = archive_method(job.archive.compression)
        self._display = Display(verbose=False)
        self._stream: SegmentStream | None = None
        self._has_stored = False
        self._told: tuple[str, float] = ("", 0)

    def run(self) -> None:
        """Until something has been stored, only an error that may pass is retried: any other is a wrong setting."""
        outlet.connect(self._display.observe)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        pause_seconds = FIRST_PAUSE_SECONDS
        while True:
            since = time.monotonic()
            try:
                with Connection(self._endpoint, None) as connection:
                    self._follow(connection)
                return
            except (RunError, UsageError) as error:
                is_stopping = self._stream is not None and self._stream.is_stopping
                if is_stopping or not (self._has_stored or isinstance(error, TransientError) or _is_recycled(error)):
                    raise
                self._warn(error)
            finally:
                self._stream = None
            pause_seconds = FIRST_PAUSE_SECONDS if time.monotonic() - since > MAX_PAUSE_SECONDS else pause_seconds
            time.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, MAX_PAUSE_SECONDS)

    def _follow(self, connection: Connection) -> None:
        """Stream from one server, across its timelines. Return only when the service is to stop."""
        server = identify(connection)
        segment_bytes = parse_segment_size(connection.show("wal_segment_size"))
        archive = archive_to_write(
            self._place, server.system_id, self._keyring, self._job.source.accept, state_folder()
        )
        self._has_stored = self._has_stored or archive.is_known
        archive.keys_to_write()
        history = store_histories(connection, archive, self._method, server.timeline)
        refuse_primary_behind(connection, archive, server.timeline, segment_bytes)
        hold_slot(connection, self._slot)
        start = choose_start(connection, archive, history, server.lsn, segment_bytes)
        position: WalPoint | None = start.point
        self._stream = stream = SegmentStream(connection, self._slot, archive, self._job, segment_bytes)
        former = FormerPrimaries(connection, self._slot, server.system_id, lambda: stream.flushed)
        if not start.leaves_gap:
            former.start()
        try:
            while position:
                if position.timeline > server.timeline:
                    store_histories(connection, archive, self._method, position.timeline)
                where = f"{format_lsn(position.lsn)} on timeline {position.timeline}"
                self._display.say(f"notice: streaming into {archive.store.location}, from {where}")
                position = stream.follow(position, history)
        finally:
            self._has_stored = self._has_stored or stream.flushed_lsn > 0
            stream.close()
            former.close()
        self._display.say(f"stopped; the archive has the WAL up to {format_lsn(stream.flushed_lsn)}")

    def _on_signal(self, number: int, frame: object) -> None:
        if not self._stream:
            raise _Stopped
        self._stream.stop()

    def _warn(self, error: BbpipeError) -> None:
        message, told = self._told
        if error.message != message or time.monotonic() - told > REMINDER_SECONDS:
            self._told = error.message, time.monotonic()
            hint = "check max_slot_wal_keep_size on the server" if _is_recycled(error) else error.hint
            self._display.show_problem("warning", Problem(f"{error.message}; trying again", hint))


def _is_recycled(error: BbpipeError) -> bool:
    return isinstance(error, ServerError) and error.sqlstate == UNDEFINED_FILE
