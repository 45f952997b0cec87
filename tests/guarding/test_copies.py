"""A model with the guard or the watcher on it is an ordinary model to whatever copies it."""

import copy
import io
import pickle
import subprocess
import sys

import cloudpickle
import pytest
import torch
from renames import renamed
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.tensorboard import SummaryWriter

import truetally as tt
from truetally.private import Private

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")

X = torch.tensor([[1.0, -2.0], [0.3, 4.0], [0.7, 0.1]])
TENSORS = ("activation", "weight", "output", "gradient", "dgrad", "wgrad")
FAKE_QUANT = {
    "all": {
        "enabled": True,
        "layers": {"layer_name_regex_pattern": ".*"},
        "transformer_engine": {
            "FakeQuant": {"enabled": True, "gemms": ["fprop"], "quant_format": "FP8E5M2"},
            "LogTensorStats": {"enabled": True, "tensors": ["activation"], "stats": ["max"]},
        },
    }
}


class Inner(nn.Module):
    """Owns a weight and is not torch's, so FX traces through it and its hooks."""

    def __init__(self):
        super().__init__()
        self.weight, self.spare = nn.Parameter(torch.rand(4)), nn.Linear(1, 1)

    def forward(self, x):
        return x * self.weight


class Net(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


class Run:
    """A step or two of training. `spare` has no gradient, for which the guard hooks it too."""

    def __init__(self, watchers, inner=True):
        torch.manual_seed(0)
        cls, middle = (Net, Inner()) if inner else (nn.Sequential, nn.ReLU())
        self.model = cls(nn.Linear(2, 4), middle, nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=2**-6)
        self.tally = tt.Tally(sinks=[], clock=lambda: 0.0)
        self.guard = self.watcher = None
        if "guard" in watchers:
            self.guard = tt.guard(self.model, self.optimizer, self.tally)
        if "watch" in watchers:
            self.watcher = tt.numerics.watch(self.model, self.tally, tensors=TENSORS)
        if "quantise" in watchers:
            self.watcher = tt.numerics.watch(self.model, self.tally, config=FAKE_QUANT)

    def step(self):
        self.optimizer.zero_grad()
        self.model(X).square().mean().backward()
        self.optimizer.step()
        if self.watcher:
            self.watcher.step()

    def unwatched(self):
        """Return what the model computes, from its weights alone."""
        first, inner, last = self.model
        return ((X @ first.weight.T + first.bias) * inner.weight) @ last.weight.T + last.bias


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


def reloaded(thing):
    return torch.load(io.BytesIO(saved(thing)), weights_only=False)


def through_a_file(package, thing):
    package.save(thing, file := io.BytesIO())
    assert b"truetally::" not in file.getvalue()
    return package.load(io.BytesIO(file.getvalue()))


def exported(model, strict):
    program = torch.export.export(model, (X,), strict=strict)
    assert "truetally" not in program.graph_module.code
    assert not any(table for table in hook_tables(program.graph_module))
    return through_a_file(torch.export, program).module()


def drawn(model, folder):
    with SummaryWriter(folder) as writer:
        writer.add_graph(model, X)
    (events,) = folder.iterdir()
    assert b"aten::linear" in events.read_bytes()


def averaged(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    average.update_parameters(model)
    return average


def hook_tables(model):
    return [v for m in model.modules() for k, v in vars(m).items() if k.startswith("_forward_")]


COPIES = {
    "torch.save": reloaded,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "cloudpickle": lambda model: pickle.loads(cloudpickle.dumps(model)),
    "deepcopy": copy.deepcopy,
    "AveragedModel": averaged,
    "trace": lambda model: through_a_file(torch.jit, torch.jit.trace(model, X)),
    "script": torch.jit.script,
    "fx": lambda model: reloaded(torch.fx.symbolic_trace(model)),
    "export": lambda model: exported(model, strict=False),
    "strict export": lambda model: exported(model, strict=True),
}


@pytest.mark.parametrize("watchers", ["guard watch", "quantise"])
@pytest.mark.parametrize("way", [*COPIES, "add_graph"])
def test_a_copy_is_of_the_bare_model_and_the_run_records_as_if_none_was_made(
    way, watchers, tmp_path
):
    run, undisturbed = Run(watchers), Run(watchers)
    for _ in range(2):  # before the first step, and after it
        if way == "add_graph":
            drawn(run.model, tmp_path / str(_))
        else:
            twin = COPIES[way](run.model)
            torch.testing.assert_close(twin(X), run.unwatched())
            assert "export" in way or not any(hook_tables(twin))  # export adds its own
        run.step()
        undisturbed.step()
    states = run.tally.flush(2).states
    assert states == undisturbed.tally.flush(2).states
    assert "numerics/0/activation" in states
    assert "guard" not in watchers or states["guard/batches"].count == 2


@pytest.mark.parametrize("way", COPIES)
def test_a_model_that_is_one_of_torchs_own_layers_is_copied_too(way):
    if way == "strict export" and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 refuses such a model with any hook")
    model, tally = nn.Linear(2, 1), tt.Tally(sinks=[])
    tt.guard(model, torch.optim.SGD(model.parameters()), tally)
    with tt.numerics.watch(model, tally):
        torch.testing.assert_close(COPIES[way](model)(X), X @ model.weight.T + model.bias)
    assert not tally.flush(1).states


def test_fx_gives_the_graph_of_the_bare_model():
    watched, bare = (torch.fx.symbolic_trace(Run(on).model) for on in ("guard watch", ""))
    assert watched.code == bare.code


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("watchers", ["guard watch", "quantise"])
def test_a_file_has_the_very_bytes_that_it_would_have_had(watchers):
    run = Run(watchers)
    run.step()
    first = run.model[0]
    parts = [run.model, run.optimizer, first, first.weight, run.model(X), vars(run.optimizer)]
    watched = [saved(part) for part in parts[:-1]]
    assert b"truetally" not in cloudpickle.dumps(parts)
    run.watcher.remove()
    run.tally.close()
    for table in hook_tables(run.model):
        vars(table).clear()
    assert watched == [saved(part) for part in parts[:-1]]


def test_a_saved_model_loads_and_trains_where_truetally_cannot_be_imported(tmp_path):
    run = Run("guard watch", inner=False)
    run.step()
    torch.save((run.model, run.optimizer, X), tmp_path / "all.pt")
    program = """
import sys, torch
sys.modules["truetally"] = None
model, optimizer, x = torch.load(sys.argv[1], weights_only=False)
optimizer.zero_grad()
model(x).square().mean().backward()
optimizer.step()
print(model[0].weight.tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "all.pt"])
    run.step()
    assert printed.decode() == f"{run.model[0].weight.tolist()}\n"


def doubled(module, args: tuple[torch.Tensor], output: torch.Tensor):
    return 2 * output


@pytest.mark.parametrize("way", ["pickle", "deepcopy", "script"])
def test_the_users_own_hooks_are_copied_and_their_handles_still_work(way):
    model, tally = nn.Sequential(nn.Linear(2, 1)), tt.Tally(sinks=[])
    plain = model(X)
    handles = [model[0].register_forward_hook(doubled)]
    tt.numerics.watch(model, tally)
    handles.append(model.register_forward_hook(doubled))
    tt.guard(model, torch.optim.SGD(model.parameters()), tally)
    twin = COPIES[way](model)
    assert torch.equal(model(X), 4 * plain) and torch.equal(twin(X), 4 * plain)
    for handle in handles:
        handle.remove()
    assert torch.equal(model(X), plain)


@pytest.mark.parametrize("path", ["hooks_dict_ref", "extra_dict_ref"])
def test_where_hooks_cannot_be_hidden_a_copy_has_idle_ones_that_are_not_ours(path):
    (name,) = (name for name in Private.declared if name.path == path)
    with renamed(name), pytest.warns(tt.TallyWarning, match=path) as caught:
        run = Run("guard watch")
        run.step()
    assert len(caught) == 1 and b"truetally" not in pickle.dumps(run.model)
    torch.testing.assert_close(reloaded(run.model)(X), run.unwatched())
    assert run.tally.flush(1)["numerics/0/activation/count"] == X.numel()


@pytest.mark.parametrize("form", ["scripted", "traced", "loaded", "in part"])
def test_on_torchscript_training_goes_on_and_each_says_what_it_cannot_see(form):
    def train(watched):
        model = Run("").model
        if form == "in part":
            model[1] = torch.jit.script(model[1])
        else:
            model = torch.jit.trace(model, X) if form == "traced" else torch.jit.script(model)
        model = through_a_file(torch.jit, model) if form == "loaded" else model
        optimizer, tally = torch.optim.SGD(model.parameters(), lr=0.01), tt.Tally(sinks=[])
        if watched:
            with pytest.warns(tt.TallyWarning, match="guard cannot see inside TorchScript"):
                guard = tt.guard(model, optimizer, tally)
            with pytest.warns(tt.TallyWarning, match="'1.spare'.* TorchScript"):
                watcher = tt.numerics.watch(model, tally)
            assert watcher.layers == (["0", "2"] if form == "in part" else [])
        for _ in range(3):  # zero_grad() is missing
            model(X).square().mean().backward()
            optimizer.step()
        if watched:
            states = tally.flush(3).states
            assert states["guard/batches"].count == 3 and "layers/1" in states
            assert [finding.kind for finding in guard.findings] == ["stale-gradient"]
            assert not any(hook_tables(copy.deepcopy(model)))
        return [parameter.tolist() for parameter in model.parameters()]

    assert train(watched=True) == train(watched=False)


def test_a_guard_whose_model_is_trained_only_through_a_script_of_it_says_so():
    run = Run("guard", inner=False)
    run.model = torch.jit.script(run.model)
    with pytest.warns(tt.TallyWarning, match="no call of its model") as caught:
        for _ in range(25):
            run.step()
    assert len(caught) == 1
