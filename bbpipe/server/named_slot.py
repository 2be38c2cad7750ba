"""The owner of the replication slot that wal.slot names: it alone makes, takes over, keeps or drops it.

The replication slot is the run's own if the job asks to create it, or if the tenure (journal or claim) of a killed run
says that bbpipe made it. Any other belongs to the user, and is only used. The run's own replication slot is kept after
a success, and after a failure whose files are kept for the next run. After any other failure it is dropped.
"""

from collections.abc import Callable
from dataclasses import replace

from bbpipe.contracts.facts import SlotIntent, SlotLeft, SlotOwned, TenureSlot
from bbpipe.contracts.tenure import Fate, Tenure
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, spell
from bbpipe.pipeline.messages import Facts, Notice, Posted
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint, routes_of
from bbpipe.server.errors import UNDEFINED_OBJECT, ServerError, suppress_sqlstate

DROP_TIMEOUT_SECONDS = 10


class NamedSlot:
    """The planner creates this object. `check` and `make` run in the wal stage, and `undo` in the supervisor."""

    def __init__(self, endpoint: Endpoint, name: str, tenure: Tenure, *, creates: bool, adopts: bool) -> None:
        """With `adopts`, a replication slot that is to be created and exists already is used as the user's own."""
        self.name = name
        self._endpoint = endpoint
        self._tenure = tenure
        self._creates = creates
        self._adopts = adopts
        self._left = [slot for slot in tenure.left_slots() if slot.name == name]
        self._is_ours = self._exists = False

    def check(self, connection: Connection, system_id: int, context: Context) -> None:
        """Say what the tenure is to name, and refuse a replication slot that is missing, busy or another's."""
        slot = TenureSlot(self.name, system_id)
        was_left = slot in self._left
        if self._adopts and _exists(connection, self.name):
            self._creates = False
        self._is_ours = self._creates or was_left
        context.post(SlotIntent(slot if self._is_ours else None))
        try:
            commands.probe_slot(connection, self.name)
        except ServerError as error:
            if self._is_ours and error.sqlstate == UNDEFINED_OBJECT:
                return
            raise
        self._exists = True
        if self._creates and not was_left:
            hint = f"use it as it is, {spell('without wal.create_slot')}, or choose another name"
            raise RunError(f'replication slot "{self.name}" already exists', hint)

    def make(self, connection: Connection, context: Context, *, reserves_wal: bool) -> None:
        """Create the replication slot, if it is the run's own and does not exist yet.

        The target and the supervisor are told first, so that no kill can leave one that nobody knows of.
        """
        if not self._is_ours:
            return
        self._tenure.await_written(context)
        context.post(SlotOwned(True))
        context.wait(SlotOwned)
        try:
            if not self._exists:
                commands.create_slot(connection, self.name, reserves_wal=reserves_wal)
        except ServerError:
            # Someone else may have taken the name just before this run would have.
            context.post(SlotOwned(False))
            raise

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        """Drop the replication slot after a failed run, if it is to go.

        This runs before the target's clean-up, so that the tenure lasts as long as the replication slot that it names.
        """
        if slot := self._to_drop(facts):
            try:
                drop_tenure_slot(self._endpoint, slot)
            except RunError:
                facts.add(Posted.of(SlotLeft()))
                raise

    def _to_drop(self, facts: Facts) -> TenureSlot | None:
        intent, owned = facts.latest(SlotIntent), facts.latest(SlotOwned)
        if intent and owned:
            return intent.slot if owned.is_ours and self._tenure.fate(facts) is not Fate.STAYS else None
        # This run failed before it made the replication slot. But its clean-up may be about to remove an earlier run's
        # tenure, and then the replication slot that the tenure names must go too.
        left = [slot for slot in self._left if not intent or slot == intent.slot]
        return left[0] if left and self._tenure.fate(facts) is Fate.GOES else None


def _exists(connection: Connection, name: str) -> bool:
    try:
        commands.probe_slot(connection, name)
    except ServerError as error:
        return error.sqlstate != UNDEFINED_OBJECT
    return True


def drop_tenure_slot(endpoint: Endpoint, slot: TenureSlot) -> None:
    """Drop the replication slot, trying each of the endpoint's servers on a new connection until one has it.

    It is no error if every server answers that it has no such replication slot.
    """
    errors = []
    for route in routes_of(endpoint):
        server = replace(endpoint, route=route, is_chosen=True, timeout_seconds=DROP_TIMEOUT_SECONDS)
        try:
            with suppress_sqlstate(UNDEFINED_OBJECT), Connection(server, None) as connection:
                if slot.system_id not in (None, commands.identify(connection).system_id):
                    raise RunError("this is another cluster")
                commands.drop_slot(connection, slot.name)
                return
        except RunError as error:
            errors.append(error)
    if errors:
        raise RunError(
            f'replication slot "{slot.name}" is still on the server, holding WAL: {errors[0].message}',
            f"run SELECT pg_drop_replication_slot('{slot.name}') there",
        )
