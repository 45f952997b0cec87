"""verl's console and file, in reinforcement learning and in supervised fine-tuning."""

import re

from truetally.importers.records import Format, Sample
from truetally.importers.syntax.pairs import cells


def _key(name: str) -> str:
    name = name.removeprefix("data/").removeprefix("train/")
    return re.sub(r"^(?:val(?:-core)?/|val-(?=aux)|(?=test_score/))", "valid/", name)


CONSOLE = Format(
    "verl",
    signs=(r"\bstep:(?P<step>\d+) - (?=[\w-]+/)",),
    fields=lambda sign: cells(sign.string[sign.end() :], " - "),
    key=_key,
    step="step",
    is_alone=True,
    samples=(
        Sample(
            "(Runner pid=7) step:1 - critic/score/mean:np.float64(0.5) - val-core/gsm8k/acc:0.25",
            {1: {"critic/score/mean": 0.5, "valid/gsm8k/acc": 0.25}},
        ),
        Sample(
            "Epoch 1/1:  50%|# | 1/2 [00:01<00:01]step:2 - train/loss:1.5 - train/lr(1e-3):0.01\n"
            "step:2 - val/loss:1.75\nFinal validation metrics: {'val/loss': 1.75}",
            {2: {"loss": 1.5, "valid/loss": 1.75}},
        ),
    ),
)
FILE = Format(
    "verl",
    marks=[("step", f"data/{name}") for name in ("critic/score/mean", "train/loss")],
    key=_key,
    step="step",
    is_alone=True,
    samples=(
        Sample(
            '{"step": 2, "data": {"train/loss": 1.5}}\n{"step": 2, "data": {"val/loss": 1.75}}',
            {2: {"loss": 1.5, "valid/loss": 1.75}},
        ),
    ),
)
