"""Other tools' logs give the figures that they printed."""

import json
import math
import struct

import pytest

import truetally as tt
from truetally.runlog import Restart


def table(run):
    return {report.step: dict(report) for report in run}


def interval(step, loss, wall):
    fields = f"loss={loss}, num_updates={step}, wall={wall}"
    return f"2024-01-01 10:00:00 | INFO | train_inner | epoch 001:    {step} / 900 {fields}"


FAIRSEQ = {
    "old": [
        "| epoch 001:     10 / 20 loss=9.5, wps=1.2e+04, num_updates=10, clip=0%",
        "| epoch 001 | loss 9.25 | num_updates 20",
        "| epoch 001 | valid on 'valid' subset | valid_loss 8.5",
    ],
    "simple": [
        "2024-01-01 10:00:00 | INFO | fairseq_cli.train | {'max_update': 20}",
        "2024-01-01 10:00:01 | INFO | train_inner | epoch 001:     10 / 20 loss=9.5, wps=12000, "
        "num_updates=10, clip=0",
        "2024-01-01 10:00:02 | INFO | valid | epoch 001 | valid on 'valid' subset | loss 8.5 | "
        "num_updates 20",
        "2024-01-01 10:00:03 | INFO | train | epoch 001 | loss 9.25 | num_updates 20",
    ],
    "hydra json": [
        '[2024-01-01 10:00:01,000][train_inner][INFO] - {"epoch": 1, "loss": "9.5", '
        '"wps": "12000", "num_updates": "10", "clip": "0", "lr": null}',
        '[2024-01-01 10:00:02,000][valid][INFO] - {"epoch": 1, "valid_loss": "8.5", '
        '"valid_num_updates": "20"}',
        '[2024-01-01 10:00:03,000][train][INFO] - {"epoch": 1, "train_loss": "9.25", '
        '"train_num_updates": "20"}',
    ],
}


@pytest.mark.parametrize("style", FAIRSEQ)
def test_each_style_of_fairseq_gives_the_same_run(read, style):
    run = read(*FAIRSEQ[style])
    assert table(run) == {
        10: {"epoch": 1, "loss": 9.5, "wps": 12000, "clip": 0},
        20: {"epoch": 1, "epoch/loss": 9.25, "valid/loss": 8.5},
    }
    assert run.units == {"loss": "bits", "epoch/loss": "bits", "valid/loss": "bits"}


def test_fairseqs_summaries_keep_wall_and_training_time_apart(read):
    row = '{"epoch": 1, "train_num_updates": "9", "train_train_wall": "5", "train_wall": "7"}'
    assert table(read(row)) == {9: {"epoch": 1, "epoch/train_wall": 5, "epoch/wall": 7}}


def test_fairseqs_overflow_notices_count_once_however_many_ranks_print_them(read):
    notice = (
        "10:00:00 | NOTE: gradient overflow detected, ignoring gradient, setting loss scale to:"
    )
    run = read(interval(10, 5, 1), *[f"{notice} {s}" for s in (8, 8, 4, 4)], interval(20, 4, 2))
    assert [report.get("skipped") for report in run] == [None, 2]


def test_a_resume_supersedes_the_steps_that_it_repeats(read):
    run = read(*(interval(*row) for row in [(10, 5, 1), (20, 4, 2), (30, 9, 3), (20, 3.5, 1)]))
    assert [(report.step, report["loss"]) for report in run] == [(10, 5), (20, 3.5)]
    assert run.restarts == (Restart(step=10, reached=30),)


def test_a_start_from_scratch_is_a_new_run_and_keeps_the_old_one(read):
    lines = [interval(*row) for row in [(10, 5, 1), (20, 4, 2), (10, 6, 1)]]
    assert [report["loss"] for report in read(*lines)] == [6]
    assert [report["loss"] for report in read(*lines, run=0)] == [5, 4]
    assert read(*lines).restarts == (Restart(step=0, reached=20),)


def test_another_ranks_late_copy_of_a_line_is_no_restart(read):
    run = read(*(interval(*row) for row in [(10, 5, 1), (20, 4, 2), (10, 5, 1), (20, 4, 2)]))
    assert len(run) == 2 and not run.restarts and run.source.runs == 1


