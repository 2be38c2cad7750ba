"""Makes as many small requests at once as suits a store."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bbpipe.repository.stores.base import Store

Given = TypeVar("Given")
Result = TypeVar("Result")


def in_parallel(
    store: Store, work: Callable[[Given], Result], items: Sequence[Given], threads: int | None = None
) -> list[Result]:
    """Apply `work` to each item. No thread is left when this returns, so a planner may call it before the fork."""
    threads = threads or store.parallel_requests
    if min(threads, len(items)) <= 1:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads, "request")
    try:
        results = list(pool.map(work, items))
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
    return results
