"""What a user's code names, which tells what it may touch without running it."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the globals, attributes and strings that code has, with the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):
            yield constant


def names_tally(holder: object) -> bool:
    """Tell whether any method of an object names `tally`, and so may record."""
    spaces = holder, *type(holder).__mro__
    members = (member for space in spaces for member in vars(space).values())
    functions = (m.fget if isinstance(m, property) else m for m in members)
    codes = (
        getattr(inspect.unwrap(f), "__code__", None)
        for f in functions
        if isinstance(f, FunctionType)
    )
    return any("tally" in names_in(code) for code in codes if code)
