"""Where bbpipe keeps the little that it remembers on a host, outside any place or data directory."""

import os


def state_folder() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "bbpipe")
