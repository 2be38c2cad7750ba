"""The list from which the lanes of a live source take their tasks."""

from hypothesis import given
from hypothesis import strategies as st

from bbpipe.stages.sources.live.work import Division, WorkItem, WorkList

TASK_BYTES = 16384
SIZES = st.integers(0, 40).map(lambda count: count * 4096) | st.integers(0, 100_000)


@given(st.lists(SIZES, max_size=30), st.booleans(), st.booleans())
def test_tasks_have_each_byte_once_and_in_order(sizes, splits, splits_unaligned):
    work = WorkList(Division(task_bytes=TASK_BYTES, splits=splits, splits_unaligned=splits_unaligned))
    for number, size in enumerate(sizes):
        work.add(WorkItem(0, True, b"%d" % number, size, 0o600, 0))
    count, reached = work.close(), {}
    tasks = list(iter(work.take_task, None))
    assert [task.number for task in tasks] == list(range(count))
    for task in tasks:
        for file in task.batch.files:
            part = task.part or range(file.size)
            assert part.start == reached.get(file.path, 0)
            reached[file.path] = part.stop
            may_split = splits and (splits_unaligned or not file.size % 4096)
            assert len(part) <= TASK_BYTES if may_split else task.part is None
    assert list(reached.values()) == sizes
    assert sum(batch.tasks for batch in work.batches()) == count


def test_first_lane_to_look_decides_whether_a_divided_file_has_gone():
    work = WorkList(Division(task_bytes=TASK_BYTES, splits=True, splits_unaligned=True))
    for name in (b"gone", b"there"):
        work.add(WorkItem(0, True, name, 3 * TASK_BYTES, 0o600, 0))
    work.close()
    gone, there = work.batches()
    assert [work.agree_on_absence(gone, seems) for seems in (True, False)] == [True, True]
    assert [work.agree_on_absence(there, seems) for seems in (False, True)] == [False, False]
