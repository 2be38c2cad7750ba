"""bbpipe discard: gives up an unfinished copy."""

import argparse
import os

from msgspec.structs import replace

from bbpipe.commands.running import print_json, s3_of, values_of
from bbpipe.config import Source
from bbpipe.config.load import convert_job, merged
from bbpipe.display.base import Display
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.errors import Problem, RunError
from bbpipe.pipeline.files import busy, exists
from bbpipe.plan.settle import absolute_location, is_local
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.claim import read_claim, remove_unfinished
from bbpipe.repository.stores.base import Store
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.tree import discard, follow_move


def main(options: argparse.Namespace) -> int:
    values = values_of(options)
    source = convert_job(merged({"source": {"type": "replication"}, "target": {"type": "blackhole"}}, values)).source
    source = source if options.dsn is None else replace(source, dsn=options.dsn)
    location, known = (
        absolute_location(options.directory),
        source if options.dsn is not None or "source" in values else None,
    )
    if is_local(location) and Journal(os.fsencode(location)).exists():
        slot = discard_copy(location, known)
    else:
        slot = _discard_archives(store_at(location, s3_of(options)), known)
    if slot:
        hint = f"run SELECT pg_drop_replication_slot('{slot}') there"
        Display(verbose=False).show_problem(
            "warning", Problem(f'replication slot "{slot}" is still on the source', hint)
        )
    if options.json:
        print_json({"ok": True, "slot_left": slot})
    return 0


def _discard_archives(store: Store, source: Source | None) -> str | None:
    backup, claim = Backup.find(store), read_claim(store)
    if not backup or backup.is_plain or backup.manifest or backup.is_finished:
        raise RunError(f"{store.location} holds no unfinished copy", "check the path; nothing was removed")
    if claim and claim.is_alive(store):
        raise busy(store.location)
    slot = _drop_slot(source, claim.slot, claim.system_id) if claim else None
    remove_unfinished(store)
    return slot


def discard_copy(directory: str, source: Source | None) -> str | None:
    """Gives the name of a replication slot that is left because there is no source to drop it on."""
    journal = Journal(os.fsencode(os.path.abspath(directory)))
    if not journal.exists() or exists(os.path.join(journal.directory, CONTROL_PATH)):
        raise RunError(f"{directory} holds no unfinished copy", "check the path; nothing was removed")
    journal.lock()
    state = journal.read()
    follow_move(state, journal.directory)
    slot = _drop_slot(source, state.slot, state.origin.system_id if state.origin else None)
    discard(journal, state)
    return slot


def _drop_slot(source: Source | None, slot: str | None, system_id: int | None) -> str | None:
    if not (slot and source):
        return slot
    from bbpipe.plan.endpoint import endpoint_of
    from bbpipe.stages.server.commands import drop_slot_of_cluster

    drop_slot_of_cluster(endpoint_of(source), slot, system_id)
    return None
