"""Kinds of lines that are easy to misread, and the count of those whose loss is not used."""

import json
import math
import random

import pytest

import truetally as tt
from truetally.importers import read_all, recognition
from truetally.runlog import Unused

ROWS = [f"step {n} | loss {30 / n}" for n in range(10, 310, 10)]


def curve(run, key="loss"):
    return [(report.step, report[key]) for report in run if key in report]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (f"step 310 | loss {3e35:.4f}", 3e35),
        ("step 310 | loss INF", math.inf),
        ("[resumed] step 310 | loss 0.5", 0.5),
        ("step 310 | load 0.12s | loss 0.5", 0.5),
        ("step 310 | saved the best | loss 0.5", 0.5),
    ],
)
def test_no_row_is_dropped_for_its_words_or_the_size_of_its_loss(read, line, value):
    run = read(*ROWS, line)
    assert curve(run)[-1] == (310, value) and len(run) == 31 and run.unused is None


def test_a_remark_on_an_earlier_step_is_no_restart(read):
    run = read(*ROWS, "Loading the best model, of step 200: loss 0.15")
    assert len(run) == 30 and not run.restarts and run.unused is None


def test_null_in_a_training_row_is_nan(read):
    rows = ({"step": n, "loss": 6 / n if n < 4 else None, "lr": 0.1} for n in range(1, 6))
    assert str(curve(read(*map(json.dumps, rows)))[2:]) == "[(3, 2.0), (4, nan), (5, nan)]"


@pytest.mark.parametrize("damaged", [25, 2500])
def test_one_damaged_step_is_one_unused_line(read, damaged):
    run = read(*(row.replace("step 250", f"step {damaged}") for row in ROWS))
    assert [report.step for report in run] == [n for n in range(10, 310, 10) if n != 250]
    assert not run.restarts and (run.unused.count, run.unused.line) == (1, 25)


def test_a_loss_in_no_known_syntax_is_counted_with_its_first_line(read):
    run = read(*ROWS[:5], "val_loss ~~ 0.5", *ROWS[5:], "val_loss ~~ 0.25")
    assert run.unused == Unused(2, 6, "val_loss ~~ 0.5")


def test_a_second_loss_for_one_step_is_counted_unless_it_is_a_named_ranks(read):
    assert read(*ROWS, "step 300 | loss 9.5").unused.count == 1
    assert read(*(f"[rank{r}]: {row}{r}" for row in ROWS for r in (1, 2))).unused is None


def test_one_ranks_nan_is_not_hidden_by_anothers_loss(read):
    run = read(*ROWS, "[rank0]: step 310 | loss nan", "[rank1]: step 310 | loss 0.5")
    assert math.isnan(run[-1]["loss"])


@pytest.mark.parametrize("overall", [[], ["Overall validation loss: 0.75"]])
def test_a_sample_never_stands_for_a_validation(read, overall):
    samples = [f"Sample: {n}, validation loss: 0.{n}" for n in range(1, 6)]
    run = read(*ROWS[:15], *samples, *overall, *ROWS[15:], *samples, *overall)
    assert curve(run, "valid/loss") == [(150, 0.75), (300, 0.75)] * len(overall)
    assert run.unused.count == 10


@pytest.mark.parametrize(
    "lines",
    [
        "Epoch {n} train/val loss: {a} / {b}",
        "Epoch {n} loss (train/val): {a}/{b}",
        "EPOCH {n}:\nLOSS train {a} valid {b}",
        "Epoch {n} 训练损失: {a} | 验证损失: {b}",
        "epoch: {n}, loss is: {a}\nTesting...\nepoch: {n}, loss is: {b}",
        "Epoch {n}\nloss: {a}\nTest Error:\n Accuracy: 45.5%, Avg loss: {b}",
        "== Epoch {n} / 9 ==\n Batch 40 of 41.\nAverage training loss: {a}\nValidation Loss: {b}",
        "trainer:9 [step={n}/9]\n    train/CrossEntropyLoss={a}\n    eval/CrossEntropyLoss={b}",
        "Step {n} per-step time 0.5s\nINFO {{'loss': {a},\n 'val_loss': {b}}}",
        "[{n}]\ttrain-loss:{a}\teval-loss:{b}",
        "Validation: |  | 0/? [00:00<?, ?it/s]epoch {n} done, loss {a}, val_loss {b}",
        "Epoch {n}:  50%|# | {n}/9 [00:01<00:01, 1.0it/s, loss={a}]\nEpoch {n} val_loss {b}",
    ],
)
def test_layouts_of_home_made_loops(read, lines):
    steps = range(1, 7)
    run = read("epochs: 9", *(lines.format(n=n, a=n + 0.5, b=n + 0.25) for n in steps))
    assert curve(run) == [(n, n + 0.5) for n in steps] and run.unused is None
    assert curve(run, "valid/loss") == [(n, n + 0.25) for n in steps]


