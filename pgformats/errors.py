"""The one error that every codec raises, and how a message names a file."""

MAX_SHOWN_BYTES = 200


class FormatError(ValueError):
    """The bytes are not what the format allows. The message says how, and the caller adds where they came from."""


def shown(path: bytes) -> str:
    """The path in quotes, for a message. A long path is cut, and bytes that are not UTF-8 become escapes."""
    return '"' + path[:MAX_SHOWN_BYTES].decode(errors="backslashreplace") + '"'
