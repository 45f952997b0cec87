"""Parallel text: read, checked and cut into subwords before any rank starts."""

from dataclasses import dataclass
from pathlib import Path

from truetally.errors import InputError, warn
from truetally.recipes.options import TranslationOptions
from truetally.recipes.vocabulary import Vocabulary
from truetally.text.files import read_lines


@dataclass(frozen=True)
class Pair:
    """A sentence and its translation as subword ids, each ending in `EOS`."""

    source: list[int]
    target: list[int]

    @property
    def length(self) -> int:
        """What the pair takes up in a batch."""
        return max(len(self.source), len(self.target))


@dataclass(frozen=True)
class Corpus:
    """`valid[i]` and `references[i]` are line `i` of the validation files: none is left out."""

    vocabulary: Vocabulary
    train: list[Pair]
    valid: list[Pair]
    references: list[str]


@dataclass(frozen=True)
class ParallelText:
    """Two files with equally many lines."""

    sources: list[str]
    targets: list[str]

    def encode(self, vocabulary: Vocabulary) -> list[Pair]:
        return list(map(Pair, vocabulary.encode(self.sources), vocabulary.encode(self.targets)))


def read_split(options: TranslationOptions, split: str) -> ParallelText:
    """Read `train` or `valid`, or raise `InputError` naming the file at fault."""
    source_path = options.data / f"{split}.{options.source_lang}"
    target_path = options.data / f"{split}.{options.target_lang}"
    sources, targets = _read_sentences(source_path), _read_sentences(target_path)
    if len(sources) != len(targets):
        surplus = sources[len(targets) :] + targets[len(sources) :]
        advice = (
            "each line needs its translation on the same line of the other file"
            if any(line.strip() for line in surplus)
            else "the longer file ends in blank lines"
        )
        raise InputError(
            f"{source_path} has {len(sources)} lines but {target_path} has {len(targets)}: {advice}"
        )
    return ParallelText(sources, targets)


def encode_corpus(
    train: ParallelText, valid: ParallelText, options: TranslationOptions, max_tokens: int
) -> Corpus:
    """Learn a vocabulary from `train`, and leave out the training pairs that are too long."""
    vocabulary = Vocabulary.learn(train.sources + train.targets, options.vocab_size)
    pairs = train.encode(vocabulary)
    fitting = [
        pair
        for pair in pairs
        if pair.length <= max_tokens
        and len(pair.source) <= options.max_source_positions
        and len(pair.target) <= options.max_target_positions
    ]
    limits = (
        f"--max-tokens {max_tokens}, --max-source-positions {options.max_source_positions} "
        f"or --max-target-positions {options.max_target_positions}"
    )
    if not fitting:
        raise InputError(f"every training pair is longer than {limits}")
    if left_out := len(pairs) - len(fitting):
        warn(f"leaving out {left_out} of {len(pairs)} training pairs, longer than {limits}")
    return Corpus(vocabulary, fitting, valid.encode(vocabulary), valid.targets)


def _read_sentences(path: Path) -> list[str]:
    lines = read_lines(path)
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} has no text")
    return lines
