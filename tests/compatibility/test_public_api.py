"""Pins the public names, signatures and flags. `make reference` rewrites the list.

A line of `public_api.txt` may change only so that every call it allowed still works.
"""

import argparse
import importlib
import inspect
from pathlib import Path

from docs.reference import MODULES, constructor, is_ours, members, public_names, signature
from truetally import cli

PINNED = Path(__file__).with_name("public_api.txt")


def python_lines():
    seen = set()
    for module in map(importlib.import_module, sorted(MODULES)):
        for name in public_names(module):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(thing) or not is_ours(thing) or thing in seen:
                yield path
                continue
            seen.add(thing)
            if not inspect.isclass(thing):
                yield path + signature(thing)
                continue
            yield path + constructor(thing)
            yield from (f"{path}.{member}" for member, _ in members(thing))


def flag_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from flag_lines(child)
        elif not isinstance(action, argparse._HelpAction):
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"{parser.prog} {' '.join(action.option_strings) or action.dest}{choices}"


def public_api():
    flags = {line for command in cli.COMMANDS for line in flag_lines(cli._parser(command))}
    return [*python_lines(), *sorted(flags)]


def test_the_public_api_is_the_pinned_one():
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
