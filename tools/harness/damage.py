"""Does to a stopped data directory what disks, crashes and people do."""

import os
import random
import shutil
from pathlib import Path

from bbpipe.pgformats.layout import is_paged
from harness.account import give_to_server

PAGE_BYTES = 8192
STRAY_FILENODE = "999999"


def paged_files(datadir: Path) -> list[Path]:
    """The relation files and logs of transactions that are not empty, in a fixed order."""
    paths = (Path(folder, name) for folder, _, names in os.walk(datadir, followlinks=True) for name in names)
    return sorted(path for path in paths if is_paged(bytes(path.relative_to(datadir))) and path.stat().st_size)


def put_rubbish(path: Path, page: int, generator: random.Random) -> None:
    with path.open("r+b") as file:
        file.seek(page * PAGE_BYTES)
        file.write(generator.randbytes(PAGE_BYTES))


def add_stray_table(beside: Path) -> Path:
    give_to_server(stray := Path(shutil.copy(beside, beside.with_name(STRAY_FILENODE))))
    return stray


def damage_at_random(datadir: Path, generator: random.Random) -> None:
    """A cut file, an overlong one, a page of rubbish, a missing file and a stray table, among the larger files."""
    files = paged_files(datadir)
    cut, overlong, rotten, missing = generator.sample(sorted(files, key=lambda path: -path.stat().st_size)[:40], 4)
    add_stray_table(next(path for path in files if path.parent.name.isdigit()))
    os.truncate(cut, generator.randrange(cut.stat().st_size))
    with overlong.open("ab") as file:
        file.write(generator.randbytes(generator.randrange(1, 3 * PAGE_BYTES)))
    put_rubbish(rotten, generator.randrange(rotten.stat().st_size // PAGE_BYTES), generator)
    missing.unlink()
