"""One costly look at an optimizer's step: norms by layer, lost updates, and the weights' hashes."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truetally.analysis.checks.guard.evidence import some
from truetally.analysis.checks.guard.nonfinite import UPDATE
from truetally.guarding.notebook import Entries, Notebook
from truetally.guarding.placement import Weight
from truetally.guarding.tensors import fingerprint, flat, is_plain, sample, shard, squares
from truetally.states.guard import ROUNDED, SPOILED_LAYERS, WEIGHT_HASHES, Rounded, Sighting
from truetally.states.guard_hashes import Groups, WeightHashes
from truetally.states.guard_layers import LAYERS, LayerNorms

_COPIED_WHOLE = 1 << 16
_ONE_IN = 200
_FEWEST, _MOST = 32, 1 << 14


class _Label(NamedTuple):
    """What a weight's figures are recorded under. It keeps no tensor alive."""

    name: str
    layer: str
    copies: str
    dtype: str


class Look:
    """Made before an optimizer's step, given the gradients once they are there, then finished."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = [weight for weight in weights if weight.parameter.requires_grad]
        parts = [shard(weight.parameter) for weight in self._weights]
        self._sizes = _sample_sizes([part.numel() for part in parts])
        self._before = [sample(*pair).clone() for pair in zip(parts, self._sizes, strict=True)]
        self._squares = [squares(part) for part in parts]
        self._gradients: dict[int, tuple[Any, Tensor | None]] = {}

    def take_gradients(self, at_risk: Mapping[int, float]) -> None:
        """Measure the gradients.

        `at_risk` has the parameters, by id, whose lost updates count. With each comes the largest
        step that is yet to come in a warm-up, or 0: only weights too coarse even for that count.
        """
        for index, (_, parameter, *_) in enumerate(self._weights):
            if (gradient := parameter.grad) is None:
                continue
            part = shard(gradient)
            placed_alike = getattr(gradient, "placements", 0) == getattr(parameter, "placements", 0)
            if not (is_plain(part) and placed_alike):
                self._gradients[index] = None, None
                continue
            pushed = None
            if parameter.itemsize < 4 and id(parameter) in at_risk:
                gaps = self._before[index].float().abs() * torch.finfo(parameter.dtype).eps
                pushed = sample(part, self._sizes[index], shard(parameter)) != 0
                pushed &= gaps >= 4 * at_risk[id(parameter)]
            self._gradients[index] = squares(part), pushed

    def finish(
        self, notebook: Notebook, step: int, tag: int, has_norms: bool, skipped: Any, scale: Any
    ) -> None:
        """Measure the update, and record it all unless a loss scaler has `skipped` the step."""
        labels, rows = [], []
        with_gradients = {self._weights[index].layer for index in self._gradients}
        for index, weight in enumerate(self._weights):
            if weight.layer not in with_gradients:
                continue
            part, before = shard(weight.parameter), self._before[index]
            gradient, pushed = self._gradients.get(index, (0.0, None))
            after = sample(part, self._sizes[index])
            change = after.to(torch.promote_types(part.dtype, torch.float32)) - before
            update = squares(change) * (part.numel() / max(1, change.numel()))
            lost = () if pushed is None else ((pushed & (change == 0)).sum(), pushed.sum())
            dtype = str(part.dtype).removeprefix("torch.")
            labels.append(_Label(weight.name, weight.layer, f"{weight.copies} #{tag}", dtype))
            rows.append((gradient, self._squares[index], update, lost))
        notebook.defer(
            partial(_entries, step, notebook.me, labels, has_norms), rows, skipped, scale
        )


def compare_replicas(notebook: Notebook, step: int, weights: Sequence[Weight]) -> None:
    """Send the hashes of the weights that other ranks hold too."""
    me, world_size = notebook.me, notebook.world_size
    names: dict[str, list[str]] = {}
    hashes: dict[str, list[Tensor]] = {}
    for weight in weights:
        if weight.has_copies:
            names.setdefault(weight.copies, []).append(weight.name)
            hashes.setdefault(weight.copies, []).append(fingerprint(flat(shard(weight.parameter))))

    def build(values: Sequence[tuple[int, ...]]) -> Entries:
        pairs = zip(names.items(), values, strict=True)
        groups: Groups = {(group, tuple(own)): {found: me} for (group, own), found in pairs}
        yield WEIGHT_HASHES, WeightHashes(world_size, {step: (me, groups)})

    notebook.defer(build, list(hashes.values()))


def _sample_sizes(sizes: Sequence[int]) -> list[int]:
    """Share out a sample of the weights, with more for large tensors, but not in proportion."""
    if sum(sizes) <= _COPIED_WHOLE:
        return [_COPIED_WHOLE] * len(sizes)
    each = sum(sizes) / _ONE_IN / sum(map(math.sqrt, sizes))
    return [min(max(_FEWEST, int(each * math.sqrt(size))), _MOST) for size in sizes]


def _entries(
    step: int,
    me: int,
    labels: Sequence[_Label],
    has_norms: bool,
    rows: Sequence[Any],
    skipped: float,
    scale: float,
) -> Entries:
    if skipped or not scale:
        return
    layers: dict[tuple[str, str], LayerNorms] = {}
    rounded: dict[str, dict[tuple[str, str], tuple[int, int]]] = {}
    for label, (gradient, weight, update, lost) in zip(labels, rows, strict=True):
        norms = LayerNorms(1, (gradient or 0.0) / scale / scale, weight, update, gradient is None)
        key = label.layer, label.copies
        layers[key] = layers[key] + norms if key in layers else norms
        if lost:
            rounded.setdefault(label.copies, {})[label.name, label.dtype] = lost
    for (layer, copies), norms in layers.items() if has_norms else ():
        yield (LAYERS + layer, copies), norms
    for copies, counts in rounded.items():
        yield (ROUNDED, copies), Rounded(counts)
    spoiled = [key[0] for key, n in layers.items() if not math.isfinite(n.weight + n.update)]
    if spoiled:
        facts = {**some(spoiled[::-1]), "all": len(spoiled) == len(layers)}
        yield SPOILED_LAYERS, Sighting(step, me, facts, UPDATE)
