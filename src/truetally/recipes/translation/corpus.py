"""Parallel text: read, checked and cut into subwords before any rank starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from truetally.errors import InputError, warn
from truetally.recipes.options import DEFAULT_VOCAB_SIZE, TranslationOptions
from truetally.recipes.provenance import digest
from truetally.recipes.translation.presplit import GivenPieces, is_presplit, restorer
from truetally.recipes.vocabulary import BOS, Ids, Vocabulary, pad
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


class Pairs:
    """A split, as `task.Examples`."""

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs
        self.lengths = [pair.length for pair in pairs]
        self.labels = [len(pair.target) for pair in pairs]

    def batch(self, indices: Sequence[int], epoch: int) -> tuple[Ids, Ids, Ids]:
        """The sources, the decoder's inputs and the targets."""
        pairs = [self.pairs[index] for index in indices]
        return (
            pad([pair.source for pair in pairs]),
            pad([[BOS, *pair.target[:-1]] for pair in pairs]),
            pad([pair.target for pair in pairs]),
        )


@dataclass(frozen=True)
class Corpus:
    """Validation pair `i` is line `valid_lines[i]` of its files, and of `references`."""

    vocabulary: Vocabulary | GivenPieces
    train: Pairs
    valid: Pairs
    valid_lines: list[int]
    references: list[str]
    digests: dict[str, str]


@dataclass(frozen=True)
class ParallelText:
    """Two files with equally many lines."""

    sources: list[str]
    targets: list[str]

    def encode(self, vocabulary: Vocabulary | GivenPieces) -> list[Pair]:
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
    """Take a vocabulary from `train`, and leave out the pairs that are too long."""
    restore = restorer(options)
    vocabulary = _vocabulary(train.sources + train.targets, options)

    def fitting(pairs: list[Pair], split: str) -> list[int]:
        lines = [
            line
            for line, pair in enumerate(pairs)
            if pair.length <= max_tokens
            and len(pair.source) <= options.max_source_positions
            and len(pair.target) <= options.max_target_positions
        ]
        limits = (
            f"--max-tokens {max_tokens}, --max-source-positions {options.max_source_positions} "
            f"or --max-target-positions {options.max_target_positions}"
        )
        if not lines:
            raise InputError(f"every {split} pair is longer than {limits}")
        if left_out := len(pairs) - len(lines):
            warn(f"leaving out {left_out} of {len(pairs)} {split} pairs, longer than {limits}")
        return lines

    train_pairs, valid_pairs = train.encode(vocabulary), valid.encode(vocabulary)
    train_lines, valid_lines = fitting(train_pairs, "training"), list(range(len(valid_pairs)))
    if options.skip_invalid_size_inputs_valid_test:
        valid_lines = fitting(valid_pairs, "validation")
    return Corpus(
        vocabulary=vocabulary,
        train=Pairs([train_pairs[line] for line in train_lines]),
        valid=Pairs([valid_pairs[line] for line in valid_lines]),
        valid_lines=valid_lines,
        references=list(map(restore, valid.targets)),
        digests={
            "training text": digest(train.sources + train.targets),
            "validation text": digest(valid.sources + valid.targets),
        },
    )


def _vocabulary(lines: list[str], options: TranslationOptions) -> Vocabulary | GivenPieces:
    if is_presplit(lines, expected=options.eval_bleu_remove_bpe):
        if not options.eval_bleu_remove_bpe:
            warn(
                "the text is split with '@@ ', so BLEU will count pieces and not words; "
                "pass --eval-bleu-remove-bpe to join them"
            )
        return GivenPieces(lines, options.vocab_size)
    if options.eval_bleu_remove_bpe:
        warn("--eval-bleu-remove-bpe: the training text has no '@@ ', so subwords are learnt")
    return Vocabulary.learn(lines, options.vocab_size or DEFAULT_VOCAB_SIZE)


def _read_sentences(path: Path) -> list[str]:
    lines = read_lines(path)
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} has no text")
    return lines
