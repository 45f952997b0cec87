"""What a console shows beside its rows: steps on a progress bar, the plan, and how it ended."""

import os
import subprocess
import sys

import pytest

import truetally as tt
from truetally.runlog import read_all

ROWS = [f"step {n}/50 loss {30 / n}" for n in (10, 20, 30)]
TRACEBACK = [
    "Traceback (most recent call last):",
    '  File "train.py", line 9',
    "    go(a, step, b)",
]

# What the Trainer's callback does, with the real tqdm.
TRAINER = """
import sys, time
from tqdm import tqdm
stride, stop, interval = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
list(tqdm(range(9), desc="Map"))
bar = tqdm(total=95, mininterval=interval, miniters=1)
for step in range(1, 96):
    bar.update()
    epoch = round(step / 2000, 2)
    if step % stride == 0:
        bar.write(str({"loss": float(step), "learning_rate": 1e-5, "epoch": epoch}))
    if step == 60:
        list(tqdm(range(7), leave=False))
        bar.write(str({"eval_loss": 0.5, "epoch": epoch}))
    if step == stop:
        bar.refresh()
        raise MemoryError("CUDA out of memory")
bar.write(str({"train_runtime": 9.5, "train_loss": 1.5, "epoch": epoch}))
bar.close()
"""


@pytest.mark.parametrize("buffered", [False, True])
@pytest.mark.parametrize(
    ("stride", "stop", "interval"), [(10, 0, 0), (30, 0, 0), (5, 73, 0), (5, 0, 9)]
)
def test_the_trainers_rows_get_their_steps_from_its_bar(tmp_path, buffered, stride, stop, interval):
    env = os.environ | {"PYTHONUNBUFFERED": "" if buffered else "1"}
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-c", TRAINER, str(stride), str(stop), str(interval)]
        subprocess.run(command, stdout=log, stderr=log, env=env, check=False)
    run = tt.read(tmp_path / "log")
    steps = range(stride, (stop or 95) + 1, stride)
    assert [(r.step, r["loss"]) for r in run if "loss" in r] == [(step, step) for step in steps]
    assert [report.step for report in run if "valid/loss" in report] == [60]
    assert (run.planned_steps, run.finished) == (95, None if stop else True)
    assert [(e.cause, e.step) for e in run.errors] == ([("out-of-memory", stop)] if stop else [])


def test_the_trainers_rows_without_a_bar_are_numbered_and_that_is_said(read):
    with pytest.warns(tt.TallyWarning, match="numbered from 1"):
        run = read(*(str({"loss": 6 / n, "learning_rate": 0.1, "epoch": n / 8}) for n in (1, 2, 3)))
    assert [report.step for report in run] == [1, 2, 3] and run.source.step_unit == "row"


