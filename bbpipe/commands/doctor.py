"""bbpipe doctor: checks a host and a server, and says how to mend what it finds."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.commands.checkup import Finding
from bbpipe.commands.checkup.host import check_host
from bbpipe.commands.running import print_json, print_table, values_of
from bbpipe.config import Job
from bbpipe.config.load import convert_job, merged, server_source_type
from bbpipe.pipeline.errors import EXIT_FAILED, RunError, UsageError
from bbpipe.repository.location import Location, absolute_location


def main(options: argparse.Namespace) -> int:
    values = values_of(options)
    job = convert_job(merged({"source": {"type": server_source_type(values)}, "target": {"type": "blackhole"}}, values))
    path = absolute_location(options.path or job.target.path)
    findings = list(check_host(path if path and Location(path).is_local else os.getcwd(), job.io))
    if options.dsn is not None or ("source" in values and job.source.type in ("replication", "sql")):
        findings += _check_server(job, options.dsn)
    has_server = options.dsn is not None or ("source" in values and job.source.type != "backup")
    if has_server or (options.place and not job.encryption.identity):
        findings += _check_archive(job, options.dsn, options.place)
    if options.identity or (options.place and job.encryption.identity):
        findings += _check_identity(job, options.place)
    if options.write_config:
        findings.append(_write_config(options.write_config, job, options.dsn, path))
    is_fit = all(finding.status != "problem" for finding in findings)
    if options.json:
        print_json({"ok": is_fit, "findings": findings})
    else:
        rows = []
        for finding in findings:
            rows.append([finding.status, finding.check, " ".join(finding.detail.split())])
            if finding.fix:
                rows.append(["", "", f"fix: {finding.fix}"])
        print_table(rows)
    return 0 if is_fit else EXIT_FAILED


def _check_server(job: Job, dsn: str | None) -> Iterator[Finding]:
    from bbpipe.commands.checkup.server import check_server, check_sql_source
    from bbpipe.plan.endpoint import endpoint_of

    endpoint = endpoint_of(job.source if dsn is None else replace(job.source, dsn=dsn))
    is_sql = job.source.type == "sql"
    if not is_sql or job.wal.method in (None, "stream"):
        yield from check_server(endpoint)
    yield from check_sql_source(endpoint, is_in_use=is_sql, needs_replication=job.wal.method != "none")


def _check_archive(job: Job, dsn: str | None, place: str | None) -> Iterator[Finding]:
    from bbpipe.commands.checkup.archive import check_archive
    from bbpipe.plan.endpoint import endpoint_of

    endpoint = endpoint_of(job.source if dsn is None else replace(job.source, dsn=dsn))
    return check_archive(endpoint, job, absolute_location(place) if place else None)


def _check_identity(job: Job, place: str | None) -> Iterator[Finding]:
    from bbpipe.commands.checkup.identity import check_identity
    from bbpipe.plan.keys import keyring_of
    from bbpipe.plan.stores import store_at

    if not place:
        raise UsageError("an identity is tried against a place", "name that with --place")
    return check_identity(store_at(absolute_location(place), job), keyring_of(job, reads=True))


def _write_config(file_path: str, job: Job, dsn: str | None, place: str) -> Finding:
    from psycopg.conninfo import make_conninfo

    from bbpipe.commands.checkup.sample import sample_config
    from bbpipe.plan.endpoint import endpoint_of
    from bbpipe.plan.sources.local import find_pgdata
    from bbpipe.stages.server.endpoint import parse_dsn

    source = job.source if dsn is None else replace(job.source, dsn=dsn)
    pgdata = source.pgdata or os.environ.get("PGDATA")
    if source.dsn:
        with suppress(RunError):
            pgdata = find_pgdata(replace(job, source=source), endpoint_of(source))
    options = {name: value for name, value in parse_dsn(source.dsn, {}).items() if "password" not in name}
    text = sample_config(make_conninfo("", **options), pgdata, place or "/var/backups/postgresql")
    with open(file_path, "x", encoding="utf-8") as file:
        file.write(text)
    return Finding("config", "ok", f"written to {file_path}")
