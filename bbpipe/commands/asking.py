"""Asks for the server's password, and what a copy is for, where there is a person to ask."""

import argparse
import os
import sys
from collections.abc import Sequence

from bbpipe.display.base import write_stderr
from bbpipe.pgconf.archiving import ROLE_NEEDED
from bbpipe.pipeline.errors import Problem


class Unanswered(Exception):
    """A run has ended, with nothing changed, on a question that the user can answer here and now."""

    def __init__(self, question: Problem) -> None:
        self.question = question


def may_ask_for_password(options: argparse.Namespace) -> bool:
    """It is asked for once, and only by a command that has the option to forbid that."""
    is_allowed = not getattr(options, "no_password", True) and "password" not in options
    return is_allowed and os.isatty(0)


def ask_for_password() -> str:
    import getpass

    try:
        return getpass.getpass()
    except EOFError:
        return ""


def question_to_ask(problems: Sequence[Problem], options: argparse.Namespace) -> Problem | None:
    """A caller that reads JSON is a program, even if it has a terminal."""
    is_for_person = not options.json and getattr(options, "progress", None) != "json"
    if not (is_for_person and os.isatty(0) and os.isatty(2)):
        return None
    return next((problem for problem in problems if problem.code == ROLE_NEEDED), None)


def ask_for_role(question: Problem) -> list[str]:
    """Return the settings of the answer, as --set takes them. There is no default, and an empty line gives none."""
    answers = {}
    write_stderr(f"bbpipe: {question.message}\n")
    for choice in question.choices:
        [setting] = choice.settings
        word = setting.removeprefix("target.").replace("_", "-")
        answers[word] = f"{setting}=true"
        write_stderr(f"  {word:<11} to {choice.outcome}\n")
    while True:
        write_stderr(f"Type one of {', '.join(answers)}: ")
        word = sys.stdin.buffer.readline().decode(errors="replace").strip().lower().removeprefix("--")
        if not word or word in answers:
            return [answers[word]] if word else []
