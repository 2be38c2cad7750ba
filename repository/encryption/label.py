"""The label in the header of each age file that bbpipe writes. age ignores it, but the header's MAC covers it."""

from collections.abc import Callable

import msgspec

from bbpipe.pgformats.age.header import AgeHeader, Stanza, parse_header
from bbpipe.pgformats.errors import FormatError

_KIND = "bbpipe/1"
_USUAL_HEADER_BYTES = 4096
_SHORT_RECIPIENT_LETTERS = 16


class ObjectLabel(msgspec.Struct, frozen=True):
    """Says which object this is, so that one in another's place is noticed, and whose identities open it."""

    owner: str
    """The token of its backup, or the system identifier of its WAL archive."""
    name: str
    recipients: tuple[str, ...]
    """As `short_recipient` gives them."""
    note: bytes = b""

    @classmethod
    def of(cls, header: AgeHeader) -> "ObjectLabel | None":
        """None for a file that another program has encrypted."""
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
    """Enough to tell which key is meant. With all of it, the store's owner could encrypt files of their own to it."""
    return text[:_SHORT_RECIPIENT_LETTERS]


def read_header(first_bytes: Callable[[int], bytes], start: bytes = b"") -> AgeHeader:
    """`first_bytes` gives so many of an object's first bytes, or all that it has. `start` is what is known already."""
    count = len(start)
    while not (header := parse_header(start)):
        if len(start) < count:
            raise FormatError("it ends inside its age header")
        start = first_bytes(count := max(_USUAL_HEADER_BYTES, 8 * count))
    return header
