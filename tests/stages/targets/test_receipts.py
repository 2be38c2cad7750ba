"""The finisher learns of written slots in the producer's order, however the writers gather and delay their receipts."""

import random

import pytest

from bbpipe.contracts.directives import DIRECTIVE_BYTES, Directory, Milestone, Roots, encode_directives
from bbpipe.pipeline.memory import Semaphore
from bbpipe.pipeline.ring import Ring
from bbpipe.stages.targets.finish.lane import Lane
from bbpipe.stages.targets.write.receipts import Receipts

MOST_CACHED_BYTES = 100


def connect(writers, context):
    context.bell = Semaphore(0)
    rings = [Ring(f"done-{number}", 2, 0, DIRECTIVE_BYTES) for number in range(writers)]
    return [Receipts(ring, MOST_CACHED_BYTES, context) for ring in rings], Lane(rings, Roots({}, 0, None), context)


def encoded(*records):
    return memoryview(encode_directives(records))


@pytest.mark.parametrize("count", [1, 3])
def test_no_record_is_lost_or_overtakes_a_slot_that_is_still_being_written(count, context):
    generator, (writers, lane) = random.Random(count), connect(count, context)
    slots = [Directory(number, bytes(generator.choice([1, 9000, DIRECTIVE_BYTES - 256])), 0) for number in range(300)]
    unwritten, collected = [slots[first::count] for first in range(count)], []
    while any(unwritten):
        writer, waiting = generator.choice(list(zip(writers, unwritten, strict=True)))
        if waiting and writer.add(encoded(waiting[0]), generator.choice([0, 60]), generator.random() < 0.2, 0):
            waiting.pop(0)
        writer.pass_on()
        if generator.random() < 0.2:
            collected += lane.collect()
            assert all(len(collected) <= waiting[0].root for waiting in unwritten if waiting)
    for writer in writers:
        collected += lane.collect()
        assert not lane.ended
        writer.close()
    assert collected + lane.collect() == slots
    assert lane.ended


def test_finisher_is_woken_for_a_mark_but_not_for_other_records(context):
    [writer], lane = connect(1, context)
    for record in (Directory(0, b"base", 0), Milestone("parse", 1)):
        assert writer.add(encoded(record), 0, isinstance(record, Milestone), 0)
        writer.pass_on()
        assert context.bell.acquire(0) == isinstance(record, Milestone)
        assert lane.collect() == [record]


def test_writer_is_held_up_by_cached_bytes_that_the_finisher_has_not_taken(context):
    [writer], _ = connect(1, context)
    assert [writer.add(encoded(), MOST_CACHED_BYTES, False, 0) for _ in range(4)] == [True, True, True, False]
    assert context.bell.acquire(0)
