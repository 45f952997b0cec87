"""The extra pass leaves no trace, and where it might, it is not made and the guard says so."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from scorecard.guard import mistakes
from scorecard.guard.lookalikes.loop import fit, next_token_loss
from scorecard.guard.scripts import toys

CALLS, SEEN, GENERATOR = 0, [], None


class Leaky(nn.Sequential):
    """Has no causal mask, which only an extra pass can find."""

    def __init__(self, effect):
        super().__init__(toys.Gpt(is_causal=False))
        self.effect = effect

    def forward(self, tokens):
        return self[0](tokens) * (1 + self.effect(self) / 1000)


class Schedule:
    count = 0

    def __call__(self, _):
        self.count += 1
        return self.count


def counts_globally(_):
    global CALLS
    CALLS += 1
    return CALLS


def appends_globally(_):
    SEEN.append(1)
    return len(SEEN)


def closure():
    seen = []
    return lambda _: seen.append(1) or len(seen)


def shrinks_a_weight(model):
    model[0].head.bias.data.mul_(0.5)
    return 0


def iterator():
    numbers = itertools.count()
    return lambda _: next(numbers)


def own_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda _: torch.rand((), generator=generator)


def outcome(effect, folder=None, compiled=False, **options):
    def program(watch, tally):
        global CALLS, GENERATOR
        CALLS, GENERATOR, SEEN[:] = 0, np.random.default_rng(0), []
        np.random.seed(0)
        model = Leaky(effect())
        model[0].head.register_forward_hook(lambda *_: print("the user's hook"))
        model = torch.compile(model, backend="eager") if compiled else model
        batches = toys.epochs(toys.sentences(48), 1)
        fit(model, watch, lambda tokens: next_token_loss(model(tokens), tokens), batches)

    return mistakes.run(program, folder, **options)


@pytest.mark.parametrize(
    ("effect", "reason"),
    [
        (Schedule, None),
        (closure, None),
        (lambda: lambda _: np.random.rand() + torch.rand(()), None),
        (lambda: counts_globally, "counts_globally() uses a variable"),
        (lambda: appends_globally, "appends_globally() uses a variable"),
        (lambda: lambda _: GENERATOR.random(), "uses a variable"),
        (lambda: shrinks_a_weight, "changes its weights"),
        (iterator, "an extra pass of the model failed"),
        (own_generator, "an extra pass of the model failed"),
    ],
)
def test_a_forward_pass_with_effects_has_them_no_more_often(effect, reason, tmp_path):
    guarded = outcome(effect, tmp_path)
    assert guarded.traces == outcome(effect).traces
    (finding,) = guarded.checked
    assert finding.kind == ("unwatched" if reason else "future-leak")
    assert not reason or (reason in finding.evidence and "future-leak" in finding.evidence)


def test_it_can_be_turned_off(tmp_path):
    (finding,) = outcome(closure, tmp_path, extra_pass=False).checked
    assert "future-leak" in finding.evidence and "extra_pass=False" in finding.evidence


def test_a_compiled_model_has_it_too(tmp_path):
    found = outcome(lambda: lambda _: 0, tmp_path, compiled=True).checked
    assert [finding.kind for finding in found] == ["future-leak", "unwatched"]
    assert (
        "dead-units, decayed-rows, double-softmax, because the model is compiled"
        in found[1].evidence
    )
