"""Runs a graph once: forks its stages, relays their facts, reports the first error, and cleans up after it."""

import errno
import gc
import os
import resource
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from typing import Protocol

import msgspec
import zmq

from bbpipe.pipeline.errors import EXIT_FAILED, LIMITS_HINT, BbpipeError, Problem, os_failure
from bbpipe.pipeline.memory import Semaphore
from bbpipe.pipeline.messages import (
    STOP_SIGNALS,
    Alone,
    Cancel,
    Committing,
    Dismiss,
    Facts,
    Failed,
    Failure,
    Hello,
    Leaving,
    Notice,
    Posted,
    Prepared,
    RunEnded,
    Signalled,
    Spoiled,
    Start,
    ToStage,
    ToSupervisor,
    crash_failure,
    handle_stop_signals,
    signal_failure,
    stopped_failure,
)
from bbpipe.pipeline.meters import RingSample, Sample
from bbpipe.pipeline.stage import Graph
from bbpipe.pipeline.worker import Worker

SAMPLE_SECONDS = 0.25
SPARE_FILES = 24
GATHER_SECONDS = 1.5
"""After one stage has failed to prepare, how long to wait for the errors of others, to report them together."""
GRACE_SECONDS = 2.0
"""How long a cancelled stage may take to stop before it is killed."""


class Listener(Protocol):
    """Receives the events of a run as they happen."""

    def fileno(self) -> int:
        """A descriptor that becomes readable when nobody is listening any more, which cancels the run."""

    def on_spawn(self, pids: dict[str, int]) -> None:
        """Called once the stages are forked. No stage starts its work until this returns."""

    def on_fact(self, posted: Posted, sample: Callable[[], Sample]) -> None: ...

    def on_sample(self, sample: Sample) -> None: ...

    def on_notice(self, notice: Notice) -> None: ...

    def on_failure(self, failure: Failure) -> None:
        """Called at most once, before the clean-up."""


class Outcome(msgspec.Struct, frozen=True):
    failure: Failure | None
    sample: Sample
    cpu_seconds: dict[str, float]
    queued_seconds: dict[str, float]


