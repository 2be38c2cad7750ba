"""Reads a job from a config file, from --set options, or from plain values."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from bbpipe.config.job import Job
from bbpipe.pipeline.errors import Problem, UsageError, os_failure, spell

MAX_CONFIG_BYTES = 1 << 20
Values = dict[str, Any]

_DOCS_HINT = "docs/configuration.md lists every setting"
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i?))?(b|bit)?(/s)?", re.IGNORECASE)
_EXAMPLES = {"size": '"4MiB"', "rate": '"800MB/s"'}


def load_job(path: str | os.PathLike[str], settings: Iterable[str] = ()) -> Job:
    """Read the job in a TOML file, and apply settings such as "io.writers=2". A bad job raises UsageError."""
    return convert_job(with_settings(read_config(path), settings))


def read_config(path: str | os.PathLike[str]) -> Values:
    import tomllib

    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise UsageError(f"{path} is larger than a config may be (1 MiB)", "check that it is the right file")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise os_failure("read", os.fspath(path), error, UsageError) from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text (at byte {error.start})", "save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        hint = "correct it; text needs straight double quotes, and each line ends in LF or CRLF"
        raise UsageError(f"{path} is not valid TOML: {error}", hint) from None


def with_settings(values: Values, settings: Iterable[str]) -> Values:
    """Apply settings of the form "section.key=value". A value is read as TOML, but text needs no quotes."""
    for setting in settings:
        name, equals, text = setting.partition("=")
        section, *keys = name.strip().split(".", 2)
        if not (equals and keys):
            raise UsageError("--set needs a section, a key and a value", "write it as --set io.writers=2")
        kind = _schema().get(section, {}).get(keys[0])
        is_text = len(keys) > 1 or isinstance(_plain(kind), inspect.StrType)
        value: Any = text if is_text and not text.startswith('"') else _toml_value(text)
        for key in reversed(keys):
            value = {key: value}
        values = merged(values, {section: value})
    return values


def is_among(name: str, settings: Iterable[str]) -> bool:
    """Whether one of these settings, written as --set takes them, gives `name` or a key in that table."""
    return any(setting.strip().startswith(name) for setting in settings)


def merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> Values:
    result = dict(values)
    for key, change in changes.items():
        both_tables = isinstance(change, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], change) if both_tables else change
    return result


def convert_job(values: Mapping[str, Any]) -> Job:
    """Check the values and build a job from them. All the problems found are raised together, in one UsageError."""
    problems: list[Problem] = []
    clean: dict[str, Values] = {}
    for section, table in values.items():
        if section not in _schema():
            problems.append(_unknown(section))
        elif not isinstance(table, dict):
            problems.append(Problem(f"{section} must be a section", f"start it with a line [{section}]"))
        else:
            clean[section] = _convert_section(section, table, problems)
    for section in ("source", "target"):
        if not problems and "type" not in clean.get(section, {}):
            choices = _expected(_schema()[section]["type"])
            problems.append(Problem(f"{section}.type is missing", f"under [{section}], set type to {choices}"))
    UsageError.raise_for(problems)
    return msgspec.convert(clean, Job)


def _convert_section(section: str, table: Values, problems: list[Problem]) -> Values:
    kinds = _schema()[section]
    annotations = {field.name: field.type for field in msgspec.structs.fields(Job.__annotations__[section])}
    clean = {}
    for key, value in table.items():
        if key not in kinds:
            problems.append(_unknown(f"{section}.{key}"))
            continue
        try:
            clean[key] = msgspec.convert(_normalised(value, kinds[key]), annotations[key])
        except (ValueError, msgspec.ValidationError):
            name = spell(f"{section}.{key}")
            problems.append(Problem(f"{name} has a value that it cannot take", f"give {_expected(kinds[key])}"))
    return clean


def _normalised(value: Any, kind: inspect.Type) -> Any:
    """Convert the other spellings that a config may use, such as true for "on", "4MiB", or one text for a list."""
    if any("\0" in text for text in _texts(value)):
        raise ValueError
    plain = _plain(kind)
    if isinstance(plain, inspect.LiteralType) and value is not None:
        word = ("on" if value else "off") if isinstance(value, bool) else str(value).lower()
        return next((each for each in plain.values if str(each).lower() == word), value)
    if isinstance(value, str):
        if _title(kind):
            return parse_quantity(value)
        if isinstance(plain, inspect.ListType):
            return [value]
    return value


def _texts(value: Any) -> list[str]:
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def parse_quantity(text: str) -> int:
    """Read a size or a rate, as a number of bytes.

    "4MiB" and "4M" are binary, as in PostgreSQL's tools. "800MB/s" and "10Gbit/s" are decimal.
    """
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise ValueError(text)
    number, prefix, binary, unit, _ = (part.lower() for part in match.groups(""))
    scale = (1024 if binary or not unit else 1000) ** " kmgt".index(prefix or " ")
    return int(float(number) * scale / (8 if unit == "bit" else 1))


def _toml_value(text: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


@cache
def _schema() -> dict[str, dict[str, inspect.Type]]:
    infos = {section: inspect.type_info(struct) for section, struct in Job.__annotations__.items()}
    return {
        section: {field.name: field.type for field in info.fields}
        for section, info in infos.items()
        if isinstance(info, inspect.StructType)
    }


def _required(kind: inspect.Type | None) -> inspect.Type | None:
    """Return the X of a type `X | None`, and any other type as it is."""
    return kind.types[0] if isinstance(kind, inspect.UnionType) else kind


def _plain(kind: inspect.Type | None) -> inspect.Type | None:
    """Return a setting's type without its `| None` and its metadata."""
    kind = _required(kind)
    return kind.type if isinstance(kind, inspect.Metadata) else kind


def _title(kind: inspect.Type) -> str | None:
    """Return "size" or "rate" for a setting that may be given with a unit, and None for any other."""
    described = _required(kind)
    return (described.extra_json_schema or {}).get("title") if isinstance(described, inspect.Metadata) else None


def _expected(kind: inspect.Type) -> str:
    """Describe the values that a setting of this type takes, for the hint of an error."""
    plain = _plain(kind)
    if title := _title(kind):
        minimum = " (32 KiB/s at least)" if title == "rate" else ""
        return f"a {title} such as {_EXAMPLES[title]}{minimum}"
    match plain:
        case inspect.LiteralType():
            return "one of " + ", ".join(f'"{value}"' for value in plain.values)
        case inspect.IntType() | inspect.FloatType():
            return f"a number from {plain.ge} to {plain.le}"
        case inspect.BoolType():
            return "true or false, without quotes"
        case inspect.DictType():
            return 'a table of texts, as in { "a" = "b" }'
    return "text in double quotes"


def _unknown(name: str) -> Problem:
    import difflib

    known = [f"{section}.{key}" for section, keys in _schema().items() for key in keys]
    key = name.lower().rpartition(".")[2]
    elsewhere = [full for full in known if full.endswith(f".{key}")]
    nearest = difflib.get_close_matches(name.lower(), elsewhere or [*known, *_schema()], 1, 0 if elsewhere else 0.5)
    return Problem(f"unknown setting {name[:100]}", f"did you mean {nearest[0]}?" if nearest else _DOCS_HINT)


def server_source_type(values: Values) -> str:
    """The source for a command that names none: "sql" if these settings ask for it, and otherwise "replication"."""
    source = values.get("source")
    if not isinstance(source, dict):
        return "replication"
    named = source.get("type", "sql" if "connections" in source else None)
    return "sql" if str(named).strip().lower() == "sql" else "replication"
