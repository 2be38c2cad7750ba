"""Decides which CPUs each stage may run on."""

from collections.abc import Mapping

from bbpipe.contracts.roles import Role
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.limits import Limits, current_cpu, find_limits, format_cpu_list, parse_cpu_list

MANY_CORES = 6
"""Stages are pinned automatically only with at least this many cores. With fewer, the scheduler does better alone."""


def place(roles: Mapping[str, str], pins: Mapping[str, str]) -> dict[str, frozenset[int]]:
    """Return the CPUs of each stage that is to be pinned. `roles` maps stage names to roles, and `pins` is io.cpus."""
    return choose_cpus(roles, pins, find_limits(), current_cpu())


def choose_cpus(
    roles: Mapping[str, str], pins: Mapping[str, str], limits: Limits, home_cpu: int
) -> dict[str, frozenset[int]]:
    """Apply the user's pins. With many cores, also give the receive stage a core, and keep the writers off it."""
    known = dict.fromkeys([*roles.values(), *roles])
    for name in pins:
        if name not in known:
            raise UsageError(f"io.cpus names {name!r}, which is no stage of this job", f"use {', '.join(known)}")
    sets = {name: _read_pin(name, text, limits) for name, text in pins.items()}
    placed = {name: cpus for name, role in roles.items() if (cpus := sets.get(name) or sets.get(role))}
    writers = [name for name, role in roles.items() if role == Role.WRITE and name not in placed]
    if Role.RECEIVE not in roles or not writers or min(len(limits.cores), limits.usable_cpus) < MANY_CORES:
        return placed

    if Role.RECEIVE not in placed:
        taken = frozenset[int]().union(*placed.values())
        free = [core for core in limits.cores if not core & taken]
        if not free:
            return placed
        # Prefer the core that this process is running on, which the scheduler has just found idle. If the choice were
        # fixed, two jobs on one host would both take the same core.
        placed[Role.RECEIVE] = next((core for core in free if home_cpu in core), free[-1])
    if others := frozenset(c for core in limits.cores if not core & placed[Role.RECEIVE] for c in core):
        placed |= dict.fromkeys(writers, others)
    return placed


def _read_pin(name: str, text: str, limits: Limits) -> frozenset[int]:
    allowed = f"this process may run on {format_cpu_list(limits.cpus)}"
    try:
        cpus = parse_cpu_list(text)
    except ValueError:
        cpus = frozenset()
    if not cpus:
        raise UsageError(f"io.cpus.{name} is {text!r}, not a list of CPUs", f'write it as "0-3,8"; {allowed}')
    if missing := cpus - limits.cpus:
        raise UsageError(f"io.cpus.{name} names CPU {format_cpu_list(missing)}, which is not available", allowed)
    return cpus
