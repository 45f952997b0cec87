"""Running text: read, cut into samples before any rank starts, and masked batch by batch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from truetally.errors import InputError, warn
from truetally.recipes.batching import shuffled
from truetally.recipes.options import MaskingOptions
from truetally.recipes.provenance import digest
from truetally.recipes.vocabulary import RESERVED, Ids, Vocabulary, pad
from truetally.text.files import read_lines

ONE_HELD_OUT_IN = 20
# BERT's shares of the chosen tokens. The rest stay as they are.
SHARE_HIDDEN, SHARE_REPLACED = 0.8, 0.1
# SentencePiece does not learn from lines above 4,192 bytes, and a character has up to four.
LONGEST_LINE_TO_LEARN_FROM = 1000


class Samples:
    """A split, as `task.Examples`. The id after the vocabulary's last stands for a hidden token.

    A sample's mask depends on the seed, the epoch and its index, and so not on its batch or rank.
    """

    def __init__(
        self, samples: list[list[int]], vocabulary_size: int, mask_prob: float, seed: int
    ) -> None:
        self.samples = samples
        self.lengths = [len(sample) for sample in samples]
        self.labels = [round(mask_prob * length) or 1 for length in self.lengths]
        self._hidden = vocabulary_size
        self._seed = seed

    def batch(self, indices: Sequence[int], epoch: int) -> tuple[Ids, Ids, Ids]:
        """The masked ids, the chosen positions in them once flattened, and the ids there before."""
        ids = pad([self.samples[index] for index in indices])
        positions, draws = [], []
        for row, index in enumerate(indices):
            length, count = self.lengths[index], self.labels[index]
            drawn = np.random.default_rng((self._seed, epoch, index)).random((3, length))
            positions.append(row * ids.shape[1] + drawn[0].argsort()[:count])
            draws.append(drawn[1:, :count])
        chosen = np.concatenate(positions).astype(np.int64)
        fate, word = np.concatenate(draws, axis=1)
        targets = ids.take(chosen)
        others = len(RESERVED) + (word * (self._hidden - len(RESERVED))).astype(np.int64)
        shown = np.where(fate < SHARE_HIDDEN + SHARE_REPLACED, others, targets)
        ids.put(chosen, np.where(fate < SHARE_HIDDEN, self._hidden, shown))
        return ids, chosen, targets


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    train: Samples
    valid: Samples
    digests: dict[str, str]


def read_text(path: Path | None) -> list[str]:
    """A file's lines that have text, or without a file the paragraphs of Python's reference."""
    if path is None:
        return _python_reference()
    lines = [line for line in read_lines(path) if line.strip()]
    if not lines:
        raise InputError(f"{path} has no text")
    return lines


def encode_corpus(lines: list[str], options: MaskingOptions, seed: int) -> Corpus:
    """Learn a vocabulary, cut the text into samples, and hold some out for validation."""
    most = LONGEST_LINE_TO_LEARN_FROM
    spaced = (" ".join(line.split()) for line in lines)
    parts = [line[start : start + most] for line in spaced for start in range(0, len(line), most)]
    vocabulary = Vocabulary.learn(parts, options.vocab_size)
    samples = list(pack(vocabulary.encode(lines), options.tokens_per_sample))
    if len(samples) == 1:
        warn("the text makes a single sample, so none is held out for validation")
    held_out = min(len(samples) - 1, -(-len(samples) // ONE_HELD_OUT_IN))
    # Every seed holds out and masks the same samples, so that runs can be compared.
    mixed = [samples[index] for index in shuffled(len(samples), 0)]
    return Corpus(
        vocabulary=vocabulary,
        train=Samples(mixed[held_out:], len(vocabulary), options.mask_prob, seed),
        valid=Samples(mixed[:held_out], len(vocabulary), options.mask_prob, seed=0),
        digests={"text": digest(lines)},
    )


def pack(lines: Sequence[list[int]], size: int) -> Iterator[list[int]]:
    """Join consecutive lines into samples of at most `size` ids. Only a longer line is cut.

    >>> list(pack([[1, 2], [3], [4, 5], [6, 7, 8, 9], [10]], size=3))
    [[1, 2, 3], [4, 5], [6, 7, 8], [9, 10]]
    """
    sample: list[int] = []
    for line in lines:
        for start in range(0, len(line), size):
            part = line[start : start + size]
            if len(sample) + len(part) > size:
                yield sample
                sample = []
            sample += part
    if sample:
        yield sample


def _python_reference() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("this Python has no pydoc_data: name a TEXT_FILE to train on") from None
    # Underlines and the rules of tables are not English.
    text = re.sub(r"[-+=*~]{4,}", " ", "\n\n".join(topics[name] for name in sorted(topics)))
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    # Topics overlap, and a repeat would put validation text into training.
    return list(dict.fromkeys(filter(None, paragraphs)))
