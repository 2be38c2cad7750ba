"""Where a backup or a copy lies: at a path on this host, on stdin or stdout, or in a remote store."""

import importlib
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from bbpipe.pipeline.errors import UsageError

# Every command parses locations as it starts, so this module loads no store until one is opened.
if TYPE_CHECKING:
    from bbpipe.repository.stores.base import Store

STDIO = "-"


class Scheme(msgspec.Struct, frozen=True):
    """A kind of remote store."""

    name: str
    """The store's locations start with this name and "://"."""
    section: str
    """The job's section that has its settings."""
    title: str
    """The store's name in messages."""
    layout: str
    """What follows "://", as hints show it."""
    module: str
    """The module with `open_store(location, settings)`. Its libraries are loaded only by a job that needs them."""

    @property
    def example(self) -> str:
        return f"{self.name}://{self.layout}"


SCHEMES = [
    Scheme("s3", "s3", "S3", "bucket/prefix", "bbpipe.repository.stores.s3"),
    Scheme("az", "azure", "Azure", "container/prefix", "bbpipe.repository.stores.azure"),
]

_MISTYPED_URL = re.compile(r"(s3a|gs|azure|abfss?|wasbs?|https?|file):/", re.IGNORECASE)


class Location(msgspec.Struct, frozen=True):
    """A path, a URL, or "-" for stdin or stdout.

    The constructor takes the text as it is. `parse` checks what a user has typed, and normalises it.
    """

    text: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        return cls(absolute_location(text))

    @property
    def scheme(self) -> Scheme | None:
        return next((each for each in SCHEMES if self.text.lower().startswith(f"{each.name}://")), None)

    @property
    def is_remote(self) -> bool:
        return self.scheme is not None

    @property
    def is_stdio(self) -> bool:
        return self.text == STDIO

    @property
    def is_local(self) -> bool:
        return not (self.is_stdio or self.is_remote)

    @property
    def is_single_tar(self) -> bool:
        """Whether a backup that is read from here is one archive, and not a folder of them."""
        return self.is_stdio or (self.is_local and os.path.exists(self.text) and not os.path.isdir(self.text))

    def open(self, settings: Mapping[str, Any]) -> "Store":
        """`settings` are those of this location's scheme. A folder has none."""
        if not self.scheme:
            from bbpipe.repository.stores.folder import Folder

            return Folder(self.text)
        try:
            module = importlib.import_module(self.scheme.module)
        except ModuleNotFoundError as error:
            hint = f'install bbpipe with the extra for it, as in `pip install ".[{self.scheme.section}]"`'
            raise UsageError(f"{self.scheme.title} needs the Python package {error.name}", hint) from None
        store: Store = module.open_store(self.text, settings)
        return store


def remote_examples() -> str:
    """The forms of a remote location, for a hint or a help text."""
    return " or ".join(scheme.example for scheme in SCHEMES)


def absolute_location(text: str) -> str:
    """Return the canonical spelling of a location. What lies inside a remote prefix is left for its store to judge."""
    for scheme in SCHEMES:
        if text.lower().startswith(f"{scheme.name}:"):
            return _remote_location(text, scheme)
    if "://" in text:
        name = text.partition("://")[0]
        other = "Google Cloud Storage is reached as s3://, with s3.endpoint" if name.lower() == "gs" else None
        raise UsageError(f"{name}:// locations are not supported", other or f"give a path, or {remote_examples()}")
    if _MISTYPED_URL.match(text):
        raise UsageError(f"{text} looks like a mistyped URL", f"give {remote_examples()}, or ./{text} for a local path")
    if text in ("", STDIO):
        return text
    # abspath keeps two slashes at the start.
    return "/" + os.path.abspath(os.path.expanduser(text)).lstrip("/")


def _remote_location(text: str, scheme: Scheme) -> str:
    start, message = f"{scheme.name}://", f"{text} is not an {scheme.title} location"
    if not text.lower().startswith(start):
        raise UsageError(message, f"write it as {scheme.example}, or as ./{text} for a local path")
    rest = text[len(start) :].rstrip("/")
    if rest.partition("/")[0] in ("", ".", "..") or not rest.isprintable():
        raise UsageError(message, f"write it as {scheme.example}")
    return start + rest