def test_settings_and_printed_code_do_not_hide_a_run(read):
    box = ["| Setting | Value |", "| steps | 600 |", "| val_loss_every | 100 |"]
    config = ["STEPS: (30000, 40000)", "TEST:", "  EVAL_PERIOD: 2500"]
    code = ["```python", "def add(a, b):", "    return a + b", "```"] * 5
    run = read(*box, *config, *(line for row in ROWS for line in (*code, row)))
    assert [report.step for report in run] == list(range(10, 310, 10))


def test_a_second_loop_under_the_same_names_is_not_training(read):
    line = "Epoch {}: 100%|#| {n}/{n} [00:01<00:00, 1.0it/s, loss={}]"
    run = read(*(line.format(e, n / e, n=n) for e in (1, 2, 3) for n in (60, 9)))
    assert curve(run) == [(60, 60), (120, 30), (180, 20)] and run.unused.count == 3


def test_each_run_counts_by_its_own_epochs(read):
    def one(length):
        return [f"Epoch [{e}/2] Step [{length}/{length}] Loss: {length / e}" for e in (1, 2)]

    assert curve(read(*one(120), *one(40))) == [(40, 40), (80, 20)]


@pytest.mark.filterwarnings("ignore:.*numbered from 1")
def test_rows_without_steps_begin_a_run_where_the_epoch_falls(read, tmp_path):
    read(*({"loss": 6 / n, "learning_rate": 0.1, "epoch": n % 5 / 8} for n in range(1, 10)))
    assert [len(run) for run in read_all(tmp_path / "log")] == [4, 5]


@pytest.mark.parametrize(
    ("cause", "lines"),
    [
        ("traceback", ["Traceback (most recent call last):", '  File "fit.py", line 8']),
        ("killed", ["*** SIGTERM received at time=1700000321 on cpu 6 ***"]),
    ],
)
def test_a_death_without_its_exception(read, cause, lines):
    assert [(e.cause, e.line, e.step) for e in read(*ROWS, *lines).errors] == [(cause, 31, 300)]


def test_each_row_of_a_table_goes_by_the_header_above_it(read):
    run = read("step,loss,lr", "1,3.0,0.01", "step,lr,loss", "2,0.01,2.0")
    assert [dict(report) for report in run] == [{"loss": 3, "lr": 0.01}, {"loss": 2, "lr": 0.01}]


@pytest.mark.parametrize(
    ("rows", "steps"),
    [(["10.000,3.000", "20.000,2.000"], [10, 20]), (['"10.000","3,50"'], [10_000])],
)
def test_a_step_with_three_decimals_is_not_in_thousands(read, rows, steps):
    assert [report.step for report in read("step,loss", *rows)] == steps


def test_a_row_with_too_many_keys_is_refused_without_being_parsed(read, monkeypatch):
    monkeypatch.setattr(tt.limits, "WINDOW_KEYS", 1000)
    monkeypatch.setattr(recognition, "records_of", None)
    with pytest.raises(tt.InputError, match="more keys than the limit of 1,000"):
        read(json.dumps({"step": 1} | {f"loss{n}": 0.5 for n in range(2000)}))


def test_lines_read_in_bulk_give_exactly_what_each_printed(read):
    rng, lines, expected = random.Random(0), [], []
    for step in range(1, 3001):
        loss = rng.choice(["{:.4f}", "{:.3e}", "{!r}", "{:,.2f}"]).format(rng.gauss(0, 2000))
        loss = "nan" if rng.random() < 0.01 else loss
        top, echo = rng.choice([1, 5]), step if step < 2000 else 7
        lines.append(f"é step {step} loss {loss} top{top} {step % 9}.5 a/{top}/b 1 echo {echo}")
        figures = {"loss": float(loss.replace(",", "")), f"top{top}": step % 9 + 0.5}
        expected.append((step, figures | {f"a/{top}/b": 1, "echo": echo}))
    found = [(report.step, sorted(report.items())) for report in read(*lines)]
    assert str(found) == str([(step, sorted(row.items())) for step, row in expected])


def test_few_lines_of_a_long_log_are_parsed(read, monkeypatch):
    parsed, parse = [], recognition.Recogniser.__call__
    monkeypatch.setattr(
        recognition.Recogniser, "__call__", lambda self, raw: parsed.append(1) or parse(self, raw)
    )
    assert len(read(*(f"iter {n}: loss {9 / n}, time 9ms" for n in range(1, 20_001)))) == 20_000
    assert len(parsed) < 100
