"""The watcher, against tensors worked out by hand and on real ranks."""

import copy
import math
from functools import partial

import pytest
import torch
from devices import needs_fsdp_on_cpu, on_cpu, on_cuda, transfers
from numerics.samples import assert_agree
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import truetally as tt
from truetally.numerics import MX, NVFP4, measure, watch
from truetally.numerics.watching.nonfinite import Sentinel, _Suspects
from truetally.numerics.watching.taps import CompilerAlert

TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")
PER_EXAMPLE = ("activation", "weight", "output", "gradient", "dgrad")


class Block(nn.Module):
    """Has a residual, an activation in place, and rows of three axes."""

    def __init__(self, inplace=True):
        super().__init__()
        torch.manual_seed(0)
        self.relu = nn.ReLU(inplace)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.relu(self.up(x)))


def batch(size=4):
    return torch.randn(size, 3, 32, generator=torch.Generator().manual_seed(1)).requires_grad_()


def plainly(model, x):
    model(x).square().sum().backward()


def watched(run=plainly, model=None, x=None, **options):
    model, tally = model or Block(), tt.Tally(sinks=[], distributed=False)
    with watch(model, tally, **{"tensors": TENSORS} | options):
        run(model, batch() if x is None else x)
    return {key.removeprefix("numerics/"): state for key, state in tally.flush(1).states.items()}


def assert_alike(ours, theirs):
    """For tensors that a different order of summation may have changed in their last bits."""
    assert ours.keys() == theirs.keys()
    for key in ours:
        for name in ("count", "zeros", "amax", "std", "l1_norm"):
            assert ours[key].read()[name] == pytest.approx(theirs[key].read()[name], rel=1e-5), key


def test_each_tensor_is_the_layers_own():
    model, x = Block(), batch()
    hidden = model.up(x)
    gradient = (2 * model(x) @ model.down.weight) * (hidden > 0)
    expected = {
        "activation": x,
        "weight": model.up.weight,
        "output": hidden,
        "gradient": gradient,
        "dgrad": gradient @ model.up.weight,  # without the residual's share
        "wgrad": gradient.flatten(0, 1).T @ x.flatten(0, 1),
    }
    assert_alike(watched(layers="up"), {f"up/{name}": measure(x) for name, x in expected.items()})


def test_a_tied_weight_has_each_layers_own_wgrad():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    apart = copy.deepcopy(model)
    apart[1].weight = nn.Parameter(apart[0].weight.detach().clone())
    plainly(apart, ids := torch.tensor([1, 1, 3]))
    states = watched(model=model, x=ids, tensors=["activation", "wgrad"])
    assert_alike(
        {k: states[k] for k in ("0/wgrad", "1/wgrad")},
        {f"{i}/wgrad": measure(apart[i].weight.grad) for i in (0, 1)},
    )
    assert "0/activation" not in states  # integers


def test_accumulation_gives_the_statistics_of_the_whole_batch_and_weights_count_once():
    def in_parts(model, x):
        for part in x.split([1, 3]):
            plainly(model, part)

    assert_alike(watched(in_parts, tensors=PER_EXAMPLE), watched(tensors=PER_EXAMPLE))


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": partial(
                create_selective_checkpoint_contexts, [torch.ops.aten.aminmax.default]
            ),
        },
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_checkpointing_counts_nothing_twice(options):
    def recomputing(model, x):
        checkpoint(model, x, **options).square().sum().backward()

    assert watched(recomputing, target="nvfp4") == watched(target="nvfp4")


def test_autocast_shows_the_tensors_as_they_flow():
    def mixed(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).square().sum() + model(x).sum()
        loss.backward()

    model = Block()
    states = watched(mixed, model, target="bf16")
    assert states["up/output"].error == 0 < states["up/weight"].error
    assert states["up/output"].finite == 2 * 4 * 3 * 64
    # Both calls share one cast of the weight, which gathers their gradients.
    assert_agree(states["up/wgrad"], measure(model.up.weight.grad, "bf16"))


def test_scaled_gradients_are_reported_unscaled_and_cast_as_they_are():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)

    def small(model, x, scale=lambda loss: loss):
        scale(model(x).square().sum() * 2.0**-30).backward()

    unscaled = watched(small, target="fp16")
    for given in (scaler, 2**16, lambda: torch.tensor(2.0**16)):
        states = watched(partial(small, scale=scaler.scale), target="fp16", scaler=given)
        assert_alike(states, unscaled)
        gradient = states["down/gradient"]
        assert gradient.exponents == unscaled["down/gradient"].exponents
        assert gradient.underflows < 5 < 300 < unscaled["down/gradient"].underflows
        assert gradient.scale_high == 2**16


