"""Rival timelines, where the clock is too coarse to tell."""

from types import SimpleNamespace

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import NO_END, History
from bbpipe.repository.recovery.dispute import first_dispute
from bbpipe.repository.recovery.timelines import TimelineUse


def test_backup_settles_no_dispute_if_the_rival_had_one_later_in_the_same_second():
    old = TimelineUse(History({1: NO_END}), 0, 100, 900, lived_seconds=100)
    new = TimelineUse(History({1: 500, 2: NO_END}), 90, 100, 700, lived_seconds=100)
    of_old, of_new = (
        SimpleNamespace(end=end, started_seconds=100, ended_seconds=101) for end in (WalPoint(1, 901), WalPoint(2, 701))
    )
    assert first_dispute(new, [old, new], None, [of_old, of_new]) is None
    assert first_dispute(new, [old, new], None, [of_new, of_old]).rival is old
