"""Runs rows of the benchmark, and prints the ledger of their goals as Markdown."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from benchmark import (
    archive_rows,
    azure_rows,
    backup_rows,
    chain_rows,
    clone_rows,
    command_rows,
    connection_rows,
    delta_rows,
    distant_rows,
    encryption_rows,
    history_rows,
    incremental_rows,
    lane_rows,
    local_rows,
    memory_rows,
    pages_rows,
    resume_rows,
    size_rows,
)
from benchmark.bench import Bench
from benchmark.chart import draw, draw_terminal
from benchmark.datasets import FULL_ORDERS
from benchmark.finding import Finding
from benchmark.tables import PAGE, ledger, page_table
from harness.account import SCRATCH_ROOT, make_server_dir
from harness.postgres import find_postgres, forget_callers_servers

Row = Callable[[Bench], Iterator[Finding]]
ROWS: dict[str, Row] = {
    "sizes": size_rows.sizes,
    "folder": pages_rows.folder,
    "s3-link": pages_rows.through_link,
    "s3-cpu": pages_rows.store_cpu,
    "map": size_rows.map_cost,
    "clone": clone_rows.clone,
    "replayed": clone_rows.replayed,
    "tls": clone_rows.tls,
    "mptcp": clone_rows.mptcp,
    "capped": connection_rows.capped,
    "sql": connection_rows.sql,
    "lanes": lane_rows.lanes,
    "small-files": clone_rows.small_files,
    "million-files": clone_rows.million_files,
    "empty": clone_rows.empty,
    "memory": clone_rows.memory,
    "file-memory": memory_rows.file_memory,
    "display": clone_rows.display,
    "backup": backup_rows.backup,
    "restore": backup_rows.restore,
    "verify": backup_rows.verify,
    "combine": backup_rows.combine,
    "s3": backup_rows.s3,
    "distant-s3": distant_rows.s3,
    "distant-azure": azure_rows.distant,
    "encryption": encryption_rows.cost,
    "encrypted-lz4": encryption_rows.against_backrest,
    "local": local_rows.full,
    "local-incremental": local_rows.incremental,
    "compared": incremental_rows.local,
    "compared-sql": incremental_rows.over_sql,
    "chain-folder": chain_rows.folder,
    "chain-s3": chain_rows.distant_s3,
    "merge": chain_rows.merge,
    "chain-memory": incremental_rows.memory,
    "page-cache": local_rows.page_cache,
    "latency": local_rows.latency,
    "resume": resume_rows.resume,
    "refresh": resume_rows.refresh,
    "delta": delta_rows.from_server,
    "delta-link": delta_rows.through_link,
    "delta-restore": delta_rows.from_backup,
    "wal-folder": archive_rows.folder,
    "wal-s3": archive_rows.distant_s3,
    "wal-s3-default": archive_rows.distant_s3_default_mode,
    "wal-service": archive_rows.bulk_load,
    "wal-large": archive_rows.large_place,
}
ON_DEMAND: dict[str, Row] = {
    "matrix": backup_rows.matrix,
    "chain": history_rows.chain,
    "release": history_rows.release,
    "change": history_rows.change,
    "commands": command_rows.commands,
}


def main() -> None:
    known = ROWS | ON_DEMAND
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default {', '.join(ROWS)}; on demand {', '.join(ON_DEMAND)}")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each contender (5)")
    parser.add_argument("--orders", type=int, default=FULL_ORDERS, help=f"in shop ({FULL_ORDERS}, which is 2.8 GB)")
    parser.add_argument("--dir", type=Path, default=SCRATCH_ROOT / "bbpipe-bench", help="for data; it is kept")
    parser.add_argument("--against", default="HEAD~", metavar="COMMIT", help="for the row change (HEAD~)")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw an SVG chart too")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw a clone in a terminal too, as SVG")
    parser.add_argument("--last", action="store_true", help="run nothing, and show each row's latest findings")
    parser.add_argument("--page", action="store_true", help="take the rows of docs/performance.md, and print its table")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    forget_callers_servers()
    cache = make_server_dir(options.dir.resolve())
    bench = Bench(find_postgres(), cache, options.rounds, options.orders, options.against)
    by_row: dict[str, list[Finding]] = {}
    for name in options.rows or (PAGE if options.page else ROWS):
        saved = bench.cache / f"{name}.json"
        if not options.last:
            print(f"{name}:", file=sys.stderr)
            saved.write_bytes(msgspec.json.encode(list(known[name](bench))))
        if saved.exists():
            by_row[name] = msgspec.json.decode(saved.read_bytes(), type=list[Finding])
        else:
            print(f"{name}: not run yet", file=sys.stderr)
    findings = [finding for row in by_row.values() for finding in row]
    print(page_table(by_row) if options.page else ledger(findings))
    if options.chart:
        options.chart.write_text(draw(findings))
    if options.picture:
        options.picture.write_text(draw_terminal(clone_rows.screen(bench)), "utf-8")


if __name__ == "__main__":
    main()