def test_hugging_faces_rows_of_one_step_become_one_report(read):
    history = [
        {"step": 5, "loss": 2.0, "grad_norm": math.inf, "note": 'a "}" in text'},
        {"step": 5, "eval_loss": 2.5, "eval_PER": {"f1": 0.5}},
        {"step": 5, "train_loss": 9.0, "train_runtime": 1.5},
    ]
    expected = {"loss": 2.0, "grad_norm": math.inf, "valid/loss": 2.5, "valid/PER/f1": 0.5}
    for indent in (None, 2):
        run = read(json.dumps({"log_history": history, "max_steps": 5}, indent=indent))
        assert table(run) == {5: expected | {"run/loss": 9.0, "run/runtime": 1.5}}


def test_a_hugging_face_folder_stands_for_its_latest_checkpoint(tmp_path):
    for step in (1000, 900):
        (tmp_path / f"checkpoint-{step}").mkdir()
        state = json.dumps({"log_history": [{"step": step, "loss": 1.0}]})
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(state)
    assert tt.read(tmp_path)[0].step == 1000
    for finished, expected in [(500, 1000), (1100, 1100)]:
        state = {"global_step": finished, "log_history": [{"step": finished, "loss": 1.0}]}
        (tmp_path / "trainer_state.json").write_text(json.dumps(state))
        assert tt.read(tmp_path)[0].step == expected


def test_lightnings_own_logger_reads_back(tmp_path):
    from lightning.fabric.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    logger.log_metrics({"train_loss_step": 0.5, "epoch": 0}, step=0)
    logger.log_metrics({"val_loss_step": 7.0}, step=3)  # which counts validation batches
    logger.log_metrics({"train_loss_step": 0.25, "epoch": 0}, step=1)
    logger.log_metrics({"val_loss_epoch": 0.75, "train_loss_epoch": 0.375}, step=1)
    logger.save()
    assert table(tt.read(tmp_path)) == {
        0: {"epoch": 0, "loss": 0.5},
        1: {"epoch": 0, "loss": 0.25, "valid/loss": 0.75, "epoch/loss": 0.375},
    }


def test_a_comma_that_could_mean_two_things_is_refused(read):
    with pytest.raises(tt.InputError, match=r"line 2: the comma in '1,250'"):
        read("step,loss", '1,"1,250"')


def test_a_column_of_text_is_left_out_and_a_word_among_numbers_is_counted(read):
    with pytest.warns(tt.TallyWarning, match=r"1 cell\(s\) that hold no number, as in 'loss'"):
        run = read("date,step,loss,lr", "2024-01-01,1,#DIV/0!,0.5", "2024-01-02,2,3.0,0.5")
    assert table(run) == {1: {"lr": 0.5}, 2: {"loss": 3, "lr": 0.5}}


def test_megatrons_iterations_and_validations(read):
    run = read(
        "node-1:  iteration       10/     100 | elapsed time per iteration (ms): 75.5 | "
        "lm loss: 1.100000E+01 | number of nan iterations:   0 |",
        " validation loss at iteration 10 | lm loss value: 9.5E+00 | lm loss PPL: 1.3E+04 | ",
    )
    times = {"elapsed_time_per_iteration_ms": 75.5, "number_of_nan_iterations": 0}
    assert table(run) == {10: times | {"loss": 11, "valid/loss": 9.5, "valid/ppl": 13000}}


def test_transformer_engines_statistics(read):
    run = read(
        "2025-01-01 10:00:00,000 - INFO - blocks.0.fc_1_weight_l1_norm \t\t iteration=000100 "
        "\t\t value=0.1234",
        "blocks.0.fc_1_gradient_mxfp8_underflows%\t\titeration=000100\t\tvalue=12.5000",
    )
    assert table(run) == {
        100: {
            "numerics/blocks.0.fc_1/weight/l1_norm": 0.1234,
            "numerics/blocks.0.fc_1/gradient/mxfp8_underflows%": 12.5,
        }
    }


def write_events(folder, scalars, suffix=""):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder, filename_suffix=suffix) as writer:
        writer.add_text("notes", "no scalar")
        for tag, step, value in scalars:
            writer.add_scalar(tag, value, step, new_style=step % 2 == 0)


