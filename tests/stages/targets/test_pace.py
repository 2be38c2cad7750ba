"""The pause between rounds of syncing, on simulated disks and a simulated clock."""

import pytest

from bbpipe.stages.targets.finish.pace import LONG_PAUSE_SECONDS, SHORT_PAUSE_SECONDS, SyncPace

SOURCE_RATE = 1e9
RING_BYTES = 32e6


def free_flush(pause):
    """Gives the bytes of one round, and the seconds that its sync takes."""
    return SOURCE_RATE * (pause + 0.001), 0.001


def blocking_flush(pause):
    size = SOURCE_RATE * pause + RING_BYTES
    return size, size / 1.2e9


def seeking_flush(pause):
    """Empties its cache at full speed, and then loses 40 ms."""
    emptying = min(0.3, pause)
    return 0.2 * SOURCE_RATE * (pause + emptying), emptying + 0.04


def small_files_only(pause):
    return 0, pause


def simulate(disk, pace, seconds=600):
    """Gives the rate, and the share of the time that had short pauses."""
    clock = total = short = 0
    while clock < seconds:
        pause = pace.pause_seconds
        size, synced = disk(pause)
        pace.record(int(size), pause, synced)
        clock, total = clock + pause + synced, total + size
        short += (pause + synced) * (pause == SHORT_PAUSE_SECONDS)
    return total / clock, short / clock


def best_rate(disk):
    return max(disk(pause)[0] / (pause + disk(pause)[1]) for pause in (SHORT_PAUSE_SECONDS, LONG_PAUSE_SECONDS))


@pytest.mark.parametrize("before", [free_flush, blocking_flush, seeking_flush])
@pytest.mark.parametrize("disk", [blocking_flush, seeking_flush])
def test_the_faster_pause_wins_whatever_came_before(disk, before):
    pace = SyncPace()
    simulate(before, pace, seconds=10)
    rate, _ = simulate(disk, pace)
    assert rate > 0.9 * best_rate(disk)


@pytest.mark.parametrize("disk", [free_flush, small_files_only])
def test_short_pauses_are_not_tried_without_a_reason(disk):
    _, short_share = simulate(disk, SyncPace())
    assert short_share == 0
