"""Gives the worker the environment of each call, and tells whether a session may outlast the change."""

import os
import re
import resource

from bbpipe.archiving.hook.call import Request
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.location import Location

_READ_BY_CLIENTS = re.compile(
    rb"(AWS|AZURE|BOTO|IDENTITY|IMDS|MSI|SSL_CERT)_.*|.*_PROXY|.*_CA_BUNDLE|HOME|NETRC", re.IGNORECASE
)
"""A remote store's client reads these as it is made, and keeps what it has read."""
_MOST_KEPT_BYTES, _OVERHEAD_BYTES = 16 * MIB, 100


class Environment:
    def __init__(self) -> None:
        self._variables = dict(os.environb)
        self._children_at_start = _usage_of_children()
        self._kept_bytes = 0

    @property
    def is_worn(self) -> bool:
        """The C library never frees a variable's earlier values. Only a new process is rid of them."""
        return self._kept_bytes > _MOST_KEPT_BYTES

    def outdates_sessions(self, request: Request) -> bool:
        """Whether a session that was begun in the present environment might act otherwise than the request means."""
        if request.variables == self._variables or not any(Location(each).is_remote for each in request.arguments):
            return False
        # A program that hands out keys, such as a credential_process, may read any variable.
        if _usage_of_children() != self._children_at_start:
            return True
        return any(_READ_BY_CLIENTS.fullmatch(name) for name, _ in request.variables.items() ^ self._variables.items())

    def adopt(self, request: Request) -> None:
        for name in self._variables.keys() - request.variables.keys():
            os.environb.pop(name, None)
        for name, value in request.variables.items() - self._variables.items():
            os.environb[name] = value
            self._kept_bytes += len(name) + len(value) + _OVERHEAD_BYTES
        self._variables = request.variables


def _usage_of_children() -> resource.struct_rusage:
    """It changes whenever a program that this process has run ends."""
    return resource.getrusage(resource.RUSAGE_CHILDREN)