@pytest.mark.parametrize(
    ("cause", "lines"),
    [
        ("out-of-memory", [*TRACEBACK, "torch.OutOfMemoryError: CUDA out of memory."]),
        ("out-of-memory", ["slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."]),
        ("timeout", ["[E ProcessGroupNCCL.cpp:9] Watchdog caught collective operation timeout: x"]),
        ("killed", ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***"]),
        ("killed", ["run.sh: line 3:  4242 Killed    python train.py"]),
        ("killed", [*TRACEBACK, "KeyboardInterrupt"]),
        ("killed", ["E0101 api.py:9] failed (exitcode: -9) of binary: python"]),
        ("failed-write", [*TRACEBACK, "OSError: [Errno 28] No space left on device"]),
        ("traceback", [*TRACEBACK, "ValueError: shapes differ"]),
        ("traceback", [*TRACEBACK, "lib.errors.BadBatch: it is empty"]),
        ("traceback", [*TRACEBACK, "BadBatch: it is empty"]),
        ("traceback", ["Segmentation fault (core dumped)"]),
        (
            "traceback",
            ["KeyError    Traceback (most recent call last)", "--> 1 go()", "KeyError: 1"],
        ),
        ("traceback", ["╭── Traceback (most recent call last) ──╮", "╰──╯", "KeyError: 1"]),
        ("nonfinite", ["Batch 3: Invalid loss, terminating training"]),
    ],
)
@pytest.mark.parametrize("rows", [ROWS, [], [" iteration  30/ 50 | lm loss: 1.5 |"]])
def test_a_failure_has_its_cause_line_and_last_step(read, cause, lines, rows):
    run = read(*rows, *lines)
    (error,) = run.errors
    assert (error.cause, error.text, error.line) == (cause, lines[-1], len(rows) + len(lines))
    assert (error.step, run.planned_steps) == ((30, 50) if rows else (None, None))


def test_interleaved_ranks_keep_their_order_and_ranks(read):
    mixed = [f"[rank{rank}]: {line}" for line in TRACEBACK for rank in (3, 0)]
    run = read(*ROWS, *mixed, "[rank3]: MemoryError", "[rank0]: RuntimeError: peer closed")
    assert [(e.rank, e.cause) for e in run.errors] == [(3, "out-of-memory"), (0, "traceback")]


def test_what_python_goes_on_after_is_no_failure(read):
    ignored = ["Exception ignored in: <function close>", *TRACEBACK, "OSError: closed"]
    assert not read(*ROWS, *ignored, "WARNING: ran out of memory, retrying", "error: 0.5").errors


def test_the_first_of_very_many_failures_at_the_end_is_kept(read):
    caught = [
        f"step {n} loss 0.{n}\n" + "\n".join(TRACEBACK) + "\nValueError: x" for n in range(400)
    ]
    last = ["step 400 loss 0.5", *TRACEBACK, "MemoryError", *[*TRACEBACK, "OSError: peer"] * 999]
    errors = read(*caught, *last).errors
    assert len(errors) <= 256 and next(e for e in errors if e.step == 400).text == "MemoryError"


def test_each_run_of_a_log_has_its_own_ending(read, tmp_path):
    again = [row.replace("loss ", "loss 1") for row in ROWS]
    read(*ROWS, "Killed", *again, "Training finished.")
    endings = [(len(run.errors), run.finished) for run in read_all(tmp_path / "log")]
    assert endings == [(1, None), (0, True)]


def test_a_failure_before_a_resume_lies_before_the_steps_after_it(read):
    run = read(*ROWS, "Killed", "step 20/50 loss 1.25")
    assert [error.step for error in run.errors] == [10] and run[-1].step == 20


def test_a_loop_that_gives_up_at_a_nan_has_failed(read):
    (error,) = read(*ROWS, "Loss is nan, stopping training").errors
    assert (error.cause, error.step) == ("nonfinite", 30)


def test_a_traceback_with_a_time_before_each_line(read):
    lines = enumerate([*ROWS, *TRACEBACK, "ValueError: shapes differ"], start=5)
    (error,) = read(*(f"{n}.5s\t{n}\t{line}" for n, line in lines)).errors
    assert (error.text, error.step) == ("ValueError: shapes differ", 30)


def test_bars_that_have_lost_the_returns_between_them(read):
    def row(last):
        bars = (
            f"{n:3}%|# | {n}/100 [00:{n:02}<01:00, 1.0it/s]" for n in range(last - 10, last + 1)
        )
        return "".join(bars) + str({"loss": 60 / last, "learning_rate": 0.1, "epoch": last / 100})

    assert [(r.step, r["loss"]) for r in read(*map(row, (10, 20, 30)))] == [
        (10, 6),
        (20, 3),
        (30, 2),
    ]


@pytest.mark.parametrize("row", ["step {} loss {}", " iteration  {}/ 50 | lm loss: {} |"])
@pytest.mark.parametrize("first", [1, 5])
def test_a_rerun_with_the_very_same_figures_outlives_the_failure(read, row, first):
    rows = [row.format(n, 30 / n) for n in range(1, 13)]
    run = read(*rows, *TRACEBACK, "MemoryError", *rows[first - 1 : 9])
    assert [restart.step for restart in run.restarts] == [first - 1] and run[-1].step == 9
    assert [error.step for error in run.errors] == ([] if first == 1 else [4])


def test_another_ranks_late_rows_do_not_undo_a_failure(read):
    rows = [f"step {n} loss {30 / n}" for n in range(1, 31)]
    run = read(*rows[:10], *rows[:5], *rows[10:], "Killed", *rows[5:20])
    assert [error.step for error in run.errors] == [30] and not run.restarts
