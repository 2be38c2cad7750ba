"""bbpipe discard: removes an unfinished copy, and the replication slot that its run made."""

import argparse
import os

from msgspec.structs import replace

from bbpipe.commands.output import print_json
from bbpipe.config import Source
from bbpipe.config.load import convert_job, merged
from bbpipe.contracts.tenure import Leftover
from bbpipe.display.base import Display
from bbpipe.operations.settings import store_settings_of, values_of
from bbpipe.pipeline.errors import Problem
from bbpipe.plan.stores import require_present, store_at
from bbpipe.repository.location import Location
from bbpipe.stages.targets.claimant import leftover_backup
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.workdir import leftover_copy


def main(options: argparse.Namespace) -> int:
    values = values_of(options)
    source = convert_job(merged({"source": {"type": "replication"}, "target": {"type": "blackhole"}}, values)).source
    source = source if options.dsn is None else replace(source, dsn=options.dsn)
    location = Location.parse(options.directory)
    if location.is_local and Journal(os.fsencode(location.text)).exists():
        leftover = leftover_copy(location.text)
    else:
        leftover = leftover_backup(require_present(store_at(location.text, store_settings_of(options))))
    slot = give_up(leftover, source if options.dsn is not None or "source" in values else None)
    if slot:
        hint = f"run SELECT pg_drop_replication_slot('{slot}') there"
        Display(verbose=False).show_problem(
            "warning", Problem(f'replication slot "{slot}" is still on the source', hint)
        )
    if options.json:
        print_json({"ok": True, "slot_left": slot})
    return 0


def give_up(leftover: Leftover, source: Source | None) -> str | None:
    """Drop the copy's replication slot on the source, and then remove the copy.

    Without a source, the replication slot cannot be dropped, and its name is returned. Otherwise the result is None.
    """
    if leftover.slot and source:
        from bbpipe.plan.endpoint import endpoint_of
        from bbpipe.server.named_slot import drop_tenure_slot

        drop_tenure_slot(endpoint_of(source), leftover.slot)
    leftover.remove()
    return leftover.slot.name if leftover.slot and not source else None
