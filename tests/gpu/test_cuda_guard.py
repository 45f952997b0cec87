"""The guard on CUDA: no sync in a step, and the same weights and findings."""

import pytest
import torch
from devices import never_waiting

from scorecard.guard import faults, healthy

pytestmark = pytest.mark.gpu


class OnTheGpu:
    layout = "single"

    def make_model(self):
        return super().make_model().cuda()

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), self.rate, fused=True)

    def batch(self, step):
        return tuple(part.pin_memory().cuda(non_blocking=True) for part in super().batch(step))

    def take_step(self):
        with never_waiting():
            super().take_step()


@pytest.mark.parametrize(
    "case",
    [
        healthy.Resumed,
        faults.NeverCleared,
        faults.RoundedAway,
        faults.AllMasked,
        faults.FreshLoader,
        faults.OptimizerNotLoaded,
    ],
)
def test_no_step_waits_and_only_the_planted_fault_is_found(case):
    training = type("Cuda", (OnTheGpu, case), {})
    outcome = training().run()
    assert list(outcome.alarms) == ([case.kind] if case.kind else [])
    assert outcome.weights == training(guarded=False).run().weights
