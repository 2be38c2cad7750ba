"""bbpipe doctor: checks a host and a server, and says how to put right what it finds."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.commands.doctor.host import check_host
from bbpipe.commands.doctor.observation import Concerns, Observation
from bbpipe.commands.output import print_json, print_table
from bbpipe.commands.password import may_ask_for_password
from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.config.load import Values, convert_job, merged, server_source_type
from bbpipe.operations.settings import place_in_config, values_of
from bbpipe.pipeline.errors import EXIT_FAILED, RunError, UsageError
from bbpipe.repository.location import Location, absolute_location


def main(options: argparse.Namespace) -> int:
    values = values_of(options)
    job = convert_job(merged({"source": {"type": server_source_type(values)}, "target": {"type": "blackhole"}}, values))
    if options.dsn is not None:
        job = replace(job, source=replace(job.source, dsn=options.dsn))
    has_server = options.dsn is not None or (not job.kind.reads_stored and _names_source(values))
    path = absolute_location(options.path or job.target.path)
    concerns = _concerns(job, options, has_server=has_server)
    findings = list(check_host(_local_target(path, options), job.io, concerns))
    can_connect = True
    if has_server:
        server_findings = _check_server(job, concerns, may_ask=may_ask_for_password(options))
        findings += server_findings
        can_connect = not _is_refused(server_findings)
    if can_connect and (has_server or (options.place and not job.encryption.identity)):
        findings += _check_archive(job, options)
    if options.identity or (options.place and job.encryption.identity):
        findings += _check_identity(job, options.place or place_in_config(options))
    findings += _check_drill(job, options)
    if options.write_config:
        findings.append(_write_config(options.write_config, job, path))
    _show(findings, options)
    return EXIT_FAILED if any(finding.status == "problem" for finding in findings) else 0


def _names_source(values: Values) -> bool:
    return bool(values.get("source", {}).keys() - {"password"})


def _local_target(path: str, options: argparse.Namespace) -> str | None:
    """With neither a path nor a job, the current directory stands in."""
    if path:
        return path if Location(path).is_local else None
    return os.getcwd() if options.all or not (options.config or options.dsn or options.place) else None


def _concerns(job: Job, options: argparse.Namespace, *, has_server: bool) -> Concerns:
    source, everything = job.source, options.all
    uses_mptcp = source.mptcp in ("prefer", "require") or (source.mptcp is None and os.environ.get("PGMPTCP") == "1")
    reads_remote_store = any(Location(path).is_remote for path in source.path)
    may_resume = job.kind.makes_directory and source.type == "replication"
    return Concerns(
        everything=everything,
        network=everything or reads_remote_store or (has_server and source.type != "local" and _is_remote(job)),
        mptcp=everything or uses_mptcp,
        local_source=source.type == "local",
        sql_source=source.type == "sql" or (job.kind.is_delta and source.type == "replication"),
        summaries=everything or not options.config or may_resume or bool(source.incremental_from),
    )


def _is_remote(job: Job) -> bool:
    from bbpipe.plan.endpoint import endpoint_of

    endpoint = endpoint_of(job.source)
    hosts = (endpoint.setting("hostaddr") or endpoint.setting("host")).split(",")
    return not all(host in ("", "localhost", "::1") or host.startswith(("/", "@", "127.")) for host in hosts)


def _check_server(job: Job, concerns: Concerns, *, may_ask: bool) -> list[Observation]:
    from bbpipe.commands.doctor.server import check_replication, check_sql
    from bbpipe.plan.endpoint import endpoint_of

    endpoint, findings = endpoint_of(job.source), list[Observation]()
    uses_sql = concerns.local_source or concerns.sql_source
    streams_wal = bool(job.wal.slot) if concerns.local_source else job.wal.method in (None, "stream")
    if senders := int(streams_wal) + int(not uses_sql):
        findings += check_replication(endpoint, concerns, senders=senders, may_ask=may_ask)
    if (uses_sql or concerns.everything) and not _is_refused(findings):
        needs_replication = concerns.local_source or job.wal.method != "none"
        findings += check_sql(endpoint, concerns, needs_replication=needs_replication, may_ask=may_ask)
    return findings


def _is_refused(findings: list[Observation]) -> bool:
    from bbpipe.commands.doctor.server import LOGIN

    return any(finding.check == LOGIN for finding in findings)


def _show(findings: list[Observation], options: argparse.Namespace) -> None:
    if options.json:
        print_json({"ok": all(finding.status != "problem" for finding in findings), "findings": findings})
        return
    rows = []
    for finding in findings:
        rows.append([finding.status, finding.check, " ".join(finding.detail.split())])
        if finding.fix:
            rows.append(["", "", f"fix: {finding.fix}"])
    print_table(rows)


def _check_archive(job: Job, options: argparse.Namespace) -> Iterator[Observation]:
    from bbpipe.commands.doctor.archive import check_archive
    from bbpipe.plan.endpoint import endpoint_of

    place = absolute_location(options.place) if options.place else None
    return check_archive(endpoint_of(job.source), job, place, is_wanted=options.all or job.kind.makes_archives)


def _check_identity(job: Job, place: str | None) -> Iterator[Observation]:
    from bbpipe.commands.doctor.identity import check_identity
    from bbpipe.plan.keys import keyring_of
    from bbpipe.plan.stores import store_at

    if not place:
        raise UsageError("an identity is tried against a place", "name that with --place")
    return check_identity(store_at(absolute_location(place), job), keyring_of(job, reads=True))


def _check_drill(job: Job, options: argparse.Namespace) -> Iterator[Observation]:
    from bbpipe.commands.doctor.drill import check_drill

    # An identity on doctor's own command line does not reach the drill.
    keys = replace(job.encryption, identity=[]) if options.identity else job.encryption
    return check_drill(keys, is_wanted=options.all or job.kind is JobKind.BACKUP)


def _write_config(file_path: str, job: Job, place: str) -> Observation:
    from psycopg.conninfo import make_conninfo

    from bbpipe.commands.doctor.sample import sample_config
    from bbpipe.plan.endpoint import endpoint_of
    from bbpipe.plan.sources.local import find_pgdata
    from bbpipe.server.endpoint import parse_dsn

    source = job.source
    pgdata = source.pgdata or os.environ.get("PGDATA")
    if source.dsn:
        with suppress(RunError):
            pgdata = find_pgdata(job, endpoint_of(source))
    options = {name: value for name, value in parse_dsn(source.dsn, {}).items() if "password" not in name}
    text = sample_config(make_conninfo("", **options), pgdata, place or "/var/backups/postgresql")
    with open(file_path, "x", encoding="utf-8") as file:
        file.write(text)
    return Observation("config", "ok", f"written to {file_path}")
