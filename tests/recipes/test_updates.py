"""One update, held to the direct calculation."""

import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks

from truetally.recipes.batching import Turn
from truetally.recipes.loading import Work
from truetally.recipes.mlm import recipe as mlm
from truetally.recipes.mlm.task import MaskedTask
from truetally.recipes.optimization import Updater
from truetally.recipes.options import (
    EncoderOptions,
    MaskingOptions,
    ModelOptions,
    TrainingOptions,
    TranslationOptions,
)
from truetally.recipes.ranks import Rank
from truetally.recipes.translation.recipe import Recipe
from truetally.recipes.translation.task import TranslationTask
from truetally.recipes.turns import take_turn
from truetally.recipes.vocabulary import BOS
from truetally.recording.tally import Tally
from truetally.speed import count_flops

ALONE = Rank(0, 1, torch.device("cpu"))
# Two batches to accumulate, one batch, and none.
EVERYONES = [[0], [1, 2, 3], [4]]
TURNS = [
    Turn(1, 1, EVERYONES[:2], EVERYONES, is_dummy=False, ends_epoch=True),
    Turn(1, 1, EVERYONES[2:], EVERYONES, is_dummy=False, ends_epoch=True),
    Turn(1, 1, [[5]], EVERYONES, is_dummy=True, ends_epoch=True),
]
WHOLE = replace(TURNS[0], batches=EVERYONES)


@pytest.fixture
def recipe(corpus, run_dir):
    return Recipe.prepare(
        TrainingOptions(run_dir),
        ModelOptions(encoder_embed_dim=16, encoder_ffn_embed_dim=16, dropout=0.0),
        TranslationOptions(corpus, "en", "de", vocab_size=200, label_smoothing=0.2),
    )


def train(task, options, turns, rank=ALONE):
    updater, tally = Updater(task.model, options, rank), Tally(sinks=[])
    for turn in turns:
        take_turn(task, updater, tally, Work.of(turn, task.train), rank)
    return tally.flush(len(turns))


def weights_of(task):
    return torch.nn.utils.parameters_to_vector(task.model.parameters()).detach()


def one_update_and_a_slow_one(index, recipe):
    rank = Rank(index, len(TURNS), torch.device("cpu"))
    task = TranslationTask(recipe, rank)
    updater, tally = Updater(task.model, recipe.training, rank), Tally(sinks=[])
    take_turn(task, updater, tally, Work.of(TURNS[index], task.train), rank)
    gradients = [parameter.grad.clone() for parameter in task.model.parameters()]
    report = tally.flush(1).to_dict()
    if index == 1:
        task.model.register_forward_pre_hook(lambda *_: time.sleep(1))
    take_turn(task, updater, tally, Work.of(TURNS[index], task.train), rank)
    return gradients, report, tally.flush(2).to_dict()


