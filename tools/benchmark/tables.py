"""Prints findings as Markdown: the ledger of all goals, and the table of docs/performance.md."""

from collections.abc import Iterable, Mapping, Sequence

from benchmark.finding import Finding

PAGE = {
    "sizes": ["size, shop", "size, aged shop", "size, baseball", "size, WordNet"],
    "folder": [
        "local backup of shop in `pages`",
        "local backup of aged shop in `pages`",
        "restore of shop from `pages`",
        "restore of aged shop from `pages`",
        "restore of shop from `pages`: the disk",
    ],
    "compared": [
        "compared incremental, 1% changed: stored, without the map",
        "compared incremental, 1% changed: stored",
        "local compared incremental, 1% changed",
        "local compared incremental, 1% changed: the disk",
    ],
    "compared-sql": [
        "compared incremental over SQL, 1% changed: on the link",
        "compared incremental over SQL, 1% changed",
    ],
    "chain-folder": [
        "restore of a full and 30 incrementals from a folder",
        "restore of a full and 30 incrementals",
    ],
    "chain-s3": ["restore of a full and 30 incrementals from a distant S3"],
    "merge": ["merge of a full and 30 incrementals"],
    "s3-link": [
        "backup of shop to S3 at 500 Mbit/s",
        "backup of aged shop to S3 at 500 Mbit/s",
        "restore of shop from S3 at 500 Mbit/s",
        "restore of aged shop from S3 at 500 Mbit/s",
    ],
    "encrypted-lz4": ["encrypted local backup, lz4", "restore from encrypted lz4"],
    "clone": ["clone", "clone: client CPU"],
    "tls": ["clone over TLS"],
    "capped": ["clone at 25 MB/s a connection: 8 connections"],
    "refresh": ["refresh with 2% of the blocks changed"],
    "delta-link": ["delta through 200 Mbit/s, 2% differs"],
    "delta-restore": ["delta from lz4, one table of 5% differs"],
    "wal-s3": ["push 200 segments to a distant S3", "fetch 200 segments from a distant S3"],
}
"""By row, the findings that the page shows. Each is the first that has this text as its `key` or its `work`."""


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([f"| {' | '.join(head)} |", "|" + "---|" * len(head), *(f"| {' | '.join(row)} |" for row in rows)])


def ledger(findings: Sequence[Finding]) -> str:
    verdicts = {None: "", True: "yes", False: "**no**"}
    rows = ([each.work, each.ours, each.reference, each.result, each.goal, verdicts[each.met]] for each in findings)
    goals = [each for each in findings if each.met is not None]
    missed = [f"- {each.work}: {each.result or each.ours} (goal {each.goal})" for each in goals if not each.met]
    table = _table(["work", "bbpipe", "reference", "result", "goal", "met"], rows)
    count = f"{len(goals) - len(missed)} of {len(goals)} goals are met."
    return "\n".join([table, "", f"{count} Missed:" if missed else count, *missed])


def page_table(findings: Mapping[str, Sequence[Finding]]) -> str:
    """`findings` are by row."""
    shown = [
        (row, next(each for each in findings[row] if key in (each.key, each.work)))
        for row, keys in PAGE.items()
        if row in findings
        for key in keys
    ]
    rows = ([each.work, each.ours, each.reference, each.result, f"`{row}`"] for row, each in shown)
    return _table(["work", "bbpipe", "against", "result", "row"], rows)
