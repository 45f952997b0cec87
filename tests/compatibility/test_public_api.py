"""Pins the public names, signatures and flags. Run this file to print today's list.

A line of `public_api.txt` may change only so that every call it allowed still works.
"""

import argparse
import importlib
import inspect
from pathlib import Path

from truetally import cli

MODULES = [
    "truetally",
    "truetally.analysis",
    "truetally.bmuf",
    "truetally.health",
    "truetally.integrations.fairseq.meters",
    "truetally.integrations.fairseq.metrics",
    "truetally.integrations.lightning",
    "truetally.integrations.torchmetrics",
    "truetally.integrations.transformers",
    "truetally.limits",
    "truetally.numerics",
    "truetally.recording",
    "truetally.sinks",
    "truetally.speed",
    "truetally.states",
    "truetally.testing",
    "truetally.text",
]
PLAIN = (int, float, str, bool, tuple, type(None))


class Unspelled:
    def __repr__(self):
        return "..."


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("truetally")


def signature(function):
    """Return it without annotations, which Python's versions print differently."""
    parameters = [
        p.replace(
            annotation=p.empty,
            default=p.default if p.default is p.empty or type(p.default) in PLAIN else Unspelled(),
        )
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "_self")
    ]
    return str(inspect.Signature(parameters))


def members(cls):
    """Yield what the project's own classes define, leaving out what every state has."""
    from truetally import State

    inherited = set(vars(State)) | set(State.__annotations__) if cls is not State else set()
    skipped = inherited if issubclass(cls, State) else set()
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)} - skipped
    for name in sorted(name for name in names if not name.startswith("_")):
        member = inspect.getattr_static(cls, name)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        yield name + (signature(getattr(cls, name)) if is_method else "")


def python_lines():
    seen = set()
    for module in map(importlib.import_module, MODULES):
        own = [
            name
            for name, thing in vars(module).items()
            if getattr(thing, "__module__", "") == module.__name__ or type(thing) is int
        ]
        for name in sorted(getattr(module, "__all__", [n for n in own if not n.startswith("_")])):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not callable(thing) or not is_ours(thing) or thing in seen:
                yield path
                continue
            seen.add(thing)
            if not inspect.isclass(thing):
                yield path + signature(thing)
                continue
            has_own = any(is_ours(base) and "__init__" in vars(base) for base in thing.__mro__)
            yield path + (signature(thing.__init__) if has_own else "")
            yield from (f"{path}.{member}" for member in members(thing))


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
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(public_api()))
