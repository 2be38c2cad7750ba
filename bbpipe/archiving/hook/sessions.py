"""Answers calls, and keeps what they have begun for as long as the same server may call again."""

import argparse
import os
import sys
import threading
import time
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from bbpipe.archiving.hook.arguments import EXIT_ABSENT, EXIT_STOP_RECOVERY, Answered, make_parser
from bbpipe.archiving.hook.call import Call
from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.archiving.hook.fetch import Fetcher
from bbpipe.archiving.hook.push import Pusher, system_id_in
from bbpipe.archiving.hook.standby import Standby, UnservedError, code_of
from bbpipe.config import S3, Azure, Job
from bbpipe.operations.settings import store_settings_of
from bbpipe.pipeline.errors import BbpipeError, UsageError, as_expected
from bbpipe.plan.intake import archive_to_write
from bbpipe.plan.keys import forget_keyrings, keyring_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.findings import unknown_codes
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.names import WAL_FILE
from bbpipe.repository.wal.pg_wal import written_segments

IDLE_SECONDS, ARCHIVER_IDLE_SECONDS = 30, 600
"""How long a session waits for the next call. That of a running server's archiver holds no files, and waits longer."""
MAX_SESSIONS = 4
STANDBY_PATIENCE_SECONDS, LAST_PATIENCE_SECONDS = 3, 0.3
"""A standby does not stream while it waits for the store. A promotion asks several times, and waits only once."""

Settings = TypeVar("Settings", S3, Azure)


@dataclass
class _Session:
    handler: Pusher | Fetcher
    directory: CallersDirectory
    postmaster: bytes | None
    used: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)
    has_failed: bool = False
    is_outdated: bool = False
    """Whether it was begun in an environment that no longer holds."""
    call_count: int = 0

    @property
    def is_spent(self) -> bool:
        is_archiver = self.postmaster and isinstance(self.handler, Pusher)
        is_idle = time.monotonic() - self.used > (ARCHIVER_IDLE_SECONDS if is_archiver else IDLE_SECONDS)
        return self.has_failed or is_idle or self.directory.is_gone or self.directory.postmaster() != self.postmaster