def test_tensorboard_folders_with_splits_and_a_resume(tmp_path):
    write_events(tmp_path / "train", [("loss", step, 8.0 / step) for step in (1, 2, 4, 8)], ".a")
    write_events(tmp_path / "train", [("loss", 4, 3.0), ("loss", 5, 2.5)], ".b")
    write_events(tmp_path / "validation", [("loss", 5, 3.5)], ".c")
    run = tt.read(tmp_path)
    losses = {1: {"loss": 8}, 2: {"loss": 4}, 4: {"loss": 3}, 5: {"loss": 2.5, "valid/loss": 3.5}}
    assert table(run) == losses and run.restarts == (Restart(step=2, reached=8),)


def test_damaged_tensorboard_records_are_counted_and_never_misread(tmp_path):
    write_events(tmp_path, [("Loss/train", step, step + 0.5) for step in (1, 3, 5)])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(struct.pack("<f", 3.5), bytes(4))[:-3])
    with pytest.warns(tt.TallyWarning, match="skipped 2 damaged record"):
        assert table(tt.read(file)) == {1: {"loss": 1.5}}


@pytest.mark.filterwarnings("ignore::truetally.TallyWarning")
def test_damaged_events_give_true_figures_or_none(tmp_path):
    write_events(tmp_path, [("loss", step, step + 0.5) for step in range(6)])
    (file,) = tmp_path.iterdir()
    clean = file.read_bytes()
    for place in range(len(clean)):
        file.write_bytes(clean[:place] + bytes([clean[place] ^ 0x55]) + clean[place + 1 :])
        assert all(dict(report) == {"loss": report.step + 0.5} for report in tt.read(tmp_path))


def test_values_alone_refuse_an_exact_merge_and_still_derive(read):
    run = read(interval(10, 5, 1), interval(20, 4, 2))
    for merge in (run.total, lambda: run[0].then(run[1])):
        with pytest.raises(tt.InputError, match="only printed values"):
            merge()
    assert run.derive("nats", lambda report: report["loss"] * math.log(2))[1]["nats"] < 4


def test_an_unknown_format_lists_the_known_ones(read):
    with pytest.raises(tt.InputError, match=r"Hugging Face.*Lightning.*fairseq.*TensorBoard"):
        read("Dear diary, the loss went down.")
    with pytest.raises(tt.InputError, match="no rows with a step"):
        read("Traceback", "    train(model, step, batch)", "KeyboardInterrupt")


def test_a_folder_of_several_runs_names_them(tmp_path):
    for name in ("a", "b"):
        tt.Tally(tmp_path / name).close()
    with pytest.raises(tt.InputError, match=r"name one of them: a/tally.jsonl, b/tally.jsonl"):
        tt.read(tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "count", "first", "last", "validations"),
    [
        ("fairseq-old-epochs.log", "epoch/loss", 49, (12217, 10.816), (599371, 5.885), 0),
        ("fairseq-bleu.log", "epoch/loss", 50, (1101, 9.419), (55050, 3.131), 50),
        ("fairseq-hydra-fp16.log", "loss", 4037, (200, 14.125), (807400, 1.986), 19),
        ("fairseq-restarts.log", "loss", 237, (100, 12.835), (12700, 6.349), 0),
        ("hf-diverged.json", "loss", 60, (5, 1.4475), (300, 7.2046), 0),
        ("hf-healthy.json", "loss", 60, (5, 1.5248), (300, 1.0645), 0),
        ("hf-six-eval-sets.json", "loss", 30, (401, 1.1074), (12030, 0.0549), 186),
        ("lightning-metrics.csv", "loss", 126, (49, 0.5179), (6299, 0.3164), 0),
        ("lightning-metrics.csv", "epoch/loss", 100, (62, 0.8758), (6299, 0.3216), 0),
        ("megatron.log", "loss", 5, (1, 11.00492), (5, 9.927882), 0),
    ],
)
def test_public_logs(shared_data, name, key, count, first, last, validations):
    path = shared_data / "logs" / name
    reports = [report for i in range(tt.read(path).source.runs) for report in tt.read(path, run=i)]
    points = [(report.step, report[key]) for report in reports if key in report]
    assert len(points) == count
    assert [*points[0], *points[-1]] == pytest.approx([*first, *last], abs=5e-5)
    keys = [k for report in reports for k in report if k.startswith("valid/")]
    assert (
        sum(k.endswith("loss") and "nll" not in k and "best" not in k for k in keys) == validations
    )


