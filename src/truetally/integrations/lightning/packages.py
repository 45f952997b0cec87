"""Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`.

The two have the same code and distinct classes, so a callback for both derives from both.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from truetally.errors import missing_extra

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# With the packages that those two are built on.
TOP_LEVEL = frozenset({"lightning", "pytorch_lightning", "lightning_fabric"})


def package_of(trainer: object) -> str:
    """Return the name of the package that this trainer, or its base class, comes from."""
    modules = [cls.__module__ for cls in type(trainer).__mro__]
    return next(name for name in PACKAGES if any(m.startswith(f"{name}.") for m in modules))


def is_lightnings(function: object) -> bool:
    """Tell whether Lightning itself defines this function."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in TOP_LEVEL


def _installed() -> list[ModuleType]:
    packages, failures = [], []
    for name in PACKAGES:
        try:
            packages.append(importlib.import_module(name))
        except Exception as error:  # a stale copy of one must not bar the other
            failures.append(error)
    if not packages:
        broken = [error for error in failures if not isinstance(error, ModuleNotFoundError)]
        raise broken[0] if broken else missing_extra("lightning") from failures[0]
    return packages


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*dict.fromkeys(package.Callback for package in _installed())):
        """A callback of each package that is installed."""


__all__ = ["PACKAGES", "TOP_LEVEL", "Callback", "is_lightnings", "package_of"]
