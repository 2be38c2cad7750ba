"""Reads the value of pg_basebackup's --compress."""

import re

import msgspec

from bbpipe.basebackup.arguments import Refusal
from bbpipe.formats.frames import DEFAULT_LEVELS, LEVELS, STANDARD, Compression

_STOCK_DEFAULTS: dict[Compression, int] = {"gzip": -1, "lz4": 0, "zstd": 3}
"""The numbers by which pg_basebackup means each method's default level."""


class CompressionChoice(msgspec.Struct, frozen=True):
    on_server: str | None = None
    on_client: str | None = None
    workers: int = 0


def parse_compression(text: str, *, has_target: bool) -> CompressionChoice:
    side = ""
    if text.startswith(("client-", "server-")):
        side, _, text = text.partition("-")
    # A bare number is a level of gzip.
    if not text or re.fullmatch(r"\s*[-+]?[0-9]{1,100}", text, re.ASCII):
        level = int(text or 0)
        text = f"gzip:{level}" if level else "none"
    name, colon, detail = text.partition(":")
    on_server = side == "server" or (not side and has_target)
    if name != "none" and name not in STANDARD:
        from_server = "could not initiate base backup: ERROR:  " if on_server else ""
        raise Refusal(f'{from_server}unrecognized compression algorithm: "{name}"')
    if on_server:
        return CompressionChoice(on_server=None if text == "none" else f"server-{text}")
    options = _parse_detail(detail) if colon else {}
    compression = next((each for each in STANDARD if each == name), None)
    for option, what in (("workers", "accept a worker count"), ("long", "support long-distance mode")):
        if option in options and compression != "zstd":
            raise _invalid(f'compression algorithm "{name}" does not {what}')
    if compression is None:
        if options.get("level"):
            raise _invalid('compression algorithm "none" does not accept a compression level')
        return CompressionChoice()
    levels, default = LEVELS[compression], _STOCK_DEFAULTS[compression]
    level = options.get("level", default)
    if level != default and level not in levels:
        raise _invalid(
            f'compression algorithm "{name}" expects a compression level '
            f"between {levels[0]} and {levels[-1]} (default at {default})"
        )
    level = DEFAULT_LEVELS[compression] if level == default else level
    return CompressionChoice(on_client=f"{name}:{level}", workers=options.get("workers", 0))


def _parse_detail(detail: str) -> dict[str, int]:
    if re.fullmatch(r"[-+]?[0-9]{1,100}", detail):
        return {"level": int(detail)}
    options = {}
    for item in detail.split(","):
        name, equals, value = item.partition("=")
        if not name:
            raise _invalid("found empty string where a compression option was expected")
        if name not in ("level", "workers", "long"):
            raise _invalid(f'unrecognized compression option: "{name}"')
        if name == "long":
            if equals and value.lower() not in ("yes", "on", "1", "no", "off", "0"):
                raise _invalid('value for compression option "long" must be a Boolean value')
            value = "1"
        elif not equals:
            raise _invalid(f'compression option "{name}" requires a value')
        elif not re.fullmatch(r"[-+]?[0-9]{1,100}", value):
            raise _invalid(f'value for compression option "{name}" must be an integer')
        options[name] = int(value)
    return options


def _invalid(cause: str) -> Refusal:
    return Refusal(f"invalid compression specification: {cause}")