def test_watching_changes_no_result():
    def results(watching):
        torch.manual_seed(0)
        layers = [nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)), nn.Dropout(), Block()]
        model = nn.Sequential(*layers, nn.TransformerEncoderLayer(32, 2, 16), nn.BatchNorm1d(3))
        if watching:
            watcher = watch(model, tt.Tally(sinks=[]), tensors=TENSORS, target=["nvfp4", "e4m3"])
            assert {"0", "3.self_attn", "4"} < set(watcher.layers)
        plainly(model, x := batch())
        gradients = [p.grad for p in model.parameters()]
        return [x.grad, torch.get_rng_state(), *model.state_dict().values(), *gradients]

    assert all(map(torch.equal, results(True), results(False)))


def test_skipped_steps_have_no_hooks():
    model, tally, hooked = Block(), tt.Tally(sinks=[]), []
    watcher = watch(model, tally, every=3)
    for _ in range(5):
        hooked.append(bool(model.up._forward_hooks or model.up._forward_pre_hooks))
        plainly(model, batch())
        watcher.step()
    assert hooked == [True, False, False, True, False]
    assert tally.flush(5)["numerics/up/weight/count"] == 2 * 32 * 64
    watcher.step(to=300)
    assert model.up._forward_hooks
    watcher.remove()
    watcher.step(to=303)
    assert not model.up._forward_hooks and not model.up._forward_pre_hooks


def test_a_paused_tally_hears_nothing_and_evaluation_has_its_phase():
    model, tally = Block(), tt.Tally(sinks=[])
    with watch(model, tally, layers="up", target="fp8_delayed_scaling"):
        with tally.paused():
            plainly(model, batch() * math.nan)
        with tally.phase("valid"), torch.inference_mode():
            model(batch())
    assert set(tally.flush(1).states) == {
        f"valid/numerics/up/{t}" for t in ("activation", "weight")
    }


def test_neither_an_evaluation_nor_a_copy_takes_the_place_of_training():
    model, tally = Block(), tt.Tally(sinks=[])
    with watch(model, tally):
        with tally.phase("valid"):
            model.eval()(batch())
        copy.deepcopy(model.train())(batch(7))
        model(batch())
    report = tally.flush(1)
    assert report["numerics/up/weight/count"] == report["valid/numerics/up/weight/count"] == 2048
    assert report["numerics/up/activation/count"] == batch().numel()


def test_several_targets_and_each_tensors_own_form_of_a_recipe():
    model = Block()
    states = watched(
        model=model, layers=nn.Linear, target=["fp8_current_scaling", "nvfp4", MX(axis=0)]
    )
    weight = model.up.weight
    assert states["up/weight"] == measure(weight)
    assert_agree(states["up/weight/nvfp4"], measure(weight, NVFP4(square=True)), skip=["target"])
    assert states["up/weight/mxfp8_axis0"] == measure(weight, "mxfp8", axis=0)
    formats = [states[f"up/{t}/fp8_current_scaling"].format for t in ("activation", "gradient")]
    assert formats == ["e4m3", "e5m2"]
    by_tensor = watched(target={"gradient": "e5m2"})
    assert (by_tensor["up/gradient"].target, by_tensor["up/weight"].target) == ("e5m2", "")


def test_delayed_scaling_has_a_history_for_each_tensor_that_moves_by_steps():
    model, tally, scales = nn.Sequential(nn.Linear(1, 1)), tt.Tally(sinks=[]), []
    watcher = watch(model, tally, target="fp8_delayed_scaling")
    for step, micro_batches in enumerate([(2.0, 4.0), (8.0, 1.0), (1.0,)]):
        for amax in micro_batches:
            model(torch.tensor([amax]))
        watcher.step()
        state = tally.flush(step).states["numerics/0/activation"]
        scales.append((state.scale_low, state.scale_high, state.overflows))
    assert scales == [(1, 1, 0), (112, 112, 1), (56, 56, 0)]


def test_the_layer_that_made_the_first_nan_is_named_even_in_a_discarded_step():
    model, tally = Block(), tt.Tally(sinks=[])
    watcher = watch(model, tally)
    with pytest.warns(tt.TallyWarning, match="output of layer 'up', at step 2") as caught:
        for step in range(4):
            if step == 2:
                model.up.bias.data[0] = math.inf
            with tally.step() as this:
                plainly(model, batch())
                this.discard("overflow", when=step == 2)
            watcher.step()
    report = tally.flush(4)
    assert len(caught) == 1
    assert (watcher.first_nonfinite.layer, report["numerics/first_nonfinite/up/output"]) == (
        "up",
        2,
    )
    assert report["numerics/down/activation/infs"] == 2 * 4 * 3


def test_a_nan_made_on_the_way_back_is_named():
    class Root(nn.Module):
        def forward(self, x):
            return (x * 0).sqrt()

    with pytest.warns(tt.TallyWarning, match="dgrad of layer '1'"):
        model = nn.Sequential(Block(), Root())
        watched(lambda m, x: m(x).sum().backward(), model, layers=[Root, "up"], tensors="gradient")


