"""The help of every program can be read on a narrow terminal."""

from bbpipe.cli import make_parser
from harness.command import bbpipe


def test_help_fits_80_columns():
    parser = make_parser()
    [commands] = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    texts = [each.format_help() for each in (parser, *commands.values())]
    texts.append(bbpipe("--help", program="bbpipe-basebackup").stdout)
    texts += [bbpipe(*words, "--help", program="bbpipe-wal").stdout for words in ([], ["push"], ["fetch"])]
    assert [line for text in texts for line in text.splitlines() if len(line) > 80] == []
    assert len(texts) > 15
