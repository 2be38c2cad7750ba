"""bbpipe doctor: checks a host and a server, and says how to put right what it finds."""

import argparse
import os

from msgspec.structs import replace

from bbpipe.commands.asking import may_ask_for_password
from bbpipe.commands.doctor.archive import check_archive
from bbpipe.commands.doctor.drill import check_drill
from bbpipe.commands.doctor.host import check_host
from bbpipe.commands.doctor.identity import check_identity
from bbpipe.commands.doctor.observation import Concerns, Observation
from bbpipe.commands.doctor.sample import write_config
from bbpipe.commands.doctor.server import check_server, is_refused
from bbpipe.commands.output import print_json, print_table
from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.config.load import convert_job, merged, server_source_type
from bbpipe.operations.settings import place_in_config, values_of
from bbpipe.pipeline.errors import EXIT_FAILED
from bbpipe.plan.endpoint import endpoint_of
from bbpipe.repository.location import Location, absolute_location


def main(options: argparse.Namespace) -> int:
    values = values_of(options)
    job = convert_job(merged({"source": {"type": server_source_type(values)}, "target": {"type": "blackhole"}}, values))
    if options.dsn is not None:
        job = replace(job, source=replace(job.source, dsn=options.dsn))
    names_source = bool(values.get("source", {}).keys() - {"password"})
    has_server = options.dsn is not None or (names_source and not job.kind.reads_stored)
    path = absolute_location(options.path or job.target.path)
    concerns = _concerns(job, options, has_server=has_server)
    findings = list(check_host(_local_target(path, options), job.io, concerns))
    if has_server:
        findings += check_server(job, concerns)
    if not is_refused(findings) and (has_server or (options.place and not job.encryption.identity)):
        place = absolute_location(options.place) if options.place else None
        findings += check_archive(endpoint_of(job.source), job, place, is_wanted=options.all or job.kind.makes_archives)
    if options.identity or (options.place and job.encryption.identity):
        findings += check_identity(job, options.place or place_in_config(options))
    # An identity on doctor's own command line does not reach the drill.
    keys = replace(job.encryption, identity=[]) if options.identity else job.encryption
    findings += check_drill(keys, is_wanted=options.all or job.kind is JobKind.BACKUP)
    if options.write_config:
        findings.append(write_config(options.write_config, job, path))
    is_ok = all(finding.status != "problem" for finding in findings)
    if options.json:
        print_json({"ok": is_ok, "findings": findings})
    else:
        _print_findings(findings)
    return 0 if is_ok else EXIT_FAILED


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
        may_ask=may_ask_for_password(options),
    )


def _is_remote(job: Job) -> bool:
    endpoint = endpoint_of(job.source)
    hosts = (endpoint.setting("hostaddr") or endpoint.setting("host")).split(",")
    return not all(host in ("", "localhost", "::1") or host.startswith(("/", "@", "127.")) for host in hosts)


def _print_findings(findings: list[Observation]) -> None:
    rows = []
    for finding in findings:
        rows.append([finding.status, finding.check, " ".join(finding.detail.split())])
        if finding.fix:
            rows.append(["", "", f"fix: {finding.fix}"])
    print_table(rows)
