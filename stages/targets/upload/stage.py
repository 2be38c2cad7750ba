"""The stage that uploads archives to a remote store."""

from dataclasses import dataclass
from functools import partial

from bbpipe.contracts.facts import TenureTaken
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.targets.upload.objects import Completion
from bbpipe.stages.targets.upload.parts import Parts, Uploads
from bbpipe.stages.targets.upload.remote_backup import RemoteBackup


@dataclass(kw_only=True)
class Upload(Stage):
    """Takes a ring whose slots are parts. The first of the stages that share a stream also completes its objects."""

    ring: Ring
    uploads: Uploads
    backup: RemoteBackup | None
    """One upload stage of a job has this, and so claims the place and commits the backup."""

    def prepare(self, context: Context) -> None:
        if self.backup:
            self.backup.check(context)

    def run(self, context: Context) -> None:
        uploads, sender = self.uploads, (self.number or 1) - 1
        if self.backup:
            self.backup.claim(context)
        context.wait(TenureTaken)
        await_completion = None
        if not sender:
            follow = partial(Completion(uploads.store, context).follow, uploads.mailbox, uploads.senders)
            await_completion = context.spawn(follow, "complete")
        parts = Parts(uploads, sender, Inbox([self.ring], context), context)
        parts.send_all()
        parts.await_sent()
        if await_completion:
            await_completion()
        if self.backup:
            self.backup.commit(uploads.manifest, context)
