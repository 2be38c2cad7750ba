"""An archived file that is encrypted: the usual object in an age file, with a readable note in that file's stamp.

The readable note lacks all that the server's users wrote. Its size and digest are those of the encrypted bytes, so a
host with no identity can see that the object is whole.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace
from xxhash import xxh3_128

from bbpipe.formats.age.header import AgeHeader, Stanza, signed_text
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import NO_END, History
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.encryption.stamp import ObjectStamp
from bbpipe.repository.wal.names import HISTORY, timeline_of
from bbpipe.repository.wal.note import Note, decode_note, encode_object, require_frame, unpacked


def encrypt_object(note: Note, frame: bytes | memoryview, keyring: Keyring) -> bytes:
    file, ancestry = keyring.new_file(), None
    chunks = list(file.payload.encrypted([encode_object(note, b""), frame]))
    if HISTORY.fullmatch(note.name):
        history = History.parse(timeline_of(note.name), b"".join(unpacked(note, memoryview(frame))))
        ancestry = {timeline: lsn for timeline, lsn in history.ends.items() if lsn < NO_END}
    stamp = ObjectStamp(str(note.system_id), note.name, keyring.short_recipients)
    readable = replace(
        note,
        frame_bytes=sum(map(len, chunks)),
        frame_digest=_digest([*file.stanzas, stamp.stanza], file.nonce, chunks),
        outline=note.outline and note.outline.without_content(),
        ancestry=ancestry,
    )
    return b"".join([file.header(replace(stamp, note=encode_object(readable, b"")).stanza), *chunks])


def readable_note(header: AgeHeader) -> Note | None:
    """The note in an object's stamp, or None if another program has encrypted the object."""
    stamp = ObjectStamp.of(header)
    return decode_note(stamp.note) if stamp else None


def check_encrypted(note: Note, header: AgeHeader, data: bytes) -> None:
    """Check all of an object against its readable note, except for the header's MAC, which takes an identity."""
    chunks = memoryview(data)[header.length :]
    *stanzas, stamp = header.stanzas
    require_frame(note, chunks, _digest([*stanzas, replace(stamp, body=b"")], header.nonce, [chunks]))


def history_text(ancestry: Mapping[int, int]) -> bytes:
    """A history file that serves as well as the server's own, though it does not say why each timeline ended."""
    return "".join(f"{timeline}\t{format_lsn(lsn)}\treason not known\n" for timeline, lsn in ancestry.items()).encode()


def _digest(stanzas: list[Stanza], nonce: bytes, chunks: Iterable[bytes | memoryview]) -> str:
    digest = xxh3_128(signed_text(stanzas) + nonce)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
