"""The guard under DeepSpeed's ZeRO-2, on two real ranks."""

import importlib.util

import pytest
import torch
import transformers
from integrations.test_sharded_trainers import ZERO_2, under_deepspeed, without_shared_memory
from integrations.tiny_models import arguments
from integrations.trainer_ranks import in_world
from torch import nn

import truetally as tt
from scorecard.guard import faults, healthy
from scorecard.guard.training import WIDTH, WORDS
from truetally.integrations.transformers import TallyTrainer

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="`make test` installs DeepSpeed"
)


class Zero:
    """Puts a case of the scorecard's under an engine, with two groups of parameters."""

    def parallelize(self, model):
        return model

    def build(self):
        import deepspeed

        self.model, self.scheduler = self.make_model(), None
        groups = [[p for p in self.model.parameters() if p.ndim == n] for n in (1, 2)]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups], self.rate)
        config = {"zero_optimization": ZERO_2["zero_optimization"], "train_batch_size": 8}
        started = deepspeed.initialize(model=self.model, optimizer=optimizer, config=config)
        self.wrapped, self.optimizer = started[:2]

    def clear(self):
        pass

    def loss(self, tokens, labels):
        loss = super().loss(tokens, labels)
        self.wrapped.backward(loss)
        return loss.detach().requires_grad_()

    def update(self):
        self.wrapped.step()

    def parts_to_load(self):
        return ["model"]


class Measured(healthy.Plain):
    steps = 1

    def take_step(self):
        from deepspeed.utils import safe_get_full_grad

        self.step += 1
        self.backward()
        parameters = list(self.model.block.up.parameters())
        gradient = torch.cat([safe_get_full_grad(p).flatten() for p in parameters])
        before = torch.cat([p.detach().flatten() for p in parameters])
        self.update()
        change = torch.cat([p.detach().flatten() for p in parameters]) - before
        direct = gradient.norm(), before.norm(), change.norm() / before.norm()
        report, names = self.tally.flush(1), ("grad_norm", "weight_norm", "update_ratio")
        self.figures = (
            [report[f"layers/block.up/{name}"] for name in names],
            list(map(float, direct)),
        )


class FlippedAfterTheStep(faults.FlippedBit):
    """ZeRO gathers the weights anew at each step, so only a frozen one can drift."""

    def make_model(self):
        model = super().make_model()
        model.head.requires_grad_(False)
        return model

    def take_step(self):
        super().take_step()
        if self.step == self.rank == 1:
            self.model.head.weight.data.view(torch.int32)[3, 5] ^= 1


class HeadReplaced(faults.HeadReplaced):
    def backward(self):
        if self.step == 1:
            with torch.random.fork_rng():
                torch.manual_seed(0)
                self.model.head = nn.Linear(WIDTH, WORDS)
        healthy.Plain.backward(self)


FAULTS = [
    *(
        FlippedAfterTheStep,
        HeadReplaced,
        faults.OptimizerNotLoaded,
        faults.StrayDetach,
        faults.OneSeed,
    ),
    *(faults.LeftInEvaluation, faults.AllMasked, faults.InfiniteActivation),
]


def cases(rank, folder):
    arguments(folder)  # sets what a launcher would
    without_shared_memory()

    def under_zero(case, **changes):
        return type(case.__name__, (Zero, case), {})(layout="ddp", **changes)

    results = {case.kind: list(under_zero(case).run().alarms) for case in FAULTS}
    results["healthy"] = [under_zero(healthy.Plain, guarded=on).run() for on in (True, False)]
    (measured := under_zero(Measured, folder=f"{folder}/plain")).run()
    results["norms"] = measured.figures

    def guarded(*args, **kwargs):
        return TallyTrainer(*args, guard=True, **kwargs)

    options = {"learning_rate": 0.05, "gradient_accumulation_steps": 2}
    trainers = [under_deepspeed(cls, folder, **options) for cls in (guarded, transformers.Trainer)]
    weights = [[p.tolist() for p in trainer.model.parameters()] for trainer in trainers]
    total = trainers[0].tally.total()
    results["trainer"] = weights, trainers[0].guard.findings, total["layers/lm_head/grad_norm"]
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    return in_world(2, cases, str(folder))[0] | {"log": folder / "plain"}


@pytest.mark.parametrize("kind", [fault.kind for fault in FAULTS])
def test_a_fault_is_found(results, kind):
    assert results[kind] == [kind]


def test_a_healthy_run_is_quiet_and_keeps_its_weights(results):
    guarded, bare = results["healthy"]
    assert (guarded.findings, guarded.weights) == ([], bare.weights)


def test_the_norms_are_of_whole_tensors(results):
    logged, direct = results["norms"]
    assert logged == pytest.approx(direct, rel=1e-5)


def test_check_names_what_is_not_watched(results):
    (note,) = (f for f in tt.analysis.check(tt.read(results["log"])) if f.kind == "unwatched")
    assert "stale-gradient" in note.evidence and "DeepSpeed keeps the gradients" in note.evidence


def test_the_trainer_is_watched_and_keeps_its_weights(results):
    (guarded, stock), findings, norm = results["trainer"]
    assert guarded == stock and findings == [] and norm > 0
