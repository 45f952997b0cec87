"""Speed figures: tokens of each sort, device memory, and the FLOPs of a step.

>>> import truetally as tt
>>> tally = tt.Tally(sinks=[])
>>> record_batch(tally, [[1, 1, 1, 1], [1, 0, 0, 0]], n_labels=2)
>>> report = tally.flush(1)
>>> report["tokens"], report["padded_tokens"], report["label_tokens"], report["samples"]
(5, 8, 2, 2)
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from truetally import internals
from truetally.recording.tally import Tally
from truetally.reduce.operands import operand
from truetally.states.peaks import peak_flops

__all__ = [
    "count_flops",
    "peak_flops",
    "record_batch",
    "record_memory",
    "token_mask",
    "transformer_flops",
]

# An additive mask hides a pair with -10,000 or less, which bfloat16 rounds to -9,984.
_HIDDEN = -9_000


def record_batch(tally: Tally, attention_mask: Any, *, n_labels: Any = None) -> None:
    """Record one micro-batch as rates, from any mask that `token_mask` takes.

    `tokens` are the real ones, `padded_tokens` all positions with the padding, `label_tokens`
    those that the loss is taken over (if `n_labels` is given), and `samples` the rows.
    """
    mask = token_mask(attention_mask)
    tally.rate("tokens", mask.sum())
    tally.rate("padded_tokens", mask.numel())
    if n_labels is not None:
        tally.rate("label_tokens", n_labels)
    tally.rate("samples", len(mask))


def token_mask(attention_mask: Any) -> Tensor:
    """Return which positions hold real tokens, as bools of shape `[samples, positions]`.

    A mask of positions is 0 at padding, so it may number packed sequences. A mask of pairs has
    the shape `[samples, heads, queries, keys]` or `[samples, length, length]`, and is boolean,
    additive or a `BlockMask`; a real token is one that may attend to itself. Of a dict of masks,
    one for each type of layer, the first serves. Nothing waits for the device.

    >>> token_mask([[1, 1, 2, 0]]).tolist()
    [[True, True, True, False]]
    >>> token_mask(torch.tensor([[[[0, -1e9], [0, -1e9]]]])).tolist()
    [[True, False]]
    """
    if isinstance(attention_mask, Mapping):
        return token_mask(next((m for m in attention_mask.values() if m is not None), None))
    if hasattr(attention_mask, "mask_mod"):
        return _block_diagonal(attention_mask)
    mask = operand(attention_mask, "attention mask")
    mask = mask if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask))
    if mask.ndim < 2:
        shape = tuple(mask.shape)
        raise ValueError(f"an attention mask has the shape [samples, positions], not {shape}")
    if mask.ndim == 3 and mask.shape[1] == mask.shape[2]:
        mask = mask[:, None]
    if mask.ndim != 4:
        return (mask != 0).flatten(1)
    allowed = _allowed(mask)
    if allowed.shape[2] != allowed.shape[3] or not allowed.numel():
        return allowed.any(2).any(1)
    # A row with nothing to attend to gives NaN, so padding on the left is often let see everything.
    # The last token still does not see that padding.
    is_let_off = allowed.all(3) & ~allowed[:, :, -1]
    return (allowed.diagonal(dim1=2, dim2=3) & ~is_let_off).any(1)


def _allowed(pairs: Tensor) -> Tensor:
    if not (pairs.is_floating_point() and pairs.numel()):
        return pairs if pairs.dtype is torch.bool else pairs != 0
    least, most = pairs.aminmax()
    holds_ones_and_zeros = (least >= 0) & (most == 1)
    return pairs > torch.where(holds_ones_and_zeros, 0, _HIDDEN)


def _block_diagonal(mask: Any) -> Tensor:
    from torch.nn.attention.flex_attention import create_mask

    def sees_itself(sample: Tensor, head: Tensor, query: Tensor, _: Tensor) -> Any:
        return mask.mask_mod(sample, head, query, query)

    samples, heads, length, _ = mask.shape
    return create_mask(sees_itself, samples, heads, length, 1, mask.kv_indices.device).any(1)[
        ..., 0
    ]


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
    return tokens * (float(per_token) if isinstance(tokens, Tensor) else per_token)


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
