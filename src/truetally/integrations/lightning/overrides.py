"""Stands in for one of a module's methods for a while, where Lightning has no hook."""

from collections.abc import Callable
from typing import Any

import torch

from truetally.integrations.lightning.packages import is_lightnings


def has_own(holder: object, hook: str) -> bool:
    """Tell whether a module, data module or callback has a hook that is not Lightning's."""
    return not is_lightnings(getattr(holder, hook))


class After:
    """Once installed, calls `action` with the arguments of each call of the module's method."""

    def __init__(self, module: Any, method: str, action: Callable[..., object]) -> None:
        self._module, self._method, self._action = module, method, action
        self._own, self._plain = vars(module).get(method), getattr(module, method)
        vars(module)[method] = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._plain(*args, **kwargs)
        self._action(*args, **kwargs)
        return result

    def remove(self) -> None:
        """Leave the module as it was. Whoever has kept this object has the plain method."""
        self._action = lambda *_, **__: None
        if vars(self._module).get(self._method) is self:
            del vars(self._module)[self._method]
            if self._own is not None:
                vars(self._module)[self._method] = self._own

    # The module may be copied or pickled meanwhile. The copy gets its plain method.
    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self._method)


def once_after(module: Any, hook: str, action: Callable[[], object]) -> After:
    """Run `action` once, after the module's own hook, which Lightning calls after callbacks'."""

    def act(*_: Any, **__: Any) -> None:
        after.remove()
        action()

    after = After(module, hook, act)
    return after
