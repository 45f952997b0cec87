import itertools
import math

import pytest
import torch

from truetally.recipes.options import ModelOptions, SearchOptions
from truetally.recipes.transformer import to_device
from truetally.recipes.translation.model import Translator
from truetally.recipes.translation.search import beam_search
from truetally.recipes.vocabulary import BOS, EOS, pad

WORDS = [4, 5, 6]
SOURCES = [[4, 5, 6, 6, 4, EOS], [5, EOS], [6, 4, 4, EOS], [EOS]]
CPU = torch.device("cpu")


def random_model(seed):
    torch.manual_seed(seed)
    model = Translator(7, ModelOptions(encoder_embed_dim=16, encoder_ffn_embed_dim=16)).eval()
    for parameter in model.parameters():
        parameter.data *= 2  # so that the output depends on the source, and has no near ties
    return model.requires_grad_(False)


def log_probability(model, source, output):
    """With no cache, batch or padding."""
    logits = model(torch.tensor([source]), torch.tensor([[BOS, *output[:-1]]]))[0]
    return logits.log_softmax(dim=1)[range(len(output)), output].sum().item()


@pytest.mark.parametrize(("seed", "lenpen"), [(0, 1.0), (1, 0.0), (2, 2.0)])
def test_a_wide_beam_finds_the_best_of_all_outputs(seed, lenpen):
    model, limits = random_model(seed), [3, 2, 3, 0]
    found = beam_search(
        model, to_device(pad(SOURCES), CPU), limits, SearchOptions(beam=50, lenpen=lenpen)
    )

    for source, limit, output in zip(SOURCES, limits, found, strict=True):
        scores = {
            ids: log_probability(model, source, [*ids, EOS]) / (length + 1) ** lenpen
            for length in range(limit + 1)
            for ids in itertools.product(WORDS, repeat=length)
        }
        assert tuple(output) == max(scores, key=scores.get)


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_of_one_is_greedy(seed):
    model = random_model(seed)
    found = beam_search(model, to_device(pad(SOURCES), CPU), [8] * 4, SearchOptions(beam=1))

    for source, output in zip(SOURCES, found, strict=True):
        greedy = []
        while len(greedy) < 8:
            scores = {id: log_probability(model, source, [*greedy, id]) for id in [*WORDS, EOS]}
            if (best := max(scores, key=scores.get)) == EOS:
                break
            greedy.append(best)
        assert output == greedy


@pytest.mark.parametrize("seed", range(3))
def test_an_output_does_not_depend_on_the_rest_of_its_batch(seed):
    model, limits, options = random_model(seed), [9, 3, 12, 5], SearchOptions(beam=3, lenpen=2.0)
    alone = [
        beam_search(model, torch.tensor([source]), [limit], options)[0]
        for source, limit in zip(SOURCES, limits, strict=True)
    ]
    assert any(alone)
    assert beam_search(model, to_device(pad(SOURCES), CPU), limits, options) == alone


def test_a_diverged_model_gives_empty_outputs():
    model = random_model(0)
    model.output.weight.fill_(math.nan)
    assert beam_search(model, to_device(pad(SOURCES), CPU), [5] * 4, SearchOptions()) == [[]] * 4
