"""Decides by the WAL summaries how much of each file an incremental backup takes."""

from collections.abc import Container
from dataclasses import dataclass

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
        file.narrow_to(self.changes.to_read(relation, file.size // PAGE_BYTES))
