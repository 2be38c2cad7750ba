"""The settings that make a copy follow its source as a standby."""

import os
import re
from collections.abc import Mapping

_BARE_VALUE = re.compile(r"[A-Za-z0-9_.]+")
_SETTING_ESCAPES = str.maketrans({"'": "''", "\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def primary_conninfo(options: Mapping[str, str]) -> str:
    """A libpq connection string with the options that have a value."""
    return " ".join(f"{name}={_conninfo_value(value)}" for name, value in options.items() if value)


def settings_text(settings: Mapping[str, str]) -> bytes:
    """Lines for postgresql.auto.conf: one for each setting, whatever its value holds."""
    lines = (f"{name} = '{value.translate(_SETTING_ESCAPES)}'\n" for name, value in settings.items())
    return os.fsencode("".join(lines))


def _conninfo_value(value: str) -> str:
    if _BARE_VALUE.fullmatch(value):
        return value
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
