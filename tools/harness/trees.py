"""Looks at what a run left behind."""

import os
import stat
from hashlib import sha256
from pathlib import Path


def listing(root: Path) -> dict[str, str]:
    """The type and mode of everything below a directory, by relative path."""
    paths = (Path(folder, name) for folder, folders, files in os.walk(root) for name in (*folders, *files))
    return {str(path.relative_to(root)): stat.filemode(path.lstat().st_mode) for path in paths}


def is_running(pid: int) -> bool:
    """A process holds its files and locks until its last thread ends, even if its first is a zombie."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return state != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except OSError:
        return False


def contents(root: Path) -> dict[str, str]:
    """A digest of each file below a directory, by relative path. Links are followed."""
    found: dict[str, str] = {}
    for folder, folders, files in os.walk(root, followlinks=True):
        found |= {str(Path(folder, name).relative_to(root)): "directory" for name in folders}
        for path in (Path(folder, name) for name in files):
            found[str(path.relative_to(root))] = sha256(path.read_bytes()).hexdigest() if path.is_file() else "other"
    return found