class Supervisor:
    """Runs one graph, in a process of its own.

    That process must have the stop signals blocked, and must start no thread before `Listener.on_spawn`, since the
    stages are forked from it.
    """

    def __init__(self, graph: Graph, listener: Listener, *, dry_run: bool, patience_seconds: float) -> None:
        """The run fails if a stage stays stopped, as by SIGSTOP, for over `patience_seconds`. 0 means no limit."""
        self._patience_seconds = patience_seconds
        self._graph = graph
        self._listener = listener
        self._dry_run = dry_run
        self._workers: dict[str, Worker] = {}
        self._bell = Semaphore(0)
        self._facts = Facts()
        self._broadcasts: list[bytes] = []
        self._said: set[Notice] = set()
        self._failure: Failure | None = None
        self._spoiled: Failure | None = None
        self._may_commit = True
        self._started = self._cancelled = False
        self._deadline = float("inf")
        self._connected: set[bytes] = set()

    def run(self) -> Outcome:
        self._directory = tempfile.mkdtemp(prefix="bbpipe-")
        try:
            self._spawn()
            self._supervise()
        except (OSError, zmq.ZMQError) as error:
            self._abort(Failure(EXIT_FAILED, [Problem(f"cannot run the stages: {error.strerror}", LIMITS_HINT)]))
        finally:
            shutil.rmtree(self._directory, ignore_errors=True)
            for worker in self._alive():
                worker.kill()
                worker.reap()
        if self._failure:
            self._undo(RunEnded(self._failure.exit_code, keeps_files=False))
        elif self._spoiled:
            self._listener.on_failure(self._spoiled)
            if not self._may_commit:
                self._undo(RunEnded(self._spoiled.exit_code, keeps_files=True))
        cpu_seconds = {name: worker.cpu_seconds for name, worker in self._workers.items()}
        queued_seconds = {name: worker.queued_seconds for name, worker in self._workers.items()}
        return Outcome(self._failure or self._spoiled, self.sample(), cpu_seconds, queued_seconds)

    def sample(self) -> Sample:
        meters = {name: worker.meter for name, worker in self._workers.items()}
        return Sample(
            clock_seconds=time.monotonic(),
            source_bytes=sum(meter.source_bytes for meter in meters.values()),
            payload_bytes=sum(meter.payload_bytes for meter in meters.values()),
            stages=[meter.sample(name) for name, meter in meters.items()],
            rings=[RingSample(ring.name, ring.fill) for ring in self._graph.rings],
        )

    def _spawn(self) -> None:
        # ZeroMQ aborts the process when it runs out of descriptors.
        needed_files = len(os.listdir("/proc/self/fd")) + SPARE_FILES + 3 * len(self._graph.stages)
        if needed_files > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise OSError(errno.EMFILE, f"they need a limit of at least {needed_files} open files")
        # Going through a descriptor keeps the address within a socket's 107 bytes, whatever TMPDIR is.
        path = f"/proc/self/fd/{os.open(self._directory, os.O_PATH)}/control"
        # ZeroMQ can start only after the forks. Until then the stages' connections wait in this socket's backlog.
        listening_fd = _listen_at(path, 2 * len(self._graph.stages))
        address, private_fds = f"ipc://{path}", [self._listener.fileno(), listening_fd]
        # Without the freeze, each stage's garbage collector would touch, and so copy, every page of the shared heap.
        gc.freeze()
        gc.enable()
        for stage in self._graph.stages:
            cpus = self._graph.cpus.get(stage.name)
            self._workers[stage.name] = Worker(stage, address, self._bell, cpus, private_fds)
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.hwm = 0
        self._socket.linger = 0
        self._socket.setsockopt(zmq.USE_FD, listening_fd)
        self._socket.bind(address)
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup)
        handle_stop_signals(lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._listener.on_spawn({name: worker.pid for name, worker in self._workers.items()})

    def _supervise(self) -> None:
        decoder: msgspec.msgpack.Decoder[ToSupervisor] = msgspec.msgpack.Decoder(ToSupervisor)
        poller = zmq.Poller()
        lifelines = [worker.lifeline for worker in self._workers.values()]
        for source in (self._socket, self._signals, self._listener.fileno(), *lifelines):
            poller.register(source, zmq.POLLIN)
        next_sample = time.monotonic()
        while self._alive():
            ready = dict(poller.poll(max(1, int(1000 * (next_sample - time.monotonic())))))
            if self._signals in ready:
                self._interrupt(os.read(self._signals, 1)[0])
            if self._listener.fileno() in ready:
                poller.unregister(self._listener.fileno())
                self._interrupt(signal.SIGHUP)
            if self._socket in ready:
                identity, body = self._socket.recv_multipart()
                self._note_connection(identity)
                self._handle(self._workers[identity.decode().removeprefix(">")], decoder.decode(body))
            for worker in self._alive():
                if worker.lifeline in ready:
                    poller.unregister(worker.lifeline)
                    self._bury(worker)
            if time.monotonic() >= next_sample:
                next_sample = time.monotonic() + SAMPLE_SECONDS
                self._listener.on_sample(self.sample())
                self._look_for_stopped()
            self._advance()

    def _look_for_stopped(self) -> None:
        """Fail the run if a stage has been stopped for too long.

        The time is counted in samples rather than by the clock, which leaves out any time for which the whole run was
        suspended.
        """
        for worker in self._alive():
            worker.watch(SAMPLE_SECONDS)
            if 0 < self._patience_seconds < worker.stopped_seconds:
                self._abort(stopped_failure(f"{worker.stage.name} stage", self._patience_seconds))

    def _note_connection(self, identity: bytes) -> None:
        if identity not in self._connected:
            self._connected.add(identity)
            # The control socket's directory is not needed once both sockets of every stage have connected. Removing
            # it this early means that not even SIGKILL leaves it behind.
            if len(self._connected) == 2 * len(self._workers):
                shutil.rmtree(self._directory, ignore_errors=True)

    def _handle(self, worker: Worker, message: ToSupervisor) -> None:
        match message:
            case Hello():
                worker.greeted = True
                for body in self._broadcasts:
                    self._send(worker, body)
                if worker.left:
                    self._dismiss(worker)
            case Prepared():
                worker.prepared = True
            case Posted():
                self._post(message)
            case Notice():
                self._tell(message)
            case Spoiled(failure, may_commit):
                self._may_commit &= may_commit
                self._spoiled = self._spoiled.joined(failure) if self._spoiled else failure
            case Failed(failure) if self._started:
                self._abort(failure)
            case Failed(failure) if not self._cancelled:
                self._failure = self._failure.joined(failure) if self._failure else failure
                self._deadline = min(self._deadline, time.monotonic() + GATHER_SECONDS)
            case Leaving():
                worker.left = True
                self._dismiss(worker)

    def _advance(self) -> None:
        """Take the next step of the run, if its time has come."""
        working = [worker for worker in self._workers.values() if not worker.left]
        overdue = time.monotonic() > self._deadline
        if self._cancelled:
            if overdue:
                for worker in self._alive():
                    worker.kill()
        elif self._started:
            if len(working) == 1 and not self._facts.latest(Alone):
                self._post(Posted.of(Alone(spoiled=not self._may_commit)))
        elif overdue or all(worker.prepared for worker in working):
            if self._failure or self._dry_run:
                self._cancel()
            else:
                self._started = True
                self._broadcast(Start())

    def _bury(self, worker: Worker) -> None:
        """Reap a stage's process, and fail the run if it ended without sending `Leaving`."""
        worker.reap()
        assert worker.status is not None
        if not worker.left:
            self._abort(crash_failure(f"{worker.stage.name} stage", worker.status))

    def _interrupt(self, number: int) -> None:
        if not self._facts.latest(Committing):
            self._abort(signal_failure(number))
        self._post(Posted.of(Signalled()))

    def _abort(self, failure: Failure) -> None:
        finished = self._started and all(worker.left for worker in self._workers.values())
        if not self._cancelled and not finished:
            self._failure = self._failure or failure
            self._cancel()

    def _cancel(self) -> None:
        self._cancelled = True
        self._deadline = time.monotonic() + GRACE_SECONDS
        self._broadcast(Cancel())
        if self._failure:
            self._listener.on_failure(self._failure)

    def _undo(self, ended: RunEnded) -> None:
        self._facts.add(Posted.of(ended))
        for undo in self._graph.undo_steps:
            try:
                undo(self._facts, self._tell)
            except (BbpipeError, OSError) as error:
                cause = os_failure("remove", error.filename or "a file", error) if isinstance(error, OSError) else error
                self._tell(Notice("warning", f"the clean-up is incomplete: {cause.message}", cause.hint))

    def _post(self, posted: Posted) -> None:
        recipient = self._workers.get(posted.recipient)
        if recipient and recipient.greeted:
            self._send(recipient, msgspec.msgpack.encode(posted))
            return
        self._facts.add(posted)
        self._broadcast(posted)
        self._listener.on_fact(posted, self.sample)

    def _tell(self, notice: Notice) -> None:
        if notice not in self._said:
            self._listener.on_notice(notice)
        if notice.level in ("notice", "warning"):
            self._said.add(notice)

    def _broadcast(self, message: ToStage) -> None:
        """Send a message to every stage. It is also saved for the stages whose `Hello` has not arrived yet."""
        body = msgspec.msgpack.encode(message)
        if not all(worker.greeted for worker in self._workers.values()):
            self._broadcasts.append(body)
        for worker in self._alive():
            self._send(worker, body)

    def _dismiss(self, worker: Worker) -> None:
        self._send(worker, msgspec.msgpack.encode(Dismiss()))

    def _send(self, worker: Worker, body: bytes) -> None:
        if worker.greeted:
            self._socket.send_multipart([worker.stage.name.encode(), body])

    def _alive(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.status is None]


def _listen_at(path: str, backlog: int) -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listening:
        listening.bind(path)
        listening.listen(backlog)
        return listening.detach()
