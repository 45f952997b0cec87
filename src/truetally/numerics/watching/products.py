"""Fake quantisation of the three matrix products of a linear layer."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetally import internals
from truetally.errors import InputError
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


def is_linear(module: nn.Module) -> bool:
    """Whether this is a plain `nn.Linear`, or the transposed one of Hugging Face's GPT-2."""
    return type(module).forward is nn.Linear.forward or _is_transposed(module)


def _is_transposed(module: nn.Module) -> bool:
    return type(module).forward.__qualname__ == "Conv1D.forward" and hasattr(module, "nf")


class Products:
    """Replaces one layer's `forward`. `casts` has a target for some pairs of product and tensor."""

    def __init__(self, name: str, module: nn.Module, casts: Mapping[tuple[str, str], Target]):
        if "forward" in vars(module):
            raise InputError(f"the forward of {name!r} is already replaced; remove() that first")
        self._module: Any = module
        self._casts = casts

    def install(self) -> None:
        """Start quantising."""
        self._module.forward = self._forward

    def remove(self) -> None:
        """Give the layer its own `forward` back."""
        del self._module.forward

    def cast(self, product: str, tensor: str, matrix: Tensor) -> Tensor:
        """Return the matrix as that product should see it."""
        target = self._casts.get((product, tensor))
        if target is None:
            return matrix
        axis = 0 if isinstance(target, MX) and (product, tensor) in _COLUMNWISE else None
        return quantize(matrix, target, axis=axis).to(matrix.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _forward(self, input: Tensor) -> Tensor:
        module, device = self._module, input.device.type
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
