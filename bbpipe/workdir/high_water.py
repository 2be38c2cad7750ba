"""What a clone asks of its source, so that its files can be kept, and so that kept files can be trusted."""

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import History
from bbpipe.server.connection import Connection, lsn_of
from bbpipe.workdir.kept import HighWater

# No page is written out before the WAL that changed it is flushed, or on a standby, noted in pg_control.
_POSITION = """
    SELECT CASE WHEN pg_is_in_recovery() THEN min_recovery_end_lsn ELSE pg_current_wal_flush_lsn() END,
        CASE WHEN pg_is_in_recovery() THEN min_recovery_end_timeline
        ELSE ('x' || left(pg_walfile_name(pg_current_wal_flush_lsn()), 8))::bit(32)::int END
    FROM pg_control_recovery()
"""


def written_up_to(connection: Connection) -> WalPoint:
    """A point in the WAL that is at least as new as every page that the server has sent so far."""
    [[lsn, timeline]] = connection.query(_POSITION)
    return WalPoint(int(timeline or 0), lsn_of(lsn))


def high_water_on(history: History, point: WalPoint) -> HighWater:
    return HighWater(
        point, tuple((timeline, end) for timeline, end in history.ends.items() if timeline < point.timeline)
    )


def is_on(history: History, high_water: HighWater) -> bool:
    """Whether the point is on that history. Two promotions can take one timeline number, so the forks must agree."""
    return history.holds(high_water.point) and high_water_on(history, high_water.point) == high_water
