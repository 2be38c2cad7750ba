"""Spares the supervisor the parts of psycopg that no stage uses.

Stages use only its wrapping of libpq. But to import that, Python first runs the package's `__init__`, which loads
cursors, type adapters, asyncio and package metadata. That takes a quarter of the time in which a run starts.
"""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, module_from_spec


def import_slim_psycopg() -> None:
    """Only for a process that is bbpipe's own, since it changes how these packages are imported."""
    defer_package("psycopg", tries_first="errors")
    defer_package("psycopg_binary")
    defer_package("asyncio", tries_first="exceptions")
    # psycopg's modules import each other in a circle, which must be entered here, as its `__init__` does. If there is
    # no libpq, the planner's own import reports that.
    with suppress(ImportError):
        import_module("psycopg.pq")


def defer_package(name: str, *, tries_first: str | None = None) -> None:
    """Let a package's modules be imported without running its `__init__`.

    That still runs once the package is asked for a name which is neither one of its modules, nor in the module
    `tries_first`. So the package loses nothing.
    """
    if name in sys.modules or not (spec := find_spec(name)) or not (loader := spec.loader):
        return
    package = sys.modules[name] = module_from_spec(spec)

    def look_up(attribute: str) -> object:
        if find_spec(f"{name}.{attribute}"):
            return import_module(f"{name}.{attribute}")
        if tries_first and hasattr(module := import_module(f"{name}.{tries_first}"), attribute):
            return getattr(module, attribute)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = look_up
