"""A stage's view of its run: facts, notices, cancellation and counters. Any thread of the stage may use it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

import msgspec
import zmq

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import BbpipeError, Cancelled, as_expected
from bbpipe.pipeline.memory import Semaphore
from bbpipe.pipeline.messages import (
    Alone,
    AnyFact,
    Cancel,
    Committing,
    Dismiss,
    Fact,
    Facts,
    Failed,
    Failure,
    Hello,
    Leaving,
    Notice,
    Posted,
    Prepared,
    Spoiled,
    Start,
    ToStage,
    ToSupervisor,
)
from bbpipe.pipeline.meters import Meter

if TYPE_CHECKING:
    from concurrent.futures import Future

Result = TypeVar("Result")

TICK_SECONDS = 0.1
"""The longest that any wait may last without calling `Context.check`."""

_DECODER: msgspec.msgpack.Decoder[ToStage] = msgspec.msgpack.Decoder(ToStage)


class Context:
    def __init__(self, name: str, address: str, meter: Meter, bell: Semaphore) -> None:
        self.name = name
        self.meter = meter
        self.bell = bell
        """Any stage may release this to wake the stage that commits, which cannot wait on all its rings at once."""
        self.spoiled = False
        """Whether this stage has forbidden the commit, by `spoil`."""
        self.cleanup = ExitStack()
        """Callbacks that run in the stage's process when its work ends in any way, unless the process is killed.

        Any error has been reported by then. The callbacks must be quick, and must not wait on this context.
        """
        self._facts = Facts()
        self._alarms: dict[str, int] = {}
        self._cancelled = self._started = self._dismissed = False
        self._changed = threading.Condition()
        self._metered_thread = threading.get_ident()
        # A ZeroMQ socket is for one thread at a time, so the listening thread gets its own.
        sockets = zmq.Context()
        self._sender = _connect(sockets, address, b">" + name.encode())
        self._sending = threading.Lock()
        listener = _connect(sockets, address, name.encode())
        threading.Thread(target=self._listen, args=[listener], name="control", daemon=True).start()
        outlet.connect(self._send)

    def check(self) -> None:
        """Raise `Cancelled` if the run is ending."""
        if self._cancelled:
            raise Cancelled

    def starved(self, seconds: float) -> None:
        """Account for a wait for input, and check for cancellation. Only the main thread's waits count."""
        if threading.get_ident() == self._metered_thread:
            self.meter.add_starved(seconds)
        self.check()

    def blocked(self, seconds: float) -> None:
        """Account for a wait for output, and check for cancellation. Only the main thread's waits count."""
        if threading.get_ident() == self._metered_thread:
            self.meter.add_blocked(seconds)
        self.check()

    @contextmanager
    def timed(self, account: Callable[[float], None]) -> Iterator[None]:
        """Time the `with` block, and pass the seconds to `account`, which is `starved` or `blocked`."""
        since = time.monotonic()
        yield
        account(time.monotonic() - since)

    def post(self, fact: Fact) -> None:
        """Send a fact to its recipient, or else to every stage, including this one."""
        self._send(Posted.of(fact))

    def latest(self, kind: type[AnyFact], key: str | None = None) -> AnyFact | None:
        return self._facts.latest(kind, key)

    def all(self, kind: type[AnyFact]) -> list[AnyFact]:
        return self._facts.all(kind)

    def wait(self, kind: type[AnyFact]) -> AnyFact:
        """The latest fact of that type, once there is one."""
        self.wait_until(lambda: self.latest(kind) is not None)
        fact = self.latest(kind)
        assert fact is not None
        return fact

    def alarm_for(self, kind: type[Fact]) -> int:
        """A descriptor that is readable once there is a fact of that type, for a thread that also waits on a socket."""
        with self._changed:
            if kind.__name__ not in self._alarms:
                self._alarms[kind.__name__] = os.eventfd(0 if self.latest(kind) is None else 1)
            return self._alarms[kind.__name__]

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds. It is tested again on each control message, on `wake`, and at every tick."""
        with self._changed:
            while not condition():
                self.check()
                since = time.monotonic()
                self._changed.wait(TICK_SECONDS)
                self.starved(time.monotonic() - since)

    def result_of(self, future: "Future[Result]") -> Result:
        """Wait for work in a pool of threads, or raise `Cancelled` if the run ends first."""
        future.add_done_callback(lambda _: self.wake())
        with self._changed:
            while not future.done():
                self.check()
                self._changed.wait(TICK_SECONDS)
        return future.result()

    def wake(self) -> None:
        """Make the threads in `wait_until` and `result_of` test their conditions again."""
        with self._changed:
            self._changed.notify_all()

    def may_commit(self) -> bool:
        """Wait until every other stage has done its work, and return whether the target may be committed.

        The answer is False if the run was spoiled. Once it is True, a stop signal does not cancel the run. Only one
        stage of a run may call this.
        """
        if self.wait(Alone).spoiled:
            return False
        # The supervisor sends its messages in order. So if it cancelled the run before it saw this fact, the
        # cancellation arrives before the fact comes back, and `check` raises.
        self.post(Committing())
        self.wait(Committing)
        self.check()
        return True

    def debug(self, text: str) -> None:
        self._send(Notice("debug", text))

    def notice(self, text: str) -> None:
        """Show the user a notice. It is shown once, however many stages send the same text."""
        self._send(Notice("notice", text))

    def warn(self, text: str, hint: str | None = None) -> None:
        self._send(Notice("warning", text, hint))

    def server_notice(self, severity: str, text: str) -> None:
        self._send(Notice("server", f"{severity}:  {text}"))

    def spoil(self, error: BbpipeError, *, may_commit: bool = False) -> None:
        """Fail the run without stopping it.

        The target still gets all the data, and is kept. It stays unfinished unless `may_commit` is set.
        """
        self.spoiled |= not may_commit
        self._send(Spoiled(Failure.of(error), may_commit))

    def spawn(self, work: Callable[[], None], name: str) -> Callable[[], None]:
        """Run `work` in a thread whose failure fails the run. Return a function that waits for the thread to end."""
        thread = threading.Thread(target=self.guard, args=[work], name=name, daemon=True)
        thread.start()

        def join() -> None:
            while thread.is_alive():
                since = time.monotonic()
                thread.join(TICK_SECONDS)
                self.starved(time.monotonic() - since)
            self.check()

        return join

    def guard(self, work: Callable[[], None]) -> None:
        """Run `work`, and report whatever goes wrong in it."""
        try:
            work()
        except Cancelled:
            pass
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        """Report an error now, ahead of any slow clean-up, and cancel this stage."""
        self._send(Failed(Failure.of(as_expected(error, f"{self.name} stage", self.debug))))
        self._cancelled = True

    def await_start(self) -> None:
        """Tell the supervisor that this stage is prepared, and wait until it starts the run."""
        self._send(Prepared())
        self.wait_until(lambda: self._started)
        self.meter.start()

    def leave(self) -> None:
        """Tell the supervisor that this stage has ended, and wait until it has received all that the stage sent."""
        self.meter.stop()
        self._send(Leaving())
        with self._changed:
            self._changed.wait_for(lambda: self._dismissed)

    def _send(self, message: ToSupervisor) -> None:
        with self._sending:
            self._sender.send(msgspec.msgpack.encode(message))

    def _listen(self, socket: "zmq.Socket[bytes]") -> None:
        socket.send(msgspec.msgpack.encode(Hello()))
        while True:
            message = _DECODER.decode(socket.recv())
            with self._changed:
                match message:
                    case Posted():
                        self._facts.add(message)
                        if message.kind in self._alarms:
                            os.eventfd_write(self._alarms[message.kind], 1)
                    case Start():
                        self._started = True
                    case Cancel():
                        self._cancelled = True
                    case Dismiss():
                        self._dismissed = True
                self._changed.notify_all()


def _connect(sockets: "zmq.Context[zmq.Socket[bytes]]", address: str, identity: bytes) -> "zmq.Socket[bytes]":
    socket = sockets.socket(zmq.DEALER)
    socket.identity = identity
    socket.hwm = 0
    socket.connect(address)
    return socket
