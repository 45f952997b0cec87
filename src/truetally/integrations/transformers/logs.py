"""A report under the Trainer's names, and a Tally's place in its checkpoints."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from truetally.errors import InputError
from truetally.integrations._hosted import HostedTally, figures
from truetally.report import Report
from truetally.states import Undefined

Logs = dict[str, float]

UNWEIGHED = "unweighed_batches"
UNSPLIT = "batches_with_repeats"
FAULTS = "faults_in_truetally"
STATE_FILE = "tally_state.json"

_LABELS = "id2label", "label2id"  # which may be thousands
_RENAMED = {"loss/ppl": "perplexity", "skipped": "skipped_steps"}
# The Trainer logs figures of its own for these.
_LEFT_OUT = ("steps/", "lr/", "grad_norm/", "skipped/per_s/", f"{UNWEIGHED}/", f"{UNSPLIT}/")
_SUFFIXES = {"per_s": "per_second", "ppl": "perplexity"}


def choose(report: Report, *, phase: str = "", outside: Iterable[str] = ()) -> dict[str, float]:
    """Return one evaluation's figures without its prefix, or else those `outside` all of them."""
    start = len(phase) + 1 if phase else 0
    return {key[start:]: v for key, v in figures(report, phase=phase, outside=outside).items()}


def as_logs(chosen: dict[str, float], prefix: str = "") -> dict[str, float]:
    """Name the figures as the Trainer would: `loss/ppl` becomes `eval_perplexity`.

    `loss` is left out unless it covers every batch. Of undefined figures only it is kept, since
    choosing the best model looks it up.
    """
    left_out: tuple[str, ...] = _LEFT_OUT
    if chosen.get(UNWEIGHED):
        left_out += ("loss/", "tokens/") if UNSPLIT in chosen else ("loss/",)
    logs = {}
    for key, value in chosen.items():
        if f"{key}/".startswith(left_out) or (isinstance(value, Undefined) and key != "loss"):
            continue
        *path, last = _RENAMED.get(key, key).split("/")
        logs[prefix + "_".join([*path, _SUFFIXES.get(last, last) if path else last])] = value
    return logs


def settings(trainer: Any) -> dict[str, Any]:
    """Return the training arguments, and under their names the model's and its adapters'."""
    model, arguments = trainer.model, trainer.args
    config: Any = getattr(model, "config", None)
    own = {"name": getattr(config, "name_or_path", "") or type(model).__name__}
    # A config of the user's own may lack these, or fail in them, and the record can do without.
    with suppress(Exception):
        own |= {key: value for key, value in config.to_diff_dict().items() if key not in _LABELS}
    given = {
        field.name: getattr(arguments, field.name, None)
        for field in fields(arguments)
        if field.init
    }
    return given | {"model": own, "peft": getattr(model, "peft_config", {})}


def save(tally: HostedTally, phases: set[str], checkpoint: Path) -> None:
    """Write the Tally's state, and the names of the evaluations in it."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    saved = {"tally": tally.state_dict(), "evaluations": sorted(phases)}
    (checkpoint / STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")


def load(tally: HostedTally, checkpoint: Path) -> set[str] | None:
    """Undo `save`, and return the names of the evaluations, or `None` if nothing was saved."""
    path = checkpoint / STATE_FILE
    if not path.exists():
        tally.tell_once(f"{checkpoint} has no {STATE_FILE}, so train_loss starts from the resume")
        return None
    try:
        saved = json.loads(path.read_bytes())
        phases = set(saved["evaluations"])
        tally.load_state_dict(saved["tally"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot use {path} ({error}); delete it to resume without") from None
    return phases
