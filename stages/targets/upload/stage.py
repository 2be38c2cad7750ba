"""The stage that uploads archives to a remote store."""

from dataclasses import dataclass

from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.repository.stores.base import RemoteStore
from bbpipe.stages.facts import Recorded
from bbpipe.stages.records import Extent, Mark, decode_records
from bbpipe.stages.spool import new_spool
from bbpipe.stages.targets.upload.parts import Parts, UploadShape
from bbpipe.stages.targets.upload.remote_backup import RemoteBackup


@dataclass(kw_only=True)
class Upload(Stage):
    """Takes a ring of extents. It sends the archives in parts, and holds the manifest back for the commit."""

    ring: Ring
    store: RemoteStore
    shape: UploadShape
    backup: RemoteBackup | None
    """One upload stage of a job has this, and so claims the place and commits the backup."""

    def prepare(self, context: Context) -> None:
        if self.backup:
            self.backup.check(context)

    def run(self, context: Context) -> None:
        if self.backup:
            self.backup.claim(context)
        context.wait(Recorded)
        parts = Parts(self.store, self.shape, context)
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
            parts.finish()
            if self.backup:
                self.backup.commit(manifest, context)
