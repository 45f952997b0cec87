"""Builds reference.md from the docstrings: `make reference`. A test keeps the two alike."""

import importlib
import inspect
import re
from pathlib import Path

MODULES = [
    "truetally",
    "truetally.health",
    "truetally.speed",
    "truetally.guarding",
    "truetally.sinks",
    "truetally.text",
    "truetally.numerics",
    "truetally.bmuf",
    "truetally.analysis",
    "truetally.integrations.transformers",
    "truetally.integrations.lightning",
    "truetally.integrations.torchmetrics",
    "truetally.integrations.fairseq.metrics",
    "truetally.integrations.fairseq.meters",
    "truetally.keys",
    "truetally.runlog",
    "truetally.recording.deferred",
    "truetally.recording.steps",
    "truetally.states",
    "truetally.states.reductions",
    "truetally.testing",
    "truetally.limits",
]
PAGE = Path(__file__).with_suffix(".md")
PLAIN = (int, float, str, bool, tuple, type(None))


class Unspelled:
    def __repr__(self):
        return "..."


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("truetally")


def public_names(module):
    """Return a module's `__all__`, or else what it defines itself."""
    own = [
        name
        for name, thing in vars(module).items()
        if getattr(thing, "__module__", "") == module.__name__ or type(thing) is int
    ]
    return sorted(getattr(module, "__all__", [name for name in own if not name.startswith("_")]))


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


def constructor(cls):
    has_own = any(is_ours(base) and "__init__" in vars(base) for base in cls.__mro__)
    return signature(cls.__init__) if has_own else ""


def prose(thing):
    """Return a docstring's paragraphs before its example, each on one line."""
    text = inspect.cleandoc(thing.__doc__ or "").partition(">>>")[0]
    return [re.sub(r"\s+", " ", part).strip() for part in text.split("\n\n") if part.strip()]


def methods(cls):
    """Yield a line for each documented method or property that the class does not just override."""
    for name, member in vars(cls).items():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if not name.startswith("_") and (is_method or isinstance(member, property)):
            call = signature(getattr(cls, name)) if is_method else ""
            if text := prose(member):
                yield f"- `{name}{call}`: {' '.join(text)}"


def section(module, seen):
    yield f"## {module.__name__}"
    yield from prose(module)[:1]
    others = []
    for name in public_names(module):
        thing = getattr(module, name)
        if not callable(thing) or not is_ours(thing) or thing in seen:
            others.append(f"`{name}`" + (f" = {thing:,}" if type(thing) is int else ""))
            continue
        seen.add(thing)
        is_class = inspect.isclass(thing)
        yield f"### `{name}{constructor(thing) if is_class else signature(thing)}`"
        yield from prose(thing)
        if is_class and (lines := list(methods(thing))):
            yield "\n".join(lines)
    if others:
        yield f"### Also in `{module.__name__}`\n\n{', '.join(others)}"


def page():
    seen = set()
    index = (f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    parts = [
        "# API reference",
        "Built from the docstrings, which also have examples.",
        ", ".join(index),
    ]
    for module in map(importlib.import_module, MODULES):
        parts += section(module, seen)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
