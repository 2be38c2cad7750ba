"""Decides how much of each file a backup takes: all of it, or for an incremental one, only some blocks."""

from collections.abc import Container
from dataclasses import dataclass

from bbpipe.pgformats.incremental import encode_header
from bbpipe.pgformats.relations import PAGE_BYTES, incremental_path, parse_relation_path
from bbpipe.server.changed_blocks import Changes
from bbpipe.stages.sources.live.work import WorkItem


@dataclass(frozen=True)
class Increment:
    changes: Changes
    parent_paths: Container[bytes]

    def narrow(self, file: WorkItem) -> None:
        """Turn the listed file into an incremental file, unless it has to be stored whole."""
        if not file.size or file.size % PAGE_BYTES:
            return
        path = file.entry().manifest_path
        if not (relation := parse_relation_path(path)):
            return
        if path not in self.parent_paths and incremental_path(path) not in self.parent_paths:
            return
        if header := self.changes.to_read(relation, file.size // PAGE_BYTES):
            file.header, file.size = encode_header(header), header.file_bytes
