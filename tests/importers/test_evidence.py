"""Where names do not say what counts, or where a run begins, the numbers do."""

import math

import pytest

import truetally as tt
from truetally.analysis import check
from truetally.cli import main
from truetally.importers import read_all


def falling(n):
    return round(0.5 + 2 * math.exp(-n / 6), 4)


def curve(run, key="loss"):
    return [(report.step, report[key]) for report in run if key in report]


def epochs(head="", row="", tail=""):
    """Three epochs of four rows, at batches 10 to 40."""
    for e in (1, 2, 3):
        yield head.format(e=e)
        for b in (10, 20, 30, 40):
            n = 4 * (e - 1) + b // 10
            yield row.format(e=e, b=b, loss=falling(n))
        yield tail.format(e=e, loss=falling(n), valid=falling(n) + 1)


BY_STEP = [(10 * n, falling(n)) for n in range(1, 13)]


@pytest.mark.parametrize(
    "layout",
    [
        {"row": "[{e} : {b}] loss: {loss}"},
        {"row": "{e}/3 | batch {b} | loss: {loss}"},
        {"head": "Epoch {e}", "row": "-- {b} / 40 --\nloss: {loss}"},
        {"head": "Epoch-{e}", "row": "INFO:root:({b}/40) loss (mean of 10): {loss}"},
        {"row": "batch {b} loss {loss}", "tail": "Epoch {e} done. mean loss {loss}"},
        {"row": "batch {b} loss {loss}"},
        {"row": "epoch {e}/3 | batch={b} | loss={loss}"},
        {"row": "10:00:00 | INFO | __main__:train_step:88 - Epoch {e} batch {b} loss {loss}"},
        {"row": "Época {e}, batch {b}, pérdida: {loss}"},
        {"row": "epoch,{e},batch,{b},loss,{loss}"},
        {"row": "Epoch {e}: 50% {b}/40 [00:01<00:01, 1.0it/s, loss={loss}]"},
    ],
    ids=lambda layout: layout["row"],
)
def test_batches_are_counted_on_however_they_are_marked(read, layout):
    run = read(*epochs(**layout))
    assert curve(run) == BY_STEP and (run.source.runs, run.unused) == (1, None)


def test_a_step_that_starts_again_is_a_new_run_only_if_the_loss_does_too(read):
    lines = [f"step {n % 8 + 1} loss {falling(n)}" for n in range(24)]
    with pytest.warns(tt.TallyWarning, match="'step' starts again while the loss goes on"):
        assert len(read(*lines)) == 24
    assert read(*lines, step="step").source.runs == 3
    assert read(*lines[:8] * 2, "step 1 loss 2.6").source.runs > 1


def test_runs_without_counters_part_where_the_loss_is_back_after_a_break(read):
    rows = [f"loss: {falling(n)}" for n in range(30)]
    with pytest.warns(tt.TallyWarning) as told:
        run = read("Loading", *rows, "Loading", *(f"{row}1" for row in rows[:20]))
    assert (len(run), run.source.runs) == (20, 2) and "new run" in str(told[-1].message)
    with pytest.warns(tt.TallyWarning) as told:
        run = read(*rows, *rows[:20])
    assert len(run) == 50 and "first level in row 31" in str(told[-1].message)


def test_each_run_has_its_own_epochs_length(read, tmp_path):
    short = [f"epoch {e} step {b} loss {e + b / 8}" for e in (1, 2) for b in (1, 2, 3)]
    read(*(f"epoch {e} step {b} loss 9.{b}" for e in (1, 2) for b in range(1, 6)), *short)
    assert [run[-1].step for run in read_all(tmp_path / "log")] == [10, 6]


def test_a_run_that_ended_after_one_row_is_a_run(read):
    run = read("epoch 1 loss 9.5", *(f"epoch {n} loss {falling(n)}" for n in range(1, 5)))
    assert (run.source.runs, run.unused, run[0]["loss"]) == (2, None, falling(1))


def test_a_run_that_begins_one_stride_from_zero_is_no_resume(read):
    run = read(
        *(f"step {n} loss {1 / n}" for n in (1, 5, 50, 90)),
        *(f"step {n} loss 2.{n}" for n in (10, 20, 30)),
    )
    assert [report.step for report in run] == [10, 20, 30]


