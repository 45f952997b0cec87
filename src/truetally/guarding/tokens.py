"""What a model of sequences was given, and what its loss asked of it at each position.

The loss needs no hook for that. Under cross-entropy the logits' gradient is lowest at the target,
it sums to 0, and a position that is ignored has none.
"""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truetally.guarding.tensors import is_data
from truetally.states.elementwise import IGNORED

if TYPE_CHECKING:
    from truetally.guarding.calls import Call

NO_CLASS = -1

_NO_TOKENS = ("label", "target", "mask", "position", "type")
_ROUNDING = 0.05  # of a gradient's sum in 16 bits, as a share of its lowest element


class Tokens(NamedTuple):
    """An input of token ids, with the `targets` of one output at the same positions."""

    ids: Tensor
    targets: Tensor  # IGNORED where there is no loss, and NO_CLASS where it is no cross-entropy
    mask: Tensor | None  # the attention mask
    output: int
    is_implied: bool = False

    def by_position(self, outputs: list[Tensor]) -> Tensor | None:
        """Return this output of another pass, in the shape of `ids` with one more axis."""
        return _by_position(outputs[self.output], self.ids) if self.output < len(outputs) else None

    def agreement(self, offset: int, axis: int = 1) -> tuple[Tensor, Tensor]:
        """Count the targets that are the token `offset` places ahead, and all that could be."""
        length = max(self.ids.shape[axis] - offset, 0)
        ahead = self.ids.narrow(axis, self.ids.shape[axis] - length, length)
        targets = self.targets.narrow(axis, 0, length)
        return (targets == ahead).sum(), (targets != IGNORED).sum()


def from_gradient(call: "Call", output: int, gradient: Tensor) -> list[Tokens]:
    """Pair an output's gradient with each input of ids that has its positions."""
    named, found = _named(call), []
    for ids in _ids(named) if type(gradient) is Tensor else ():
        rows = _by_position(gradient, ids)
        if rows is not None and rows.shape[-1] > 1 and rows.device == ids.device:
            lowest, classes = rows.min(-1)
            is_class = rows.sum(-1).abs() <= _ROUNDING * -lowest
            has_loss = (lowest != 0) | (rows.amax(-1) != 0)
            targets = classes.where(is_class, NO_CLASS).where(has_loss, IGNORED)
            found.append(_tokens(ids, targets, named, output))
    return found


def from_labels(call: "Call") -> list[Tokens]:
    """Return the targets of a causal model of Transformers', which shifts its `labels` itself.

    Its logits have no gradient if a trainer has cast them, or if the loss is fused.
    """
    named, module = _named(call), call.module
    ids, labels = _ids({"": named.get("input_ids")}), _ids({"": named.get("labels")})
    if not (
        ids and labels and ids[0].shape == labels[0].shape and any(map(_shifts, module.modules()))
    ):
        return []
    if named.get("shift_labels") is not None or named.get("decoder_input_ids") is not None:
        return []
    output = next((i for i, shape in enumerate(call.shapes) if shape[:-1] == ids[0].shape), -1)
    targets = F.pad(labels[0][:, 1:], (0, 1), value=IGNORED)
    return [_tokens(ids[0], targets, named, output)._replace(is_implied=True)]


def _shifts(module: Any) -> bool:
    """The decoders of BART and its kin, and XLNet and XLM, take labels that are shifted already."""
    name = type(module).__name__
    if name.startswith(("XL", "Flaubert")) or not name.endswith(("CausalLM", "LMHeadModel")):
        return False
    settings = getattr(getattr(module, "config", None), "__dict__", {})
    return "vocab_size" in settings and not any("decoder_layers" in key for key in settings)


def _by_position(logits: Tensor, ids: Tensor) -> Tensor | None:
    if logits.shape[:-1] in (ids.shape, (ids.numel(),)):
        return logits.reshape(*ids.shape, -1)
    return logits.movedim(1, 2) if logits.ndim == 3 and logits.shape[::2] == ids.shape else None


def _tokens(ids: Tensor, targets: Tensor, named: Mapping[str, Any], output: int) -> Tokens:
    mask = named.get("attention_mask")
    if not isinstance(mask, Tensor) or (mask.shape, mask.device) != (ids.shape, ids.device):
        mask = None
    return Tokens(ids, targets, None if mask is None else mask != 0, output)


def _named(call: "Call") -> dict[str, Any]:
    """Return a call's arguments by name, and the entries of a mapping that is its first."""
    args, kwargs = call.arguments or ((), {})
    code = getattr(inspect.unwrap(type(call.module).__dict__.get("forward", id)), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    named = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}
    return {**named, **(args[0] if args and isinstance(args[0], Mapping) else {}), **kwargs}


def _ids(named: Mapping[Any, Any]) -> list[Tensor]:
    return [
        value
        for name, value in named.items()
        if type(value) is Tensor
        and value.ndim == 2
        and value.dtype in (torch.int64, torch.int32)
        and is_data(value)
        and not any(word in str(name) for word in _NO_TOKENS)
    ]