@pytest.mark.parametrize(
    ("name", "key", "count", "first", "last", "planned", "cause"),
    [
        ("hf-console.log", "loss", 18, (10, 0.6156), (180, 0.4038), 181, None),
        ("hf-console-oom.log", "loss", 14, (1, 0), (14, 0), 100, "out-of-memory"),
        ("grpo-collapse-late.log", "reward", 40, (5, 0.9), (200, 0), 200, None),
        ("grpo-collapse-history.json", "reward", 40, (5, 0.2), (200, 0.0125), None, None),
        ("llamafactory.jsonl", "loss", 866, (10, 2.4977), (8660, 0.1333), 8660, None),
        ("swift.jsonl", "loss", 44, (1, 20.5307), (430, 0.1548), 438, None),
        ("verl-ppo.log", "critic/score/mean", 106, (0, 0.416), (105, 0.682), None, None),
        (
            "verl-checkpoint-failed.log",
            "critic/score/mean",
            68,
            (1, 0.1328),
            (699, 0.2067),
            700,
            "failed-write",
        ),
        ("torchtitan-cancelled.log", "loss", 68, (1, 14.4483), (1340, 0.2116), 1600, "killed"),
        ("nanogpt.log", "loss", 2156, (0, 4.4512), (2155, 0.0276), None, "killed"),
        ("ultralytics-results.csv", "box_loss", 100, (1, 0.96832), (100, 0.54559), None, None),
        ("timm-summary.csv", "loss", 160, (0, 6.9491), (159, 2.9622), None, None),
        ("mae-log.txt", "loss", 100, (0, 6.2204), (99, 2.6565), None, None),
        ("keras-csvlogger.csv", "loss", 17, (0, 1.576), (16, 0.0445), None, None),
        ("keras-console.log", "loss", 10, (1, 0.6144), (10, 0.2649), 10, None),
        ("mmengine.log", "loss", 789, (1, 0.421912), (789, 0.081515), 1800, None),
        ("mmengine-scalars.json", "loss", 59, (69, 1.7153), (4071, 0.0579), None, None),
        ("homemade-epochs.log", "loss", 80, (0, 2.689309), (79, 1.461166), None, None),
    ],
)
def test_public_logs_of_records_and_tables(
    shared_data, name, key, count, first, last, planned, cause
):
    run = tt.read(shared_data / "logs" / name)
    points = [(report.step, report[key]) for report in run if key in report]
    assert [len(points), *points[0], *points[-1]] == pytest.approx([count, *first, *last], abs=5e-5)
    assert (run.planned_steps, run.errors[0].cause if run.errors else None) == (planned, cause)


def test_public_logs_in_detail(shared_data):
    hydra = tt.read(shared_data / "logs" / "fairseq-hydra-fp16.log")
    assert sum(report.get("skipped", 0) for report in hydra) == 318
    bleu = tt.read(shared_data / "logs" / "fairseq-bleu.log")
    assert max((report["valid/bleu"], report.step) for report in bleu) == (35.53, 49545)


@pytest.mark.parametrize(
    ("name", "key", "count", "last"),
    [
        ("notebook-keras.ipynb", "valid/loss", 16, (16, 1.1951)),
        ("notebook-trainer-table.ipynb", "loss", 12, (360, 0.9529)),
        ("mlflow", "loss", 20, (1000, 0.08196)),
        ("offline-run.wandb", "loss", 20, (1000, 0.07922)),
        ("sb3-boxes.log", "rollout/ep_rew_mean", 20, (81920, 14.4)),
        ("gan-parts.log", "G_L1", 28, (2800, 17.779)),
        ("yolov7-results.txt", "loss", 30, (29, 0.05373)),
        ("validation-samples.log", "valid/mIoU", 3, (1500, 0.6)),
        ("bar-counts-epochs.log", "loss", 20, (20, 0.6875)),
    ],
)
def test_made_up_logs(shared_data, name, key, count, last):
    run = tt.read(shared_data / "logs" / "made" / name)
    points = [(report.step, report[key]) for report in run if key in report]
    assert (len(points), points[-1], run.unused) == (count, last, None)
