"""An error of the guard's or the watcher's own costs one warning, and never the run."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import truetally as tt
from truetally.analysis.detectors import NonFinite
from truetally.guarding import calls, training
from truetally.numerics.watching import products, taps

TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")
FAKE_QUANT = {
    "all": {
        "enabled": True,
        "layers": {"layer_name_regex_pattern": "0"},
        "transformer_engine": {"PerTensorScaling": {"enabled": True, "gemms": ["fprop", "wgrad"]}},
    }
}


def broken(*_, **__):
    raise ZeroDivisionError("ours")


def trained(watch=None, call=lambda model, x: model(x)):
    """Return the weights after three steps. `watch` takes the model, the optimizer and a Tally."""
    torch.manual_seed(0)
    model, tally = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), tt.Tally(sinks=[])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    watcher = watch and watch(model, optimizer, tally)
    for step in range(1, 4):
        optimizer.zero_grad()
        call(model, torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        if hasattr(watcher, "step"):
            watcher.step()
        tally.mean("loss", 1.0)
        assert tally.flush(step)["loss"] == 1.0
    return [parameter.tolist() for parameter in model.parameters()]


def assert_harmless(watch, words, **options):
    with pytest.warns(tt.TallyWarning, match=words) as caught:
        weights = trained(watch, **options)
    assert [warning.category for warning in caught].count(tt.TallyWarning) == 1
    assert weights == trained(**options)


def watching(**options):
    return lambda model, _, tally: tt.numerics.watch(model, tally, **options)


@pytest.mark.parametrize("tensor", TENSORS)
def test_the_watcher_fails_on_any_tensor_forward_or_backward(monkeypatch, tensor):
    offer = taps.Tap._offer
    monkeypatch.setattr(
        taps.Tap, "_offer", lambda s, t, *a, **k: (broken if t == tensor else offer)(s, t, *a, **k)
    )
    assert_harmless(watching(tensors=TENSORS), "watcher is off on rank 0 from step 0, after Zero")


def test_a_cast_fails(monkeypatch):
    monkeypatch.setattr(products, "quantize", broken)
    assert_harmless(watching(config=FAKE_QUANT), "'0' is not always quantised")


def test_a_quantised_layer_fails_under_vmap():
    watch = watching(config=FAKE_QUANT)
    assert_harmless(watch, "not always quantised", call=lambda model, x: torch.vmap(model)(x))


def test_checkpointing_still_ends_its_recomputation_inside_a_quantised_layer():
    def recomputing(model, x):
        return model[1](checkpoint(model[0], x, use_reentrant=False))

    quantised = trained(watching(config=FAKE_QUANT))
    assert trained(watching(config=FAKE_QUANT), recomputing) == quantised != trained()


@pytest.mark.parametrize("part", ["CallHooks", "Survey", "Occurrence"])
def test_the_guard_fails_at_its_start_or_in_a_step(monkeypatch, part):
    monkeypatch.setattr(training, part, broken)
    assert_harmless(tt.guard, "guard is off")


def test_a_detector_fails_alone_and_the_log_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(NonFinite, "step", broken)
    model, tally = nn.Linear(2, 1), tt.Tally(tmp_path, sinks=[])
    optimizer = torch.optim.SGD(model.parameters())
    tt.guard(model, optimizer, tally)
    with pytest.warns(tt.TallyWarning, match="guard is off for nonfinite") as caught, tally:
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    found = {finding.kind: finding.evidence for finding in tt.analysis.check(tt.read(tmp_path))}
    assert len(caught) == 1 and "stale-gradient" in found
    assert "does not look for nonfinite, because the guard met an error" in found["unwatched"]


def test_a_rule_fails_in_a_flush(monkeypatch):
    monkeypatch.setattr(NonFinite, "judge", broken)
    monkeypatch.setattr(NonFinite, "keys", ("guard/start",))
    assert_harmless(tt.guard, "live watch failed")


def test_the_guard_fails_while_the_compiler_traces_it(monkeypatch):
    def unreadable(args, kwargs):
        raise KeyError("labels")

    monkeypatch.setattr(calls, "_labels", unreadable)
    model, x = nn.Linear(2, 1), torch.ones(2)
    tt.guard(model, torch.optim.SGD(model.parameters()), tt.Tally(sinks=[]))
    compiled = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    with pytest.warns(tt.TallyWarning, match="guard is off.*inputs cannot be read"):
        assert torch.equal(compiled(x), model.forward(x))
