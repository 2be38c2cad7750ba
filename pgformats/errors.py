"""The one error that every codec raises."""


class FormatError(ValueError):
    """The bytes are not what the format allows. The text says how; the caller knows where they came from."""
