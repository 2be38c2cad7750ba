"""Python loads this into a bbpipe that `harness.tap` watches. Forked processes inherit it."""

import _pickle
import functools
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

PICKLE_FUNCTIONS = ("dump", "dumps", "load", "loads")
PICKLE_CLASSES = ("Pickler", "Unpickler")
# Some stages give up root, and could not open it later.
LOG_FD = os.open(os.environ["BBPIPE_TEST_TAP"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def record(kind: str, detail: str) -> None:
    """Writes at once, because a stage ends with `os._exit`."""
    title = Path("/proc/self/cmdline").read_text(errors="replace").replace("\0", " ").strip()
    os.write(LOG_FD, json.dumps([kind, title.removeprefix("bbpipe: "), detail]).encode() + b"\n")


def recorded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        record("pickle", name)
        return function(*args, **options)

    return call


def audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "pickle.find_class":
        record("pickle", f"find_class{args}")


def watch_pickle() -> None:
    """Python's audit event comes only for unpickling that names a class, so the entry points are wrapped too."""
    sys.addaudithook(audit)
    for module in (pickle, _pickle):
        names = vars(module)
        for name in PICKLE_FUNCTIONS:
            names[name] = recorded(names[name], name)
        for name in PICKLE_CLASSES:
            names[name] = type(name, (names[name],), {"__init__": recorded(names[name].__init__, name)})


def watch_sockets() -> None:
    """All of pyzmq's ways to send end in `Socket.send`."""
    import zmq

    original = zmq.Socket.send

    def send(socket: Any, data: Any, flags: int = 0, *args: Any, **options: Any) -> Any:
        is_address = socket.type == zmq.ROUTER and flags & zmq.SNDMORE and not vars(socket).get("is_addressed")
        vars(socket)["is_addressed"] = bool(flags & zmq.SNDMORE)
        if not is_address:
            record("frame", bytes(data).hex())
        return original(socket, data, flags, *args, **options)

    zmq.Socket.send = send  # type: ignore[assignment, method-assign]


# This comes first, so that whatever imports pickle later gets the wrappers.
watch_pickle()
watch_sockets()
