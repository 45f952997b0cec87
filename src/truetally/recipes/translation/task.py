"""The translation task: label-smoothed cross-entropy, and BLEU on what beam search produces."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from truetally.recipes.loop import Loss
from truetally.recipes.ranks import Rank
from truetally.recipes.transformer import pad
from truetally.recipes.translation.corpus import Pair
from truetally.recipes.translation.model import Translator
from truetally.recipes.translation.recipe import HYPOTHESES_FILE, Recipe
from truetally.recipes.translation.search import beam_search
from truetally.recipes.vocabulary import BOS, PAD
from truetally.recording import Tally
from truetally.text import bleu


@dataclass(frozen=True)
class Batch:
    """Padded ids on the device. The counts are taken on the host, so reading them never waits."""

    source: Tensor
    previous: Tensor
    target: Tensor
    labels: int

    @classmethod
    def of(cls, pairs: Sequence[Pair], device: torch.device) -> "Batch":
        return cls(
            source=pad([pair.source for pair in pairs], device),
            previous=pad([[BOS, *pair.target[:-1]] for pair in pairs], device),
            target=pad([pair.target for pair in pairs], device),
            labels=sum(len(pair.target) for pair in pairs),
        )


class TranslationTask:
    """A `loop.Task` on one rank."""

    columns = ("loss", "nll_loss/ppl", "tokens/per_s", "valid/loss", "valid/bleu")

    def __init__(self, recipe: Recipe, rank: Rank) -> None:
        self._recipe = recipe
        self._corpus = recipe.corpus
        self._options = recipe.translation
        self._rank = rank
        torch.manual_seed(recipe.training.seed)
        self.model = Translator(len(self._corpus.vocabulary), recipe.model).to(rank.device)
        self.lengths = [pair.length for pair in self._corpus.train]
        self.valid_lengths = [pair.length for pair in self._corpus.valid]
        self.description = (
            f"{self._options.source_lang} to {self._options.target_lang}: "
            f"{len(self.lengths):,} training and {len(self.valid_lengths):,} validation pairs, "
            f"{len(self._corpus.vocabulary):,} subwords"
        )

    def loss(self, model: nn.Module, examples: Sequence[int], epoch: int) -> Loss:
        return self._loss(model, [self._corpus.train[index] for index in examples])

    def validate(self, tally: Tally, batches: Sequence[Sequence[int]], *, final: bool) -> None:
        for examples in batches:
            self._loss(self.model, [self._corpus.valid[index] for index in examples]).record(tally)
        if final or self._options.eval_bleu:
            indices = list(chain.from_iterable(batches))
            hypotheses = [line for examples in batches for line in self._translate(examples)]
            tally.add("bleu", bleu(hypotheses, [self._corpus.references[i] for i in indices]))
            self._write_in_corpus_order(list(zip(indices, hypotheses, strict=True)))

    def _loss(self, model: nn.Module, pairs: Sequence[Pair]) -> Loss:
        batch = Batch.of(pairs, self._rank.device)
        log_probs = model(batch.source, batch.previous).float().log_softmax(dim=2)
        is_label = batch.target != PAD
        nll = -log_probs.gather(2, batch.target[:, :, None])[:, :, 0].where(is_label, 0).sum()
        uniform = -log_probs.sum(dim=2).where(is_label, 0).sum() / log_probs.size(2)
        smoothing = self._options.label_smoothing
        return Loss(
            total=(1 - smoothing) * nll + smoothing * uniform,
            labels=batch.labels,
            tokens=batch.labels,
            others={"nll_loss": nll},
        )

    def _translate(self, examples: Sequence[int]) -> list[str]:
        sources = [self._corpus.valid[index].source for index in examples]
        limits = [self._longest_output(len(source) - 1) for source in sources]
        outputs = beam_search(
            self.model, pad(sources, self._rank.device), limits, self._options.eval_bleu_args
        )
        return [self._corpus.vocabulary.decode(ids) for ids in outputs]

    def _longest_output(self, source_subwords: int) -> int:
        if source_subwords == 0:
            return 0  # a blank line stays blank
        search = self._options.eval_bleu_args
        by_source = search.max_len_a * source_subwords + search.max_len_b
        return int(min(by_source, self._options.max_target_positions - 1))

    def _write_in_corpus_order(self, numbered_lines: list[tuple[int, str]]) -> None:
        from_all_ranks = sorted(chain.from_iterable(self._rank.gather(numbered_lines)))
        if self._rank.is_first:
            text = "".join(f"{line}\n" for _, line in from_all_ranks)
            path = self._recipe.training.save_dir / HYPOTHESES_FILE
            path.write_text(text, encoding="utf-8", newline="\n")
