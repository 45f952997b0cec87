"""Where a finding leads: to a chart for each key that it names, and to each layer's curves."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from truetally.analysis.curves import Curves
from truetally.analysis.detectors import DETECTORS, KINDS
from truetally.analysis.finding import Finding
from truetally.analysis.page.maps import layer_keys
from truetally.analysis.tensors import casts_in
from truetally.keys import Role
from truetally.keys.names import NUMERICS

_NUMBER = r"\d{1,3}(?:,\d{3})*(?![\d%]|[.,]\d| more)"
_STEPS = rf"(?P<steps>\b(?:[Ss]tep|epoch|row)s? {_NUMBER}(?:(?:, | and | to ){_NUMBER})*)"
_WORD = r'[^\s,;"]*[^\s,;:."]'
_DOTTED = re.compile(r"(?=.*[a-z_]{2})(?:[\w-]+\.)+\w+")  # a module's name, or a parameter's
_BY_LAYER = {detector.kind for detector in DETECTORS if detector.is_by_layer}


class Target(NamedTuple):
    """A key's chart or a layer's curves, and perhaps a step there."""

    key: str = ""
    layer: str = ""
    step: int | None = None


class Links:
    """A finding's `main` target, and the `parts` of its evidence, each with its own or `None`."""

    def __init__(self, curves: Curves, finding: Finding) -> None:
        self._curves, self._finding = curves, finding
        self._layers = dict.fromkeys(key["layer"] for key in layer_keys(curves))
        loss = curves.reward or curves.training_loss
        main = self._target(finding.key)
        if main and main.layer and main.layer not in self._layers and finding.kind not in _BY_LAYER:
            main = None  # as a dropout, which has no norms
        self.main = main or (Target(loss.key) if loss else None)
        self.parts = list(self._parts())

    @property
    def targets(self) -> list[Target]:
        return list(filter(None, [self.main, *(target for _, target in self.parts)]))

    def _parts(self) -> Iterator[tuple[str, Target | None]]:
        text, done = self._finding.evidence, 0
        # A name may have spaces and commas in it, so those that the run has are tried first.
        names = [name for name in (*self._curves, *self._layers) if name and name in text]
        known = [rf"{re.escape(n)}(?![\w/]|\.\w)" for n in sorted(names, key=len, reverse=True)]
        for match in re.finditer("|".join([_STEPS, *known, _WORD]), text):
            yield text[done : match.start()], None
            done = match.end()
            if match["steps"] and self.main:
                for index, part in enumerate(re.split(f"({_NUMBER})", match[0])):
                    step = int(part.replace(",", "")) if index % 2 else None
                    yield part, None if step is None else self.main._replace(step=step)
            else:
                yield match[0], None if match[0].isdigit() else self._target(match[0])
        yield text[done:], None

    def _target(self, name: str) -> Target | None:
        curves, is_main = self._curves, name == self._finding.key
        if name in curves:  # a counter's name, such as "steps", is mostly a mere word
            return Target(name) if is_main or curves.roles[name] is not Role.COUNTER else None
        prefixes = f"{name}/", f"{NUMERICS}{name}/"
        readings = [k for k in curves if k.startswith(prefixes)] if is_main or "/" in name else []
        spoiled = [k for k in readings if k.endswith(("/nans", "/infs")) and curves[k].values.any()]
        if spoiled and self._finding.kind == "nonfinite":
            return Target(spoiled[0])
        if name in self._layers:
            return Target(layer=name)
        if readings:
            casts = (cast.key for cast in casts_in(curves) if cast.measure == self._finding.kind)
            return Target(next((key for key in casts if key in readings), readings[0]))
        kind = self._finding.kind
        is_of_the_model = (is_main and kind in _BY_LAYER) or _DOTTED.fullmatch(name)
        return Target(layer=self._layer_of(name)) if kind in KINDS and is_of_the_model else None

    def _layer_of(self, name: str) -> str:
        """Return a module's first layer, or a parameter's. That it has no norms is worth seeing."""
        module, _, last = name.rpartition(".")
        is_parameter = module in self._layers or (module and last.startswith(("weight", "bias")))
        inside = (layer for layer in self._layers if layer.startswith(f"{name}."))
        return next(inside, module if is_parameter else name)
