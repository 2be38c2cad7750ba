"""Checks that the weekly drill can start: that its user gets a sandbox, and can read an identity if it needs one."""

import os
import pwd
import subprocess
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from bbpipe.commands.doctor.observation import Observation
from bbpipe.commands.doctor.unit import find_timed_service
from bbpipe.config import Encryption
from bbpipe.contracts.directives import Owner
from bbpipe.operations.drill.sandbox import Sandbox, as_owner
from bbpipe.operations.drill.scratch import server_owner
from bbpipe.pipeline.errors import BbpipeError, Problem
from bbpipe.plan.targets.owner import named_owner

CHECK, UNIT = "drill", "bbpipe-drill"
_IDENTITY_FIX = f"run the drill on a host that holds the identity, and give it --identity: systemctl edit --full {UNIT}"


def check_drill(keys: Encryption, *, is_wanted: bool) -> Iterator[Observation]:
    """`keys` are those in the job's file. Without an enabled timer, the check is made only if it `is_wanted`."""
    service = find_timed_service(UNIT)
    is_enabled = bool(service and service.is_enabled)
    if not (is_enabled or is_wanted):
        return
    status: Literal["problem", "warning"] = "problem" if is_enabled else "warning"
    try:
        user = named_owner(service.user) if service else Owner(os.geteuid(), os.getegid())
    except BbpipeError:
        assert service
        fix = f"set User= to the server's account: systemctl edit {UNIT}"
        yield Observation(CHECK, status, f"{UNIT}.service runs as {service.user}, whom this host does not know", fix)
        return
    if os.geteuid() not in (0, user.uid):
        yield Observation(CHECK, "warning", f"not tried: it runs as {_name_of(user)}", "run this as root")
        return
    identities = _identities_in(service.arguments if service else []) or keys.identity
    problems = [*_sandbox_problems(user), *(_identity_problems(user, identities) if keys.recipients else [])]
    for problem in problems:
        yield Observation(CHECK, status, f"it cannot start as {_name_of(user)}: {problem.message}", problem.hint)
    if not problems:
        also = ", and can read an identity" if keys.recipients else ""
        yield Observation(CHECK, "ok", f"{_name_of(user)} gets a sandbox{also}")


def _sandbox_problems(user: Owner) -> Iterator[Problem]:
    try:
        Sandbox.require_support(user if user.uid else server_owner("/", None), is_started_by_root=not user.uid)
    except BbpipeError as error:
        yield from error.problems


def _identity_problems(user: Owner, paths: list[str]) -> Iterator[Problem]:
    if not paths:
        yield Problem("the job's backups are encrypted, and the drill is given no identity", _IDENTITY_FIX)
    for path in paths:
        if subprocess.call([*as_owner(user, has_groups=True), "test", "-r", os.path.expanduser(path)]):
            yield Problem(f"the identity file {path} cannot be read", f"let that user read it, or {_IDENTITY_FIX}")


def _identities_in(arguments: list[str]) -> list[str]:
    words = [word for argument in arguments for word in argument.split("=")]
    return [path for option, path in pairwise(words) if option in ("--identity", "encryption.identity")]


def _name_of(user: Owner) -> str:
    try:
        return pwd.getpwuid(user.uid).pw_name
    except KeyError:
        return f"user {user.uid}"
