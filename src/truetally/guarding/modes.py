"""Finds a model that trains in evaluation mode."""

from collections.abc import Sequence

from torch import nn

from truetally import internals
from truetally.analysis.checks.guard.evidence import some
from truetally.guarding.notebook import Notebook
from truetally.hooks import is_scripted
from truetally.states.guard import EVALUATING

_IN_A_ROW = 3
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


class Modes:
    """Walks the modules only at a look, when the model's own flag changes, and while in doubt."""

    def __init__(self, notebook: Notebook, model: nn.Module) -> None:
        self._notebook, self._model = notebook, model
        self._flag: bool | None = None
        self._names: list[str] = []
        self._evaluating = False
        self._streak = 0

    def is_evaluating(self, flag: bool, looking: bool) -> bool:
        """Tell whether the model is wholly in evaluation mode. `flag` is the called module's."""
        if self._streak < _IN_A_ROW and (looking or flag != self._flag or self._evaluating):
            self._flag, names = flag, self._switched_off()
            self._names, self._evaluating = names or self._names, bool(names)
        return self._evaluating

    def step(self, step: int, passes: Sequence[bool]) -> None:
        """Take whether each of a step's passes ran in evaluation mode."""
        if self._streak < _IN_A_ROW:
            self._streak = self._streak + 1 if all(passes) else 0
            if self._streak == _IN_A_ROW:
                self._notebook.sight(EVALUATING, step - _IN_A_ROW + 1, some(self._names))

    def _switched_off(self) -> list[str]:
        """Name the modules that the mode matters to, unless they or any that learn are training."""
        names, learns = [], False
        for name, module in self._model.named_modules():
            matters = _depends_on_mode(module)
            trainable = any(p.requires_grad for p in module.parameters(recurse=False))
            if module.training and (matters or trainable):
                return []
            learns |= trainable
            if matters:
                names.append(internals.plain_name(name).removeprefix("module.") or "the model")
        return names if learns else []


def _depends_on_mode(module: nn.Module) -> bool:
    """Tell whether `eval()` changes what a module computes."""
    if is_scripted(module):  # a trace keeps the mode that it was made in
        return False
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return module.dropout > 0
    if isinstance(module, _BATCH_NORMS) or getattr(module, "track_running_stats", None) is True:
        return True
    rate = getattr(module, "attention_dropout", 0.0)  # as in Transformers' models
    return isinstance(rate, float) and rate > 0
