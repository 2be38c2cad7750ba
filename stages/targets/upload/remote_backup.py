"""The steps that a tar backup in a remote store takes only once: its claim, its commit, and its clean-up."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING

from bbpipe.contracts.facts import Claiming, Phase, Step, Synced, TenureTaken
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, UsageError, spell
from bbpipe.pipeline.messages import Alone, Facts, Notice, RunEnded, Signalled, handle_stop_signals
from bbpipe.repository.claim import remove_unfinished
from bbpipe.repository.names import (
    STORED_MANIFEST_NAME,
    UNFINISHED_MANIFEST_NAME,
    is_backup_content,
)
from bbpipe.repository.stored_file import archive_sizes
from bbpipe.repository.stores.base import Content, Item, RemoteStore
from bbpipe.stages.deferred.described import store_record
from bbpipe.stages.targets.claimant import Claimant, lost_archive
from bbpipe.stages.targets.upload.objects import OpenUpload, Uploaded

if TYPE_CHECKING:
    from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup


@dataclass(kw_only=True)
class RemoteBackup:
    """Archives have their final names from the start. Putting the manifest is the one step that finishes them."""

    store: RemoteStore
    claimant: Claimant
    keep_failed: bool
    encrypted: "EncryptedBackup | None" = None

    def check(self, context: Context) -> None:
        if not self.claimant.check(context) and (self.store.items() or self.store.folders()):
            hint = f"choose another prefix, or put {{time}} in {spell('target.path')}"
            raise RunError(f"{self.store.location} is not empty", hint)

    def claim(self, context: Context) -> None:
        self.claimant.remove_abandoned(context)
        self.claimant.take(context)
        context.post(TenureTaken())

    def commit(self, manifest: IO[bytes], context: Context) -> None:
        """Put the manifest, once all other stages have ended.

        A signal does not cancel the commit, but it does end the wait for a store that is out.
        """
        context.post(Phase(Step.COMMITTING))
        context.wait(Alone)
        self._abort_stray_uploads(context)
        work = partial(self._put_manifest, manifest, context)
        if not self.store.patience.finish(work, is_stopping=lambda: context.latest(Signalled) is not None):
            raise RunError(
                f"stopped by a signal, while the store did not serve the commit of {self.store.location}",
                "when the store works again, see with `bbpipe list` whether the backup is finished",
            )

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        if facts.latest(Claiming):
            keeps_claim = self.claimant.stays_for_slot(facts, tell, keep_failed=self.keep_failed)
            _clean_up(self.store, facts, partial(self._undo, facts, keeps_claim=keeps_claim))

    def _abort_stray_uploads(self, context: Context) -> None:
        """Abort the uploads that are still open. A request to start one may have started two, if it was retried."""
        try:
            self.store.abort_uploads()
        except RunError as error:
            context.warn(f"could not look for stray uploads: {error.message}", error.hint)

    def _put_manifest(self, manifest: IO[bytes], context: Context) -> None:
        since = time.monotonic()
        may_commit = context.may_commit()
        if self.encrypted:
            for name, content in self.encrypted.last_objects(self._checked_items(context), context):
                if name == STORED_MANIFEST_NAME:
                    manifest = content
                else:
                    self.store.put(name, content)
        elif may_commit:
            if not manifest.seek(0, os.SEEK_END):
                message = f"a backup in {self.store.location} needs a manifest, and this one has none"
                raise UsageError(message, "copy it to a folder instead")
            store_record(manifest, archive_sizes(self._checked_items(context)), context)
        if may_commit:
            self.store.put(STORED_MANIFEST_NAME, manifest)
            self.claimant.release()
        else:
            self._keep_unfinished(manifest)
            hint = f"to use them anyway, rename {UNFINISHED_MANIFEST_NAME} to {STORED_MANIFEST_NAME}"
            context.warn(f"the objects in {self.store.location} are kept, unfinished", hint)
        context.post(Synced(time.monotonic() - since))

    def _checked_items(self, context: Context) -> dict[str, Item]:
        """The backup's objects in the store. Raises unless they are just those that this run has uploaded."""
        items = {name: item for name, item in self.store.items().items() if is_backup_content(name)}
        stored = {name: item.size for name, item in items.items()}
        uploaded = {name: size for each in context.all(Uploaded) for name, size in each.sizes.items()}
        for name in sorted(stored.keys() | uploaded.keys()):
            if stored.get(name) != uploaded.get(name):
                raise lost_archive(self.store.location, name)
        return items

    def _keep_unfinished(self, manifest: Content) -> None:
        """Leave the archives to the user, with an unfinished manifest in place of the claim.

        With the claim, the next run would remove them. With neither, they would look finished.
        """
        self.store.put(UNFINISHED_MANIFEST_NAME, manifest)
        self.claimant.release()

    def _undo(self, facts: Facts, *, keeps_claim: bool) -> None:
        if not self.claimant.holds_place(facts):
            return
        self.store.remove([STORED_MANIFEST_NAME])
        for upload in facts.all(OpenUpload):
            # If this fails, so will the search for others.
            with suppress(RunError):
                if upload.upload_id:
                    self.store.abort_upload(upload.name, upload.upload_id)
        if facts.posted(RunEnded).keeps_files:
            self.store.abort_uploads()
        elif self.keep_failed:
            self.store.abort_uploads()
            self._keep_unfinished(b"")
        else:
            remove_unfinished(self.store, keeps_claim=keeps_claim)


def _clean_up(store: RemoteStore, facts: Facts, work: Callable[[], None]) -> None:
    """Run `work`, and give all of it as long as one request would get. After a stop signal, no outage is waited out."""
    # Making the client takes a while, which is not to be mistaken for a silent store.
    store.connect()
    deadline = time.monotonic() + store.give_up_seconds
    hint = f"when the store works again, run `bbpipe discard {store.location}`"
    was_signalled, signals = facts.latest(Signalled) is not None, list[int]()
    # The supervisor no longer listens for stop signals.
    with handle_stop_signals(lambda number, _: signals.append(number)):
        if not store.patience.finish(work, lambda: was_signalled or bool(signals) or time.monotonic() > deadline):
            raise RunError(f"the store does not serve requests for {store.location}", hint)
