"""What an inspection measures, against direct calculations, and what it costs."""

import math

import pytest
import torch
import torch.distributed as dist
from devices import needs_fsdp_on_cpu, never_waiting, transfers, use_cuda
from ranks import on_ranks
from torch import nn
from torch.profiler import ProfilerActivity, profile

import truetally as tt
from scorecard.guard import faults, healthy
from scorecard.guard.training import Training
from truetally.guarding.tensors import fingerprint, flat
from truetally.states.guard import Occasions, Occurrence, Rounded, Series, Status
from truetally.states.guard_hashes import BatchHashes, WeightHashes
from truetally.states.guard_layers import LayerNorms
from truetally.testing import check_laws


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [7, 5003])
def test_any_flipped_bit_and_any_swap_changes_the_hash(dtype, size):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(size, generator=generator).to(dtype)
    hashes, changes = {int(fingerprint(weights))}, 0
    for byte in {*torch.randint(weights.nbytes, (40,), generator=generator).tolist(), size * 2 - 1}:
        for bit in range(8):
            changed = weights.clone()
            changed.view(torch.uint8)[byte] ^= 1 << bit
            assert int(fingerprint(changed)) not in hashes
    for other in {1, 2, 70, size - 1} & set(range(size)):
        changed = weights.clone()
        changed[[0, other]] = weights[[other, 0]]
        hashes.add(int(fingerprint(changed)))
        changes += 1
    assert len(hashes) == changes + 1


def test_channels_last_weights_are_read_in_place():
    weights = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
    assert flat(weights).data_ptr() == weights.data_ptr()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().double()


class Measured(Training):
    """Computes the first step's figures directly, from whole tensors."""

    steps = 1

    def update(self):
        layers = {n: list(m.parameters(False)) for n, m in self.model.named_modules()}

        def joined(of):
            return {
                n: torch.cat([whole(of(p)).flatten() for p in ps]) for n, ps in layers.items() if ps
            }

        before, gradients = joined(lambda p: p), joined(lambda p: p.grad)
        super().update()
        self.direct = {}
        for name, after in joined(lambda p: p).items():
            self.direct |= {
                f"layers/{name}/grad_norm": gradients[name].norm().item(),
                f"layers/{name}/weight_norm": before[name].norm().item(),
                f"layers/{name}/update_ratio": (
                    (after - before[name]).norm() / before[name].norm()
                ).item(),
            }
        self.logged = self.tally.flush(1).to_dict()


def measure(rank):
    runs = [Measured(layout=layout) for layout in ("single", "ddp", "fsdp", "hsdp", "fsdp+tp")]
    for run in runs:
        run.run()
    return [(run.direct, run.logged) for run in runs], [collectives(on) for on in (False, True)]


def collectives(guarded):
    """Count gloo's operations in the steps and in a flush, once the keys have settled."""
    training = Training(layout="fsdp+tp", guarded=guarded, guard_options={"every": 1}.items())
    training.start()
    for _ in range(3):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            training.take_step()
            training.tally.flush(training.step)
    dist.barrier()
    return sum(event.name.startswith(("gloo:", "c10d::")) for event in profiler.events())


@needs_fsdp_on_cpu
def test_layer_norms_are_of_whole_tensors_under_any_sharding_and_take_no_collective():
    for layouts, (plain, guarded) in on_ranks(4, measure, timeout=400):
        assert guarded == plain > 0
        for direct, logged in layouts:
            assert {key for key in logged if key.startswith("layers/")} == set(direct)
            for key, value in direct.items():
                assert logged[key] == pytest.approx(value, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_layers_norms_are_exact_and_its_update_is_estimated_closely(dtype):
    class Large(Measured):
        def make_model(self):
            model = super().make_model()
            model.block.up, model.block.down = nn.Linear(32, 16001), nn.Linear(16001, 32)
            return model.to(dtype)

    run = Large(layout="single")
    run.run()
    for reading, tolerance in {
        "grad_norm": 1e-6,
        "weight_norm": 1e-6,
        "update_ratio": 0.03,
    }.items():
        key = f"layers/block.up/{reading}"
        assert run.logged[key] == pytest.approx(run.direct[key], rel=tolerance)


def test_a_loss_scale_is_divided_out_and_a_skipped_step_is_left_out():
    figures = []
    for scale in (1.0, 1024.0, math.inf):
        torch.manual_seed(0)
        model, tally = nn.Linear(4, 4), tt.Tally(sinks=[])
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        tt.guard(model, optimizer, tally)
        scaler.scale(model(torch.ones(4)).sum()).backward()
        scaler.step(optimizer)
        figures.append(tally.flush(1).get("layers/weight/grad_norm"))
    assert figures == [4.0, 4.0, None]


class OnADevice:
    """Its weights and batches refuse to be read, except by the flush's one transfer."""

    layout = "single"

    def make_model(self):
        use_cuda()
        return super().make_model().cuda()

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), self.rate, fused=True)

    def batch(self, step):
        return tuple(part.cuda(non_blocking=True) for part in super().batch(step))

    def take_step(self):
        with never_waiting():
            super().take_step()


@pytest.mark.parametrize(
    "case",
    [
        healthy.Plain,
        faults.NeverCleared,
        faults.RoundedAway,
        faults.AllMasked,
        faults.FreshLoader,
        faults.SchedulerNotLoaded,
    ],
)
def test_on_a_device_only_the_flush_reads_and_the_findings_are_the_same(case):
    training = type("Cuda", (OnADevice, case), {})()
    expected = case(layout="single").run().findings
    training.start()
    for _ in range(25):
        before = transfers()
        training.take_step()
        assert transfers() == before
        if training.step % 5 == 0:
            training.tally.flush(training.step)
            assert transfers() == before + 1
        if training.step == training.resumes_after:
            training.resume()
    assert training.guard.findings == expected


def test_the_guards_states_obey_the_laws():
    check_laws([Occurrence(3, 1, {"a": 1}), Occurrence(3, 2, {"a": 2}), Occurrence(2, 4, stage=1)])
    check_laws([Status(3, 1, {"a": 1}), Status(5, 2), Status(4, 4, {"a": 2}, 1)])
    check_laws([Series.of(index, index / 2, keep=2) for index in range(3)], commutative=False)
    check_laws([Occasions({0: (1, 2)}), Occasions({1: (2,)}), Occasions({0: (5,)})])
    check_laws([Rounded({("a", "bfloat16"): (1, 2)}), Rounded({("b", "float16"): (0, 2)})])
    check_laws(
        [LayerNorms(1, 1.0, 2.0, 0.5), LayerNorms(2, 3.0, 1.0, 0.0), LayerNorms(1, unreduced=1)]
    )


@pytest.mark.parametrize(
    ("kind", "kept"), [(WeightHashes, {(7,): 0b101, (8,): 0b010}), (BatchHashes, {(7,): 0b101})]
)
def test_hashes_are_dropped_only_once_all_ranks_have_reported(kind, kept):
    def of(rank, value):
        return kind(3, {1: (1 << rank, {("", ("w",)): {(value,): 1 << rank}})})

    a, b, c = of(0, 7), of(1, 8), of(2, 7)
    assert (a + b) + c == a + (b + c) == kind(3, {1: (0b111, {("", ("w",)): kept})})
    sound = [of(rank, 7 if kind is WeightHashes else rank) for rank in range(3)]
    assert sum(sound[:2]).looks and not sum(sound).looks
