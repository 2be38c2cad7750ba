"""The filter that refuses a pg_control which the server has cut short."""

from bbpipe.contracts.sink import Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.folders import LINK_HINT
from bbpipe.pipeline.errors import RunError


class RequireWholeControl(Filter):
    """Where pg_control is a link, the server gives no warning, and sends as many bytes as the link's text has."""

    def open(self, entry: Entry) -> None:
        if entry.path == CONTROL_PATH and entry.size < CONTROL_BYTES:
            raise RunError(
                f"the server sent only {entry.size} bytes of {shown(CONTROL_PATH)}, as it does if that is a link",
                LINK_HINT,
            )
        self.onward.open(entry)
