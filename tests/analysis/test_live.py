"""The live watch stops what is lost, spares what is healthy, and stays small."""

import math
import pickle
import random
import re
import warnings
from pathlib import Path

import pytest
from ranks import on_ranks

import truetally as tt
from scorecard import live, verdicts
from truetally import analysis
from truetally.analysis.checks import LIVE_KINDS
from truetally.analysis.live import Watch
from truetally.importers import read_all


def sound(step, draw=random.Random(0)):  # noqa: B008
    return (1 + 4 * math.exp(-step / 20)) * draw.uniform(0.98, 1.02)


def test_no_healthy_run_is_stopped_and_each_lost_one_is_in_time():
    for name in [*verdicts.HEALTHY, *live.LOOK_ALIKES]:
        assert [o.stopped_after for o in live.outcomes(name, range(2), [200])] == [None] * 2, name
    for name in live.LOST:
        assert all(0 < o.stopped_after <= 30 for o in live.outcomes(name, range(2), [200])), name


def test_a_public_log_is_stopped_only_if_check_finds_it_lost(shared_data):
    stopped = []
    for log in sorted((shared_data / "logs").glob("*.[!m]*")):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tt.TallyWarning)
            runs = read_all(log)
        for run in (run for run in runs if live.replayed(run).stopped_after):
            stopped.append(log.name)
            assert any(f.severity == "error" and f.kind != "died" for f in analysis.check(run))
    assert "hf-diverged.json" in stopped


def diverge(rank, folder):
    tally = tt.Tally(folder, sinks=[], stop=True)
    with pytest.raises(tt.GuardError, match="error: divergence: loss rises"), tally:
        for step in range(1, 200):
            tally.loss("loss", sound(step) * 1.2 ** (max(0, step - 100) * (rank == 1)), weight=1)
            tally.flush(step)
    return step, tally.findings


def test_all_ranks_stop_at_one_flush_that_the_log_has(tmp_path):
    (step, findings), *others = on_ranks(3, diverge, tmp_path)
    assert 100 < step <= 130 and others == [(step, findings)] * 2
    run = tt.read(tmp_path)
    assert (run[-1].step, run.ending) == (step, "failed")
    assert {f.kind for f in analysis.check(run)} == {"divergence", "died"}


@pytest.mark.parametrize(("stop", "last"), [(True, None), ({"overfit"}, "overfit"), ("kl", None)])
def test_a_set_of_kinds_stops_on_those_alone(stop, last):
    tally, raised = tt.Tally(sinks=[], stop=stop), None
    try:
        for step in range(1, 400):
            tally.loss("loss", 3 / step**0.3, weight=1)
            if step % 10 == 0:
                with tally.phase("valid"):
                    tally.loss("loss", 1 + abs(step - 60) / 100, weight=1)
            tally.flush(step)
    except tt.GuardError as error:
        raised = str(error).split(": ")[1]
    assert (raised, [f.kind for f in tally.findings]) == (last, ["overfit"])


def test_a_nan_batch_in_every_window_does_not_stop_sound_weights():
    tally = tt.Tally(sinks=[], stop=True)
    for step in range(1, 40):
        tally.mean("loss", [sound(step), math.nan])
        tally.flush(step * 50)
    assert [(f.kind, f.severity) for f in tally.findings] == [("nonfinite", "warning")]


def test_after_going_back_to_a_checkpoint_it_can_stop_again():
    tally = tt.Tally(sinks=[], stop=True)
    tally.mean("loss", 2.0)
    tally.flush(1)
    saved = tally.state_dict()
    for _ in range(2):
        with pytest.raises(tt.GuardError, match="nonfinite"):
            for step in range(2, 9):
                tally.mean("loss", math.inf)
                tally.flush(step)
        tally.load_state_dict(saved)
        assert tally.findings == []


def test_a_junk_batch_that_the_mean_hides_is_named_by_its_step(tmp_path):
    draw = random.Random(1)
    with tt.Tally(tmp_path, sinks=[]) as tally:
        for step in range(1, 6001):
            loss = 7.45 if step == 3217 else 2.1 + 2 / step**0.5 + draw.gauss(0, 0.1)
            tally.loss("loss", loss, weight=1)
            tally.worst("loss/worst", loss, ids=step)
            if step % 50 == 0:
                tally.flush(step)
    for findings in (tally.findings, analysis.check(tt.read(tmp_path))):
        assert [(f.kind, f.step) for f in findings if f.is_alarm] == [("spike", 3217)]


def test_it_holds_no_more_late_in_a_run_and_still_sees_a_slow_rise():
    watch, sizes = Watch(), []
    for step in range(1, 8001):
        loss = sound(step) * (1 + max(0, step - 4000) / 1000)
        watch.take(tt.Report(values={"loss": loss, f"only/at/{step % 500}": 1.0}, step=step))
        if step % 4000 == 0:
            sizes.append(len(pickle.dumps(watch._recent)))
    assert sizes[1] < 1.5 * sizes[0] and [f.kind for f in watch.findings] == ["divergence"]


def test_stop_knows_every_kind_that_a_flush_can_bring():
    rules = (Path(analysis.__file__).parent / "checks").glob("*.py")
    text = "".join(path.read_text() for path in rules)
    never = {"died", "unfinished", "unjudged", "restart", "reward-dip", "unwatched", "misread"}
    assert set(re.findall(r'Finding\(\s*"([\w-]+)"', text)) - never <= set(LIVE_KINDS)