def test_three_ranks_give_the_figures_of_one_process_and_name_a_straggler(recipe):
    gradients, report, slowed = on_ranks(len(TURNS), one_update_and_a_slow_one, recipe)[-1]

    model = TranslationTask(recipe, ALONE).model
    pairs = recipe.corpus.train.pairs[:5]
    logits = torch.cat(
        [model(torch.tensor([p.source]), torch.tensor([[BOS, *p.target[:-1]]]))[0] for p in pairs]
    )
    labels = torch.tensor([label for pair in pairs for label in pair.target])
    loss = F.cross_entropy(logits, labels, label_smoothing=0.2)
    direct = list(torch.autograd.grad(loss, model.parameters()))

    torch.testing.assert_close(gradients, direct)
    norm = torch.cat([gradient.flatten() for gradient in direct]).norm().item()
    assert report["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert report["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert report["nll_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-6)
    padded = sum(len(batch) * max(len(pairs[i].target) for i in batch) for batch in EVERYONES)
    assert report["tokens"] == report["label_tokens"] == len(labels) < padded
    assert report["padded_tokens"] == padded
    assert report["source_tokens"] == sum(len(pair.source) for pair in pairs)
    assert (report["examples"], report["samples"], report["steps"]) == (5, 5, 1)
    assert slowed["forward/slowest_rank"] == 1
    assert slowed["forward/slowest"] > 2 * slowed["forward"]


@pytest.mark.parametrize("fp16", [False, True])
def test_clipping_bounds_the_step_and_the_norm_is_the_one_before_it(recipe, fp16):
    options = replace(recipe.training, optimizer="sgd", lr=1.0, warmup_updates=0)
    free, clipped = TranslationTask(recipe, ALONE), TranslationTask(recipe, ALONE)
    start = weights_of(free)
    train(free, options, [WHOLE])
    report = train(clipped, replace(options, clip_norm=0.1, fp16=fp16), [WHOLE])

    assert report["grad_norm"] == pytest.approx((weights_of(free) - start).norm().item(), rel=1e-2)
    assert (weights_of(clipped) - start).norm().item() == pytest.approx(0.1, rel=1e-3)
    assert report["clipped"] == 1


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [({}, torch.float32), ({"bf16": True}, torch.bfloat16), ({"fp16": True}, torch.float16)],
)
def test_the_model_computes_in_the_precision_asked_for(recipe, precision, dtype):
    task, seen = TranslationTask(recipe, ALONE), set()
    task.model.output.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    train(task, replace(recipe.training, **precision), [WHOLE])
    assert seen == {dtype}


def test_an_overflow_skips_the_update_and_its_loss_but_not_its_tokens(recipe):
    task = TranslationTask(recipe, ALONE)
    start = weights_of(task)
    options = replace(recipe.training, fp16=True, fp16_init_scale=2.0**40)
    report = train(task, options, [WHOLE] * 3)

    assert torch.equal(weights_of(task), start)
    assert report["skipped"] == report["steps/discarded/overflow"] == report["steps"] == 3
    assert (report["loss_scale"], report["samples"]) == (2**38, 15)
    assert "loss" not in report


def test_the_loss_scale_doubles_after_each_quiet_window(recipe):
    options = replace(recipe.training, fp16=True, fp16_init_scale=4.0, fp16_scale_window=2)
    assert train(TranslationTask(recipe, ALONE), options, [WHOLE] * 5)["loss_scale"] == 16


@pytest.mark.parametrize("kind", ["translation", "mlm"])
def test_flops_are_near_torchs_count_and_give_the_mfu(recipe, corpus, kind):
    if kind == "mlm":
        masking = MaskingOptions(corpus / "train.en", vocab_size=200)
        task = MaskedTask(mlm.Recipe.prepare(recipe.training, EncoderOptions(), masking), ALONE)
    else:
        task = TranslationTask(replace(recipe, model=ModelOptions(decoder_embed_dim=96)), ALONE)
    batches = [task.train.batch(indices, 1) for indices in EVERYONES]
    counted = count_flops(lambda: [task.loss(task.model, b).total.backward() for b in batches])
    report = train(task, replace(recipe.training, peak_tflops=0.5), [WHOLE])

    # torch also counts the attention scores that its backward pass computes a second time.
    assert 0.97 * counted < report["flops"] <= counted
    assert report["flops/mfu"] == pytest.approx(report["flops"] / report.seconds / 0.5e12)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("settings", [{}, {"bf16": True}, {"fp16": True, "clip_norm": 0.1}])
def test_an_update_never_waits_for_the_gpu(recipe, settings):
    rank = Rank(0, 1, torch.device("cuda", 0))
    task = TranslationTask(recipe, rank)
    updater = Updater(task.model, replace(recipe.training, **settings), rank)
    tally = Tally(sinks=[])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            take_turn(task, updater, tally, Work.of(WHOLE, task.train), rank)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tally.flush(3)["samples"] == 15