class Sessions:
    """A session serves one action, place, set of settings, data directory and postmaster."""

    def __init__(self) -> None:
        self._parser = make_parser()
        self._sessions: dict[tuple[object, ...], _Session] = {}
        self._standbys: dict[CallersDirectory, Standby] = {}
        """Each outlasts its sessions, and keeps the worker for as long as its server is a standby."""
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._sessions or self._standbys)

    def close_spent(self) -> None:
        with self._lock:
            for key, session in list(self._sessions.items()):
                if not session.lock.locked() and session.is_spent:
                    self._sessions.pop(key).handler.close()
            for directory, standby in list(self._standbys.items()):
                if standby.is_spent:
                    self._standbys.pop(directory).close()

    def outdate(self) -> None:
        """Let no present session serve another call."""
        with self._lock:
            for session in self._sessions.values():
                session.is_outdated = True

    def answer(self, call: Call, working_directory: str, arguments: list[str]) -> int:
        """Carry out a call, and return its exit code."""
        directory, is_strict = CallersDirectory(working_directory), "--strict" in arguments
        name, folder, accepted, standby = "", working_directory, [], None
        try:
            options = self._parser.parse_args(arguments)
            _make_absolute(options, working_directory)
            directory = CallersDirectory.around(options.path, working_directory)
            if options.action == "fetch" and directory.is_standby:
                name, folder, standby = options.name, os.path.dirname(options.path), self._standby(directory)
            job = _with_absolute_paths(store_settings_of(options), working_directory)
            is_strict = is_strict or job.archive.strict
            UsageError.raise_for(list(unknown_codes(options.accept or [])))
            if options.action == "fetch":
                accepted = [code.strip().lower() for code in options.accept or []]
            if standby and not is_strict:
                job = _with_patience(job, LAST_PATIENCE_SECONDS if standby.has_waited else STANDBY_PATIENCE_SECONDS)
            return self._carry_out(call, options, job, directory, standby)
        except Answered as answer:
            call.print(str(answer))
            return 0
        except Exception as cause:
            error = as_expected(cause, "worker", lambda text: None)
        for problem in error.problems:
            call.say("error", problem.message, problem.hint)
        if arguments[:1] == ["push"]:
            return error.exit_code
        if code_of(error) in accepted:
            return EXIT_ABSENT
        if standby and not is_strict:
            return _after_trouble(standby, error, name, folder, call)
        if isinstance(error, UnservedError):
            call.say("hint", f"to end the recovery here all the same, add --accept {error.code} to restore_command")
        return EXIT_ABSENT if directory.is_standby and not is_strict else EXIT_STOP_RECOVERY

    def _standby(self, directory: CallersDirectory) -> Standby:
        postmaster = directory.postmaster()
        with self._lock:
            if directory in self._standbys and self._standbys[directory].postmaster != postmaster:
                self._standbys.pop(directory).close()
            if directory not in self._standbys:
                self._standbys[directory] = Standby(directory, postmaster)
            return self._standbys[directory]

    def _carry_out(
        self, call: Call, options: argparse.Namespace, job: Job, directory: CallersDirectory, standby: Standby | None
    ) -> int:
        name = options.name if options.action == "fetch" else os.path.basename(options.path)
        is_folder = options.action == "push" and os.path.isdir(options.path)
        if not (WAL_FILE.fullmatch(name) or (is_folder and written_segments(options.path))):
            usage = "fetch PLACE %f %p" if options.action == "fetch" else "push PLACE %p"
            raise UsageError(f'"{name[:80]}" is not the name of a WAL file', f"write it as bbpipe-wal {usage}")
        if standby:
            standby.note_asked(name)
        session = self._session(options, job, directory)
        with session.lock:
            try:
                if isinstance(session.handler, Pusher):
                    session.handler.push(options.path)
                    return 0
                is_served = session.handler.fetch(name, options.path, call, standby)
                if standby and is_served:
                    standby.note_served(name)
                return 0 if is_served else EXIT_ABSENT
            except BaseException:
                # The next call starts afresh, and so sees new keys.
                session.has_failed = True
                raise
            finally:
                session.used = time.monotonic()

    def _session(self, options: argparse.Namespace, job: Job, directory: CallersDirectory) -> _Session:
        system_id = directory.system_id() or (system_id_in(options.path) if options.action == "push" else None)
        system_id = system_id or _only_cluster(options.place, job)
        postmaster = directory.postmaster()
        key = (options.action, options.place, msgspec.json.encode(job), directory.path, system_id, postmaster)
        with self._lock:
            session = self._sessions.get(key)
            if not session or session.has_failed or session.is_outdated:
                replaced = self._make_room_for(key)
                session = _Session(_new_handler(options, job, directory, system_id), directory, postmaster)
                self._sessions[key] = session
                # Where each call brings other keys or settings, all that is done ahead would be thrown away.
                session.handler.works_ahead = not any(each.call_count == 1 and not each.has_failed for each in replaced)
            else:
                session.handler.works_ahead = True
            session.call_count += 1
            session.used = time.monotonic()
            return session

    def _make_room_for(self, key: tuple[object, ...]) -> list[_Session]:
        """Close the session of the same action and place and, if there are too many, that action's least used."""
        keys = sorted((each for each in self._sessions if each[0] == key[0]), key=lambda k: self._sessions[k].used)
        keys = [each for each in keys if each[1] == key[1]] or keys[: -MAX_SESSIONS + 1]
        closed = [self._sessions.pop(each) for each in keys]
        for session in closed:
            session.handler.close()
        return closed


