"""Two public data sets, on which no codec is tuned. tools/install unpacks them from their packages."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from psycopg.sql import SQL, Identifier

from benchmark.datasets import Dataset
from harness.cluster import Cluster
from harness.postgres import tools_dir

_TYPES = {"integer": r"-?\d{1,9}", "numeric": r"-?\d*\.?\d+", "date": r"\d{4}-\d\d-\d\d", "text": r".*"}
"""A column gets the first type that all its values fit."""
_BASEBALL_KEYS = (("playerID", "yearID"), ("teamID", "yearID"))
_WORDNET_PARTS = ("noun", "verb", "adj", "adv")


def baseball() -> Dataset:
    """Sean Lahman's Baseball Databank 2021.2 (CC BY-SA 3.0): 27 tables, mostly of small numbers."""

    def fill(cluster: Cluster) -> None:
        with zipfile.ZipFile(tools_dir() / "lahman/lahman/data/_source.zip") as archive:
            for path in sorted(map(Path, archive.namelist())):
                if path.match("core/*.csv"):
                    _load_csv(cluster, path.stem, archive.read(str(path)).decode())
        cluster.sql("VACUUM (FREEZE, ANALYZE)")

    return Dataset("baseball", fill)


def _load_csv(cluster: Cluster, name: str, text: str) -> None:
    header, *rows = csv.reader(io.StringIO(text))
    table = Identifier(name)
    columns = [
        SQL("{} {}").format(Identifier(column), SQL(_type_of(values)))
        for column, values in zip(header, zip(*rows, strict=True), strict=True)
    ]
    with cluster.connect() as connection:
        connection.execute(SQL("CREATE TABLE {} ({})").format(table, SQL(", ").join(columns)))
        with connection.cursor().copy(SQL("COPY {} FROM STDIN").format(table)) as copy:
            for row in rows:
                copy.write_row([value or None for value in row])
        for key in _BASEBALL_KEYS:
            if set(key) <= set(header):
                connection.execute(SQL("CREATE INDEX ON {} ({})").format(table, SQL(", ").join(map(Identifier, key))))


def _type_of(values: Sequence[str]) -> str:
    present = set(values) - {""}
    return next(name for name, form in _TYPES.items() if all(re.fullmatch(form, value) for value in present))


def wordnet() -> Dataset:
    """Princeton University's WordNet 3.0: English words with their definitions and examples, so mostly text."""

    def fill(cluster: Cluster) -> None:
        with cluster.connect() as connection:
            connection.execute("CREATE TABLE synsets (id integer, part text, words text[], gloss text)")
            with connection.cursor().copy("COPY synsets FROM STDIN") as copy:
                for synset in _synsets():
                    copy.write_row(synset)
            connection.execute("""
                ALTER TABLE synsets ADD PRIMARY KEY (part, id);
                CREATE TABLE senses AS SELECT word, part, id AS synset FROM synsets, unnest(words) AS word;
                CREATE INDEX ON senses (word);
                CREATE INDEX ON synsets USING gin (to_tsvector('english', gloss));
            """)
            connection.execute("VACUUM (FREEZE, ANALYZE)")

    return Dataset("wordnet", fill)


def _synsets() -> Iterator[tuple[int, str, list[str], str]]:
    """Reads the files that wndb(5) describes. Their indented lines are the licence."""
    for part in _WORDNET_PARTS:
        for line in (tools_dir() / f"wordnet-base/usr/share/wordnet/data.{part}").read_text().splitlines():
            if not line.startswith(" "):
                head, _, gloss = line.partition(" | ")
                offset, _, _, count, *rest = head.split()
                words = [word.replace("_", " ") for word in rest[: 2 * int(count, 16) : 2]]
                yield int(offset), part, words, gloss.strip()
