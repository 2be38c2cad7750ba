"""Writes a status as a file for the textfile collector of Prometheus's node exporter."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from bbpipe.operations.results import ClusterStatus, PlaceStatus
from bbpipe.pipeline.errors import os_failure

_CLUSTER_GAUGES = {
    "cluster_ok": "1 if all is well with this cluster's backups and WAL.",
    "last_good_backup_timestamp_seconds": "When the last good backup ended, or 0 if there is none.",
    "last_good_backup_bytes": "The stored size of the last good backup.",
    "recovery_window_start_timestamp_seconds": "The earliest moment of the latest recovery window.",
    "recovery_window_end_timestamp_seconds": "The last commit in that window.",
    "archive_lag_seconds": "How long before this check WAL was last archived.",
    "archive_gaps": "The gaps in the WAL since the oldest good backup.",
    "archiver_ok": "1 if the server's archiver keeps up, and 0 if it is failing, stuck or down.",
    "archiver_waiting_segments": "The finished segments that wait to be archived.",
    "archiver_waiting_bytes": "The server's WAL that the place lacks, with that of the unfinished segment.",
    "archiver_wait_seconds": "How long the oldest WAL is known to have waited, or the archiver to have been down.",
    "archiver_failures": "How often archive_command has failed since the server's statistics were reset.",
    "archiver_slot_active": "1 if the archive service is connected to its replication slot.",
    "last_drill_ok": "1 if the last drill passed.",
    "last_drill_timestamp_seconds": "When the last drill ended, or 0 if there was none.",
    "last_drill_recovery_time_seconds": "How long the last drill took until its server was open.",
}


def _values_of(cluster: ClusterStatus) -> Iterator[tuple[str, float | None]]:
    backup, drill = cluster.last_good_backup, cluster.last_drill
    yield "cluster_ok", cluster.ok
    yield "last_good_backup_timestamp_seconds", backup.ended.unix_seconds if backup else 0
    yield "last_good_backup_bytes", backup.bytes if backup else None
    yield "last_drill_timestamp_seconds", drill.ended.unix_seconds if drill else 0
    if drill:
        yield "last_drill_ok", drill.ok
        yield "last_drill_recovery_time_seconds", drill.recovery_time_seconds
    if window := cluster.window:
        yield "recovery_window_start_timestamp_seconds", window.start.unix_seconds
        yield "recovery_window_end_timestamp_seconds", window.end.unix_seconds
    if archive := cluster.archive:
        yield "archive_lag_seconds", archive.last_stored.age_seconds if archive.last_stored else None
        yield "archive_gaps", len(archive.gaps)
    if archiver := cluster.archiver:
        yield "archiver_ok", archiver.ok
        yield "archiver_waiting_segments", archiver.waiting_segments
        yield "archiver_waiting_bytes", archiver.waiting_bytes
        yield "archiver_wait_seconds", archiver.wait_seconds
        yield "archiver_failures", archiver.failed_count
        yield "archiver_slot_active", archiver.slot_active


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
    for name, description in _CLUSTER_GAUGES.items():
        gauge = Gauge(f"bbpipe_{name}", description, ["place", "system_id"], registry=registry)
        for cluster in status.clusters:
            if (number := dict(_values_of(cluster)).get(name)) is not None:
                gauge.labels(cluster.place, cluster.system_id).set(number)
    try:
        write_to_textfile(path, registry)
    except OSError as error:
        raise os_failure("write", path, error) from None
