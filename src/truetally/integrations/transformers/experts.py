"""A mixture of experts: its router's term, and how its tokens are spread over the experts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from truetally.integrations.transformers.batches import Padding, real_part
from truetally.integrations.transformers.scalars import Number, kept
from truetally.recording.tally import Tally
from truetally.states import ExpertLoad

_COEFFICIENTS = "router_aux_loss_coef", "aux_loss_coef", "router_aux_loss_factor"
_UNCOUNTED = 1 << 20  # choices that may wait to be counted


class Router:
    """Watches the first forward pass of each batch. A dense model's is false.

    The layers of a compiled model are left alone, since a hook would break its graph.
    """

    def __init__(self, trainer: object, model: Module, compiled: bool) -> None:
        config = getattr(model, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
        found = (
            getattr(owner, n, None) for owner in (trainer, model, config) for n in _COEFFICIENTS
        )
        self.coefficient: float = next((c for c in found if isinstance(c, float)), 0.0)
        experts = (m for name, m in model.named_modules() if name.endswith(".experts"))
        self._layers: list[Any] = (
            [] if compiled else [m for m in experts if hasattr(m, "num_experts")]
        )
        if len({layer.num_experts for layer in self._layers}) > 1:
            self._layers = []
        self._choices: dict[int, Tensor] = {}
        self._tokens: Tensor | None = None  # by layer and expert
        self._waiting: list[tuple[list[Tensor], Tensor]] = []  # batches' choices and masks
        self._waiting_values = 0
        self._mask: object = None
        self._aux_loss: Number | None = None
        self._has_run = False

    def __bool__(self) -> bool:
        return bool(self.coefficient or self._layers)

    def term(self) -> Number:
        """Return what the model added to its loss in the latest batch."""
        return 0.0 if self._aux_loss is None else self.coefficient * self._aux_loss

    @contextmanager
    def watching(self, model: Module) -> Iterator[None]:
        """Watch one batch."""
        self._choices, self._aux_loss, self._has_run = {}, None, False
        hooks = [model.register_forward_hook(self._after, with_kwargs=True)]
        try:
            for index, layer in enumerate(self._layers):
                hooks.append(layer.register_forward_pre_hook(partial(self._routed, index)))
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def record(self, tally: Tally, padding: Padding | None, with_aux_loss: bool) -> None:
        """Record the batch that was watched. Padding is routed too, and does not count."""
        if with_aux_loss and self._aux_loss is not None and (padding is None or padding.real):
            tally.mean("aux_loss", self._aux_loss)
        choices, mask, self._choices = list(self._choices.values()), self._mask, {}
        if len({c.shape for c in choices}) != 1 or not isinstance(mask, Tensor):
            return
        if (
            len(choices) != len(self._layers)
            or mask.numel() != choices[0].shape[0]
            or tally.is_paused
        ):
            return
        self._waiting.append((choices, real_part(mask, padding)))
        self._waiting_values += len(choices) * choices[0].numel()
        if self._waiting_values >= _UNCOUNTED:
            self._count()

    def settle(self, tally: Tally) -> None:
        """Record the load so far, which has been counted on the device."""
        self._count()
        tokens, self._tokens = self._tokens, None
        if tokens is not None:
            counts = {at: n for at, n in enumerate(tokens.cpu().flatten().tolist()) if n}
            tally.add("experts", ExpertLoad(len(tokens), tokens.shape[1], counts))

    def _count(self) -> None:
        """Counting many batches at once costs far less than one at a time amid a step."""
        waiting, self._waiting, self._waiting_values = self._waiting, [], 0
        if not waiting:
            return
        choices, masks = zip(*waiting, strict=True)
        mask = torch.cat([part.reshape(-1, 1) for part in masks]) != 0
        experts = self._layers[0].num_experts
        layers = zip(*choices, strict=True)
        chosen = torch.stack([torch.cat(layer).to(mask.device, torch.int64) for layer in layers])
        if self._tokens is None:
            self._tokens = chosen.new_zeros(len(chosen), experts)
        # With experts on other ranks, a choice may stand for none of this rank's.
        known = chosen.clamp(0, experts - 1)
        counted = (mask & (known == chosen)).flatten(1).long()
        self._tokens = self._tokens.scatter_add(1, known.flatten(1), counted)

    def _routed(self, layer: int, _: Module, args: tuple[object, ...]) -> None:
        chosen = args[1] if len(args) > 1 and not self._has_run else None
        if isinstance(chosen, Tensor) and chosen.ndim == 2 and not chosen.is_floating_point():
            self._choices[layer] = chosen

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after(self, _: Module, args: object, kwargs: dict[str, Any], outputs: object) -> None:
        if self._has_run:
            return
        self._has_run = True
        ids, self._mask = kwargs.get("input_ids"), kwargs.get("attention_mask")
        if self._mask is None and isinstance(ids, Tensor):
            self._mask = torch.ones_like(ids)
        aux_loss = outputs.get("aux_loss") if isinstance(outputs, Mapping) else None
        if isinstance(aux_loss, Tensor) and aux_loss.numel() == 1:
            self._aux_loss = kept(aux_loss)
