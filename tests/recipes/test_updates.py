import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks

from truetally.recipes.batching import Turn
from truetally.recipes.loop import take_turn
from truetally.recipes.optimization import Updater
from truetally.recipes.options import ModelOptions, TrainingOptions, TranslationOptions
from truetally.recipes.ranks import Rank
from truetally.recipes.translation.recipe import Recipe
from truetally.recipes.translation.task import TranslationTask
from truetally.recipes.vocabulary import BOS
from truetally.recording import Tally

# Unequal batches, and a rank that has none.
TURNS = [Turn([0], 1, False, True), Turn([1, 2, 3, 4], 1, False, True), Turn([5], 1, True, True)]


@pytest.fixture
def recipe(corpus, run_dir):
    return Recipe.prepare(
        TrainingOptions(run_dir),
        ModelOptions(encoder_embed_dim=16, encoder_ffn_embed_dim=16, dropout=0.0),
        TranslationOptions(corpus, "en", "de", vocab_size=200, label_smoothing=0.2),
    )


def one_update(index, recipe):
    rank = Rank(index, len(TURNS), torch.device("cpu"))
    task = TranslationTask(recipe, rank)
    tally = Tally(sinks=[])
    take_turn(task, Updater(task.model, recipe.training, rank), tally, TURNS[rank.index], 1)
    return [parameter.grad for parameter in task.model.parameters()], tally.flush(1).to_dict()


def test_three_ranks_give_the_gradient_and_loss_of_one_process(recipe):
    gradients, report = on_ranks(len(TURNS), one_update, recipe)[-1]

    model = TranslationTask(recipe, Rank(0, 1, torch.device("cpu"))).model
    pairs = recipe.corpus.train[:5]
    logits = torch.cat(
        [model(torch.tensor([p.source]), torch.tensor([[BOS, *p.target[:-1]]]))[0] for p in pairs]
    )
    labels = torch.tensor([label for pair in pairs for label in pair.target])
    loss = F.cross_entropy(logits, labels, label_smoothing=0.2)

    torch.testing.assert_close(gradients, list(torch.autograd.grad(loss, model.parameters())))
    assert report["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert report["nll_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-6)
    assert (report["tokens"], report["examples"]) == (len(labels), 5)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_an_update_never_waits_for_the_gpu(recipe):
    rank = Rank(0, 1, torch.device("cuda", 0))
    task = TranslationTask(recipe, rank)
    updater, tally = Updater(task.model, recipe.training, rank), Tally(sinks=[])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for update in range(1, 4):
            take_turn(task, updater, tally, TURNS[1], update)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tally.flush(3)["examples"] == 12
