"""Reads pg_basebackup's options. What pg_basebackup refuses is refused in the same words, which scripts know."""

import getopt
import math
import os
import re
from typing import Literal

HELP = """\
{name} copies a running PostgreSQL server.
It takes the options of pg_basebackup 19.

Usage:
  {name} [OPTION]...

Output:
  -D, --pgdata=DIRECTORY        where the backup goes; - is stdout, with -Ft
  -F, --format=p|t              plain (the default) or tar
  -i, --incremental=MANIFEST    copy only what has changed since that backup
  -r, --max-rate=RATE           in kB/s, or with the suffix k or M
  -R, --write-recovery-conf     make the copy start as a standby
  -t, --target=TARGET[:DETAIL]  client, client-blackhole, blackhole,
                                server-blackhole or server:PATH
  -T, --tablespace-mapping=OLDDIR=NEWDIR
      --waldir=DIRECTORY        put pg_wal there
  -X, --wal-method=none|fetch|stream
  -z, --gzip                    compress tar output with gzip
  -Z, --compress=[{{client|server}}-]METHOD[:DETAIL]

General:
  -c, --checkpoint=fast|spread
  -C, --create-slot             create the replication slot that -S names
  -l, --label=LABEL
  -n, --no-clean                keep the files after a failure
  -N, --no-sync                 do not wait for the files to be durable
  -P, --progress
  -S, --slot=SLOTNAME           stream WAL through this replication slot
  -v, --verbose
  -V, --version
      --manifest-checksums=SHA{{224,256,384,512}}|CRC32C|NONE
      --manifest-force-encode   write every name in the manifest in hex
      --no-estimate-size
      --no-manifest
      --no-slot                 use no temporary replication slot
      --no-verify-checksums     do not check pages
      --sync-method=fsync|syncfs
  -?, --help

Connection:
  -d, --dbname=CONNSTR
  -h, --host=HOSTNAME
  -p, --port=PORT
  -s, --status-interval=SECONDS
  -U, --username=NAME
  -w, --no-password             never ask for a password
  -W, --password                always ask for one

BBPIPE_CONFIG names a TOML file with the settings that have no option.
PGMPTCP=1 prefers Multipath TCP. PG_BASEBACKUP_NODIO turns direct I/O off."""

_OPTIONS = {name: letter for letter, name in re.findall(r"^ +(?:-([^V?]), |-., )?--([\w-]+=?)", HELP, re.MULTILINE)}
"""Each long option in the help, with its letter if it has one. As in getopt, "=" marks an option that takes a value.

As in pg_basebackup, -V and -? are known only as the first word, so getopt does not get them.
"""
_LONG_NAMES = {f"-{letter}": name.removesuffix("=") for name, letter in _OPTIONS.items() if letter}
_LETTERS = "".join(f"{letter}:" if name.endswith("=") else letter for name, letter in _OPTIONS.items() if letter)
# Patroni passes these options to a command that is listed in its create_replica_methods.
_PATRONI_RENAMED = {"--datadir": "--pgdata", "--connstring": "--dbname"}
_PATRONI_IGNORED = ("--scope", "--role", "--keep_data", "--no_leader", "--no_master")
_NUMBER = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*", re.DOTALL)
MIN_RATE_KILOBYTES, MAX_RATE_KILOBYTES = 32, (1 << 31) - 1
MAX_STATUS_SECONDS = 2147483


class Refusal(Exception):
    """An error in the command line. `is_bare` marks getopt's own messages, which are printed without "error:"."""

    def __init__(self, message: str, *, suggests_help: bool = False, is_bare: bool = False) -> None:
        super().__init__(message)
        self.suggests_help = suggests_help
        self.is_bare = is_bare


class Arguments(dict[str, str]):
    """The last value given for each option, by its long name.

    Short spellings are expanded: -Ft is stored as the format "tar", and -z as the compression "gzip".
    """

    def __init__(self) -> None:
        self.tablespaces: dict[str, str] = {}
        self.rate_kilobytes = 0
        self.prompt: Literal["never", "if needed", "always"] = "if needed"

    @property
    def wal_method(self) -> str:
        return self.get("wal-method", "stream")

    @property
    def is_tar(self) -> bool:
        return self.get("format") == "tar"


