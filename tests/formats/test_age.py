"""The age format, against the real program and against any input."""

import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbpipe.formats.age.header import (
    CHUNK_BYTES,
    STORED_CHUNK_BYTES,
    Stanza,
    encode_header,
    parse_header,
    plain_bytes,
)
from bbpipe.formats.age.keys import Identity, Recipient
from bbpipe.formats.age.payload import NewFile, open_payload
from bbpipe.pgformats.errors import FormatError

SIZES = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES]
words = st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=9)
bodies = st.binary(max_size=100) | st.sampled_from([bytes(48), bytes(96)])
stanzas = st.lists(
    st.builds(Stanza, st.lists(words, min_size=1, max_size=3).map(tuple), bodies), min_size=1, max_size=3
)
headers = st.builds(encode_header, stanzas, st.just(bytes(32)), st.binary(min_size=16, max_size=16))


def encrypt(content, *keys):
    file = NewFile([Recipient.parse(key.recipient) for key in keys])
    return file.header(Stanza(("other", "kind"), b"x" * 48)) + b"".join(file.payload.encrypted([content]))


def decrypt(data, key, step=70_001):
    """None if the key does not open it, or if it ends within its header."""
    header = parse_header(data)
    if not (payload := header and open_payload(header, [Identity.parse(key.secret)])):
        return None
    pieces = (data[start : start + step] for start in range(header.length, len(data), step))
    return b"".join(map(bytes, payload.decrypted(pieces)))


@pytest.mark.parametrize("size", SIZES)
def test_real_program_reads_ours_and_we_read_its(size, keys):
    content = random.Random(size).randbytes(size)
    ours, theirs = encrypt(content, *keys[:2]), keys[0].encrypt(content)
    assert [keys[0].decrypt(ours), keys[1].decrypt(ours), decrypt(theirs, keys[0])] == [content] * 3
    assert decrypt(ours, keys[2]) is None
    assert plain_bytes(len(theirs) - parse_header(theirs).length) == size


def test_no_change_goes_unnoticed(key):
    data = encrypt(random.Random(1).randbytes(2 * CHUNK_BYTES + 9), key)
    start = parse_header(data).length
    header, *chunks = (
        data[:start],
        *(data[at:][:STORED_CHUNK_BYTES] for at in range(start, len(data), STORED_CHUNK_BYTES)),
    )
    changed = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in [*range(start + 2), len(data) - 1]]
    changed += [
        header,
        data[:-1],
        data + b"x",
        header + chunks[0] + chunks[1],
        header + chunks[1] + chunks[0] + chunks[2],
    ]
    for each in changed:
        with suppress(FormatError):
            assert decrypt(each, key) is None


@given(stanzas, st.binary(min_size=16, max_size=16), st.binary(max_size=9), st.integers(0, 999))
def test_header_is_read_back_and_a_part_of_it_asks_for_more(stanzas, nonce, rest, cut):
    text = encode_header(stanzas, bytes(32), nonce)
    header = parse_header(text + rest)
    assert (list(header.stanzas), header.nonce, header.length) == (stanzas, nonce, len(text))
    assert parse_header(text[: cut % len(text)]) is None


@settings(max_examples=400)
@given(headers, st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b"\n", b" ", b"="]))
def test_header_that_is_accepted_has_only_that_spelling(text, at, removed, added):
    at %= len(text)
    text = text[:at] + added + text[at + removed :]
    with suppress(FormatError):
        if header := parse_header(text):
            assert encode_header(header.stanzas, header.mac, header.nonce) == text[: header.length]


def test_mistyped_keys_are_refused_and_not_quoted(key):
    assert (
        Identity.parse(key.secret.lower()).recipient.text
        == Recipient.parse(key.recipient.upper()).text
        == key.recipient
    )
    for parse, text in ((Recipient.parse, key.recipient), (Identity.parse, key.secret)):
        for bad in (text[:-1], text[:30] + ("3" if text[30] != "3" else "4") + text[31:], "ssh-ed25519 AAAA", ""):
            with pytest.raises(FormatError) as raised:
                parse(bad)
            assert text[20:29] not in str(raised.value)
    with pytest.raises(FormatError, match="weak"):
        Recipient.parse(Recipient(bytes(32)).text)
