"""The stage that uploads archives to S3."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import msgspec

from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import busy
from bbpipe.pipeline.messages import Alone, Fact, Facts, Notice, Phase, Signalled
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.repository.claim import Claimant, read_claim, remove_unfinished
from bbpipe.repository.stored_file import archive_sizes
from bbpipe.repository.stores.s3 import Prefix
from bbpipe.repository.stores.s3_service import S3Error
from bbpipe.stages.described import store_record
from bbpipe.stages.facts import Recorded, Synced
from bbpipe.stages.records import Extent, Mark, decode_records
from bbpipe.stages.spool import new_spool
from bbpipe.stages.targets.upload.clean_up import clean_up
from bbpipe.stages.targets.upload.parts import OpenUpload, Parts

CLAIM_NAME = Prefix.claim_name


class Claiming(Fact, frozen=True):
    pass


@dataclass(kw_only=True)
class Upload(Stage):
    """The stage that `commits` also claims the prefix, and cleans up for the others."""

    name: str
    ring: Ring
    store: Prefix
    part_bytes: int
    parts_in_flight: int
    commits: bool
    keep_failed: bool
    claimant: Claimant

    def prepare(self, context: Context) -> None:
        if self.commits and not self.claimant.check(context) and (self.store.items() or self.store.folders()):
            raise RunError(f"{self.store.location} is not empty", "choose another prefix, or put {time} in target.path")

    def run(self, context: Context) -> None:
        if self.commits:
            self._claim(context)
        context.wait(Recorded)
        parts = Parts(self.store, self.part_bytes, self.parts_in_flight, context)
        with new_spool() as manifest:
            for slot in Inbox([self.ring], context).slots(parts.collect):
                for record in decode_records(slot.records):
                    if isinstance(record, Mark):
                        parts.mark(record)
                    elif isinstance(record, Extent):
                        data = slot.area[record.start : record.start + record.length]
                        if record.path == MANIFEST_NAME:
                            manifest.write(data)
                        else:
                            parts.take(record, data)
                        context.meter.add_bytes(record.length)
            if self.commits:
                self._abort_stray_uploads(context)
                self._commit_unless_stuck(manifest, context)

    def undo(self, facts: Facts, tell: Callable[[Notice], None], *, keep_files: bool) -> None:
        if self.commits and facts.latest(Claiming):
            clean_up(self.store, facts, lambda: self._undo(facts, keep_files=keep_files))

    def _undo(self, facts: Facts, *, keep_files: bool) -> None:
        if not (
            facts.latest(Recorded) or ((claim := read_claim(self.store)) and claim.token == self.claimant.claim.token)
        ):
            return
        self.store.remove([MANIFEST_NAME])
        for upload in facts.all(OpenUpload):
            # If this fails, so will the search for others.
            with suppress(RunError):
                self.store.abort_upload(upload.name, upload.upload_id)
        if not (keep_files or self.keep_failed):
            remove_unfinished(self.store)
            return
        self.store.abort_uploads()
        if not keep_files:
            self.store.touch(CLAIM_NAME)

    def _claim(self, context: Context) -> None:
        self.claimant.remove_abandoned(context)
        context.post(Claiming())
        token = msgspec.json.encode(self.claimant.claim)
        try:
            self._put(CLAIM_NAME, token, IfNoneMatch="*")
        except S3Error as error:
            if error.code == "NotImplemented":
                context.notice("this store has no conditional writes, so two runs into one prefix would collide")
                self._put(CLAIM_NAME, token)
            elif error.code not in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise
        if read_claim(self.store) != self.claimant.claim:
            raise busy(self.store.location)
        if set(self.store.items()) != {CLAIM_NAME}:
            self.store.remove([CLAIM_NAME])
            raise RunError(f"another run has written to {self.store.location}", "choose another prefix")
        context.post(Recorded())

    def _commit_unless_stuck(self, manifest: IO[bytes], context: Context) -> None:
        """A signal does not cancel a commit, but it must not have to wait for the end of an outage."""
        patience = self.store.service.patience
        if not patience.finish(lambda: self._commit(manifest, context), lambda: context.latest(Signalled) is not None):
            raise RunError(
                f"stopped by a signal, while the store did not serve the commit of {self.store.location}",
                "when the store works again, see with `bbpipe list` whether the backup is finished",
            )

    def _abort_stray_uploads(self, context: Context) -> None:
        """A request to start an upload that was retried may have started two."""
        context.post(Phase("committing"))
        context.wait(Alone)
        try:
            self.store.abort_uploads()
        except RunError as error:
            hint = "allow s3:ListBucketMultipartUploads" if isinstance(error, S3Error) else error.hint
            context.warn(f"could not look for stray uploads: {error.message}", hint)

    def _commit(self, manifest: IO[bytes], context: Context) -> None:
        since, is_whole = time.monotonic(), context.may_commit()
        if is_whole:
            store_record(manifest, archive_sizes(self.store.items()), context)
        self._put(MANIFEST_NAME if is_whole else CLAIM_NAME, manifest)
        if is_whole:
            self.store.remove([CLAIM_NAME])
        else:
            hint = f"to use them anyway, rename {CLAIM_NAME.decode()} to {MANIFEST_NAME.decode()}"
            context.warn(f"the objects in {self.store.location} are kept, unfinished", hint)
        context.post(Synced(time.monotonic() - since))

    def _put(self, name: bytes, body: bytes | IO[bytes], **conditions: str) -> None:
        self.store.send("put_object", name, body, **self.store.encryption, **conditions)
