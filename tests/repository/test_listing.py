"""A listing gives back what its manifest says."""

import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.checksums import DIGEST_BYTES, digest_of
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.listing import Listing, read_summary
from bbpipe.repository.stored_file import StoredFile
from bbpipe.repository.stores.folder import Folder

PATHS = st.lists(st.sampled_from([b"/", b"1", b"INCREMENTAL.", b"\xff"]), min_size=1, max_size=4).map(b"".join)
SIZES = st.sampled_from([0, 255, 256, 8192, (1 << 62) - 1])


@given(st.lists(st.tuples(PATHS, SIZES, st.sampled_from(list(DIGEST_BYTES))), max_size=12))
def test_listing_has_the_last_entry_of_each_path_and_marks_each_apart(entries):
    files = [ManifestFile(path, size, algorithm, digest_of(algorithm, path)) for path, size, algorithm in entries]
    encoder, by_path = ManifestEncoder(1), {file.path: file for file in files}
    data = b"".join(map(encoder.add, files)) + encoder.finish([WalRange(1, 40, 80)])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "manifest").write_bytes(data)
        manifest = StoredFile(Folder(folder), (Piece(b"manifest", 0, len(data)),))
        listing = Listing(manifest)
        assert listing.summary == read_summary(manifest)
    assert {path: listing.get(path) for path in listing} == by_path
    assert dict(listing.sizes()) == {path: file.size for path, file in by_path.items()}
    assert sorted(map(listing.number, listing)) == list(range(listing.count))
    seen = list(by_path)[::2]
    assert all(map(listing.see, seen)) and not any(map(listing.see, seen))
    assert set(listing.unseen()) == by_path.keys() - seen
    assert (listing.get(b"absent"), b"absent" in listing) == (None, False)
