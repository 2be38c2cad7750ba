"""Builds the job that pg_basebackup's options describe."""

import os

from msgspec.structs import replace

from bbpipe.basebackup.arguments import Arguments, Refusal
from bbpipe.basebackup.compression import CompressionChoice, parse_compression
from bbpipe.config import Job
from bbpipe.config.load import Values, convert_job, merged, read_config, server_source_type
from bbpipe.repository.series import as_literal

_ALGORITHMS = ("none", "crc32c", "sha224", "sha256", "sha384", "sha512")
_SOURCE_DEFAULTS = {"retries": 0, "outside_config": False, "accept": ["may-lack-rows", "stale-source"]}
MAX_COMPRESSORS = 64


def build_job(arguments: Arguments, name: str) -> Job:
    values = arguments.values
    _refuse_first(
        ("target" in values and "format" in values, "cannot specify both format and backup target"),
        ("target" not in values and "pgdata" not in values, "must specify output directory or backup target"),
        ("target" in values and "pgdata" in values, "cannot specify both output directory and backup target"),
    )
    compression = parse_compression(values.get("compress", "none"), has_target="target" in values)
    _check(arguments, compression)
    wal = {
        "method": arguments.wal_method,
        "slot": values.get("slot"),
        "create_slot": "create-slot" in values,
        "temporary_slot": "no-slot" not in values,
        "dir": values.get("waldir"),
        "status_interval_seconds": min(int(values.get("status-interval", 10)), 1_000_000),
    }
    io = {
        "sync": "off" if "no-sync" in values else values.get("sync-method"),
        "direct": "off" if "PG_BASEBACKUP_NODIO" in os.environ else None,
        "compressors": min(compression.workers, MAX_COMPRESSORS) if compression.workers > 0 else None,
    }
    sections = {
        "source": _source(arguments, compression, name),
        "target": _target(arguments, compression),
        "wal": wal,
        "io": io,
    }
    given = {
        title: {key: value for key, value in keys.items() if value is not None} for title, keys in sections.items()
    }
    # With pg_basebackup, the files belong to whoever runs it, even if that is root.
    defaults = {"target": {"owner": f"{os.geteuid()}:{os.getegid()}"}} if "pgdata" in values else {}
    config = read_config(path) if (path := os.environ.get("BBPIPE_CONFIG")) else {}
    given["source"]["type"] = server_source_type(config)
    job = convert_job(merged(merged(merged({"source": _SOURCE_DEFAULTS}, defaults), config), given))
    # pg_basebackup never resumes an earlier run, so a journal is of use only if this run may retry.
    return replace(job, target=replace(job.target, resume=job.source.retries > 0))


def _check(arguments: Arguments, compression: CompressionChoice) -> None:
    values, streams = arguments.values, arguments.wal_method == "stream"
    has_target = "target" in values
    on_server = has_target and values["target"] != "client-blackhole"

    def clash(first: str, second: str) -> tuple[bool, str]:
        return first in values and second in values, f"--{first} and --{second} are incompatible options"

    _refuse_first(
        (
            has_target and compression.on_client,
            "client-side compression is not possible when a backup target is specified",
        ),
        (not arguments.is_tar and compression.on_client, "only tar mode backups can be compressed"),
        (on_server and streams, "WAL cannot be streamed when a backup target is specified"),
        (
            arguments.is_tar and streams and values["pgdata"] == "-",
            "cannot stream write-ahead logs in tar mode to stdout",
        ),
        ("slot" in values and not streams, "replication slots can only be used with WAL streaming"),
        ("slot" in values and "no-slot" in values, "--no-slot cannot be used with slot name"),
        ("create-slot" in values and "slot" not in values, "--create-slot needs a slot to be specified using --slot"),
        ("waldir" in values and has_target, "WAL directory location cannot be specified along with a backup target"),
        ("waldir" in values and arguments.is_tar, "WAL directory location can only be specified in plain mode"),
        (not os.path.isabs(values.get("waldir", "/")), "WAL directory location must be an absolute path"),
        clash("progress", "no-estimate-size"),
        clash("no-manifest", "manifest-checksums"),
        clash("no-manifest", "manifest-force-encode"),
    )
    if has_target and "write-recovery-conf" in values:
        raise Refusal("recovery configuration cannot be written when a backup target is used")
    if values.get("pgdata") == "":
        raise Refusal('could not create directory "": No such file or directory')
    if (algorithm := values.get("manifest-checksums", "none")).lower() not in _ALGORITHMS:
        raise Refusal(f'could not initiate base backup: ERROR:  unrecognized checksum algorithm: "{algorithm}"')
    if "incremental" in values:
        try:
            open(values["incremental"], "rb").close()
        except OSError as error:
            raise Refusal(f'could not open file "{values["incremental"]}": {error.strerror}') from None


def _refuse_first(*rules: tuple[object, str]) -> None:
    for is_broken, message in rules:
        if is_broken:
            raise Refusal(message, suggests_help=True)


def _source(arguments: Arguments, compression: CompressionChoice, name: str) -> Values:
    values = arguments.values
    options = {
        key: values[flag]
        for key, flag in (("host", "host"), ("port", "port"), ("user", "username"))
        if values.get(flag)
    }
    return {
        "dsn": values.get("dbname"),
        "options": {"fallback_application_name": name, **options},
        "checkpoint": values.get("checkpoint", "spread"),
        "max_rate": arguments.rate_kilobytes * 1024 or None,
        "label": values.get("label", "pg_basebackup base backup"),
        "estimate_size": "no-estimate-size" not in values,
        "verify_pages": "no-verify-checksums" not in values,
        "manifest": "off" if "no-manifest" in values else "force-encode" if "manifest-force-encode" in values else "on",
        "manifest_checksums": values.get("manifest-checksums", "crc32c"),
        "compression": compression.on_server,
        "incremental_from": os.path.abspath(values["incremental"]) if "incremental" in values else None,
    }


def _target(arguments: Arguments, compression: CompressionChoice) -> Values:
    values = arguments.values
    if "target" in values:
        handler, _, detail = values["target"].partition(":")
        if values["target"] in ("client-blackhole", "blackhole", "server-blackhole"):
            return {"type": "blackhole" if handler == "client-blackhole" else "server-blackhole"}
        return {"type": "server", "handler": handler, "path": as_literal(detail)}
    is_stdout = arguments.is_tar and values["pgdata"] == "-"
    return {
        "type": "tar" if arguments.is_tar else "directory",
        "path": "-" if is_stdout else as_literal(os.path.abspath(values["pgdata"])),
        "compression": compression.on_client,
        "standby": "write-recovery-conf" in values,
        "verbatim": True,
        "tablespaces": None if arguments.is_tar else arguments.tablespaces,
        "keep_failed": "no-clean" in values,
    }
