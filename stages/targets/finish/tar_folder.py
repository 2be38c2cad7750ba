"""The tar target in a local folder."""

import os
from dataclasses import dataclass

import msgspec

from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, os_failure
from bbpipe.pipeline.files import sync_path
from bbpipe.pipeline.ledger import ABSOLUTE
from bbpipe.repository.claim import Claimant
from bbpipe.repository.names import UNFINISHED
from bbpipe.repository.stored_file import archive_sizes
from bbpipe.stages.facts import BackupStarted, Recorded
from bbpipe.stages.records import Roots
from bbpipe.stages.targets.finish.layout import Layout, unfit_directory, warn_of_space
from bbpipe.stages.targets.finish.syncer import Syncer


@dataclass(kw_only=True)
class TarFolderLayout(Layout):
    claimant: Claimant
    syncs: bool
    size_is_known: bool
    """It is not for a compressed or incremental backup."""

    def check(self, context: Context) -> None:
        if not self.claimant.check(context):
            RunError.raise_for(unfit_directory(self.path))

    def make_roots(self, context: Context) -> Roots:
        self._claim(context)
        started = context.wait(BackupStarted)
        for path in self.made:
            os.chmod(path, started.directory_mode)
        if self.size_is_known:
            warn_of_space({self.path: started.total_bytes}, "free some space, or set target.compression", context)
        return Roots({MAIN: self.path}, started.directory_mode, self.owner)

    def commit(self, roots: Roots, syncer: Syncer) -> None:
        """pg_verifybackup refuses a folder that holds anything else, so the claim goes first."""
        os.unlink(self._claim_path)
        super().commit(roots, syncer)

    def explain_kept(self, roots: Roots, context: Context) -> None:
        """With the claim, the next run would remove the files."""
        os.unlink(self._claim_path)
        sync_path(self.path)
        super().explain_kept(roots, context)

    def parts(self) -> dict[str, int]:
        return archive_sizes(self.claimant.store.items())

    def renames(self, roots: Roots) -> list[bytes]:
        names = [name.removesuffix(UNFINISHED) for name in os.listdir(self.path) if name.endswith(UNFINISHED)]
        names.sort(key=lambda name: (name == MANIFEST_NAME, name.startswith(b"base.")))
        return [os.path.join(self.path, name) for name in names]

    @property
    def _claim_path(self) -> bytes:
        return os.path.join(self.path, self.claimant.store.claim_name)

    def _claim(self, context: Context) -> None:
        self.claimant.remove_abandoned(context)
        self.make_directory(self.path, 0o700)
        path = self._claim_path
        with self.claimant.store.locked():
            RunError.raise_for(unfit_directory(self.path))
            try:
                with self.published.make(ABSOLUTE, path, lambda: open(path, "xb")) as file:
                    file.write(msgspec.json.encode(self.claimant.claim))
                self.give_away(path)
                for each in dict.fromkeys([path, self.path, *self._changed] if self.syncs else []):
                    sync_path(each)
            except OSError as error:
                raise os_failure("write", path, error) from None
        context.post(Recorded())
