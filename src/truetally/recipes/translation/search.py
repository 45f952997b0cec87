"""Beam search over a batch of sentences, with cached keys and values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from truetally.recipes.options import SearchOptions
from truetally.recipes.transformer import Memory
from truetally.recipes.translation.model import Translator
from truetally.recipes.vocabulary import BOS, EOS, PAD, UNK


@torch.no_grad()
def beam_search(
    model: Translator, source: Tensor, limits: Sequence[int], options: SearchOptions
) -> list[list[int]]:
    """The best output for each row of `source`: at most `limits[row]` ids, without `EOS`.

    A sentence is done once `beam` hypotheses have ended. They are ranked by log-probability over
    `length ** lenpen`, `EOS` included. A model that gives only NaN yields empty outputs.
    """
    beam, device = options.beam, source.device
    best: list[tuple[float, list[int]]] = [(-math.inf, [])] * len(source)
    # Each of these has a row for every sentence that is not done, or for each of its beams.
    sentences = torch.arange(len(source), device=device)
    limit = torch.tensor(limits, device=device)
    ended = torch.zeros_like(limit)
    scores = torch.zeros(len(source), 1, device=device)
    prefixes = torch.full((len(source), 1), BOS, device=device)
    encoded = model.encode(source)
    cache: list[Memory] = []

    while len(sentences):
        length = prefixes.size(1)
        logits, cache = model.decode(prefixes[:, -1:], encoded, cache)
        steps = _allowed_steps(logits.view(*scores.shape, -1), must_end=length > limit)
        # Each beam has one way to end, so twice the beam always leaves enough ways to go on.
        totals = (scores[:, :, None] + steps).flatten(1)
        totals, choices = totals.topk(min(2 * beam, totals.size(1)))
        first_rows = scores.size(1) * torch.arange(len(sentences), device=device)
        parents = first_rows[:, None] + choices // steps.size(2)
        tokens = choices % steps.size(2)

        ends = (tokens == EOS) & totals.isfinite()
        ends[:, beam:] = False
        ended += ends.sum(dim=1)
        for sentence, score, ids in zip(
            sentences[:, None].expand_as(ends)[ends].tolist(),
            (totals[ends] / length**options.lenpen).tolist(),
            prefixes[parents[ends], 1:].tolist(),
            strict=True,
        ):
            best[sentence] = max(best[sentence], (score, ids))

        scores, kept = totals.masked_fill(tokens == EOS, -math.inf).topk(min(beam, totals.size(1)))
        going = ((ended < beam) & scores[:, 0].isfinite()).nonzero()[:, 0]
        rows = parents.gather(1, kept)[going].flatten()
        prefixes = torch.cat([prefixes[rows], tokens.gather(1, kept)[going].view(-1, 1)], dim=1)
        cache = [memory.select(rows) for memory in cache]
        if len(going) < len(sentences):
            encoded = [memory.select(going) for memory in encoded]
        sentences, limit, ended, scores = (x[going] for x in (sentences, limit, ended, scores))

    return [ids for _, ids in best]


def _allowed_steps(logits: Tensor, must_end: Tensor) -> Tensor:
    """Log-probabilities by (sentence, beam, token), and minus infinity for what may not follow."""
    steps = logits.float().log_softmax(dim=2).nan_to_num(nan=-math.inf, neginf=-math.inf)
    steps[:, :, [PAD, UNK, BOS]] = -math.inf
    not_end = torch.arange(steps.size(2), device=steps.device) != EOS
    return steps.masked_fill_(must_end[:, None, None] & not_end, -math.inf)
