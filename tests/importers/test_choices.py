"""Where a log's step or loss is not plain, reading says so, and what is no log is refused."""

import math
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import truetally as tt
from truetally.runlog import Restart, read_all


def curve(run, key="loss"):
    return [(report.step, report[key]) for report in run if key in report]


UNNAMED = [f"tick {10 * n} seen {640 * n} loss {6 / n} lr 0.5" for n in range(1, 7)]


def test_a_figure_that_counts_is_taken_for_the_step_and_its_rivals_are_named(read):
    with pytest.warns(tt.TallyWarning, match=r"'tick' is taken for it.*'seen'.*--step"):
        run = read(*UNNAMED)
    assert curve(run)[:2] == [(10, 6), (20, 3)] and run.source.step_unit == "step"
    assert curve(read(*UNNAMED, step="seen"))[:2] == [(640, 6), (1280, 3)]


@pytest.mark.parametrize("step", ["lr", "absent"])
def test_a_step_that_cannot_be_one_is_refused_with_those_that_can(read, step):
    with pytest.raises(tt.InputError, match=r"cannot be the step.*'tick' or 'seen'"):
        read(*UNNAMED, step=step)


def test_two_counters_that_differ_are_both_named(read):
    lines = [f"iter {4 * n} step {n} loss {6 / n}" for n in (1, 2, 3)]
    with pytest.warns(tt.TallyWarning, match="the step may be 'step' or 'iter'"):
        assert curve(read(*lines)) == [(1, 6), (2, 3), (3, 2)]
    assert curve(read(*lines, step="iter")) == [(4, 6), (8, 3), (12, 2)]


def test_two_names_for_the_loss_are_both_named(read):
    lines = [f"step {n} batch_loss {6 / n} running_loss {12 / n}" for n in (1, 2, 3)]
    with pytest.warns(tt.TallyWarning, match="'batch_loss' or 'running_loss'.*--loss"):
        assert "loss" not in read(*lines)[0]
    assert curve(read(*lines, loss="running_loss")) == [(1, 12), (2, 6), (3, 4)]


@pytest.mark.parametrize(
    "lines",
    [
        ["step,loss,train_nll,val_nll", "1,9.5,2.5,3.5"],
        ['{"step": 1, "loss": 9.5, "train_nll": 2.5, "val_nll": 3.5}'],
        ['{"log_history": [{"step": 1, "loss": 9.5, "train_nll": 2.5, "eval_nll": 3.5}]}'],
    ],
)
@pytest.mark.parametrize("name", ["train_nll", "nll"])
def test_a_chosen_loss_brings_its_validation_and_loses_nothing(read, lines, name):
    chosen = {"loss": 2.5, "valid/loss": 3.5, "logged/loss": 9.5}
    assert dict(read(*lines, loss=name)[0]) == chosen | {"nll": 2.5, "valid/nll": 3.5}
    with pytest.raises(tt.InputError, match="no key 'mse'; the loss may be loss"):
        read(*lines, loss="mse")


@pytest.mark.parametrize("form", ["t={} J={}", '{{"t": {}, "J": {}}}', "{},{}"])
def test_a_log_with_names_of_its_own_reads_once_they_are_given(read, form):
    lines = ["t,J", *(form.format(n, 6 / n) for n in (1, 2, 3))]
    with pytest.raises(tt.InputError, match=r"--step KEY and --loss KEY"):
        read(*lines)
    assert curve(read(*lines, step="t", loss="J")) == [(1, 6), (2, 3), (3, 2)]


def test_a_table_whose_step_starts_again_each_epoch_counts_on(read):
    run = read("epoch,step,loss", "1,1,4", "1,2,3", "2,1,2", "2,2,1")
    assert curve(run) == [(1, 4), (2, 3), (3, 2), (4, 1)]


def test_a_repeated_header_is_a_resume(read):
    header = "epoch,train_loss,eval_top1"
    assert read(header, "0,3,1", "1,2,2", header, "2,1,3").restarts == (Restart(1, 1),)


def test_a_validation_that_opens_a_second_run_belongs_to_it(read, tmp_path):
    def one(scale):
        rows = [f"iter {n}: loss {scale / (n + 1)}, time 9ms" for n in range(3)]
        return [f"step 0: train loss 9, val loss {scale}", *rows]

    read(*one(6), *one(12))
    runs = read_all(tmp_path / "log")
    assert [curve(run, "valid/loss") for run in runs] == [[(0, 6)], [(0, 12)]]


@pytest.mark.parametrize("prefix", ["[rank{}]: ", ""])
def test_ranks_that_print_their_own_losses_out_of_turn_are_one_run(read, prefix):
    order = [(0, 1), (0, 2), (1, 1), (1, 2), (0, 3), (0, 4), (1, 3), (1, 4)]
    run = read(*(f"{prefix.format(rank)}step {n} loss {9 - n}.{rank}" for rank, n in order))
    assert [(step, int(loss)) for step, loss in curve(run)] == [(1, 8), (2, 7), (3, 6), (4, 5)]
    assert run.source.runs == 1 and not run.restarts


