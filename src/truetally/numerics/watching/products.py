"""Fake quantisation of the three matrix products of a linear layer."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetally import internals
from truetally.errors import InputError, warn
from truetally.hooks import Hook, Shield, is_scripted
from truetally.numerics.measurement import quantize
from truetally.numerics.targets import MX, Target

# Each product's two operands, and its result.
PRODUCTS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}
# Blocks run along the axis that a product sums over. For these operands that is the first.
_COLUMNWISE = {("dgrad", "weight"), ("wgrad", "gradient"), ("wgrad", "activation")}
_QUANTISED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def is_linear(module: nn.Module) -> bool:
    """Whether this is a plain `nn.Linear`, or the transposed one of Hugging Face's GPT-2."""
    if is_scripted(module):
        return False
    return type(module).forward is nn.Linear.forward or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    return type(module).forward.__qualname__ == "Conv1D.forward" and hasattr(module, "nf")


class Products:
    """Replaces one layer's output. `casts` has a target for some pairs of product and tensor.

    The layer's own product is still calculated, and dropped: another `forward` would save that,
    but would be part of every copy of the model.
    """

    def __init__(self, name: str, module: nn.Module, casts: Mapping[tuple[str, str], Target]):
        if "forward" in vars(module) or module in _QUANTISED:
            raise InputError(f"the forward of {name!r} is already replaced; remove() that first")
        self._module = module
        self._casts = casts
        self._shield = Shield(
            lambda error: warn(
                f"{name!r} is not always quantised, after {error!r}; training goes on"
            )
        )

    def install(self) -> None:
        """Start quantising."""
        options = {"with_kwargs": True, "prepend": True}
        hook = Hook(partial(self._shield.call, self._forward))
        self._handle = hook.attach(self._module, "register_forward_hook", **options)
        _QUANTISED.add(self._module)

    def remove(self) -> None:
        """Give the layer its own output back."""
        self._handle.remove()
        _QUANTISED.discard(self._module)

    def cast(self, product: str, tensor: str, matrix: Tensor) -> Tensor:
        """Return the matrix as that product should see it."""
        target = self._casts.get((product, tensor))
        if target is None:
            return matrix
        axis = 0 if isinstance(target, MX) and (product, tensor) in _COLUMNWISE else None
        rounded = self._shield.call(lambda: quantize(matrix, target, axis=axis).to(matrix.dtype))
        return matrix if rounded is None else rounded

    def _forward(self, module: Any, args: Any, kwargs: Any, _: Tensor) -> Tensor:
        input = [*args, *kwargs.values()][0]
        device = input.device.type
        operands = [
            input,
            module.weight.T if _is_transposed(module) else module.weight,
            module.bias,
        ]
        if torch.is_autocast_enabled(device) and input.dtype is not torch.float64:
            dtype = torch.get_autocast_dtype(device)
            operands = [None if operand is None else operand.to(dtype) for operand in operands]
        x, weight, bias = operands
        rows = x.reshape(-1, x.shape[-1])
        output: Tensor = _Linear.apply(rows, weight, bias, self)  # type: ignore[no-untyped-call]
        return output.view(*x.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Products
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        cast = ctx.cast = layer.cast
        output = F.linear(cast("fprop", "activation", x), cast("fprop", "weight", weight), bias)
        # A view made in here could not be changed in place afterwards.
        output = cast("fprop", "output", output)
        return output if internals.base_of(output) is output else output.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), cast = ctx.saved_tensors, ctx.cast
        dgrad = wgrad = None
        if ctx.needs_input_grad[0]:
            dgrad = cast("dgrad", "gradient", gradient) @ cast("dgrad", "weight", weight)
            dgrad = cast("dgrad", "dgrad", dgrad)
        if ctx.needs_input_grad[1]:
            wgrad = cast("wgrad", "gradient", gradient).T @ cast("wgrad", "activation", x)
            wgrad = cast("wgrad", "wgrad", wgrad)
        return dgrad, wgrad, gradient.sum(0) if ctx.needs_input_grad[2] else None, None