@pytest.mark.parametrize("first", [3, 300, 590])
def test_suspects_that_wait_on_a_device_settle_to_the_first(first):
    sentinel, tally = Sentinel(), tt.Tally(sinks=[])
    sentinel.note("fc", "output", 0, torch.zeros(2))
    for step in range(600):
        pair = torch.tensor([0, math.nan if step >= first else 0], dtype=torch.float64)
        tally.add("first", _Suspects(sentinel._found, None, (((step, 0, 0), pair),)))
    with pytest.warns(tt.TallyWarning, match=f"at step {first}$"):
        assert tally.flush(1)["first/fc/output"] == first


def test_a_device_is_not_read_before_the_flush():
    options = {"tensors": ["activation", "output"], "target": ["fp8_delayed_scaling", "nvfp4"]}

    def run(place):
        model, tally = Block().to(place(0).device, non_blocking=True), tt.Tally(sinks=[])
        with watch(model, tally, **options) as watcher:
            for x in batch(3).detach():
                model(place(x))
                watcher.step()
        return tally

    expected = run(on_cpu).flush(3).states
    before = transfers()
    tally = run(on_cuda)
    assert transfers() == before
    found = tally.flush(3).states
    assert transfers() > before
    for key, state in expected.items():
        assert_agree(found[key], state, key)


def on_two_ranks(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh, found = init_device_mesh("cpu", (2,)), {}

    def run(name, model, x, **options):
        tally = tt.Tally(sinks=[])
        with watch(model, tally, **options):
            plainly(model, x)
        found[name] = {k.removeprefix("numerics/"): s for k, s in tally.flush(1).states.items()}

    share = batch().split([1, 3])[rank]
    run("ddp", nn.parallel.DistributedDataParallel(Block()), share, tensors=PER_EXAMPLE)
    sharded = Block(inplace=False)
    for module in (sharded.up, sharded.down, sharded):
        fully_shard(module, mesh=mesh)
    run("fsdp", sharded, share, tensors=TENSORS)
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    run(
        "tp",
        parallel.parallelize_module(Block(inplace=False), mesh, plan),
        batch(),
        tensors=["weight", "activation", "wgrad"],
    )
    stage = nn.Sequential()
    stage.add_module(f"stage{rank}", Block())
    run("stages", stage, batch(), layers="up", tensors="weight")
    return found


@needs_fsdp_on_cpu
def test_any_way_of_sharing_the_work_gives_one_process_statistics():
    first, second = on_ranks(2, on_two_ranks)
    assert first == second
    assert_alike(first["ddp"], watched(tensors=PER_EXAMPLE))
    in_parts = watched(lambda model, x: [plainly(model, part) for part in x.split([1, 3])])
    assert_alike(first["fsdp"], in_parts)
    assert_alike(first["tp"], watched(tensors=["weight", "activation", "wgrad"]))
    weight = measure(Block().up.weight)
    assert first["stages"] == {"stage0.up/weight": weight, "stage1.up/weight": weight}


def test_a_compiled_model_is_watched_on_the_steps_that_are_due():
    model, tally = torch.compile(Block(), backend="aot_eager"), tt.Tally(sinks=[])
    plainly(model, batch())
    with watch(model, tally, tensors=TENSORS, every=2) as watcher:
        for _ in range(4):
            plainly(model, batch())
            watcher.step()
    states = {key.removeprefix("numerics/"): state for key, state in tally.flush(4).states.items()}
    assert_alike(states, {key: state + state for key, state in watched().items()})


@pytest.mark.parametrize("setting", [True, False])
def test_the_compilers_setting_is_back_once_the_last_watcher_is_removed(monkeypatch, setting):
    monkeypatch.setattr(CompilerAlert, "_open", [])  # other tests' watchers may live on
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=setting):
        before = torch._dynamo.config.get_config_copy()
        first, second = (watch(Block(), tt.Tally(sinks=[])) for _ in range(2))
        first.remove()
        first.remove()
        assert not torch._dynamo.config.skip_nnmodule_hook_guards
        second.remove()
        assert torch._dynamo.config.get_config_copy() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": "dwn"}, "'dwn' matches no layer; the nearest are down"),
        ({"layers": "*.up"}, "not a regular expression"),
        ({"layers": ["up", nn.Conv2d]}, "no layer is a Conv2d; the model has Linear"),
        ({"tensors": "gradients"}, "did you mean 'gradient'"),
        ({"target": "fp8"}, "unknown format or recipe 'fp8'"),
        ({"target": ["mxfp8", MX()]}, "must differ"),
        ({"target": {"wgrad": "e5m2"}}, "unknown watched tensor 'wgrad'"),
        ({"every": 0}, "from 1 up"),
        ({"scaler": 0}, "above 0"),
        ({"config": {}, "every": 2}, "pass none of those"),
    ],
)
def test_misuse_names_its_cause_and_leaves_no_hook(options, cause):
    model = Block()
    with pytest.raises(tt.InputError, match=cause):
        watch(model, tt.Tally(sinks=[]), **options)
    assert not model.up._forward_hooks
