"""bbpipe expire: removes old backups, and never one that another needs."""

import argparse

from bbpipe.commands.running import print_json, print_table, s3_of
from bbpipe.plan.settle import absolute_location
from bbpipe.plan.stores import store_at
from pipeline.errors import UsageError, encodable
from stages.stored.chain import backups_in
from stages.stored.expiry import choose_expired, remove_backup


def main(options: argparse.Namespace) -> int:
    if options.keep < 1:
        raise UsageError("--keep must be at least 1", "the last full backup is never removed")
    reasons = choose_expired(backups_in(store_at(absolute_location(options.location), s3_of(options))), options.keep)
    # Newest first, so that no incremental is ever left without its parent.
    for backup in reversed(reasons):
        if not (reasons[backup] or options.dry_run):
            remove_backup(backup)
    rows = [(encodable(backup.store.location), reason) for backup, reason in reasons.items()]
    if options.json:
        kept = [{"location": location, "reason": reason} for location, reason in rows if reason]
        removed = [location for location, reason in rows if not reason]
        print_json({"ok": True, "dry_run": options.dry_run, "kept": kept, "removed": removed})
    elif rows:
        gone = "would remove" if options.dry_run else "removed"
        print_table([["kept" if reason else gone, location, reason or ""] for location, reason in rows])
    return 0
