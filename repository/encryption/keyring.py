"""A job's keys. Neither they nor `cryptography` are loaded until something is encrypted or decrypted."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bbpipe.formats.age.header import ARMOR, MAGIC, AgeHeader
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.errors import SECRET_KEY, IdentityError, UsageError, os_failure
from bbpipe.repository.encryption.stamp import ObjectStamp, short_recipient

if TYPE_CHECKING:
    from bbpipe.formats.age.keys import Identity, Recipient
    from bbpipe.formats.age.payload import NewFile, Payload

MAX_RECIPIENTS = 100
MAX_IDENTITY_FILE_BYTES = 1 << 20
PLAIN_HINT = (
    "give --encrypt-to or encryption.recipients; if plain text is meant, --allow-plain or encryption.allow_plain"
)

_IDENTITY_HINT = "give the file that age-keygen wrote, with --identity or encryption.identity"


class Keyring:
    """The recipients that a job encrypts to, and the identities that it decrypts with.

    The constructor raises UsageError for a bad recipient. Any thread may use a keyring.
    """

    def __init__(
        self,
        recipients: Sequence[str] = (),
        identity_paths: Sequence[str] = (),
        *,
        allows_plain: bool = False,
        reads_plain: bool = False,
        may_be_shared: bool = True,
    ) -> None:
        if any(map(SECRET_KEY.search, [*recipients, *identity_paths])):
            raise UsageError(
                "a private key was given in the place of a recipient, or of an identity file's path",
                "keep it in a file, of which `age-keygen -y` prints the recipient; if others saw it, replace the key",
            )
        self.identity_paths = identity_paths
        self.allows_plain = allows_plain
        self.may_be_shared = may_be_shared
        """Whether the recipients may be stored in a place."""
        self.refuses_plain = bool(identity_paths) and not reads_plain
        """Whether the job takes only backups and WAL that are encrypted."""
        self._recipients = _parse_recipients(recipients) if recipients else []
        self._identities: list[Identity] = []
        self._loading = threading.Lock()

    @property
    def encrypts(self) -> bool:
        return bool(self._recipients)

    @cached
    def recipients(self) -> list[str]:
        return [each.text for each in self._recipients]

    @property
    def shown_recipients(self) -> str:
        return ", ".join(f"{each}..." for each in self.short_recipients)

    @cached
    def short_recipients(self) -> tuple[str, ...]:
        return tuple(short_recipient(each.text) for each in self._recipients)

    def new_file(self, *further: "Recipient") -> "NewFile":
        from bbpipe.formats.age.payload import NewFile

        return NewFile([*self._recipients, *further])

    def identities(self) -> list["Identity"]:
        """Load the identities at the first call. Each file is read only once, so it may be a pipe."""
        with self._loading:
            if not self._identities:
                self._identities = [each for path in self.identity_paths for each in _read_identities(path)]
        return self._identities

    def open(self, header: AgeHeader, where: str, recipients: Sequence[str] = ()) -> "Payload":
        """Return the cipher of the object at `where`. `recipients`, if given, override those in its stamp.

        If no identity opens the object, raise IdentityError, or FormatError if one of them is among its recipients.
        """
        stamp = ObjectStamp.of(header)
        recipients = recipients or (stamp.recipients if stamp else ())
        if not self.identity_paths:
            raise self.no_identity(where, recipients)
        from bbpipe.formats.age.payload import open_payload

        if payload := open_payload(header, self.identities()):
            return payload
        if any(short_recipient(each.recipient.text) in recipients for each in self.identities()):
            raise FormatError("its age header was changed, so that its recipient's identity does not open it")
        raise self.no_identity(where, recipients)

    def no_identity(self, where: str, recipients: Sequence[str]) -> IdentityError:
        shown = " and ".join(f"{each}..." for each in recipients[:5])
        to_whom = f" to {shown}" if recipients else ""
        if not self.identity_paths:
            return IdentityError(f"{where} is encrypted{to_whom}, and no identity was given", _IDENTITY_HINT)
        return IdentityError(
            f"{where} is encrypted{to_whom}, and no identity in {' or '.join(self.identity_paths)} opens it",
            "add the right file with another --identity; `age-keygen -y FILE` prints the recipients of one",
        )

    def has_recipients(self, recipients: Sequence[str]) -> bool:
        """Whether the job encrypts to exactly these recipients, which are in their short form."""
        return set(self.short_recipients) == set(recipients)

    def copies_as_is(self, recipients: Sequence[str]) -> bool:
        """Whether a copy of what was encrypted to those recipients is to be made without decrypting it."""
        return not self.identity_paths and (not self.encrypts or self.has_recipients(recipients))

    def require_encryption(self, where: str, result: str = "its copy") -> None:
        if not (self.encrypts or self.allows_plain):
            raise UsageError(f"{where} is encrypted, and {result} would not be", PLAIN_HINT)


NO_KEYS = Keyring()


def _parse_recipients(texts: Sequence[str]) -> list["Recipient"]:
    from bbpipe.formats.age.keys import Recipient

    if len(texts) > MAX_RECIPIENTS:
        raise UsageError(f"there are {len(texts)} recipients", f"give at most {MAX_RECIPIENTS}")
    recipients = {}
    for number, text in enumerate(texts, 1):
        try:
            recipient = Recipient.parse(text)
        except FormatError as error:
            hint = "give each public key by itself, as `age-keygen -y FILE` prints it"
            raise UsageError(f"recipient {number} cannot be used: {error}", hint) from None
        recipients[recipient.text] = recipient
    return list(recipients.values())


def _read_identities(path: str) -> list["Identity"]:
    from bbpipe.formats.age.keys import Identity

    identities = []
    for number, line in enumerate(map(str.strip, _read_text(path).splitlines()), 1):
        try:
            if line and not line.startswith("#"):
                identities.append(Identity.parse(line))
        except FormatError as error:
            raise IdentityError(f"line {number} of {path} is not an identity: {error}", _IDENTITY_HINT) from None
    if not identities:
        raise IdentityError(f"{path} holds no identity", _IDENTITY_HINT)
    return identities


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_IDENTITY_FILE_BYTES + 1)
    except OSError as error:
        raise os_failure("read the identity file", path, error, IdentityError) from None
    if content.startswith((MAGIC, ARMOR)):
        raise IdentityError(f"the identity file {path} is itself encrypted", "decrypt it first, with `age -d`")
    if len(content) > MAX_IDENTITY_FILE_BYTES:
        raise IdentityError(f"{path} is larger than an identity file may be (1 MiB)", _IDENTITY_HINT)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise IdentityError(f"the identity file {path} is not UTF-8 text", "save it as UTF-8") from None
