"""Tables as loggers append to them, and as people save and retype them."""

import pytest

from truetally.runlog import Restart, read_all


def figures(run):
    return [(report.step, dict(report)) for report in run]


def fit(steps, scale):
    rows = [(f"0.1,{n},,", f",{n + 9},{scale / n},", f",{n + 9},,{scale}") for n in steps]
    return [row for three in rows for row in three]


def test_a_second_fit_in_lightnings_file_is_a_second_run(read, tmp_path):
    read("lr,step,train_loss,val_loss", *fit(range(10, 60, 10), 60), *fit((10, 20), 120))
    first, second = read_all(tmp_path / "log")
    assert [r["loss"] for r in first if "loss" in r] == [6, 3, 2, 1.5, 1.2]
    assert figures(second) == [
        (10, {"lr": 0.1}),
        (19, {"loss": 12, "valid/loss": 120}),
        (20, {"lr": 0.1}),
        (29, {"loss": 6, "valid/loss": 120}),
    ]


def test_a_resume_in_lightnings_file_supersedes_what_it_goes_back_over(read):
    run = read("step,loss", *(f"{n},9.5" for n in range(1, 9)), "5,1.5", "6,1.25")
    assert [r["loss"] for r in run] == [9.5] * 4 + [1.5, 1.25] and run.restarts == (Restart(4, 8),)


def test_a_table_sorted_by_its_loss_is_one_run(read):
    run = read("step,loss", *(f"{n},{12 / n}" for n in (6, 5, 4, 3, 2, 1)))
    assert [r.step for r in run] == [1, 2, 3, 4, 5, 6] and run.source.runs == 1


@pytest.mark.parametrize(
    "header",
    [
        "STEP,TRAIN_LOSS_STEP,TRAIN_LOSS_EPOCH,VAL_LOSS",
        "Step,Train Loss Step,Train Loss Epoch,Val Loss",
        "Step,Training Loss,Training Loss Epoch,Validation Loss",
    ],
)
def test_a_retyped_header_gives_the_keys_of_the_original(read, header):
    run = read(header, *(f"{n},2.5,3.5,4.5" for n in range(1, 9)))
    assert dict(run[0]) == {"loss": 2.5, "epoch/loss": 3.5, "valid/loss": 4.5}


def test_a_retyped_export_keeps_its_runs(read, tmp_path):
    columns = [f"{run}   Train/Loss{band}" for run in "AB" for band in ("", " Min", " Max")]
    read(",".join(["Step", *columns]), "7,1,1,1,2,2,2")
    runs = [(run.source.name, dict(run[0])) for run in read_all(tmp_path / "log")]
    assert runs == [("A", {"loss": 1}), ("B", {"loss": 2})]


def test_an_export_over_fractions_of_an_epoch_takes_each_runs_own_step(read):
    run = read("train/epoch,a - _step,a - loss", "0.5,7,3.5", "1,8,2.5", "1.5,9,1.5")
    assert [r.step for r in run] == [7, 8, 9] and run.source.step_unit == "step"


def test_a_repeated_header_is_known_however_the_first_was_edited(read):
    run = read("Epoch, Train Loss, Note", "0,3,x", "epoch,train_loss,", "1,2,y")
    assert run.restarts == (Restart(0, 0),) and len(run) == 2


@pytest.mark.parametrize(
    ("header", "row", "time"),
    [
        ("epoch,time,loss", '1,"6,045",0.25', 6045),
        ("epoch;time;loss", "1;6.045;0,25", 6045),
        ("epoch,time,loss", '1,6.045,"0,25"', 6045),
        ("epoch;time;loss", "1;6.045;0.25", 6.045),
        ("epoch;time;loss", "1;6,045;0,25", 6.045),
        ("epoch;time;loss", "1;6\xa0045,5;0,25", 6045.5),
        ("epoch,time,loss", "1,\uff16\uff0e\uff15,0.25", 6.5),
    ],
)
def test_other_cells_settle_what_a_mark_in_a_number_means(read, header, row, time):
    assert figures(read(header, row)) == [(1, {"time": time, "loss": 0.25})]


def test_batches_that_count_from_zero_lose_no_row(read):
    run = read("epoch,batch,loss", *(f"{e},{b},{e}.{b}" for e in (0, 1) for b in (0, 1, 2)))
    assert [(r.step, r["loss"]) for r in run] == list(enumerate([0, 0.1, 0.2, 1, 1.1, 1.2]))


def test_a_global_episode_counts_before_one_that_starts_again(read):
    run = read("episode,global_episode,reward", *(f"{n % 3},{n},{n}.5" for n in range(6)))
    assert [report.step for report in run] == list(range(6))


def test_a_comment_above_a_list_of_rows(read):
    run = read("// run 3", "[", "{", '"step": 7,', '"loss": 2.5', "}", "]")
    assert figures(run) == [(7, {"loss": 2.5})]


def test_a_columns_own_decimal_commas_count_before_other_columns_points(read):
    run = read("epoch;time;loss", "1;5.944,5;0.25", "2;6.045;0.125")
    assert [(r["time"], r["loss"]) for r in run] == [(5944.5, 0.25), (6045, 0.125)]
