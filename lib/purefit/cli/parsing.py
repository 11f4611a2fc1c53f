"""From the words of a command line to a command's flags, or to one line that says what is wrong."""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import tyro
from tyro.conf import OmitArgPrefixes

from purefit import version
from purefit.cli import options, train_defaults
from purefit.cli.train_options import Train
from purefit.errors import ConfigError

COMMANDS = {"train": Train, **options.COMMANDS}


class UsageError(ConfigError):
    def __init__(self, problem: str, program: str) -> None:
        super().__init__(f"{problem.rstrip('.')}; see `{program} --help`")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, self.prog)


def parse(arguments: Sequence[str]) -> tuple[str, Any]:
    """The command's name and its flags. Help is printed, and exits."""
    summary = "\n".join(f"  {name:<10} {command.__doc__}" for name, command in COMMANDS.items())
    parser = _Parser(
        "purefit", epilog=f"commands:\n{summary}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"purefit {version.VERSION}")
    parser.add_argument("command", choices=COMMANDS, help="`purefit COMMAND --help` lists its options")
    name, rest = parser.parse_args(arguments[:1]).command, arguments[1:]
    program, said = f"purefit {name}", io.StringIO()
    defaults: dict[str, Any] = {}
    if name == "train":
        if sum(word.partition("=")[0] == "--train" for word in rest) > 1:  # the last alone would count
            raise UsageError("--train is given twice; give each corpus as --corpus WEIGHT FILES", program)
        defaults["default"] = train_defaults.find(_Parser(program, add_help=False, allow_abbrev=False), rest)
    try:
        with contextlib.redirect_stderr(said):
            flags = tyro.cli(COMMANDS[name], args=rest, prog=program, config=(OmitArgPrefixes,), **defaults)
    except SystemExit as stop:
        if not stop.code:
            raise
        raise UsageError(_in_one_line(said.getvalue()), program) from None
    sys.stderr.write(said.getvalue())
    return name, flags


def _in_one_line(refusal: str) -> str:
    """What tyro draws in a box, without the help that it quotes. It has no public way to get the text."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", refusal)
    body = plain.splitlines()[1:] or [plain]  # below the title; outside UTF-8 the box has no sides
    rows = (re.sub("^│ |│$", "", row) for row in body)
    text = " ".join(row for row in rows if not re.fullmatch("[─╰╯ -]*| {8}.*", row))
    text = re.split(r"For full helptext|Argument helptext|Got errors", " ".join(text.split()))[0]
    text = re.sub(r"^Error parsing config[.\w]*: ", "", text)
    return re.sub(r" (Perhaps you meant|Unrecognized options)", r". \1", text).strip()
