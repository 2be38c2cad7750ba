"""Turns the manifest of an incremental backup into that of the directory that it was applied to."""

from collections.abc import Container, Iterator, Mapping

from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.layout import is_refreshed
from bbpipe.pgformats.manifest import ManifestFile, with_content
from bbpipe.pgformats.relations import whole_path
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.workdir.journal_format import State
from bbpipe.workdir.kept import KeptFile
from bbpipe.workdir.tree import RootPaths, is_own, walk


def as_in_directory(
    state: State, label: bytes, reused: Mapping[bytes, KeptFile], file: ManifestFile
) -> ManifestFile | None:
    """The manifest's entry for the file as it now lies in the directory, or None if the directory did not take it.

    An unchanged file gets the checksum that it had on arrival, and a patched or unknown one only its size.
    """
    path = whole_path(file.path)
    if state.has_own_configuration and not is_refreshed(path):
        return None
    if file.path == LABEL_PATH:
        return with_content(file, label)
    if kept := reused.get(path):
        return ManifestFile(kept.path, kept.size, kept.algorithm, kept.digest, file.modified)
    return file


def standbys_own_files(state: State, roots: RootPaths, brought: Container[bytes]) -> Iterator[ManifestFile]:
    """Manifest entries for the configuration, certificates and logs that a refreshed standby has kept as its own."""
    if not state.has_own_configuration:
        return
    for path, entry in walk(roots):
        if not (is_own(state, path) or path in brought or path.startswith(JOURNAL_NAME)) and entry.is_file():
            yield ManifestFile(path, entry.stat().st_size, "none", b"")
