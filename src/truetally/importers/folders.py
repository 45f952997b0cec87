"""Finds the log that a folder stands for."""

import math
import os
import re
from pathlib import Path

from truetally.errors import InputError
from truetally.files import open_text
from truetally.importers.stores import mlflow, tensorboard
from truetally.runlog.writer import FILE_NAME

KNOWN = (
    "truetally's tally.jsonl, Hugging Face's trainer_state.json, Lightning's metrics.csv, "
    "fairseq's and Megatron's output, TensorBoard events, MLflow and Weights & Biases runs, "
    "notebooks, and any lines of text, lines of JSON or table with a step or an epoch and a loss, "
    "as in 'step 10: loss 2.5'"
)

_USUAL_NAMES = (FILE_NAME, "trainer_state.json", "metrics.csv", "mlflow.db")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_GLOBAL_STEP = re.compile(r'"global_step": ?(\d+)')
_TEXT_LOG = re.compile(r".*\.(log|out)(\.gz)?")
_DEEPEST = 3


def locate(folder: Path) -> Path:
    """Return the one log in or beneath a folder: a file, or TensorBoard's or MLflow's folder."""
    level = [folder]
    for _ in range(_DEEPEST):
        entries = {place: entries_of(place) for place in level}
        logs = [log for place in level for log in logs_in(place, entries[place])]
        if len(logs) == 1:
            return logs[0]
        if logs:
            some = ", ".join(str(log.relative_to(folder)) for log in logs[:8])
            more = ", ..." if len(logs) > 8 else ""
            raise InputError(f"{folder} holds {len(logs)} logs; name one of them: {some}{more}")
        level = [entry for place in level for entry in entries[place] if os.path.isdir(entry)]
    raise InputError(f"cannot read {folder}: it holds no log. The known formats are {KNOWN}")


def is_usual(log: Path) -> bool:
    """Say whether a log has the name that its tool always gives it, or is a tool's folder."""
    return log.name.removesuffix(".gz") in _USUAL_NAMES or log.suffix == ".wandb" or log.is_dir()


def logs_in(folder: Path, entries: list[Path]) -> list[Path]:
    """Return a folder's own log of the best kind, or its several logs of that kind."""
    saved = [(int(match[1]), e) for e in entries if (match := _CHECKPOINT.fullmatch(e.name))]
    places = [folder, *(checkpoint for _, checkpoint in sorted(saved, reverse=True))]
    if saved and _finished_at(folder) < max(saved)[0]:  # training went on since it last finished
        places.append(places.pop(0))
    for name in _USUAL_NAMES:
        found = [f for p in places for f in (p / name, p / f"{name}.gz") if os.path.isfile(f)]
        if found:
            return found[:1]
    if tensorboard.event_files(folder) or mlflow.run_folders(folder):
        return [folder]
    if runs := [*folder.glob("*.wandb"), *sorted(folder.glob("*run-*/*.wandb"))]:
        return runs
    texts = [entry for entry in entries if _TEXT_LOG.fullmatch(entry.name)]
    # Transformer Engine writes its statistics beside a log of messages, and one for each rank.
    if folder.name.startswith("nvdlfw_inspect"):
        return texts[:1] if "statistics" in folder.name else []
    return texts


def _finished_at(folder: Path) -> float:
    """Return the step of the `trainer_state.json` at a folder's top, or inf if it does not say."""
    try:
        with open_text(folder / "trainer_state.json") as text:
            step = _GLOBAL_STEP.search(text.read(4096))
    except InputError:
        return math.inf
    return int(step[1]) if step else math.inf


def entries_of(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
