"""Signs that a text will get a score which does not mean what its owner expects."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from truetally.text.metric import TextMetric
from truetally.text.segments import Batch

_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]{5,}")
_SAMPLE_SEGMENTS, _SAMPLE_CHARACTERS = 20, 2000
_ENOUGH_LINES = 10
_TOKENISED_STOPS = 100


def doubts(metric: TextMetric, batch: Batch) -> Iterator[str]:
    """Yield what looks wrong with an input's first batch, and which option would mend it."""
    for side, texts in (("hypotheses", batch.hypotheses), ("references", batch.references)):
        for marks, scheme in _subword_marks(texts):
            yield f"the {side} hold {marks}: pass remove_subwords={scheme!r}"
    if (advice := metric._needs_spaces()) and _unspaced(batch.references):
        yield f"the references look {_whole_clauses(metric)}: {advice.in_python}"
    yield from doubts_about_accents(
        {"the hypotheses": batch.hypotheses, "the references": batch.references}
    )


def doubts_about_accents(texts: dict[str, list[str]]) -> Iterator[str]:
    """Yield a warning if the named texts spell accents differently, so that they cannot match."""
    by_form = {}
    for name, lines in texts.items():
        sample = _sample(lines)
        composed = unicodedata.is_normalized("NFC", sample)
        if composed != unicodedata.is_normalized("NFD", sample):
            by_form["NFC" if composed else "NFD"] = name
    if len(by_form) > 1:
        yield (
            f"accents are separate characters (Unicode NFD) in {by_form['NFD']} but not in "
            f"{by_form['NFC']}, so accented words will not match: normalise both to NFC"
        )


def doubts_about_file(
    metrics: Sequence[TextMetric], name: str, lines: list[str], is_reference: bool
) -> Iterator[str]:
    """Yield the same for a file's first lines, and what only happens to files."""
    for marks, scheme in _subword_marks(lines):
        yield f"{name} holds {marks}: pass --remove-subwords {scheme}"
    if is_reference and _unspaced(lines):
        for metric in metrics:
            if advice := metric._needs_spaces():
                yield f"{name} looks {_whole_clauses(metric)}: {advice.in_shell}"
    tabs = {line.count("\t") for line in lines}
    if len(lines) >= _ENOUGH_LINES and len(tabs) == 1 and (count := tabs.pop()):
        remedy = f"pass --num-refs {count + 1}" if is_reference else "give each its own file"
        what = "references" if is_reference else "systems"
        yield f"{name} has {count + 1} columns, scored as one text: if they are {what}, {remedy}"
    tokenises = any(getattr(metric, "tokenize", "none") != "none" for metric in metrics)
    if tokenises and sum(line.endswith(" .") for line in lines) >= _TOKENISED_STOPS:
        yield f"{name} looks tokenised, as many lines end in ' .': published BLEU is on plain text"


def _subword_marks(texts: list[str]) -> Iterator[tuple[str, str]]:
    joined = "".join(texts)
    if "@" in joined and "@@ " in joined:
        yield "BPE marks ('@@ ')", "bpe"
    if "▁" in joined:
        yield "SentencePiece marks ('▁')", "sentencepiece"


def _unspaced(texts: list[str]) -> bool:
    """Say whether much of the text is Chinese or Japanese that nobody has cut into words."""
    sample = _sample(texts)
    return not sample.isascii() and 4 * sum(map(len, _UNSPACED.findall(sample))) > len(sample)


def _sample(texts: list[str]) -> str:
    return " ".join(texts[:_SAMPLE_SEGMENTS])[:_SAMPLE_CHARACTERS]


def _whole_clauses(metric: TextMetric) -> str:
    return f"Chinese or Japanese, and {metric.name} will take whole clauses for words"
