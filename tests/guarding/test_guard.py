"""The guard in one process: what it shows, when it stops, and that it does no harm."""

import copy
import io
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import truetally as tt
from scorecard.guard import faults, healthy
from scorecard.guard.training import Model, Training
from truetally.cli import main
from truetally.states import FirstNonFinite


def train(model, optimizer, steps, clear=True, call=None):
    generator = torch.Generator().manual_seed(steps)
    for _ in range(steps):
        if clear:
            optimizer.zero_grad()
        tokens = torch.randint(32, (4, 6), generator=generator)
        (call or model)(tokens).square().mean().backward()
        optimizer.step()


@pytest.fixture
def parts():
    torch.manual_seed(0)
    model = Model()
    return model, torch.optim.AdamW(model.parameters())


def kinds(guard):
    return [finding.kind for finding in guard.findings]


def test_the_console_shows_a_finding_once_and_none_of_the_guards_states(parts, capsys):
    tally = tt.Tally()
    tt.guard(*parts, tally, every=2)
    for step in (4, 8):
        train(*parts, 4, clear=False)
        tally.mean("loss", 1.0)
        report = tally.flush(step)
    first, finding, second = capsys.readouterr().out.splitlines()
    assert (first.split(), second.split()) == tuple(
        ["step", step, "|", "loss", "1.000"] for step in "48"
    )
    assert finding.startswith("truetally error: stale-gradient: Step 2 added")
    assert {key.partition("/")[0] for key in report} == {"loss", "layers"}


def test_without_a_console_a_finding_goes_to_logging(parts, caplog):
    tally = tt.Tally(sinks=[])
    tt.guard(*parts, tally)
    train(*parts, 2, clear=False)
    tally.flush(2)
    assert ["stale-gradient" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("flush", [tt.Tally.flush, lambda *a: tt.Tally.flush_async(*a).result()])
def test_stop_raises_after_the_log_is_written(parts, tmp_path, flush, capsys):
    tally = tt.Tally(tmp_path, sinks=[])
    tt.guard(*parts, tally, stop=True)
    train(*parts, 2, clear=False)
    with pytest.raises(tt.GuardError, match="stale-gradient"):
        flush(tally, 2)
    assert main(["check", str(tmp_path)]) == 1
    assert "error: stale-gradient at step 2" in capsys.readouterr().out


def test_closing_judges_what_is_pending_and_takes_the_hooks_off(parts):
    with tt.Tally(sinks=[]) as tally:
        guard = tt.guard(*parts, tally, stop=True)
        train(*parts, 2, clear=False)
    train(*parts, 2)
    assert kinds(guard) == ["stale-gradient"]


def test_a_log_is_checked_in_a_process_without_torch(tmp_path):
    faults.RoundedAway(tmp_path, layout="single").run()
    program = (
        "import sys, truetally as tt; run = tt.read(sys.argv[1])\n"
        "print({s.kind for s in run.total().states.values()} & {'invalid', 'guard.layer_norms'})\n"
        "print([f.kind for f in tt.analysis.check(run)], 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed.splitlines() == ["{'guard.layer_norms'}", "['lost-update'] False"]


def test_remove_leaves_no_hook_and_no_state(parts):
    model, optimizer = parts
    model.detaches = True
    tally = tt.Tally(sinks=[])
    guard = tt.guard(model, optimizer, tally)
    train(model, optimizer, 2)
    tally.flush(2)
    guard.remove()
    train(model, optimizer, 2)
    assert not tally.flush(4).states
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not any(p._backward_hooks for p in model.parameters())
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    tt.guard(model, optimizer, tally)


@pytest.mark.filterwarnings("error")
def test_a_guarded_model_can_be_copied_and_pickled_and_the_copies_are_not_watched(parts):
    model, optimizer = parts
    tally = tt.Tally(sinks=[])
    tt.guard(model, optimizer, tally)
    train(model, optimizer, 1)
    tally.flush(1)
    torch.save([model, optimizer], io.BytesIO())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        train(twin, torch.optim.SGD(twin.parameters()), 2)
    assert not tally.flush(2).states


def test_phases_and_discarded_steps_do_not_touch_its_states_and_a_pause_records_none(parts):
    tally = tt.Tally(sinks=[])
    guard = tt.guard(*parts, tally)
    with tally.paused():
        train(*parts, 3)
    assert not tally.flush(0).states
    for _ in range(2):
        with tally.phase("train"), tally.step() as step:
            train(*parts, 1, clear=False)
            step.discard("on purpose")
    assert "layers/head/grad_norm" in tally.flush(2)
    assert kinds(guard) == ["stale-gradient"]


def test_an_error_of_its_own_warns_once_and_training_goes_on(parts):
    class Unreadable(dict):
        def values(self):
            raise OSError("gone")

    model, optimizer = parts
    tt.guard(model, optimizer, tt.Tally(sinks=[]))
    with pytest.warns(tt.TallyWarning, match="the guard is off.*gone") as caught:
        train(model, optimizer, 3, call=lambda tokens: model(tokens, mask=Unreadable()))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": None}, TypeError, "Module first"),
        ({"optimizer": []}, TypeError, "optimizer second"),
        ({"tally": "runs"}, TypeError, "Tally third"),
        ({"every": 0}, ValueError, "at least 1"),
        ({"every": 2.5}, ValueError, "at least 1"),
    ],
)
def test_misuse_is_refused_at_the_call(parts, change, error, words):
    given = {"model": parts[0], "optimizer": parts[1], "tally": tt.Tally(sinks=[])}
    with pytest.raises(error, match=words):
        tt.guard(**given | change)


