"""The `truetally` command.

Each command is one module with `configure(parser)` and `run(args) -> int`, and one row in
`COMMANDS`. Only the chosen command's module is imported.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from truetally.errors import InputError, printable, show_warnings_plainly
from truetally.version import __version__

COMMANDS = {
    "demo": "train a small model on two ranks and check its figures",
    "train": "run a training recipe",
    "score": "score text files: BLEU, chrF, TER, WER and CER",
    "inspect": "show what low-precision formats would do to a checkpoint",
    "show": "summarise a run",
    "check": "say what went wrong in a run",
    "report": "write a run's charts as one HTML page",
    "export": "write a run as CSV or JSON lines",
}

BAD_INPUT = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            show_warnings_plainly()
            args = _parser(words[0] if words else None).parse_args(words)
            status: int = args.run_command(args)
            sys.stdout.flush()
            return status
    except InputError as error:
        print(f"truetally: error: {printable(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again on its way out, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED


def _parser(chosen: str | None) -> Parser:
    parser = Parser(prog="truetally", description="Training metrics that stay right.")
    parser.add_argument("--version", action="version", version=f"truetally {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"truetally.cli.{name}")
            module.configure(command)
            command.set_defaults(run_command=module.run)
    return parser
