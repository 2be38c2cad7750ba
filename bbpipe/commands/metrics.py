"""Writes a status as a file for the textfile collector of Prometheus's node exporter."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from bbpipe.operations.results import ClusterStatus, PlaceStatus
from bbpipe.pipeline.errors import os_failure

_CLUSTER_GAUGES: dict[str, tuple[str, Callable[[ClusterStatus], float | None]]] = {
    "cluster_ok": ("1 if all is well with this cluster's backups and WAL.", lambda each: each.ok),
    "last_good_backup_timestamp_seconds": (
        "When the last good backup ended, or 0 if there is none.",
        lambda each: each.last_good_backup.ended.unix_seconds if each.last_good_backup else 0,
    ),
    "last_good_backup_bytes": (
        "The stored size of the last good backup.",
        lambda each: each.last_good_backup.bytes if each.last_good_backup else None,
    ),
    "recovery_window_start_timestamp_seconds": (
        "The earliest moment of the latest recovery window.",
        lambda each: each.window.start.unix_seconds if each.window else None,
    ),
    "recovery_window_end_timestamp_seconds": (
        "The last commit in that window.",
        lambda each: each.window.end.unix_seconds if each.window else None,
    ),
    "archive_lag_seconds": (
        "How long before this check WAL was last archived.",
        lambda each: each.archive.last_stored.age_seconds if each.archive and each.archive.last_stored else None,
    ),
    "archive_gaps": (
        "The gaps in the WAL since the oldest good backup.",
        lambda each: len(each.archive.gaps) if each.archive else None,
    ),
    "archiver_ok": (
        "1 if the server's archiver keeps up, and 0 if it is failing, stuck or down.",
        lambda each: each.archiver.ok if each.archiver else None,
    ),
    "archiver_waiting_segments": (
        "The finished segments that wait to be archived.",
        lambda each: each.archiver.waiting_segments if each.archiver else None,
    ),
    "archiver_waiting_bytes": (
        "The server's WAL that the place lacks, with that of the unfinished segment.",
        lambda each: each.archiver.waiting_bytes if each.archiver else None,
    ),
    "archiver_wait_seconds": (
        "How long the oldest WAL is known to have waited, or the archiver to have been down.",
        lambda each: each.archiver.wait_seconds if each.archiver else None,
    ),
    "archiver_failures": (
        "How often archive_command has failed since the server's statistics were reset.",
        lambda each: each.archiver.failed_count if each.archiver else None,
    ),
    "archiver_slot_active": (
        "1 if the archive service is connected to its replication slot.",
        lambda each: each.archiver.slot_active if each.archiver else None,
    ),
    "last_drill_ok": ("1 if the last drill passed.", lambda each: each.last_drill.ok if each.last_drill else None),
    "last_drill_timestamp_seconds": (
        "When the last drill ended, or 0 if there was none.",
        lambda each: each.last_drill.ended.unix_seconds if each.last_drill else 0,
    ),
    "last_drill_recovery_time_seconds": (
        "How long the last drill took until its server was open.",
        lambda each: each.last_drill.recovery_time_seconds if each.last_drill else None,
    ),
}


def write_metrics(status: PlaceStatus, now_seconds: float, path: str) -> None:
    """The file is replaced in one step. A value that does not apply is left out."""
    registry = CollectorRegistry()
    for name, description, value in (
        ("status_ok", "1 if all is well with the place.", status.ok),
        ("status_timestamp_seconds", "When the place was checked.", now_seconds),
        ("server_seen", "1 if the server has answered, and is of a cluster in the place.", status.server_seen),
        ("running_backups", "The backups that are being written.", len(status.running)),
        ("failed_backups", "The signs of a failed backup since the last good one.", len(status.failed)),
    ):
        if value is not None:
            Gauge(f"bbpipe_{name}", description, ["place"], registry=registry).labels(status.place).set(value)
    for name, (description, value_of) in _CLUSTER_GAUGES.items():
        gauge = Gauge(f"bbpipe_{name}", description, ["place", "system_id"], registry=registry)
        for cluster in status.clusters:
            if (number := value_of(cluster)) is not None:
                gauge.labels(cluster.place, cluster.system_id).set(number)
    try:
        write_to_textfile(path, registry)
    except OSError as error:
        raise os_failure("write", path, error) from None
