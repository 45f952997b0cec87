"""What the guard is told to ignore, what it follows, and what it says that it cannot see."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

import truetally as tt
from scorecard.guard import faults, lookalikes, mistakes
from scorecard.guard.lookalikes.loop import adam, step
from scorecard.guard.scripts import toys
from truetally.analysis.checks.guard import Judge
from truetally.cli import main
from truetally.guarding import patches


def train(model, optimizer, steps, clear=True):
    for x, y in DataLoader(toys.table(8 * steps), 8):
        if clear:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("ignore", "names"),
    [
        ((), "embedding.weight, block.norm.weight"),
        ("embedding", "reached block.norm.weight"),
        (["*.weight", "block.norm"], "reached block.up.bias and block.down.bias in"),
        (["embedding.*", "block"], None),
        (["no-gradient"], None),
    ],
)
def test_ignore_takes_kinds_layers_and_patterns(ignore, names):
    found = faults.StrayDetach(layout="single", guard_options={"ignore": ignore}).run().findings
    assert [names in finding.evidence for finding in found] == [True] * bool(names)


@pytest.mark.parametrize("kind", ["dead-units", "decayed-rows", "partial-eval-mode", "batch-first"])
def test_what_a_warning_says_to_pass_silences_it(kind, tmp_path):
    (finding,) = mistakes.run(mistakes.script(kind), tmp_path / "loud").findings
    whole, layer = finding.advice.split('"')[1::2]
    (note,) = mistakes.run(mistakes.script(kind), tmp_path / "kind", ignore=[whole]).checked
    assert note.evidence == f"The guard does not look for {kind}, because ignore= says so."
    rest = mistakes.run(mistakes.script(kind), tmp_path / "layer", ignore=[layer]).findings
    assert layer not in [other.key.removesuffix(".weight") for other in rest]


@pytest.mark.parametrize(
    ("ignore", "error"), [(["no-gradients"], ValueError), ("eval_mode", ValueError), (3, TypeError)]
)
def test_a_misspelt_kind_is_refused(ignore, error):
    model = toys.mlp()
    with pytest.raises(error, match="ignore= "):
        tt.guard(model, torch.optim.SGD(model.parameters()), tt.Tally(sinks=[]), ignore=ignore)


def test_it_follows_an_optimizer_that_is_made_anew_and_lets_the_old_one_go():
    model, tally = toys.mlp(), tt.Tally(sinks=[])
    optimizer = torch.optim.Adam(model.parameters())
    guard, old = tt.guard(model, optimizer, tally, every=10), weakref.ref(optimizer)
    train(model, optimizer, 6)
    optimizer = torch.optim.SGD(model.parameters())
    train(model, optimizer, 6, clear=False)
    assert tally.flush(12).states["guard/steps"].count == 12
    assert [(finding.kind, finding.step) for finding in guard.findings] == [("stale-gradient", 11)]
    gc.collect()
    assert old() is None


def test_it_follows_sams_inner_optimizer(tmp_path):
    assert mistakes.run(lookalikes.PROGRAMS["sam"], tmp_path).checked == []
    assert tt.read(tmp_path).total().states["guard/steps"].count == 20


def test_updates_by_hand_are_named_as_unwatched(tmp_path):
    (note,) = mistakes.run(lookalikes.PROGRAMS["updates_by_hand"], tmp_path).checked
    assert "the weights change with no optimizer's step" in note.evidence


def test_the_console_and_check_say_once_that_another_model_trains(tmp_path, capsys):
    with tt.Tally(tmp_path) as tally:
        for fold in (1, 2, 3):
            model = toys.mlp()
            optimizer = adam(model, lambda *a, on=fold == 1: on and tt.guard(*a, tally))
            for index, (x, y) in enumerate(toys.epochs(toys.table(160), 3), start=30 * fold - 29):
                step(optimizer, loss := F.cross_entropy(model(x), y))
                tally.loss("loss", 1 / index + 0 * loss, weight=16)
                tally.flush(index)
    words = "does not see all of the training, because another model trains after step 30"
    assert capsys.readouterr().out.count(words) == 1
    assert main(["check", str(tmp_path)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert words in printed and "No problems found in what was watched" in printed


@pytest.mark.parametrize("name", ["phase", "loss"])
def test_a_phase_or_a_losss_name_proves_a_validation(name):
    model, tally = toys.mlp(dropout=0.1), tt.Tally(sinks=[])
    optimizer, (x, y) = torch.optim.SGD(model.parameters()), toys.table(32).tensors
    guard = tt.guard(model, optimizer, tally)
    for part in (slice(16), slice(16, 24)):
        step(optimizer, F.cross_entropy(model(x[part]), y[part]))
    with tally.phase("valid" if name == "phase" else "other"), torch.no_grad():
        tally.loss("val_loss" if name == "loss" else "loss", model(x[16:]).mean(), weight=16)
    tally.flush(2)
    alarms = {finding.kind: finding.evidence for finding in guard.findings if finding.is_alarm}
    assert set(alarms) == {"train-mode", "leaked-rows"} and "8 of 16 rows" in alarms["leaked-rows"]


def test_a_guard_that_comes_late_counts_on_and_finds_as_much():
    model, tally = toys.cnn(torch.nn.Softmax(1)), tt.Tally(sinks=[])
    optimizer = torch.optim.Adam(model.parameters())
    for index, (x, y) in enumerate(toys.epochs(toys.images(64), 1)):
        step(optimizer, F.cross_entropy(model(x), y))
        if not index:
            guard = tt.guard(model, optimizer, tally)
            guard.training.continue_from(1)
    tally.flush(4)
    assert {(f.kind, f.step) for f in guard.findings} == {("double-softmax", 2), ("raw-inputs", 2)}


def test_the_last_guard_to_be_removed_leaves_torchs_classes_as_they_were(monkeypatch):
    for name in ("BATCHES", "SCHEDULER_STEPS"):  # other tests' guards may be about
        monkeypatch.setattr(patches, name, patches.ProcessHook(getattr(patches, name)._install))

    def methods():
        return LRScheduler.step, type(iter(DataLoader([0]))).__next__

    before, model = methods(), toys.mlp()
    guard = tt.guard(model, torch.optim.SGD(model.parameters()), tt.Tally(sinks=[]))
    assert not set(methods()) & set(before)
    guard.remove()
    assert methods() == before


def test_the_judge_does_nothing_for_a_window_of_plain_steps(monkeypatch):
    model, tally = toys.mlp(), tt.Tally(sinks=[])
    optimizer = torch.optim.Adam(model.parameters())
    tt.guard(model, optimizer, tally)
    for steps in (6, 3):
        train(model, optimizer, steps)
        window = tally.flush(steps)
    monkeypatch.delattr(tt.Report, "then")
    assert window.states and Judge().take(window) == []
