# Prometheus alert rules for the metrics of `bbpipe status --prometheus`. bbpipe-status.timer writes those.
groups:
  - name: bbpipe
    rules:
      # `status` has allowed for a short outage already, with status.max_wait_seconds.
      - alert: WalArchiverFails
        expr: bbpipe_archiver_ok == 0
        labels:
          severity: critical
        annotations:
          summary: "The archiver for {{ $labels.place }} is failing, stuck or down. Run `bbpipe status` there."

      # It takes two checks in a row, so that a restart of the server or the store alerts no one.
      - alert: BackupsNotWell
        expr: bbpipe_status_ok == 0
        for: 90s
        labels:
          severity: critical
        annotations:
          summary: "Something is wrong with the backups in {{ $labels.place }}. Run `bbpipe status` there."

      - alert: BackupsNotChecked
        expr: time() - bbpipe_status_timestamp_seconds > 210 or absent(bbpipe_status_timestamp_seconds)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "`bbpipe status` has not finished for minutes, so the other alerts cannot be trusted."

      # This stands in where no server is asked. A quiet server archives nothing, and then sets it off too.
      - alert: WalArchiveLags
        expr: bbpipe_archive_lag_seconds > 900 unless bbpipe_archiver_ok
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: "No WAL has reached {{ $labels.place }} for {{ $value | humanizeDuration }}."

      - alert: NoRecentDrill
        expr: time() - bbpipe_last_drill_timestamp_seconds > 8 * 86400
        labels:
          severity: warning
        annotations:
          summary: "No restore from {{ $labels.place }} has been tried for over a week. Run `bbpipe drill`."
