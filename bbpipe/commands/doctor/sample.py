"""A commented config for backups on this host, with the sizes that bbpipe would choose here."""

import json
import os
from contextlib import suppress

from psycopg.conninfo import make_conninfo

from bbpipe.commands.doctor.observation import Observation
from bbpipe.config import Io, Job
from bbpipe.pipeline.errors import RunError, encodable
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import find_limits
from bbpipe.plan.endpoint import endpoint_of
from bbpipe.plan.sources.local import find_pgdata
from bbpipe.server.endpoint import parse_dsn
from bbpipe.sizing.reading import polite_cpus, size_reads
from bbpipe.sizing.tuning import choose_tuning

_TEMPLATE = """\
# Backs up the PostgreSQL server on this host: bbpipe run --config THIS_FILE
# Sized for {host}.

[source]
type = "local"
# Put a password in ~/.pgpass, not here.
dsn = {dsn}
{pgdata}
# Build on the latest backup beside the target. Even where WAL summaries would do, compare every page once a week.
incremental_from = "latest"
compare_after_days = 6.5
# A damaged page still gives exit 3, but the backup is finished, and marked.
allow_damaged_pages = true
# max_rate = "800MB/s"

[target]
type = "tar"
# A folder or s3://bucket/prefix. {{time}} is the start, in UTC.
path = {path}
compression = "pages"

[merge]
# Make a new full backup out of the chain, without the server, once it has this many incremental backups.
after_incrementals = 14

[io]
# The data directory is on {storage}.
read_size = "{read_kibibytes}KiB"
# Half the CPUs, or all of them on a very small host or one with dense NVMe.
compressors = {compressors}
# All rings together.
memory = "{memory_mebibytes}MiB"
# Against 100 for other work.
cpu_weight = 25
# "off" reads through the page cache, which evicts the data that queries use.
direct = "auto"
"""


def write_config(file_path: str, job: Job, place: str) -> Observation:
    source, place = job.source, place or "/var/backups/postgresql"
    pgdata = source.pgdata or os.environ.get("PGDATA")
    if source.dsn:
        with suppress(RunError):
            pgdata = find_pgdata(job, endpoint_of(source))
    options = {name: value for name, value in parse_dsn(source.dsn, {}).items() if "password" not in name}
    limits, storage = find_limits(), find_geometry(pgdata or "/var/lib/postgresql")
    text = _TEMPLATE.format(
        host=limits.describe(),
        dsn=_text(make_conninfo("", **options)),
        pgdata=f"pgdata = {_text(pgdata)}" if pgdata else '# pgdata = "/var/lib/postgresql/18/main"',
        path=_text(place if "{time}" in place else f"{place}/{{time}}"),
        storage=" ".join(storage.describe().split()),
        read_kibibytes=size_reads(Io(), [storage], limits)[0].read_bytes >> 10,
        compressors=min(64, polite_cpus(limits)),
        memory_mebibytes=choose_tuning(Io(), [find_geometry(place)], limits, shares_host=True).memory_bytes >> 20,
    )
    with open(file_path, "x", encoding="utf-8") as file:
        file.write(text)
    return Observation("config", "ok", f"written to {file_path}")


def _text(value: str) -> str:
    """Quote a value for TOML. A JSON string is valid TOML, except that TOML also needs DEL to be escaped."""
    return json.dumps(encodable(value), ensure_ascii=False).replace("\x7f", "\\u007f")
