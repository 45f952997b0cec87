"""The guard on CUDA: no sync in a step, and the same weights and findings."""

import sys

import pytest
import torch
from devices import never_waiting, waiting
from torch.utils.data import DataLoader

from scorecard.guard import faults, healthy, mistakes
from scorecard.guard.scripts import toys
from truetally import hooks
from truetally.guarding.extra_pass import ExtraPass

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


# Those scripts need a recurrent layer, which the stand-in lacks, workers, and the CPU's scaler.
@pytest.mark.parametrize(
    "kind", sorted({*mistakes.SCRIPTS} - {"batch-first", "duplicate-batches", "scaled-clipping"})
)
def test_a_scripts_mistake_is_found_with_no_wait(kind, tmp_path, monkeypatch):
    """The script may wait, and so may its model in the extra pass. The guard's own code may not."""

    def unwaiting(*args, call=hooks._eagerly):
        with never_waiting():
            return call(*args)

    def program(watch, tally):
        def move_and_watch(model, optimizer):
            for layer in (model, *vars(model).get("hidden", ())):
                layer.cuda()
            watch(model, optimizer)

        mistakes.script(kind)(move_and_watch, tally)

    def on_cuda(make):
        def made(*args, **kwargs):
            batch = make(*args, **kwargs)
            return batch.cuda() if torch.is_tensor(batch) else [part.cuda() for part in batch]

        return made

    monkeypatch.setattr(hooks, "_eagerly", unwaiting)
    monkeypatch.setattr(ExtraPass, "run", waiting()(ExtraPass.run))
    monkeypatch.setattr(toys, "Lstm", toys.Gpt)
    monkeypatch.setitem(sys.modules, "toys", toys)
    monkeypatch.setattr(toys, "padded", on_cuda(toys.padded))
    iterator = type(iter(DataLoader([0])))
    monkeypatch.setattr(iterator, "_next_data", on_cuda(iterator._next_data))
    assert mistakes.complaints(program, tmp_path, kind)[1] == []