def test_a_validations_own_batch_is_not_the_whole_sets_loss(read):
    tail = "epoch {e} val step 0 loss 9.5\nepoch {e} val loss_avg {valid}"
    run = read(*epochs(row="epoch {e} step {b} loss {loss}", tail=tail))
    assert curve(run, "valid/loss") == [(10 * n, falling(n) + 1) for n in (4, 8, 12)]


@pytest.mark.parametrize("is_mean", [True, False])
def test_a_validations_last_batch_counts_only_if_it_shows_the_mean(read, is_mean):
    losses = [1 + n % 2 for n in range(40)]
    shown = [sum(losses[:n]) / n if is_mean else losses[n - 1] for n in range(1, 41)]
    tail = "\n".join(f"Val batch {n}/40 loss {v:.4f}" for n, v in enumerate(shown, start=1))
    run = read(*epochs(row="epoch {e} batch {b}/40 loss {loss}", tail=tail))
    assert [value for _, value in curve(run, "valid/loss")] == [1.5] * 3 * is_mean
    assert (run.unused is None) == is_mean


def test_an_epochs_summary_is_not_of_the_last_batch_shown(read):
    run = read(*epochs("Epoch {e}", "Batch {b} of 44.", "Loss(train): {loss}\nLoss(val): {valid}"))
    assert curve(run, "valid/loss") == [(e, falling(4 * e) + 1) for e in (1, 2, 3)]


def test_rows_without_line_feeds_are_each_read(read):
    run = read("".join(f"epoch: {n}, loss: {falling(n)}" for n in range(1, 6)))
    assert curve(run) == [(n, falling(n)) for n in range(1, 6)]


@pytest.mark.parametrize(
    ("line", "key", "role"),
    [
        ("epoch {n} train mse {v} val mse {v}", "mse", "LOSS"),
        ("epoch {n} train {v} val {v}", "value", "LOSS"),
        ("episode {n} score {v}", "score", "REWARD"),
        ("epoch {n} score {v}", "score", "SCORE"),
    ],
)
def test_what_a_log_trains_on_stands_in_for_a_loss(read, line, key, role):
    assert read(*(line.format(n=n, v=falling(n)) for n in range(1, 9))).roles[key].name == role


def test_lines_are_cited_as_an_editor_counts_them(tmp_path):
    bar = "".join(f"\r{n}0%|#| {n}/10 [00:01<00:01]" for n in range(9))
    lines = [bar, "step 1 loss 2.5", bar, "step 2 loss 2.0", "step 3 loss 1.5", "my loss ~ 9.5"]
    (tmp_path / "log").write_bytes("\r\n".join([*lines, bar, "Killed", ""]).encode())
    run = tt.read(tmp_path / "log")
    assert (run.unused.line, run.errors[0].line) == (6, 8)


def test_a_mean_that_begins_anew_each_epoch_has_no_spikes(read):
    def lines(at):
        for n in range(500):
            loss = 0.9 if n == at else 2 - n / 10 if n < 17 else 0.3 + n % 3 / 1000
            yield f"epoch {n // 100} step {n + 1} loss {loss:.4f}"

    kinds = [[f.kind for f in check(read(*lines(at))) if f.is_alarm] for at in (300, 350)]
    assert kinds == [[], ["spike"]]


def test_a_reward_of_zero_throughout_is_an_alarm(read):
    (finding,) = check(read(*(f"step {n} reward 0.0" for n in range(1, 60))))
    assert (finding.kind, finding.severity) == ("stuck", "warning")


def test_check_names_earlier_runs_that_went_wrong(tmp_path, capsys):
    losses = [2.5, 2.0, math.nan], [2.6, 2.1, 1.5]
    text = "".join(f"step {n} loss {v}\n" for run in losses for n, v in enumerate(run, start=1))
    (tmp_path / "log").write_text(text)
    assert main(["check", str(tmp_path / "log")]) == 0
    assert "which --run shows: 0 (nonfinite)." in " ".join(capsys.readouterr().out.split())
