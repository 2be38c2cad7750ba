"""A ring gives each slot to one side at a time, in order, and no wait on it outlasts a cancel."""

import ctypes
import os
import random
import threading

import pytest

from bbpipe.pipeline.errors import Cancelled
from bbpipe.pipeline.ring import Inbox, Outbox, Ring


def send(outbox, data, records=b""):
    outbox.acquire().area[: len(data)] = data
    outbox.publish(len(data), records)


def test_slots_are_aligned_and_do_not_overlap():
    ring = Ring("ring", slots=3, slot_bytes=5000, directive_bytes=100)
    areas = [area for slot in ring.slots for area in (slot.area, slot.directive_area)]
    for number, area in enumerate(areas):
        assert ctypes.addressof(ctypes.c_char.from_buffer(area)) % 4096 == 0
        area[:] = bytes([number]) * len(area)
    assert [(set(area), len(area)) for area in areas] == [({n}, 4096 if n % 2 else 8192) for n in range(6)]


def test_full_ring_holds_the_producer_up_until_the_oldest_slot_is_released(context):
    ring = Ring("ring", 2, 4096)
    outbox, inbox = Outbox([ring], context), Inbox([ring], context)
    send(outbox, b"old")
    send(outbox, b"new")
    old, new = inbox.take(), inbox.take()
    inbox.release(new)
    assert (outbox.try_acquire(), ring.fill, bytes(old.data)) == (None, 1, b"old")
    inbox.release(old)
    assert (outbox.try_acquire(), ring.fill) == (old, 0)


def test_slots_are_dealt_in_strict_rotation_and_each_consumer_sees_the_end(context):
    rings = [Ring(f"ring-{number}", 4, 4096) for number in range(3)]
    outbox = Outbox(rings, context)
    for number in range(7):
        send(outbox, b"%d" % number)
    outbox.close()
    taken = [b"".join(bytes(slot.data) for slot in Inbox([ring], context).slots()) for ring in rings]
    assert taken == [b"036", b"14", b"25"]


def test_empty_slot_is_not_the_end(context):
    ring = Ring("ring", 2, 0, 100)
    inbox = Inbox([ring], context)
    assert (inbox.take(), inbox.ended) == (None, False)
    Outbox([ring], context).publish(0, b"only records")
    assert (bytes(inbox.take().directives), inbox.ended) == (b"only records", False)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("count", [1, 3])
def test_another_process_gets_every_byte_in_order(count, context):
    rng, rings = random.Random(count), [Ring(f"ring-{number}", 2, 8192, 100) for number in range(count)]
    sent = [(rng.randbytes(rng.randrange(8193)), rng.randbytes(rng.randrange(100))) for _ in range(500)]
    if not (child := os.fork()):
        try:
            outbox = Outbox(rings, context)
            for data, records in sent:
                send(outbox, data, records)
            outbox.close()
        finally:
            os._exit(0)
    received = [(bytes(slot.data), bytes(slot.directives)) for slot in Inbox(rings, context).slots()]
    os.waitpid(child, 0)
    assert received == sent


@pytest.mark.parametrize("side", ["producer", "consumer"])
def test_wait_is_accounted_for_and_ends_with_a_cancel(side, context):
    ring = Ring("ring", 1, 4096)
    outbox, inbox = Outbox([ring], context), Inbox([ring], context)
    threading.Timer(0.3, setattr, [context, "is_cancelled", True]).start()
    with pytest.raises(Cancelled):
        if side == "producer":
            send(outbox, b"fills the ring")
            outbox.acquire()
        else:
            next(inbox.slots())
    assert (context.blocked_seconds > 0, context.starved_seconds > 0) == (side == "producer", side == "consumer")