def parse_arguments(words: list[str]) -> Arguments:
    try:
        options, rest = getopt.gnu_getopt(_translate_patroni_options(words), _LETTERS, list(_OPTIONS))
    except getopt.GetoptError as error:
        raise Refusal(_getopt_message(error), suggests_help=True, is_bare=True) from None
    arguments = Arguments()
    for option, value in options:
        _take(arguments, _LONG_NAMES.get(option) or option.removeprefix("--"), value)
    if rest:
        # The stray word may be a connection string, whose password must not reach a log.
        first = "..." if "password" in rest[0] else rest[0]
        raise Refusal(f'too many command-line arguments (first is "{first}")', suggests_help=True)
    if arguments.get("target") == "client":
        del arguments["target"]
    return arguments


def _translate_patroni_options(words: list[str]) -> list[str]:
    translated = []
    for word in words:
        name, equals, value = word.partition("=")
        if name not in _PATRONI_IGNORED:
            translated.append(_PATRONI_RENAMED.get(name, name) + equals + value)
    return translated


def _getopt_message(error: getopt.GetoptError) -> str:
    """Put Python's complaint into the words of the C library's getopt_long."""
    is_long = error.msg.startswith("option --")
    if "not recognized" in error.msg:
        return f"unrecognized option '--{error.opt}'" if is_long else f"invalid option -- '{error.opt}'"
    if "requires argument" in error.msg:
        if is_long:
            return f"option '--{error.opt}' requires an argument"
        return f"option requires an argument -- '{error.opt}'"
    if "unique prefix" in error.msg:
        return f"option '--{error.opt}' is ambiguous"
    return f"option '--{error.opt}' doesn't allow an argument"


def _take(arguments: Arguments, name: str, value: str) -> None:
    match name:
        case "help" | "version":
            # Like pg_basebackup, the command honours these only as its first word.
            raise Refusal("", suggests_help=True)
        case "format":
            value = _choose(value, ["plain", "tar"], f'invalid output format "{value}", must be "plain" or "tar"')
        case "wal-method":
            message = f'invalid wal-method option "{value}", must be "fetch", "stream", or "none"'
            value = _choose(value, ["none", "fetch", "stream"], message)
        case "checkpoint" if value.lower() not in ("fast", "spread"):
            raise Refusal(f'invalid checkpoint argument "{value}", must be "fast" or "spread"')
        case "sync-method" if value not in ("fsync", "syncfs"):
            raise Refusal(f"unrecognized sync method: {value}")
        case "status-interval" if not re.fullmatch(r"\s*[-+]?[0-9]{1,100}\s*", value):
            raise Refusal(f'invalid value "{value}" for option -s/--status-interval')
        case "status-interval" if not 0 <= int(value) <= MAX_STATUS_SECONDS:
            raise Refusal(f"-s/--status-interval must be in range 0..{MAX_STATUS_SECONDS}")
        case "max-rate":
            arguments.rate_kilobytes = _parse_rate(value)
        case "tablespace-mapping":
            arguments.tablespaces.setdefault(*_parse_mapping(value))
        case "gzip":
            name, value = "compress", "gzip"
        case "no-password":
            arguments.prompt = "never"
        case "password":
            arguments.prompt = "always"
    arguments[name] = value


def _choose(value: str, words: list[str], message: str) -> str:
    """Return the word that `value` spells out, or whose first letter it is."""
    for word in words:
        if value in (word, word[0]):
            return word
    raise Refusal(message)


def _parse_rate(text: str) -> int:
    match = _NUMBER.fullmatch(text)
    if not match:
        raise Refusal(f'transfer rate "{text}" is not a valid value')
    if float(match[1]) <= 0:
        raise Refusal("transfer rate must be greater than zero")
    if match[2] not in ("", "k", "M"):
        raise Refusal(f'invalid --max-rate unit: "{match[2]}"')
    kilobytes = float(match[1]) * (1024 if match[2] == "M" else 1)
    if not math.isfinite(kilobytes) or kilobytes > MAX_RATE_KILOBYTES:
        raise Refusal(f'transfer rate "{text}" exceeds integer range')
    if kilobytes < MIN_RATE_KILOBYTES:
        raise Refusal(f'transfer rate "{text}" is out of range')
    return int(kilobytes)


def _parse_mapping(text: str) -> tuple[str, str]:
    paths = [part.replace("\\=", "=") for part in re.split(r"(?<!\\)=", text)]
    if len(paths) > 2:
        raise Refusal('multiple "=" signs in tablespace mapping')
    if len(paths) < 2 or not all(paths):
        raise Refusal(f'invalid tablespace mapping format "{text}", must be "OLDDIR=NEWDIR"')
    for which, path in zip(("old", "new"), paths, strict=True):
        if not os.path.isabs(path):
            raise Refusal(f"{which} directory is not an absolute path in tablespace mapping: {path}")
    return os.path.normpath(paths[0]), os.path.normpath(paths[1])
