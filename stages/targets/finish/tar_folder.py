"""The tar target in a local folder."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import BackupStarted, TenureTaken
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, failing_to, spell_set
from bbpipe.pipeline.files import exists, sync_path
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.repository.names import CLAIM_NAME, UNFINISHED, UNFINISHED_SUFFIX
from bbpipe.repository.stored_file import archive_sizes
from bbpipe.stages.targets.claimant import Claimant, lost_archive
from bbpipe.stages.targets.finish.fitness import unfit_directory, warn_of_space
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.site import Site
from bbpipe.stages.targets.finish.syncer import Syncer

if TYPE_CHECKING:
    from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup


@dataclass(kw_only=True)
class TarFolderLayout(Layout):
    site: Site
    claimant: Claimant
    encrypted: "EncryptedBackup | None"
    syncs: bool
    size_is_known: bool
    """False for a compressed or incremental backup, whose size the server's estimate does not give."""

    def check(self, context: Context) -> None:
        if not self.claimant.check(context):
            RunError.raise_for(unfit_directory(self.site.path))

    def make_roots(self, context: Context) -> Roots:
        self._claim(context)
        site, started = self.site, context.wait(BackupStarted)
        for path in site.made:
            os.chmod(path, started.directory_mode)
        if self.size_is_known:
            warn_of_space(
                {site.path: started.total_bytes}, f"free some space, or {spell_set('target.compression')}", context
            )
        return Roots({MAIN: site.path}, started.directory_mode, site.owner)

    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        self.site.sync_changes(roots, syncer)

    def commit(self, context: Context, syncer: Syncer) -> None:
        for path, _ in self.site.ledger.listed({MAIN: self.site.path}):
            if not exists(path):
                raise lost_archive(os.fsdecode(self.site.path), os.fsdecode(os.path.basename(path)))
        if self.encrypted:
            self._add_last_objects(self.encrypted, context)
        else:
            self.site.add_record(archive_sizes(self.claimant.store.items()), context, syncer)
        # pg_verifybackup refuses a folder that holds anything else, so the claim goes first.
        self.claimant.release()
        self.site.publish(self._unfinished(), syncer)

    def leave_unfinished(self, context: Context) -> None:
        if self.encrypted:
            self._add_last_objects(self.encrypted, context)
        # With the claim, the next run would remove the files.
        self.claimant.release()
        self.site.explain_unpublished(self._unfinished(), context)

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        keeps_claim = self.claimant.stays_for_slot(facts, tell, keep_failed=self.site.keep_failed)
        if not keeps_claim and self.claimant.store.exists() and self.claimant.is_in_place():
            self.claimant.release()
        self.site.undo(facts, tell)

    def _add_last_objects(self, encrypted: "EncryptedBackup", context: Context) -> None:
        items = {name.removesuffix(UNFINISHED_SUFFIX): item for name, item in self.claimant.store.items().items()}
        mode = context.wait(BackupStarted).directory_mode & 0o666
        for name, content in encrypted.last_objects(items, context):
            self.site.add_file(name.encode() + UNFINISHED, content, mode, syncs=self.syncs)

    def _unfinished(self) -> list[bytes]:
        """The final names of the files. The main archive and then the manifest come last."""
        names = [name.removesuffix(UNFINISHED) for name in os.listdir(self.site.path) if name.endswith(UNFINISHED)]
        names.sort(key=lambda name: (name == MANIFEST_NAME, name.startswith(b"base.")))
        return [os.path.join(self.site.path, name) for name in names]

    def _claim(self, context: Context) -> None:
        site = self.site
        self.claimant.remove_abandoned(context)
        site.make_directory(site.path, 0o700)
        RunError.raise_for(unfit_directory(site.path))
        self.claimant.take(context)
        with failing_to("write to", site.path):
            site.give_away(os.path.join(site.path, CLAIM_NAME.encode()))
            if self.syncs:
                for path in dict.fromkeys(site.changed):
                    sync_path(path)
        context.post(TenureTaken())
