"""The stage that writes an archive to stdout."""

import fcntl
import os
import select
import stat
import time
from contextlib import suppress
from dataclasses import dataclass

from bbpipe.contracts.directives import Extent, decode_directives
from bbpipe.contracts.facts import Synced
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import RunError, UsageError, os_failure
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.stage import Stage

STDOUT = 1
PIPE_BYTES = 1 << 20


@dataclass(kw_only=True)
class Output(Stage):
    ring: Ring
    syncs: bool
    role: Role = Role.OUTPUT

    def prepare(self, context: Context) -> None:
        if os.isatty(STDOUT):
            raise UsageError("stdout is a terminal, and an archive is not text", "redirect it to a file or a pipe")
        with suppress(OSError):
            fcntl.fcntl(STDOUT, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    def run(self, context: Context) -> None:
        try:
            for slot in Inbox([self.ring], context).slots():
                for directive in decode_directives(slot.directives):
                    if isinstance(directive, Extent):
                        with context.timed(context.blocked):
                            _write_all(slot.area[directive.start : directive.start + directive.length], context)
                        context.meter.add_bytes(directive.length)
            if self.syncs and stat.S_ISREG(os.fstat(STDOUT).st_mode):
                since = time.monotonic()
                os.fsync(STDOUT)
                context.post(Synced(time.monotonic() - since))
        except BrokenPipeError:
            raise RunError("stdout was closed before the archive's end", "check the program that reads it") from None
        except OSError as error:
            raise os_failure("write to", "stdout", error) from None


def _write_all(view: memoryview, context: Context) -> None:
    while view:
        context.check()
        if select.select([], [STDOUT], [], TICK_SECONDS)[1]:
            with suppress(BlockingIOError):
                view = view[os.write(STDOUT, view) :]
