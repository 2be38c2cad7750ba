"""Finds out, once for each place, whether its store refuses to write a file under a name that is taken.

Only that keeps two servers from overwriting each other's WAL. The trial writes the place's marker again, with the
content that it has. So it needs no further permission, and leaves nothing to remove.
"""

import math
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.findings import Asker, Code, Finding, weigh
from bbpipe.repository.marker import MARKER_NAME, Marker, mark, read_marker, write_marker
from bbpipe.repository.stores.base import Store

RETRY_SECONDS = 60
"""How soon a trial that has failed is made again."""
_TRIES = 2
"""A condition that seems to be ignored is tried again, since a proxy may have erred, or the marker just have gone."""


class ConditionalWrites:
    """What a writer of WAL knows of its store. Any thread may use it."""

    def __init__(self, place: Store, accepted: Collection[str]) -> None:
        self._place = place
        self._accepted = accepted
        self._are_honoured: bool | None = None if place.may_ignore_conditions else True
        self._due_seconds = -math.inf
        self._has_told = False
        self._trying = threading.Lock()

    def check(self, marker: Marker | None) -> bool:
        """Whether they can be relied on. Raises RunError if they are known not to work, unless that is accepted.

        `marker` is the place's, as it was just read.
        """
        with self._trying:
            if self._are_honoured is None and time.monotonic() >= self._due_seconds:
                self._settle(marker)
            if self._are_honoured is False:
                weighed = weigh([_finding(self._place)], Asker.COPY, self._accepted)
                weighed.raise_refusals()
                self._tell(weighed.notices[0].message)
            return bool(self._are_honoured)

    def _settle(self, marker: Marker | None) -> None:
        """A trial that fails says nothing against the store, and holds up no WAL."""
        try:
            with self._place.hurried():
                self._are_honoured = _recorded_or_tried(self._place, marker)
        except RunError as error:
            self._due_seconds = time.monotonic() + RETRY_SECONDS
            self._tell(f"conditional writes could not be tried, so each name is looked up first: {error.message}")

    def _tell(self, text: str) -> None:
        if not self._has_told:
            self._has_told = True
            outlet.notice(text)


def _recorded_or_tried(place: Store, marker: Marker | None) -> bool:
    if marker and marker.conditional_writes is not None:
        return marker.conditional_writes
    if not marker:
        mark(place)
    are_honoured = any(place.refuses_taken_name(MARKER_NAME, place.get(MARKER_NAME)) for _ in range(_TRIES))
    with suppress(RunError):
        if marker := read_marker(place):
            write_marker(place, replace(marker, conditional_writes=are_honoured))
    return are_honoured


def _finding(place: Store) -> Finding:
    return Finding(
        Code.NO_CONDITIONAL_WRITES,
        f"the store of {place.location} ignores or lacks conditional writes, so two writers could overwrite WAL unseen",
        f"if only one archiver will ever write there, give it --accept {Code.NO_CONDITIONAL_WRITES}; "
        f'if the store has been mended, remove "conditional_writes" from {MARKER_NAME}',
        if_accepted="archive there all the same",
    )
