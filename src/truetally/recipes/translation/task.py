"""The translation task: label-smoothed cross-entropy, and BLEU on what beam search produces."""

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import nn

from truetally.recipes.batching import Batches
from truetally.recipes.binarised import Dictionary
from truetally.recipes.folders import write_atomically
from truetally.recipes.provenance import Provenance, settings_of
from truetally.recipes.ranks import Rank
from truetally.recipes.task import Batch, Loss
from truetally.recipes.transformer import to_device
from truetally.recipes.translation.model import Translator
from truetally.recipes.translation.presplit import restorer
from truetally.recipes.translation.recipe import BEST_KEYS, HYPOTHESES_FILE, REFERENCES_FILE, Recipe
from truetally.recipes.translation.search import beam_search
from truetally.recipes.vocabulary import PAD, pad
from truetally.recording.tally import Tally
from truetally.text import bleu

SAMPLES = 3


class TranslationTask:
    """A `task.Task` on one rank."""

    columns = ("loss", "nll_loss/ppl", "tokens/per_s", "valid/loss", "valid/bleu")

    def __init__(self, recipe: Recipe, rank: Rank) -> None:
        self._recipe = recipe
        self._corpus = corpus = recipe.corpus
        self._options = options = recipe.translation
        self._rank = rank
        self._restore = restorer(options)
        torch.manual_seed(recipe.training.seed)
        self.model = Translator(len(corpus.vocabulary), recipe.model, corpus.source_vocabulary_size)
        self.model.to(rank.device)
        self.train, self.valid = corpus.train, corpus.valid
        self.best_key = BEST_KEYS[recipe.training.best_checkpoint_metric]
        settings = settings_of(recipe.training, recipe.model, options, world_size=rank.world_size)
        self.provenance = Provenance(
            "translation", settings, corpus.digests, corpus.vocabulary.pieces
        )
        self.description = (
            f"{options.source_lang} to {options.target_lang}: "
            f"{len(self.train):,} training and {len(self.valid):,} validation pairs, "
            f"{len(corpus.vocabulary):,} subwords{corpus.origin}"
        )

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        source, previous, target = (to_device(ids, self._rank.device) for ids in batch)
        log_probs = model(source, previous).float().log_softmax(dim=2)
        is_label = target != PAD
        nll = -log_probs.gather(2, target[:, :, None])[:, :, 0].where(is_label, 0).sum()
        uniform = -log_probs.sum(dim=2).where(is_label, 0).sum() / log_probs.size(2)
        smoothing = self._options.smoothing
        source_mask, target_mask = batch[0] != PAD, batch[2] != PAD
        return Loss(
            total=(1 - smoothing) * nll + smoothing * uniform,
            labels=int(target_mask.sum()),
            mask=target_mask,
            flops=self.model.flops(len(source), source.size(1), target.size(1)),
            other_losses={"nll_loss": nll},
            other_counts={
                "source_tokens": int(source_mask.sum()),
                "padded_source_tokens": source_mask.size,
            },
        )

    def evaluate(self, tally: Tally, batches: Batches, *, final: bool) -> list[str]:
        if not (final or self._options.eval_bleu):
            return []
        corpus = self._corpus
        lines = [int(self.valid.lines[index]) for index in chain.from_iterable(batches)]
        hypotheses = [text for indices in batches for text in self._translate(indices)]
        tally.add("bleu", bleu(hypotheses, [corpus.references[line] for line in lines]))

        shares = self._rank.gather_on_first(list(zip(lines, hypotheses, strict=True)))
        if not self._rank.is_first:
            return []
        by_line = dict(chain.from_iterable(shares))
        every_line = range(len(corpus.references))
        self._write(HYPOTHESES_FILE, (by_line.get(line, "") for line in every_line))
        if isinstance(corpus.vocabulary, Dictionary):  # the references are in no text file
            scored = (corpus.references[line] if line in by_line else "" for line in every_line)
            self._write(REFERENCES_FILE, scored)
        shown = self.valid.lines[:SAMPLES].tolist() if self._options.eval_bleu_print_samples else []
        return [
            f"line {line + 1} {role} {texts[line]}"
            for line in shown
            for role, texts in (("hypothesis:", by_line), ("reference: ", corpus.references))
        ]

    def _write(self, name: str, lines: Iterable[str]) -> None:
        text = "".join(f"{line}\n" for line in lines)
        write_atomically(self._recipe.training.save_dir / name, text.encode())

    def _translate(self, indices: Sequence[int]) -> list[str]:
        sources = [self.valid[index].source for index in indices]
        limits = [self._longest_output(len(source) - 1) for source in sources]
        padded = to_device(pad(sources), self._rank.device)
        outputs = beam_search(self.model, padded, limits, self._options.eval_bleu_args)
        return [self._restore(self._corpus.vocabulary.decode(ids)) for ids in outputs]

    def _longest_output(self, source_subwords: int) -> int:
        if source_subwords == 0:
            return 0  # a blank line stays blank
        search = self._options.eval_bleu_args
        by_source = search.max_len_a * source_subwords + search.max_len_b
        return int(min(by_source, self._options.max_target_positions - 1))
