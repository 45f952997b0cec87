"""Values that lie on the host and on a device at once, where a copy to the host takes time."""

import itertools
import math

import pytest
import torch
from devices import never_waiting, use_cuda
from torch import nn

import truetally as tt


@pytest.mark.parametrize("places", [*itertools.product(("cpu", "cuda"), repeat=3)], ids=" ".join)
def test_rollout_takes_each_part_from_anywhere_and_does_not_wait(places):
    use_cuda()
    model, tally = nn.Linear(2, 1), tt.Tally(sinks=[])
    guard = tt.guard(model, torch.optim.SGD(model.parameters()), tally)
    parts = [-1.0, -2.0, -3.0], [-1.5, -1.0, -9.0], [1, 1, 0]
    sampler, trainer, mask = (torch.tensor(x).to(at) for x, at in zip(parts, places, strict=True))
    with never_waiting():
        guard.rollout(sampler, trainer, mask=mask)
    direct = sum(math.exp(gap) - 1 - gap for gap in (-0.5, 1.0)) / 2
    assert tally.flush(1)["guard/rollout_kl"] == pytest.approx(direct)


def test_a_gradient_on_the_host_is_unscaled_by_a_scale_on_the_device():
    use_cuda()
    model, tally, scale = nn.Linear(2, 1), tt.Tally(sinks=[]), torch.tensor(8.0).cuda()
    with tt.numerics.watch(model, tally, tensors="gradient", scaler=scale):
        (8 * 3 * model(torch.ones(2))).sum().backward()
    assert tally.flush(1)["numerics/model/gradient/max"] == 3