def test_a_second_guard_on_one_tally_is_refused(parts):
    tally = tt.Tally(sinks=[])
    tt.guard(*parts, tally)
    with pytest.raises(ValueError, match="has a guard already"):
        tt.guard(*parts, tally)


def test_rollout_estimates_the_kl_of_the_unmasked_tokens(parts):
    tally = tt.Tally(sinks=[])
    guard = tt.guard(*parts, tally)
    sampler, trainer = torch.tensor([0.5, 0.25, 0.1]), torch.tensor([0.25, 0.5, torch.nan])
    guard.rollout(sampler.log(), trainer.log(), mask=[1, 1, 0])
    # (1/2 − 1 + ln 2) and (2 − 1 − ln 2)
    assert tally.flush(1)["guard/rollout_kl"] == pytest.approx(0.25)
    with pytest.raises(ValueError, match=r"\(3,\), \(2,\)"):
        guard.rollout(sampler, trainer[:2])


def test_a_sampler_that_is_kept_fresh_raises_nothing():
    assert faults.StaleSampler(layout="single", kind=None, begins=99).run().findings == []


@pytest.mark.parametrize("order", ["wrapper", "guard first", "in place", "in a function"])
def test_compiling_takes_one_whole_graph_and_the_guard_still_sees_the_passes(order):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    class Compiled(faults.FreshLoader):
        def build(self):
            super().build()
            options = {"backend": backend, "fullgraph": True}
            self.call = self.model
            if order == "in place":
                self.model.compile(**options)
            elif order == "in a function":
                self.call = torch.compile(lambda x, labels: self.model(x, labels=labels), **options)
            else:
                self.call = torch.compile(self.model, **options)
            self.wrapped = self.call if order == "wrapper" else self.model
            self.model.detaches = True
            torch.compiler.reset()

        def logits(self, tokens, labels):
            return self.call(tokens, labels=labels)

    guarded = Compiled(layout="single").run()
    assert len(graphs) == 2  # before the resume, and after it
    assert sorted(guarded.alarms) == ["data-replay", "no-gradient"]
    assert guarded.weights == Compiled(layout="single", guarded=False).run().weights


def test_it_finds_accelerates_and_lightnings_optimizer_inside_their_wrappers(parts):
    from accelerate import Accelerator
    from lightning.pytorch.core.optimizer import LightningOptimizer

    model, optimizer = parts
    for wrapper in (Accelerator(cpu=True).prepare(optimizer), LightningOptimizer(optimizer)):
        with tt.Tally(sinks=[]) as tally:
            guard = tt.guard(model, wrapper, tally)
            train(model, optimizer, 2, clear=False)
        assert kinds(guard) == ["stale-gradient"]


def test_it_steps_aside_with_one_warning_for_accelerates_optimizer_that_never_steps(parts):
    from accelerate.utils import DummyOptim

    tally = tt.Tally(sinks=[])
    with pytest.warns(tt.TallyWarning, match="cannot see the steps of DummyOptim") as caught:
        guard = tt.guard(parts[0], DummyOptim(parts[0].parameters()), tally)
    train(*parts, 2, clear=False)
    assert (len(caught), [*tally.flush(2).states], guard.findings) == (1, ["guard/unwatched"], [])


