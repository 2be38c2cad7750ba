"""One table knows what differs between PostgreSQL's versions, and a newer one is refused."""

import re

from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.relay import Message, Relay
from harness.trees import listing


def test_newer_server_gets_a_clear_message(primary, workdir):
    def as_version_20(message):
        is_version = message.kind == b"S" and message.body.startswith(b"server_version\0")
        return Message(b"S", b"server_version\x0020.1\0") if is_version else message

    with Relay(primary.port, rewrite_message=as_version_20) as relay:
        result = bbpipe("clone", relay.dsn, workdir / "copy", check=False)
    assert (result.returncode, listing(workdir)) == (1, {})
    assert "PostgreSQL 20, which is newer than this bbpipe" in result.stderr


def test_only_the_table_of_versions_compares_one_with_a_number():
    folders = ("bbpipe", "stages", "repository", "pgformats", "pipeline")
    modules = [path for folder in folders for path in (CHECKOUT / folder).rglob("*.py")]
    assert [path for path in modules if re.search(r"major *[<>=]=? *1\d\b", path.read_text())] == []
    assert len(modules) > 100
