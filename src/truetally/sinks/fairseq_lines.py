"""Reports as the lines of fairseq's `--log-format simple` and `--log-format json`."""

import json
import math
import time
from collections.abc import Iterator, Sequence

from truetally.report import Report
from truetally.report.report import WALL_SHARE
from truetally.states import Loss, Undefined

_TRAINING = ("", "train")
_NAMES = {"tokens/per_s": "wps", "steps/per_s": "ups", "nll_loss/ppl": "ppl"}


def fairseq_lines(
    report: Report, keys: Sequence[str], style: str, steps_per_epoch: int | None, total: int | None
) -> Iterator[str]:
    """Yield an interval line for the training figures, and a summary line for each other phase."""
    epoch, done, size = _position(report, steps_per_epoch, total)
    for phase, figures in _by_phase(report, keys).items():
        training = phase in _TRAINING
        texts = {name: _text(value) for name, value in figures.items()}
        texts.setdefault("num_updates", str(report.step))
        if style == "json":
            row: dict[str, object] = {"epoch": epoch}
            if training and size and (steps_per_epoch or "epoch" not in report):
                row["update"] = round(epoch - 1 + done / size, 3)
            named = {name if training else f"{phase}_{name}": text for name, text in texts.items()}
            body = json.dumps(row | named)
        elif training:
            cells = ", ".join(f"{name}={text}" for name, text in texts.items())
            body = f"epoch {epoch:03}:  {done:5} / {size or '?'} {cells}"
        else:
            cells = " | ".join(f"{name} {text}" for name, text in texts.items())
            body = f"epoch {epoch:03} | valid on '{phase}' subset | {cells}"
        logger = "train_inner" if training else phase
        yield f"{time.strftime('%Y-%m-%d %H:%M:%S')} | INFO | {logger} | {body}"


def _position(
    report: Report, steps_per_epoch: int | None, total: int | None
) -> tuple[int, int, int | None]:
    """Return the epoch, the steps done in it, and its length: failing that, the whole run's."""
    if steps_per_epoch is None:
        recorded = report.get("epoch", 1)
        return math.ceil(recorded) if math.isfinite(recorded) else 1, report.step, total
    epoch = max(math.ceil(report.step / steps_per_epoch), 1)
    return epoch, report.step - (epoch - 1) * steps_per_epoch, steps_per_epoch


def _by_phase(report: Report, keys: Sequence[str]) -> dict[str, dict[str, float]]:
    phases = {phase.partition("/")[0] for phase in report.elapsed.phases}
    lines: dict[str, dict[str, float]] = {}
    for key in keys:
        phase, _, name = key.partition("/")
        if key == "epoch" or phase == WALL_SHARE:
            continue
        if not name or phase not in phases:
            phase, name = "", key
        prefix = key.removesuffix(name)
        # With label smoothing, perplexity is that of the unsmoothed loss.
        if name == "loss/ppl":
            if f"{prefix}nll_loss/ppl" in keys:
                continue
            name = "ppl"
        figures = lines.setdefault("" if phase in _TRAINING else phase, {})
        name = _NAMES.get(name, name.replace("/", "_"))
        in_bits = isinstance(report.states.get(key), Loss)
        figures[key if name in figures else name] = report[f"{key}/bits" if in_bits else key]
    return dict(sorted(lines.items(), key=lambda line: line[0] != ""))


def _text(value: float) -> str | None:
    if isinstance(value, Undefined):
        return None
    # fairseq gives integers six digits too, which loses the step after a million updates.
    return str(value) if isinstance(value, int) else f"{value:g}"
