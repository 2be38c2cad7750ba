"""The parsers that judge a store's answers take any input."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.repository.stores.evidence import FalseAnswer, check_download, root_of

small = st.integers(0, 6)


@given(st.lists(st.sampled_from([b" ", b"\n", b'<?xml version="1.0"?>', b"<!-- Other -->"])), st.binary())
def test_root_is_found_after_any_prolog(prolog, rest):
    assert root_of(b"".join(prolog) + b"<Error>" + rest) == "Error"
    assert root_of(b"text" + rest) == ""


@given(small, small, small, small, small)
def test_only_the_range_that_was_asked_for_passes(first, more, given_first, given_more, beyond):
    size = given_first + given_more + 1 + beyond
    headers = {
        "content-range": f"bytes {given_first}-{given_first + given_more}/{size}",
        "content-length": str(given_more + 1),
    }
    if range(size)[first : first + more + 1] == range(given_first, given_first + given_more + 1):
        check_download(206, f"bytes={first}-{first + more}", headers)
    else:
        with pytest.raises(FalseAnswer):
            check_download(206, f"bytes={first}-{first + more}", headers)


@given(st.text(), st.text())
def test_garbled_headers_never_pass_for_a_later_range(content_range, length):
    with suppress(FalseAnswer):
        check_download(200, "bytes=5-9", {"content-range": content_range, "content-length": length})
        pytest.fail("the answer was believed")
