"""Runs a metric's own code in float64, wherever that asks for float32 or gets it by default."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FACTORIES = {torch.tensor, torch.as_tensor, torch.zeros, torch.ones, torch.full, torch.arange}
# These make float32 of integers.
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "pow", "sqrt", "log", "exp"}


class InFloat64(TorchFunctionMode):
    """Unlike `torch.set_default_dtype`, this leaves other threads alone, and covers `.float()`.

    >>> with InFloat64():
    ...     (torch.tensor(1) / 3).item(), torch.tensor(2**24 + 1).float().item()
    (0.3333333333333333, 16777217.0)
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function = Tensor.double if function is Tensor.float else function
        if function is not Tensor.view:  # whose dtype says how to read the bits
            args = [torch.float64 if arg is torch.float32 else arg for arg in args]
        kwargs = {k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()}
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype is not torch.float32:
            return result
        if function in _FACTORIES:
            return function(*args, **{**kwargs, "dtype": torch.float64})
        is_new = not any(result is given for given in (*args, *kwargs.values()))  # not in place
        if is_new and function.__name__.removeprefix("__r").strip("_") in _ARITHMETIC:
            return function(*(a.double() if isinstance(a, Tensor) else a for a in args), **kwargs)
        return result
