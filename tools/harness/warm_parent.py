"""Imports bbpipe once, and then forks a process for each command that `harness.warm` sends.

Its arguments are the descriptor of a socket, and the libraries to leave out, along with the modules that import them.
"""

import gc
import json
import os
import pkgutil
import socket
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import bbpipe


def import_all_but(libraries: list[str]) -> None:
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(libraries))
    for module in pkgutil.walk_packages(bbpipe.__path__, "bbpipe."):
        if not module.name.endswith(".__main__"):
            with suppress(ImportError):
                import_module(module.name)
    for library in libraries:
        del modules[library]


def serve(link: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Answers each request with a pid, and then with an exit code. It returns only in a child."""
    while True:
        request, streams, _, _ = socket.recv_fds(link, 1 << 20, 3)
        if not request:
            os._exit(0)
        if (pid := os.fork()) == 0:
            os.setsid()
            link.send(b"%d" % os.getpid())
            return json.loads(request), streams
        for stream in streams:
            os.close(stream)
        link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def main() -> None:
    import_all_but(sys.argv[2:])
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as link:
        request, streams = serve(link)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.update(request["variables"])
    sys.argv = request["command"]
    with open(sys.argv[0]) as script:
        code = compile(script.read(), sys.argv[0], "exec")
    exec(code, {"__name__": "__main__"})


if __name__ == "__main__":
    main()
