"""What TensorBoard, MLflow and Weights & Biases share: figures under tags that a trainer chose."""

import re
from functools import lru_cache

from truetally.importers.formats import FORMATS
from truetally.importers.formats.lightning import metric_key, without_batches
from truetally.importers.records import Format, Row

_RULES = [(re.compile(old), new) for each in FORMATS for old, new in each.tags.items()]
_SPLIT_LAST = re.compile(r"([^/]+)/(train|val|valid|validation|eval|test)", re.IGNORECASE)


def store(name: str, *, step: str | None) -> Format:
    """Return the format of a store, which gives each figure a `step` or leaves that to its rows."""
    return Format(name, correct=without_batches, key=_key, step=step, is_explicit=step is not None)


def tagged(row: Row) -> Row:
    """Apply each trainer's corrections to the tags, which leave some figures out."""
    return {new: value for tag, value in row.items() if (new := _corrected(tag))}


@lru_cache(maxsize=4096)
def _corrected(tag: str) -> str:
    for old, new in _RULES:
        tag = old.sub(new, tag)
    return tag


def _key(tag: str) -> str:
    if match := _SPLIT_LAST.fullmatch(tag):  # such as "Loss/train"
        tag = f"{match[2]}/{match[1]}".lower()
    return tag if tag.startswith(("valid/", "numerics/")) else metric_key(tag, str)
