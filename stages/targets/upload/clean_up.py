"""Bounds the time for which a failed run cleans up in a store that may be out."""

import time
from collections.abc import Callable

from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.messages import Facts, Signalled, handle_stop_signals
from bbpipe.repository.stores.base import RemoteStore


def clean_up(store: RemoteStore, facts: Facts, work: Callable[[], None]) -> None:
    """Run `work`, and give all of it as long as one request would get. After a stop signal, no outage is waited out."""
    # Making the client takes a while, which is not to be mistaken for a silent store.
    store.connect()
    deadline = time.monotonic() + store.give_up_seconds
    hint = f"when the store works again, run `bbpipe discard {store.location}`"
    was_signalled, signals = facts.latest(Signalled) is not None, list[int]()
    # The supervisor no longer listens for stop signals.
    with handle_stop_signals(lambda number, _: signals.append(number)):
        if not store.patience.finish(work, lambda: was_signalled or bool(signals) or time.monotonic() > deadline):
            raise RunError(f"the store does not serve requests for {store.location}", hint)
