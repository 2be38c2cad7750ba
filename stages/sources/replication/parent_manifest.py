"""The manifests that are uploaded to the server, to ask for an incremental backup.

The server sends whole what the manifest lacks. It looks only at which relation files there are, and at the WAL ranges.
"""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter
from bbpipe.pgformats.relations import parse_relation_path
from bbpipe.server.changed_blocks import Changes
from bbpipe.workdir.journal_format import State

if TYPE_CHECKING:
    from bbpipe.repository.stored_file import StoredFile

FILES_PER_PIECE = 1000


def manifest_of_parent(manifest: "StoredFile", system_id: int | None, truncations: Changes) -> Iterator[bytes]:
    """An earlier backup's manifest, without the files that the server might send wrongly in part."""

    def if_it_may_come_in_part(entry: ManifestFile) -> ManifestFile | None:
        file = parse_relation_path(entry.path)
        return entry if file and truncations.may_ask_server(file) else None

    return ManifestRewriter(ManifestEncoder(system_id), if_it_may_come_in_part).pieces(manifest.chunks())


def manifest_of_kept(state: State) -> Iterator[bytes]:
    """A manifest of the files that a target directory keeps, as if they were a backup that started at the baseline."""
    assert state.origin and state.baseline
    encoder, files = ManifestEncoder(state.origin.system_id), (file for file, _ in state.kept.with_high_waters())
    while batch := list(islice(files, FILES_PER_PIECE)):
        yield b"".join(encoder.add(ManifestFile(file.path, file.size, "none", b"")) for file in batch)
    yield encoder.finish([WalRange(state.baseline.timeline, state.baseline.lsn, state.baseline.lsn)])
