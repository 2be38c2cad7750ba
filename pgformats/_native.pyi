"""The codecs' inner loops, in C."""

def take_copy_data(
    view: memoryview, position: int, left_bytes: int, is_typed: bool, pieces: list[memoryview], /
) -> tuple[int, int]:
    """Append the payloads of the data messages in `view[position:]` to `pieces`, as views.

    The first `left_bytes` are the rest of a payload that began earlier. If `is_typed`, only sub-type "d" is data.
    It stops ahead of any other message, and of one that has no payload in the view. Return the new values of
    `position` and `left_bytes`.
    """

def tar_fields(header: bytes, /) -> tuple[bytes, bytes, bytes, int, int] | None:
    """The type flag, name, link target, size and mode, or None if the header's magic or checksum is wrong.

    A numeric field that holds no number gives -1.
    """

def tar_modified_seconds(header: bytes, /) -> int: ...
