"""The `truetally` command.

Each command is one module with `configure(parser)` and `run(args) -> int`, and one row in
`COMMANDS`. Only the chosen command's module is imported.
"""

import argparse
import errno
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn, TextIO

from truetally.errors import InputError, printable, show_warnings_plainly
from truetally.version import __version__

COMMANDS = {
    "demo": "train a small model on two ranks and check its figures",
    "train": "run a training recipe",
    "run": "watch a training script that has not been changed",
    "score": "score text files: BLEU, chrF, TER, WER and CER",
    "inspect": "show what low-precision formats would do to a checkpoint",
    "show": "summarise a run",
    "check": "say what went wrong in a run",
    "compare": "say where two runs part, and by how much",
    "runs": "rank a sweep's runs and settings",
    "report": "write a run's charts as one HTML page",
    "export": "write a run as CSV or JSON lines",
}

BAD_INPUT = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if sys.stdout is None:
            raise InputError("cannot write the output: standard output is closed")
        with warnings.catch_warnings():
            show_warnings_plainly()
            try:
                args = _parser(words[0] if words else None).parse_args(words)
                status: int = args.run_command(args)
            finally:  # `--help` leaves by `SystemExit`
                sys.stdout.flush()
            return status
    except InputError as error:
        return _refuse(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _silence(sys.stdout)
        return PIPE_CLOSED
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
        _silence(sys.stdout)
        return _refuse(f"cannot write {error.filename or 'the output'}: {error.strerror}")


def _refuse(message: str) -> int:
    try:
        print(f"truetally: error: {printable(message)}", file=sys.stderr)
    except OSError:  # it goes to the same full disk
        _silence(sys.stderr)
    return BAD_INPUT


def _silence(stream: TextIO) -> None:
    # Python flushes the stream again on its way out, and would complain a second time.
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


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
