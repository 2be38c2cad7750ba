"""Man pages and shell completion, made from the commands' own parsers."""

import argparse
import re
from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import shtab
from argparse_manpage.manpage import Manpage

from bbpipe import __version__, cli
from bbpipe.archiving.hook import arguments as wal_arguments
from bbpipe.basebackup.arguments import HELP
from bbpipe.formats.pages import unpack

# A value that is shown by one of these names is completed as a path.
_FILES = {"FILE", "PATH", "MANIFEST", "LOCATION", "PLACE", "SCRATCH", "FROM", "TO"}
_DIRECTORIES = {"DIR", "DIRECTORY"}
_HELP_LINE = re.compile(r" +(?:(?P<short>-.), )?(?P<long>--[\w-]+)(?:=(?P<value>\S+))?(?: +(?P<help>.+))?")


def parsers() -> list[argparse.ArgumentParser]:
    """One for each command."""
    return [cli.make_parser(), _basebackup_parser(), wal_arguments.make_parser(), _unpack_parser()]


def with_subcommands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand in action.choices.values():
                yield from with_subcommands(subcommand)


def man_page(parser: argparse.ArgumentParser) -> str:
    parser = deepcopy(parser)
    for each in with_subcommands(parser):
        # man wraps the text itself. A line that argparse had begun with a dot or a quote would be lost as a request.
        each.formatter_class = partial(argparse.HelpFormatter, width=10_000)
    page = Manpage(parser, format="single-commands-section")
    summary = (parser.description or "").removesuffix(".")
    page.description = summary[:1].lower() + summary[1:]
    page.source, page.manual = f"bbpipe {__version__}", "bbpipe manual"
    others = [f".BR {other.prog} (1)," for other in parsers() if other.prog != parser.prog]
    page.add_section("see also", "=", "\n".join([*others, "and the manual in", ".I /usr/share/doc/bbpipe"]))
    # The library names two sections by argparse's terms, and leaves the summaries of sub-commands escaped.
    text = str(page).replace(".SH\nPOSITIONAL ARGUMENTS", ".SH COMMANDS").replace(".SH COMMENTS", ".SH NOTES")
    # No option may be hyphenated at the end of a line, nor a usage line be stretched.
    return text.replace("%%", "%").replace(".SH NAME\n", ".nh\n.ad l\n.SH NAME\n")


def completion(parser: argparse.ArgumentParser, shell: str) -> str:
    parser = deepcopy(parser)
    for each in with_subcommands(parser):
        for action in each._actions:
            if action.metavar in _FILES | _DIRECTORIES:
                vars(action)["complete"] = shtab.FILE if action.metavar in _FILES else shtab.DIRECTORY
            elif shell == "zsh" and isinstance(action.metavar, str):
                # shtab passes this on as it is, but for zsh a colon would end it.
                action.metavar = action.metavar.replace(":", r"\:")
    return shtab.complete(parser, shell)


def _basebackup_parser() -> argparse.ArgumentParser:
    """This command reads its options with getopt, as pg_basebackup does. So a parser is made from its --help."""
    name = "bbpipe-basebackup"
    summary, usage, *sections, notes = HELP.format(name=name).split("\n\n")
    description = summary.removeprefix(f"{name} ")
    parser = argparse.ArgumentParser(
        name,
        usage=usage.removeprefix("Usage:").strip(),
        description=description[0].upper() + description[1:],
        epilog=notes,
        add_help=False,
    )
    for section in sections:
        # A description may go on in a line that is indented further.
        title, *lines = re.sub(r"\n {8,}", " ", section).splitlines()
        group = parser.add_argument_group(f"{title.removesuffix(':')} options")
        for line in lines:
            if not (option := _HELP_LINE.fullmatch(line)):
                raise ValueError(f"this line of {name} --help is not an option: {line}")
            flags, value = filter(None, option.group("short", "long")), option["value"]
            if value:
                choices = value.split("|") if re.fullmatch(r"\w+(\|\w+)+", value) else None
                group.add_argument(*flags, metavar=value, choices=choices, help=option["help"])
            else:
                group.add_argument(*flags, action="store_true", help=option["help"])
    return parser


def _unpack_parser() -> argparse.ArgumentParser:
    """This command is kept short, and so has no parser. One is made from its --help."""
    summary, usage, notes = (unpack.__doc__ or "").split("\n\n")
    parser = argparse.ArgumentParser("bbpipe-unpack", usage.removeprefix("usage: "), summary, notes)
    parser.add_argument("files", nargs="*", metavar="FILE", help="an archive, or its numbered objects in their order")
    return parser
