"""Speed figures: tokens of each sort, device memory, and the FLOPs of a step.

>>> import truetally as tt
>>> tally = tt.Tally(sinks=[])
>>> record_batch(tally, [[1, 1, 1, 1], [1, 0, 0, 0]], n_labels=2)
>>> report = tally.flush(1)
>>> report["tokens"], report["padded_tokens"], report["label_tokens"], report["samples"]
(5, 8, 2, 2)
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from truetally import internals
from truetally.recording import Tally
from truetally.reduce.operands import operand, shape_of
from truetally.states.peaks import peak_flops

__all__ = ["count_flops", "peak_flops", "record_batch", "record_memory", "transformer_flops"]


def record_batch(tally: Tally, attention_mask: Any, *, n_labels: Any = None) -> None:
    """Record one micro-batch as rates, from its mask of shape `[samples, ...]`.

    `tokens` are the real ones, `padded_tokens` all positions with the padding, `label_tokens`
    those that the loss is taken over (if `n_labels` is given), and `samples` the rows.
    """
    mask = operand(attention_mask, "attention mask")
    shape = shape_of(mask)
    if len(shape) < 2:
        raise ValueError(f"an attention mask has the shape [samples, positions], not {shape}")
    tally.rate("tokens", (mask != 0).sum())
    tally.rate("padded_tokens", math.prod(shape))
    if n_labels is not None:
        tally.rate("label_tokens", n_labels)
    tally.rate("samples", shape[0])


def record_memory(tally: Tally, device: torch.device | str | None = None) -> None:
    """Record the fullest device's peak bytes, as `memory/allocated` and `memory/reserved`.

    Call it before a flush. It resets the allocator's peaks, so that each window has its own. On a
    CPU it records nothing.
    """
    if device is None and not torch.cuda.is_initialized():
        return
    place = torch.device("cuda" if device is None else device)
    module = torch.get_device_module(place)
    if hasattr(module, "max_memory_allocated") and not tally.is_paused:
        tally.max("memory/allocated", module.max_memory_allocated(place))
        tally.max("memory/reserved", module.max_memory_reserved(place))
        module.reset_peak_memory_stats(place)


def transformer_flops(tokens: Any, *, parameters: int, layers: int, width: int, length: int) -> Any:
    """Estimate the FLOPs of a forward and a backward pass over `tokens` tokens.

    A weight takes a multiplication and an addition for each token, and twice that backward: 6 in
    all. Attention's two products take 4·width·length in each layer, so 12 in all; causal masking
    is not credited. `parameters` are the weights that take part in products: leave out the input
    embedding, unless the output layer shares it. `width` is the heads times their size.

    >>> transformer_flops(10, parameters=1000, layers=2, width=8, length=10)
    79200
    """
    per_token = 6 * parameters + 12 * layers * width * length
    # As a float for a tensor, in which the product could wrap.
    return tokens * (float(per_token) if isinstance(tokens, torch.Tensor) else per_token)


def count_flops(step: Callable[[], object]) -> int:
    """Run `step()` once, and count the FLOPs of its matrix products, convolutions and attention.

    >>> count_flops(lambda: torch.ones(2, 3) @ torch.ones(3, 5))
    60
    """
    # `FlopCounterMode` knows the GPU's fused attention, but would count the CPU's as free.
    formulas = zip(internals.cpu_attention(), (_attention, _attention_backward), strict=True)
    mapping = {operator: formula for operator, formula in formulas if operator is not None}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        step()
    return int(counter.get_total_flops())


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return int(sdpa_flop_count(query, key, value))


def _attention_backward(grad: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return int(sdpa_backward_flop_count(grad, query, key, value))