@pytest.mark.parametrize("fused", [False, True])
def test_an_optimizer_that_the_guard_was_not_given_is_no_fault(parts, fused):
    model, _ = parts
    known = torch.optim.Adam(model.block.parameters())
    other = torch.optim.Adam([*model.head.parameters(), model.embedding.weight], fused=fused)
    tally = tt.Tally(sinks=[])
    guard = tt.guard(model, known, tally)
    for _ in range(12):
        other.zero_grad()
        train(model, known, 1)
        other.step()
    tally.flush(12)
    assert guard.findings == []


def test_a_module_that_is_never_called_is_only_a_note(parts):
    model, optimizer = parts
    model.spare = nn.Linear(2, 2)
    optimizer.add_param_group({"params": model.spare.parameters()})
    tally = tt.Tally(sinks=[])
    guard, seen = tt.guard(model, optimizer, tally), []
    for steps in (10, 90):
        train(model, optimizer, steps)
        tally.flush(steps)
        seen += [(f.kind, f.key, f.severity) for f in guard.findings]
    assert seen == [("no-gradient", "spare.weight", "info")] * 2


def test_without_a_loader_a_first_epochs_end_is_in_doubt_until_the_next_one():
    class Listed(Training):
        def batch(self, step):
            return super().batch((step - 1) % 15)

    outcome = Listed(layout="single", resumes_after=15, steps=35).run()
    assert (outcome.alarms, outcome.findings) == ({"data-replay": 25}, [])


def test_the_empty_step_of_a_distributed_checkpoint_hides_no_reset():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    class Filled(faults.OptimizerNotLoaded):
        def resume(self):
            super().resume()
            get_optimizer_state_dict(self.model, self.optimizer)

    (finding,) = Filled(layout="single").run().findings
    assert (finding.kind, finding.step) == ("resume-reset", 16)


def test_a_warm_up_does_not_hide_a_peak_rate_that_is_too_low_for_bf16():
    assert list(healthy.FromZeroToZero(layout="single", rate=1e-6, steps=10).run().alarms) == [
        "lost-update"
    ]


def test_the_watchers_state_tells_it_the_layer_of_a_nan():
    class Watched(faults.InfiniteActivation):
        def backward(self):
            self.rank = 1
            if self.step == self.begins:
                self.tally.add("first", FirstNonFinite("block.down", "activation", self.step))
            super().backward()

    (finding,) = Watched(layout="single", begins=7).run().findings
    assert (finding.kind, finding.step, finding.key) == ("nonfinite", 7, "block.down")


class NeverCalledWhole:
    """Calls the model's parts, as a LightningModule's `training_step` may."""

    def logits(self, tokens, labels):
        return self.model.head(self.model.block(self.model.embedding(tokens)))


@pytest.mark.parametrize(
    ("case", "resumes_after", "found"),
    [
        (faults.FreshLoader, 15, ["data-replay"]),
        *((healthy.Unshuffled, step, []) for step in (10, 20, 23)),
    ],
)
def test_a_model_that_is_never_called_whole_is_seen_through_its_parts(case, resumes_after, found):
    training = type("Parts", (NeverCalledWhole, case), {})
    assert list(training(layout="single", resumes_after=resumes_after).run().alarms) == found


@pytest.mark.parametrize("seed", range(8))
def test_a_few_fixed_batches_in_shuffled_order_are_no_replay(seed):
    class Shuffled(Training):
        def batch(self, step):
            epoch, index = divmod(step - 1, 3)
            return super().batch(random.Random(100 * seed + epoch).sample(range(3), 3)[index])

    assert Shuffled(layout="single", resumes_after=12, steps=20).run().alarms == {}


def test_damaged_states_in_a_log_are_a_warning(tmp_path):
    faults.NeverCleared(tmp_path, layout="single").run()
    log = tmp_path / "tally.jsonl"
    log.write_text(log.read_text().replace('"name"', '"nome"'))
    with pytest.warns(tt.TallyWarning, match="step 5, whose states are damaged"):
        assert tt.analysis.check(tt.read(tmp_path)) == []
