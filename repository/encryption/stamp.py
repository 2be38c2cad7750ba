"""The stamp in the header of each age file that bbpipe writes. age ignores it, but the header's MAC covers it."""

from collections.abc import Callable

import msgspec

from bbpipe.formats.age.header import AgeHeader, Stanza, parse_header
from bbpipe.pgformats.errors import FormatError

_KIND = "bbpipe/1"
_USUAL_HEADER_BYTES = 4096
_SHORT_RECIPIENT_LETTERS = 16


class ObjectStamp(msgspec.Struct, frozen=True):
    """Says which object this is, so that one in another's place is noticed, and whose identities open it."""

    owner: str
    """The token of its backup, or the system identifier of its WAL archive."""
    name: str
    recipients: tuple[str, ...]
    """The recipients, as `short_recipient` gives them."""
    note: bytes = b""

    @classmethod
    def of(cls, header: AgeHeader) -> "ObjectStamp | None":
        """The stamp in a header, or None for a file that another program has encrypted."""
        for stanza in header.stanzas:
            match stanza.arguments:
                case (kind, owner, name, recipients) if kind == _KIND:
                    return cls(owner, name, tuple(recipients.split(",")), stanza.body)
        return None

    def require_place(self, owner: str | None, name: str) -> None:
        """Raise FormatError unless this is the object of that name, in the backup with that token if one is given."""
        if owner and self.owner != owner:
            raise FormatError("it belongs to another backup")
        if self.name != name:
            raise FormatError(f"it was written as {self.name[:60]}")

    @property
    def stanza(self) -> Stanza:
        return Stanza((_KIND, self.owner, self.name, ",".join(self.recipients)), self.note)


def short_recipient(text: str) -> str:
    """Just enough of a public key to tell which is meant. The whole key would let the store's owner forge objects."""
    return text[:_SHORT_RECIPIENT_LETTERS]


def read_header(first_bytes: Callable[[int], bytes], start: bytes = b"") -> AgeHeader:
    """Fetch more and more of an object's start, until its age header is whole.

    `first_bytes(count)` gives that many bytes, or all of a shorter object. `start` is what the caller has already.
    """
    count = len(start)
    while not (header := parse_header(start)):
        if len(start) < count:
            raise FormatError("it ends inside its age header")
        count = max(_USUAL_HEADER_BYTES, 8 * count)
        start = first_bytes(count)
    return header
