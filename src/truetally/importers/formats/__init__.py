"""One file for each tool. Every `Format` defined here is used, and its samples are tested."""

import importlib
import pkgutil

from truetally.importers.records import Format

# Other tools print the Trainer's rows with more in them, and a home-made loop may print anything.
_LAST = ("huggingface", "loops")

_FILES = sorted(file.name for file in pkgutil.iter_modules(__path__) if file.name not in _LAST)
_MODULES = [importlib.import_module(f"{__name__}.{name}") for name in (*_FILES, *_LAST)]
_OWNERS = {
    value: module for module in _MODULES for value in vars(module).values() if type(value) is Format
}

FORMATS: list[Format] = sorted(_OWNERS, key=lambda each: _MODULES.index(_OWNERS[each]))
"""In the order in which they are tried."""
