"""Changes to a backup on its way through a relay."""

from collections.abc import Callable

from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, make_header, padding_bytes
from harness.relay import Message, Relay


def member(kind: Kind, path: bytes, content: bytes = b"", link_target: bytes = b"") -> bytes:
    header = make_header(kind, path, len(content), 0o700, mtime=0, uid=0, gid=0, link_target=link_target)
    return header + content + bytes(padding_bytes(len(content)))


def edit_backup(port: int, major: int, name: bytes, edit: Callable[[bytes], bytes]) -> Relay:
    """A relay that passes one file's member, header and padding included, through `edit`."""
    prefix = b"d" if major >= 15 else b""
    held = bytearray()

    def rewrite(message: Message) -> Message | bytes:
        data = message.body.removeprefix(prefix)
        if message.kind != b"d" or not message.body.startswith(prefix) or not (held or data.startswith(name + b"\0")):
            return message
        held.extend(data)
        size = int(held[124:135], 8)
        if len(held) < BLOCK_BYTES + size + padding_bytes(size):
            return b""
        edited = edit(bytes(held))
        held.clear()
        return Message(b"d", prefix + edited) if edited else b""

    return Relay(port, only="BASE_BACKUP", rewrite_message=rewrite)


def flip_bit(data: bytes, offset: int, bit: int = 0) -> bytes:
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]