def _after_trouble(standby: Standby, error: BbpipeError, name: str, folder: str, call: Call) -> int:
    """A standby goes on after trouble, and asks again. Only a promotion that may drop WAL is stopped."""
    may_drop_wal = standby.may_drop_wal(error, name, folder)
    if not standby.is_promoting:
        return EXIT_ABSENT
    if not may_drop_wal:
        standby.has_waited = True
        call.say("notice", "the promotion goes on with the WAL that this standby has, without the archive")
        return EXIT_ABSENT
    call.say(
        "error",
        "the promotion is stopped, since it would leave out what else the archive has",
        f"mend that, or give that WAL up by adding --accept {code_of(error)} to restore_command; "
        "then start the server, and promote it again",
    )
    return EXIT_STOP_RECOVERY


def _forget_clients() -> None:
    """Have the stores' keys read again. A store's module is imported only if the store is in use."""
    for module_name, factory in (("s3_service", "service_for"), ("azure_service", "azure_service_for")):
        if module := sys.modules.get(f"bbpipe.repository.stores.{module_name}"):
            getattr(module, factory).cache_clear()


def _new_handler(
    options: argparse.Namespace, job: Job, directory: CallersDirectory, system_id: int
) -> Pusher | Fetcher:
    _forget_clients()
    place = store_at(options.place, job)
    if options.action == "push":
        keyring = keyring_of(job, reads=False)
        archive = archive_to_write(place, system_id, keyring, job.source.accept, _status_folder(options.path))
        archive.prepare()
        return Pusher(archive, job, directory)
    # After a failure, the right identity may have been put into the same file.
    forget_keyrings()
    return Fetcher(WalArchive(place, system_id, keyring_of(job, reads=True)), job, directory)


def _status_folder(path: str) -> str | None:
    """The server's archive_status, if it is a file of a pg_wal that is pushed. No backup takes that folder's files."""
    folder = os.path.join(path if os.path.isdir(path) else os.path.dirname(path), "archive_status")
    return folder if os.path.isdir(folder) else None


def _make_absolute(options: argparse.Namespace, working_directory: str) -> None:
    """The worker's own directory is not the caller's."""
    if not options.place or Location(options.place).is_stdio:
        raise UsageError("the place is missing", "name the folder or prefix that holds the cluster's backups")
    place = absolute_location(options.place)
    if Location(place).is_local:
        place = absolute_location(os.path.join(working_directory, os.path.expanduser(options.place)))
    options.place = place
    options.path = os.path.normpath(os.path.join(working_directory, options.path))
    options.config = options.config and os.path.join(working_directory, options.config)


def _with_absolute_paths(job: Job, working_directory: str) -> Job:
    def absolute(path: str) -> str:
        return os.path.join(working_directory, os.path.expanduser(path))

    s3, azure = job.s3, job.azure
    return replace(
        job,
        encryption=replace(job.encryption, identity=list(map(absolute, job.encryption.identity))),
        s3=replace(s3, ca_file=s3.ca_file and absolute(s3.ca_file)),
        azure=replace(
            azure,
            ca_file=azure.ca_file and absolute(azure.ca_file),
            sas_file=azure.sas_file and absolute(azure.sas_file),
        ),
    )


def _with_patience(job: Job, seconds: float) -> Job:
    def hurried(section: Settings) -> Settings:
        retry_seconds, timeout_seconds = min(section.retry_seconds, seconds), min(section.timeout_seconds, seconds)
        return replace(section, retry_seconds=retry_seconds, timeout_seconds=timeout_seconds)

    return replace(job, s3=hurried(job.s3), azure=hurried(job.azure))


def _only_cluster(place: str, job: Job) -> int:
    """Outside a data directory, as when run by hand, only the place can say which cluster is meant."""
    archives = WalArchive.all_in(store_at(place, job))
    if len(archives) != 1:
        raise UsageError(
            f"{place} holds the WAL of {len(archives)} clusters, and no global/pg_control here says which is meant",
            "check the place, and run this in the cluster's data directory",
        )
    return archives[0].system_id
