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
_CONNECTION_FLAGS = {"host": "host", "port": "port", "user": "username"}
MAX_COMPRESSORS = 64


def build_job(given: Arguments, name: str) -> Job:
    _refuse_first(
        ("target" in given and "format" in given, "cannot specify both format and backup target"),
        ("target" not in given and "pgdata" not in given, "must specify output directory or backup target"),
        ("target" in given and "pgdata" in given, "cannot specify both output directory and backup target"),
    )
    compression = parse_compression(given.get("compress", "none"), has_target="target" in given)
    _check(given, compression)
    wal = {
        "method": given.wal_method,
        "slot": given.get("slot"),
        "create_slot": "create-slot" in given,
        "temporary_slot": "no-slot" not in given,
        "dir": given.get("waldir"),
        "status_interval_seconds": min(int(given.get("status-interval", 10)), 1_000_000),
    }
    io = {
        "sync": "off" if "no-sync" in given else given.get("sync-method"),
        "direct": "off" if "PG_BASEBACKUP_NODIO" in os.environ else None,
        "compressors": min(compression.workers, MAX_COMPRESSORS) if compression.workers > 0 else None,
    }
    sections = {
        "source": _source(given, compression, name),
        "target": _target(given, compression),
        "wal": wal,
        "io": io,
    }
    stated = {
        title: {key: value for key, value in keys.items() if value is not None} for title, keys in sections.items()
    }
    # With pg_basebackup, the files belong to whoever runs it, even if that is root.
    defaults = {"target": {"owner": f"{os.geteuid()}:{os.getegid()}"}} if "pgdata" in given else {}
    config = read_config(path) if (path := os.environ.get("BBPIPE_CONFIG")) else {}
    stated["source"]["type"] = server_source_type(config)
    job = convert_job(merged(merged({"source": _SOURCE_DEFAULTS, **defaults}, config), stated))
    # pg_basebackup never resumes an earlier run, so a journal is of use only if this run may retry.
    return replace(job, target=replace(job.target, resume=job.source.retries > 0))


def _check(given: Arguments, compression: CompressionChoice) -> None:
    streams = given.wal_method == "stream"
    has_target = "target" in given
    on_server = has_target and given["target"] != "client-blackhole"

    def clash(first: str, second: str) -> tuple[bool, str]:
        return first in given and second in given, f"--{first} and --{second} are incompatible options"

    _refuse_first(
        (
            has_target and compression.on_client,
            "client-side compression is not possible when a backup target is specified",
        ),
        (not given.is_tar and compression.on_client, "only tar mode backups can be compressed"),
        (on_server and streams, "WAL cannot be streamed when a backup target is specified"),
        (
            given.is_tar and streams and given["pgdata"] == "-",
            "cannot stream write-ahead logs in tar mode to stdout",
        ),
        ("slot" in given and not streams, "replication slots can only be used with WAL streaming"),
        ("slot" in given and "no-slot" in given, "--no-slot cannot be used with slot name"),
        ("create-slot" in given and "slot" not in given, "--create-slot needs a slot to be specified using --slot"),
        ("waldir" in given and has_target, "WAL directory location cannot be specified along with a backup target"),
        ("waldir" in given and given.is_tar, "WAL directory location can only be specified in plain mode"),
        (not os.path.isabs(given.get("waldir", "/")), "WAL directory location must be an absolute path"),
        clash("progress", "no-estimate-size"),
        clash("no-manifest", "manifest-checksums"),
        clash("no-manifest", "manifest-force-encode"),
    )
    if has_target and "write-recovery-conf" in given:
        raise Refusal("recovery configuration cannot be written when a backup target is used")
    if given.get("pgdata") == "":
        raise Refusal('could not create directory "": No such file or directory')
    if (algorithm := given.get("manifest-checksums", "none")).lower() not in _ALGORITHMS:
        raise Refusal(f'could not initiate base backup: ERROR:  unrecognized checksum algorithm: "{algorithm}"')
    if "incremental" in given:
        try:
            open(given["incremental"], "rb").close()
        except OSError as error:
            raise Refusal(f'could not open file "{given["incremental"]}": {error.strerror}') from None


def _refuse_first(*rules: tuple[object, str]) -> None:
    for is_broken, message in rules:
        if is_broken:
            raise Refusal(message, suggests_help=True)


def _source(given: Arguments, compression: CompressionChoice, name: str) -> Values:
    options = {key: given[flag] for key, flag in _CONNECTION_FLAGS.items() if given.get(flag)}
    return {
        "dsn": given.get("dbname"),
        "options": {"fallback_application_name": name, **options},
        "checkpoint": given.get("checkpoint", "spread"),
        "max_rate": given.rate_kilobytes * 1024 or None,
        "label": given.get("label", "pg_basebackup base backup"),
        "estimate_size": "no-estimate-size" not in given,
        "verify_pages": "no-verify-checksums" not in given,
        "manifest": "off" if "no-manifest" in given else "force-encode" if "manifest-force-encode" in given else "on",
        "manifest_checksums": given.get("manifest-checksums", "crc32c"),
        "compression": compression.on_server,
        "incremental_from": os.path.abspath(given["incremental"]) if "incremental" in given else None,
    }


def _target(given: Arguments, compression: CompressionChoice) -> Values:
    if "target" in given:
        handler, _, detail = given["target"].partition(":")
        if given["target"] in ("client-blackhole", "blackhole", "server-blackhole"):
            return {"type": "blackhole" if handler == "client-blackhole" else "server-blackhole"}
        return {"type": "server", "handler": handler, "path": as_literal(detail)}
    is_stdout = given.is_tar and given["pgdata"] == "-"
    return {
        "type": "tar" if given.is_tar else "directory",
        "path": "-" if is_stdout else as_literal(os.path.abspath(given["pgdata"])),
        "compression": compression.on_client,
        "standby": "write-recovery-conf" in given,
        "verbatim": True,
        "tablespaces": None if given.is_tar else given.tablespaces,
        "keep_failed": "no-clean" in given,
    }
