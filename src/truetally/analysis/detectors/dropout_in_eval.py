"""`F.dropout` drops in evaluation mode too, since nothing has told it the mode."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from truetally.analysis.detectors.detector import (
    CALLS,
    EXTRA_PASS,
    OUTPUTS,
    Detector,
    Facts,
)

if TYPE_CHECKING:
    from truetally.guarding.extra_pass import ExtraPass

_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout([123]d)?")
_LINES_OF_A_CALL = 8


class DropoutInEval(Detector):
    """The extra pass is in evaluation mode, so no call in it should have `training=True`."""

    kind = "dropout-in-eval"
    needs = CALLS, EXTRA_PASS, OUTPUTS

    def extra_pass(self, extra: ExtraPass) -> None:
        lines: dict[str, bool] = {}

        def note(function: Any, keywords: Mapping[str, Any], caller: FrameType) -> None:
            is_dropout = _DROPOUT.fullmatch(getattr(function, "__name__", ""))
            if is_dropout and keywords.get("training") and keywords.get("p"):
                file, line = caller.f_code.co_filename, caller.f_lineno
                lines[f"{os.path.basename(file)}:{line}"] = _may_be_meant(file, line)

        for call in {call.module: call for call in extra.calls}.values():
            extra.run(call, on_function=note)
        if lines:
            line = min(lines, key=lines.__getitem__)
            self.record(self.found(self.training.done + 1, is_hint=lines[line], line=line))

    @staticmethod
    def explain(step: int, facts: Facts) -> tuple[str, str, str]:
        evidence = f"F.dropout at {facts['line']} goes on dropping when the model is in eval()."
        return "dropout", evidence, "Pass it training=self.training, or use nn.Dropout."


def _may_be_meant(file: str, line: int) -> bool:
    """Tell whether the call spells its mode out, as Monte Carlo dropout does, or cannot be read."""
    text = ""
    for number in range(line, line + _LINES_OF_A_CALL):
        text += linecache.getline(file, number).partition("#")[0]
        if text.count("(") <= text.count(")"):
            break
    return "dropout" not in text or bool(re.search(r"train|True|\*\*", text))
