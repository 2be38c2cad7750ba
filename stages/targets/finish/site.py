"""The directory that a local target is made in. It knows what this run has made there, and can publish or remove it."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from bbpipe.contracts.directives import Owner, Roots
from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter, glimpse
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import failing_to
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.ledger import ABSOLUTE, Ledger
from bbpipe.pipeline.messages import Facts, Notice, RunEnded
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.names import UNFINISHED, UNFINISHED_SUFFIX
from bbpipe.stages.deferred.described import store_record
from bbpipe.stages.deferred.spool import new_spool
from bbpipe.stages.targets.finish.syncer import Syncer


@dataclass(kw_only=True)
class Site:
    path: bytes
    owner: Owner | None
    keep_failed: bool
    ledger: Ledger = field(default_factory=Ledger)
    """All that the finisher and the writers make."""
    published: Ledger = field(default_factory=Ledger)
    """The final names that the commit has given. A failure removes these even if the other files are kept."""
    made: list[bytes] = field(default_factory=list)
    """The directories that the finisher has made."""
    changed: list[bytes] = field(default_factory=list)
    """What the finisher has made or changed, and has yet to sync."""

    def make_directory(self, path: bytes, mode: int) -> None:
        """Make it with its parents, unless it is there."""
        for each in absent_directories(path):
            with failing_to("create", each):
                self.ledger.make(ABSOLUTE, each, partial(os.mkdir, each, mode), directory=True)
                self.give_away(each)
            self.made.append(each)
            self.changed += [each, os.path.dirname(each)]

    def add_file(self, name: bytes, content: IO[bytes], mode: int, *, syncs: bool) -> None:
        path = os.path.join(self.path, name)
        with failing_to("write", path):
            fd = self.ledger.make(ABSOLUTE, path, partial(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
            with open(fd, "wb") as file:
                self.give_away(path)
                content.seek(0)
                shutil.copyfileobj(content, file)
                file.flush()
                if syncs:
                    os.fsync(fd)

    def give_away(self, path: bytes) -> None:
        if self.owner:
            os.chown(path, self.owner.uid, self.owner.gid, follow_symlinks=False)

    def sync_changes(self, roots: Roots, syncer: Syncer) -> None:
        syncer.sync(dict.fromkeys([*self.changed, *roots.paths.values()]))

    def add_record(self, archive_sizes: Mapping[str, int], context: Context, syncer: Syncer) -> None:
        """Put the backup's record into its manifest, if it has one."""
        path = os.path.join(self.path, MANIFEST_NAME + UNFINISHED)
        if exists(path):
            with failing_to("write", path), open(path, "r+b") as manifest:
                store_record(manifest, archive_sizes, context)
            syncer.sync([path])

    def rewrite_manifest(
        self, rewrite: Callable[[ManifestFile], ManifestFile | None], added: Sequence[ManifestFile] = ()
    ) -> None:
        """Change the entries of the unfinished manifest, if there is one. `add_record` syncs it."""
        if not exists(path := os.path.join(self.path, MANIFEST_NAME + UNFINISHED)):
            return
        with open(path, "r+b") as manifest, new_spool() as rewritten:
            rewriter = ManifestRewriter(ManifestEncoder(glimpse(manifest.read(MIB), b"").system_id), rewrite)
            manifest.seek(0)
            rewritten.writelines(map(rewriter.feed, iter(partial(manifest.read, MIB), b"")))
            rewritten.write(rewriter.finish(added))
            manifest.seek(0)
            rewritten.seek(0)
            shutil.copyfileobj(rewritten, manifest)
            manifest.truncate()

    def publish(self, paths: Sequence[bytes], syncer: Syncer) -> None:
        """Give unfinished files these final names, in order. The last rename finishes the target."""
        for path in paths:
            with failing_to("rename", path + UNFINISHED):
                self.published.make(ABSOLUTE, path, partial(os.rename, path + UNFINISHED, path))
            syncer.sync([os.path.dirname(path)])

    def explain_unpublished(self, paths: Sequence[bytes], context: Context) -> None:
        names = " and ".join(os.fsdecode(os.path.relpath(path, self.path)) for path in paths)
        context.warn(
            f"the files in {os.fsdecode(self.path)} are kept, unfinished",
            f'to use them anyway, take "{UNFINISHED_SUFFIX}" off the names of {names or "any files that have it"}',
        )

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        """Remove all that this run has made, unless it is to be kept."""
        if facts.posted(RunEnded).keeps_files:
            return
        self.unpublish()
        if not self.keep_failed:
            self.remove_made(facts)
        elif facts.latest(Roots):
            tell(Notice("notice", f"the unfinished files in {os.fsdecode(self.path)} are kept, as asked"))

    def unpublish(self) -> None:
        self.published.remove_all({})

    def remove_made(self, facts: Facts) -> None:
        roots = facts.latest(Roots)
        self.ledger.remove_all(roots.paths if roots else {})


def absent_directories(path: bytes) -> list[bytes]:
    """What it takes to make this directory, from the top down."""
    return [] if os.path.isdir(path) else [*absent_directories(os.path.dirname(path)), path]