def test_a_weights_and_biases_export_has_a_run_for_each_column(read, tmp_path):
    columns = [
        f'"{r} - train/loss{band}"' for r in ("a - 1", "b") for band in ("", "__MIN", "__MAX")
    ]
    read(",".join(['"Step"', *columns]), '"0","4","4","4","5","5","5"', '"1","","","","NaN","",""')
    first, second = read_all(tmp_path / "log")
    assert (first.source.name, [dict(report) for report in first]) == ("a - 1", [{"loss": 4}])
    assert second.source.name == "b" and math.isnan(second[1]["loss"])


@pytest.mark.parametrize(
    "header", ["a - loss,a - loss__MIN,note,Step", "A - LOSS,A - LOSS__MIN,N,STEP"]
)
def test_an_export_that_was_edited_in_a_spreadsheet(read, header):
    assert curve(read(header, "2.5,2.5,x,7")) == [(7, 2.5)]


def test_a_log_pasted_between_fences(read):
    assert curve(read("```json", '{"step": 7, "loss": 2.5}', "```")) == [(7, 2.5)]


def test_an_export_over_time_takes_each_runs_own_step(read):
    run = read("Relative Time (Process),a - _step,a - loss,a - loss__MIN", "0.5,7,2.5,2.5")
    assert curve(run) == [(7, 2.5)]


NO_LOGS = {
    "source code": [
        "import torch",
        "def train(step=0, loss=0.0):",
        *(f"    check(step={n}, loss={6 / n})" for n in range(1, 5)),
    ],
    "a manual": ["Run it:", "```", *(f"step {n}: loss {6 / n}" for n in range(1, 5)), "```"],
    "a doctest": [">>> x = {}", ">>> go(x)", "Traceback (most recent call last):", "KeyError: 1"],
    "prose": [f"In step {n} of the plan, a loss of {n}.5 million was booked." for n in range(1, 9)],
    "an error in prose": ["If you see CUDA out of memory, the job was Killed; lower the batch."],
    "a table of payments": ["step,type,amount", "1,PAYMENT,9.5", "2,TRANSFER,8.5", "3,DEBIT,7.5"],
    "a table of claims": ["year,region,premium,loss", *(f"202{n},N,9.5,{n}.5" for n in range(6))],
    "a table of readings": ["epoch,temperature", *(f"170000000{n},2{n}.5" for n in range(6))],
    "a table of runs": [
        "name,epoch,loss",
        *(f"r{n},{e},0.5" for n, e in enumerate([9, 3, 7, 2, 1])),
    ],
    "records": [f'{{"id": {n}, "text": "the loss", "score": 0.{n}}}' for n in range(9)],
    "settings": ['{"learning_rate": 0.1, "loss_scale": 128, "max_steps": 9, "epochs": 3}'],
    "a ping": [f"{n} packets transmitted, {n}% packet loss, time {n}ms" for n in range(1, 9)],
}


@pytest.mark.parametrize("kind", NO_LOGS)
def test_what_is_no_log_is_refused_with_what_was_sought_and_what_to_try(read, kind):
    with pytest.raises(tt.InputError, match=r"not a log.*a step or an epoch and a loss.*--loss"):
        read(*NO_LOGS[kind])


def test_these_tests_which_quote_many_logs_are_no_logs():
    for file in Path(__file__).parent.glob("test_*.py"):
        with pytest.raises(tt.InputError, match="source code"):
            tt.read(file)


def test_a_long_console_log_is_held_in_less_than_five_times_its_size(tmp_path):
    text = "".join(
        f"iter {n}: loss {1 / (n + 1):.4f}, time 20.5ms\n" for n in range(10**5, 112_000)
    )
    (tmp_path / "log").write_text(text)
    tracemalloc.start()
    try:
        run = tt.read(tmp_path / "log")
        assert tracemalloc.get_traced_memory()[1] < 4 * len(text) + (1 << 19)
    finally:
        tracemalloc.stop()
    assert [report.step for report in run] == list(range(10**5, 112_000))


def test_a_resume_and_a_late_row_reach_far_back(read):
    rows = [f'{{"step": {n}, "loss": {n}.5, "tokens": {2**50 + n}}}' for n in range(1, 3001)]
    run = read(*rows, '{"step": 7, "val_loss": 1.5}', '{"step": 101, "loss": 0.25}')
    assert curve(run) == [*((n, n + 0.5) for n in range(1, 101)), (101, 0.25)]
    assert dict(run[6]) == {"loss": 7.5, "tokens": 2**50 + 7, "valid/loss": 1.5}
    assert run.restarts == (Restart(100, 3000),)


def test_reading_another_tools_log_does_not_import_torch(read, tmp_path):
    read(*(f"step {n} loss {6 / n}" for n in (1, 2, 3)))
    code = "import sys, truetally; truetally.read(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "log"], check=True)
