"""One run, printed in the manner of each tool and of common home-made loops, reads as that run."""

import json

import pytest

# Three epochs, each of two rows and a validation.
LOSSES = [4.5, 3.75, 3.25, 2.5, 2.25, 1.75]
VALID = [3.875, 2.625, 2.125]


def printed(row, validation="", heading="", opening=""):
    """Fill in `step` 10 to 60, `batch` 10 or 20 of an `epoch` 1 to 3, and `epoch0` from 0."""
    lines = [opening]
    for index, loss in enumerate(LOSSES):
        epoch, half = divmod(index, 2)
        figures = {"epoch": epoch + 1, "epoch0": epoch, "step": 10 * index + 10, "loss": loss}
        figures |= {"batch": 10 * half + 10, "valid": VALID[epoch]}
        lines += [
            text.format(**figures) for text in ([row, validation] if half else [heading, row])
        ]
    return [line for text in lines for line in text.splitlines()]


def curve(run, key):
    return [(report.step, report[key]) for report in run if key in report]


CLOCK = "2025-03-01 10:00:00,123"
MM = "03/01 10:00:00 - mmengine - INFO -"

BY_STEP = {  # the planned steps, a training row, a validation, and perhaps an epoch's heading
    "nanoGPT": (
        None,
        "iter {step}: loss {loss}, time 20.5ms, mfu 3.1%",
        "step {step}: train loss 9.5, val loss {valid}",
    ),
    "nanoGPT's file": (None, "{step} train {loss}", "{step} val {valid}\n{step} hella 0.25"),
    "build-nanogpt": (
        None,
        "step {step:5} | loss: {loss} | lr 6.0e-04 | norm: 0.9 | dt: 350.1ms | tok/sec: 1500.5",
        "validation loss: {valid}\nHellaSwag accuracy: 25/100=0.25",
    ),
    "llama2.c": (
        None,
        "{step} | loss {loss} | lr 5.0e-04 | 250.5ms | mfu 3.5%",
        "step {step}: train loss 9.5, val loss {valid}",
    ),
    "llm.c": (
        80,
        "step {step:4}/80 | loss {loss} (+0.1z)| norm 1.5 (-0.2z)| lr 6.0e-04 | 9.5 ms | 100 tok/s",
        "val loss {valid}",
    ),
    "llm.c's file": (None, "s:{step} trl:{loss} lr:0.0006 norm:1.5", "s:{step} tel:{valid}"),
    "modded-nanogpt": (
        80,
        "step:{step}/80 train_loss:{loss} train_time:950ms step_avg:nanms",
        "step:{step}/80 val_loss:{valid} train_time:950ms step_avg:95.5ms",
    ),
    "nanochat": (
        80,
        "step {step:05}/00080 (5.00%) | loss: {loss} | dt: 9.5ms | tok/sec: 10,048 | epoch: 1",
        "Step {step:05} | Validation loss: {valid}",
    ),
    "LitGPT": (
        None,
        "Epoch {epoch} | iter 9{step} step {step} | loss train: {loss}, val: n/a | iter time: 9 ms",
        "iter 9{step}: val loss {valid}, val time: 80.5 ms",
    ),
    "torchtitan": (
        None,
        f"[titan] {CLOCK} - root - INFO - step: {{step}}  loss:  {{loss}}  memory: 9.5GiB(12.5%)",
        f"[titan] {CLOCK} - root - INFO - validate step: {{step}}  loss:  {{valid}}  memory: 9GiB",
    ),
    "mmengine by epoch": (
        None,
        f"{MM} Epoch(train)  [{{epoch}}][{{batch}}/20]  lr: 1.0e-02  eta: 0:01:00  loss: {{loss}}",
        f"{MM} Epoch(val)  [{{epoch}}][2/5]    eta: 0:00:01  time: 0.5  loss: 99\n"
        f"{MM} Epoch(val) [{{epoch}}][5/5]    loss: {{valid}}  time: 0.5",
    ),
    "mmengine by iteration": (
        80,
        f"{MM} Iter(train) [ {{step}}/80]  lr: 1.0e-02  eta: 0:01:00  loss: {{loss}}  a.loss_ce: 1",
        f"{MM} Iter(val) [500/500]    loss: {{valid}}  mIoU: 50.5",
    ),
    "mmcv": (
        None,
        f"{CLOCK} - mmdet - INFO - Epoch [{{epoch}}][{{batch}}/20]\tlr: 1e-02, loss: {{loss}}",
        f"{CLOCK} - mmdet - INFO - Epoch(val) [{{epoch}}][500]\tloss: {{valid}}, mAP: 0.5",
    ),
    "mmcv's JSON": (
        None,
        '{{"mode": "train", "epoch": {epoch}, "iter": {batch}, "lr": 0.1, "loss": {loss}}}',
        '{{"mode": "val", "epoch": {epoch}, "iter": 500, "lr": 0.1, "loss": {valid}}}',
    ),
    "mmengine's scalars": (
        None,
        '{{"lr": 0.1, "data_time": 1, "loss": {loss}, "time": 2, "iter": {step}, "step": {step}}}',
        '{{"loss": {valid}, "data_time": 1, "time": 2, "step": {epoch}}}',
    ),
    "LLaMA-Factory": (
        80,
        '{{"current_steps": {step}, "total_steps": 80, "loss": {loss}, "eval_loss": null}}',
        '{{"current_steps": {step}, "total_steps": 80, "loss": null, "eval_loss": {valid}}}',
    ),
    "ms-swift": (
        80,
        '{{"loss": {loss}, "epoch": 0.5, "global_step/max_steps": "{step}/80"}}',
        '{{"eval_loss": {valid}, "epoch": 0.5, "global_step/max_steps": "{step}/80"}}',
    ),
    "ms-swift's console": (
        80,
        "Train: 9%|#| 7/80 [00:01<00:09]{{'loss': {loss}, 'global_step/max_steps': '{step}/80'}}",
        "{{'eval_loss': {valid}, 'global_step/max_steps': '{step}/80'}}",
    ),
    "DeiT's console": (
        None,
        "[10:00:00.5] Epoch: [{epoch0}]  [{batch}/20]  eta: 0:01:00  loss: {loss} (9.5)  mem: 90",
        "Averaged stats: lr: 0.1  loss: 9.25 (9.5)\nTest:  [0/9]  eta: 0:00:01  loss: 7.5 (7.5)\n"
        "* Acc@1 50.5 Acc@5 70.5 loss {valid}",
    ),
    "timm's console": (
        None,
        "Train: {epoch0} [  {batch}/20 ( 50%)]  Loss: {loss} (9.5)  Time: 0.5s, 99.5/s  LR: 1e-3",
        "Test: [ 0/9]  Loss:  7.5 (7.5)\nTest: [ 9/9]  Time: 0.5 (0.5)  Loss:  7.5 ({valid})\n"
        "Test (EMA): [ 9/9]  Time: 0.5 (0.5)  Loss:  7.5 (8.5)",
    ),
    "ImageNet example": (
        None,
        "Epoch: [{epoch0}][ {batch}/20]\tTime  0.5 ( 0.5)\tLoss {loss:.4e} (9.5e+00)\tAcc@1 1 (1)",
        "Test: [9/9]\tLoss 7.5e+00 ({valid:.4e})\tAcc@1 1 (1)\n * Acc@1 1.0 Acc@5 5.0",
    ),
    "MNIST example": (
        None,
        "Train Epoch: {epoch} [{batch}/20 (50%)]\tLoss: {loss}",
        "Test set: Average loss: {valid}, Accuracy: 9/10 (90%)",
    ),
    "language model example": (
        None,
        "| epoch   {epoch} |    {batch}/   20 batches | lr 20.00 | ms/batch 9.5 | loss  {loss}",
        "| end of epoch   {epoch} | time:  9.5s | valid loss  {valid} | valid ppl   99.5",
    ),
    "steps in brackets": (
        100,
        "Epoch [{epoch}/5], Step [{batch}/20], Loss: {loss}",
        "Epoch [{epoch}/5], Train Loss: 9.5, Val Loss: {valid}\nSaving best model, val loss: 0.5",
    ),
    "a heading for each epoch": (
        100,
        "  Batch {batch}/20 - loss = {loss}",
        "Validation | loss = {valid} | acc = 0.5",
        "===== Epoch {epoch}/5 =====",
    ),
    "key=value": (
        None,
        f"{CLOCK} INFO train.py:88 global_step={{step}} epoch={{epoch}} loss={{loss}} lr=1e-3",
        f"{CLOCK} INFO train.py:99 [eval] global_step={{step}} loss={{valid}}",
    ),
    "total_loss": (
        None,
        "[03/01 10:00:00] d2.utils.events INFO:  iter: {step}  total_loss: {loss}  loss_cls: 0.5",
        "iter: {step}  val_total_loss: {valid}",
    ),
    "a count in brackets": (80, "[{step}/80] train_loss: {loss}", "valid_loss: {valid}"),
    "a count before a colon": (None, "{step}: loss={loss}", "valid_loss={valid}"),
    "a sentence": (None, "Average loss at step {step}: {loss}", "Validation loss is {valid}"),
    "tensors": (
        None,
        "step {step} loss tensor({loss}, device='cuda:0', grad_fn=<NllLossBackward0>)",
        "step {step} val_loss np.float64({valid})",
    ),
    "nested JSON": (
        None,
        '{{"step": {step}, "train": {{"loss": {loss}}}}}',
        '{{"step": {step}, "val": {{"loss": {valid}}}}}',
    ),
    "a step before a dict": (None, "step {step}: {{'loss': {loss}}}", "{{'val_loss': {valid}}}"),
    "a time for loading": (None, "iter {step} load_time 0.5 loss {loss}", "val loss {valid}"),
    "full-width marks": (None, "step\uff1a{step}\uff0closs\uff1a{loss}", "val_loss\uff1a{valid}"),
    "a block of results": (
        None,
        "INFO:main:Step {step} | Loss: {loss}",
        "INFO:main:Evaluation results:\nINFO:main:  PPL: 9.5\nINFO:main:  Loss: {valid}",
    ),
    "a validation's last batch and means": (
        None,
        "(main.py 19): step {step} loss {loss}",
        "(main.py 23): Validate: Loss 7.5 ({valid}) Acc@1 1.5 (2.5)",
    ),
    "Informer": (
        None,
        "\titers: {batch}, epoch: {epoch} | loss: {loss}",
        "Epoch: {epoch}, Steps: 20 | Train Loss: 9.5 Vali Loss: {valid} Test Loss: 9.5",
    ),
    "a bar that the terminal cuts short": (
        None,
        "Epoch {epoch}:  50%|#| {batch}/20 [00:01<00:01,  9.5it/s, v_num=0, loss={loss}, val_ac",
        "val_loss: {valid}",
    ),
    "a progress bar": (
        None,
        "Epoch {epoch}:  50%|##   | {batch}/20 [00:01<00:01,  9.5it/s, loss={loss}, v_num=0]",
        "Validating: 100%|#####| 9/9 [00:01<00:00, loss=7.5]\nval_loss: {valid}",
    ),
}


@pytest.mark.parametrize("tool", BY_STEP)
def test_rows_of_steps(read, tool):
    planned, *templates = BY_STEP[tool]
    run = read(*printed(*templates, opening="Namespace(lr=0.1, loss_scale=8, batch_size=32)"))
    assert curve(run, "loss") == list(zip(range(10, 70, 10), LOSSES, strict=True))
    assert curve(run, "valid/loss") == list(zip((20, 40, 60), VALID, strict=True))
    assert (run.planned_steps, run.source.step_unit, run.source.runs) == (planned, "step", 1)


BY_EPOCH = {  # what opens the log, and an epoch's lines
    "Keras 2": (
        "",
        "Epoch {epoch}/5\n 1/20 [>....] - ETA: 9s - loss: 9.5\b\b\b\n"
        "20/20 [=====] - 9s 5ms/step - loss: {loss} - val_loss: {valid}\n"
        "Epoch 0000{epoch}: val_loss improved from 9.5 to 8.5, saving model to best.h5\n"
        "7/7 [=====] - 1s 5ms/step - loss: 9.5",
    ),
    "Keras 3": (
        "",
        "Epoch {epoch}/5\n\x1b[1m20/20\x1b[0m \x1b[32m━━━━\x1b[0m 0s 5ms/step - loss: 9\n"
        "20/20 ━━━━ 9s 5ms/step - loss: {loss} - val_loss: {valid}",
    ),
    "Keras, quiet": (
        "",
        "Epoch {epoch}/5\n20/20 - 9s - loss: {loss} - val_loss: {valid} - 9s/epoch",
    ),
    "Keras 1": ("", "Epoch {epoch}/5\n - 9s - loss: {loss} - val_loss: {valid}"),
    "Keras's CSV": ("epoch,loss,val_loss", "{epoch},{loss},{valid}"),
    "timm's CSV": ("epoch,train_loss,eval_loss,eval_top1", "{epoch},{loss},{valid},50.5"),
    "titled columns": ("My run\nEpoch;Train Loss;Validation Loss", "{epoch};{loss};{valid}"),
    "aligned columns": ("epoch   loss   val_loss", "{epoch:5} {loss:6} {valid:10}"),
    "a row for each split": ("epoch,phase,loss", "{epoch},train,{loss}\n{epoch},val,{valid}"),
    "DeiT": ("", '{{"train_lr": 1, "train_loss": {loss}, "test_loss": {valid}, "epoch": {epoch}}}'),
    "one line": ("", "Epoch {epoch:02} | Train Loss: {loss} Acc: 5% | Val. Loss: {valid} Acc: 4%"),
    "a heading": ("", "Epoch {epoch}/5\n-----\ntrain Loss: {loss} Acc: 0.5\nval Loss: {valid}"),
    "splits first": ("", "Train {epoch}, loss: {loss}, acc: 0.5\nTest {epoch}, loss: {valid}"),
    "splits in brackets": (
        "",
        "[Train] Epoch {epoch}: loss {loss}\n[Val] Epoch {epoch}: loss {valid}",
    ),
    "the best so far": ("", "Epoch {epoch}: best_acc=0.5 train_loss={loss} val_loss={valid}"),
    "averages": ("", "epoch={epoch} avg_train_loss={loss} avg_val_loss={valid}"),
}


@pytest.mark.parametrize("tool", BY_EPOCH)
def test_rows_of_epochs(read, tool):
    opening, template = BY_EPOCH[tool]
    epochs = list(zip((1, 2, 3), LOSSES, VALID, strict=False))
    run = read(opening, *(template.format(epoch=e, loss=a, valid=b) for e, a, b in epochs))
    assert [(report.step, report["loss"], report["valid/loss"]) for report in run] == epochs
    assert (run.source.step_unit, run.planned_steps) == ("epoch", 5 if "/5" in template else None)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", ["list", "list in an object", "a list for each key"])
def test_a_history_saved_as_one_json_document(read, shape, indent):
    rows = [{"epoch": epoch, "loss": loss} for epoch, loss in enumerate(LOSSES)]
    documents = {"list": rows, "list in an object": {"seed": 1, "rows": rows}}
    document = documents.get(shape, {"epoch": list(range(6)), "loss": LOSSES})
    assert curve(read(json.dumps(document, indent=indent)), "loss") == list(enumerate(LOSSES))


def test_ultralytics_table_and_console_give_the_same_parts(read):
    names = "  epoch, train/box_loss, train/cls_loss, metrics/precision(B), metrics/recall(B), "
    table = read(names + "metrics/mAP50(B), metrics/mAP50-95(B)", "1,2.5,3.5,0.1,0.2,0.3,0.4")
    console = read(
        "      Epoch    GPU_mem   box_loss   cls_loss  Instances       Size",
        "  1/9       2.5G        9.5        9.5         40        640:  50%|#| 4/8 [00:01<00:01]",
        "  1/9       2.5G        2.5        3.5         40        640: 100%|#| 8/8 [00:02<00:00]",
        "          all        128        929        0.1        0.2        0.3        0.4",
    )
    assert dict(table[0]) == dict(console[0]) and console.planned_steps == 9
    assert (table[0]["box_loss"], table[0]["valid/mAP50(B)"]) == (2.5, 0.3)
    assert "loss" not in table[0]


def test_verl_keeps_its_names_but_for_validation(read):
    run = read(
        "\x1b[36m(TaskRunner pid=7)\x1b[0m Total training steps: 9",
        "(TaskRunner pid=7) step:0 - val-core/gsm8k/reward/mean@1:np.float64(0.25)",
        "(TaskRunner pid=7) step:1 - actor/lr(1e-4):0.01 - training/global_step:1 - "
        "critic/score/mean:np.float64(0.5) - actor/pg_loss:-0.125",
    )
    assert dict(run[0]) == {"valid/gsm8k/reward/mean@1": 0.25}
    assert dict(run[1]) == {
        "actor/lr(1e-4)": 0.01,
        "training/global_step": 1,
        "critic/score/mean": 0.5,
        "actor/pg_loss": -0.125,
    }
    assert (run.source.format, run.planned_steps) == ("verl", 9)


def test_torchtitans_stages_without_the_loss_are_left_out(read):
    row = "[rank{}]:step: {}  loss: {}  grad_norm: inf  memory: 9.5GiB(12.5%)  tps: 2,944"
    run = read(*(row.format(r, s, 4.5 / s if r == 1 else -2.0) for s in (1, 2) for r in range(3)))
    assert curve(run, "loss") == [(1, 4.5), (2, 2.25)] and run[0]["tps"] == 2944


def test_a_run_that_prints_only_validations_among_its_source_code(read):
    code = ["import os", "def train():", '    print("step:0/9 val_loss:9.5")'] * 30
    rows = [
        f"step:{step}/900 train_time:9ms\nstep:{step}/900 val_loss:{90 / step}"
        for step in (1, 2, 3)
    ]
    timings = [f"step:{step}/900 train_time:{step}ms step_avg:1.5ms" for step in range(4, 300)]
    run = read(*code, *rows, *timings)
    assert curve(run, "valid/loss") == [(1, 90), (2, 45), (3, 30)] and run.planned_steps == 900


def test_megatrons_several_validation_sets_and_plan(read):
    run = read(
        " iteration  10/ 100 | lm loss: 4.5E+00 |",
        " validation-0 loss at iteration 10 | lm loss value: 3.5E+00 |",
        " validation-1 loss at iteration 10 | lm loss value: 2.5E+00 |",
    )
    assert dict(run[0]) == {"loss": 4.5, "valid/0/loss": 3.5, "valid/1/loss": 2.5}
    assert run.planned_steps == 100


def test_fairseqs_other_overflow_notice_and_validation_on_the_training_set(read):
    run = read(
        "| WARNING: overflow detected, setting scale to to 64.0",
        "| epoch 001 | loss 9.25 | num_updates 20",
        "| epoch 001 | valid on 'train' subset | loss 8.5 | num_updates 20",
        "2024-01-01 | INFO | train | epoch 002 | loss 8.25 | num_updates 40",
        "| INFO | train | epoch 002 | valid on 'train' subset | loss 7.5 | num_updates 40",
    )
    assert curve(run, "epoch/loss") == [(20, 9.25), (40, 8.25)] and run[0]["skipped"] == 1
    assert curve(run, "valid/train/loss") == [(20, 8.5), (40, 7.5)]


def test_ultralytics_console_is_not_taken_for_a_table(read):
    heading = "      Epoch    GPU_mem   box_loss   cls_loss   dfl_loss  Instances       Size"
    row = "  {}/9    2.5G    {}    3.5    1.5    40    640: 100% ━━━━━━━━ 8/8 5.5it/s 1.5s"
    scores = "    all    128    929    0.1    0.2    0.3    0.4"
    run = read(*(line for n in (1, 2) for line in (heading, row.format(n, 5 / n), scores)))
    assert curve(run, "box_loss") == [(1, 5), (2, 2.5)]


@pytest.mark.parametrize("word", ["nan", "inf", "NaN"])
def test_a_nan_between_spaces_is_a_value_and_no_part_of_a_name(read, word):
    run = read("step 1 loss 2.5 lr 0.5", "step 2 loss 1.5 lr 0.5", f"step 3 loss {word} lr 0.5")
    assert str(dict(run[2])) == str({"loss": float(word), "lr": 0.5})


def test_settings_file_names_and_former_values_are_no_figures(read):
    rows = [f"train.py:9 epoch {n} loss {6 / n} val_loss {9 / n}" for n in (1, 2, 3)]
    former = "Validation loss decreased (inf --> 9.0). Saving the model"
    run = read("learning_rate: 0.1", rows[0], former, *rows[1:])
    assert [(r.step, *r) for r in run] == [(n, "loss", "valid/loss") for n in (1, 2, 3)]


def test_figures_named_only_by_their_split_are_not_guessed_to_be_losses(read):
    rows = [f"Epoch {n} | train: {6 / n} | val: {9 / n} | lr: 0.5" for n in (1, 2, 3)]
    assert dict(read(*rows)[0]) == {"value": 6, "valid/value": 9, "lr": 0.5}
    assert curve(read(*rows, loss="value"), "valid/loss") == [(1, 9), (2, 4.5), (3, 3)]


def test_timings_show_that_a_single_validation_ends_a_run(read):
    timings = [f"step:{step}/20 train_time:{step}ms step_avg:1.5ms" for step in range(1, 21)]
    run = read(*timings, "step:20/20 val_loss:3.5 train_time:20ms step_avg:1.5ms")
    assert curve(run, "valid/loss") == [(20, 3.5)] and len(run) == 20


def test_a_validation_that_opens_a_resumed_run_stands_at_its_first_step(read):
    run = read("validation loss: 3.5", *(f"step {n} | loss: 2.5" for n in (500, 501, 502)))
    assert curve(run, "valid/loss") == [(500, 3.5)]


def test_verls_file_gives_the_keys_of_its_console(read):
    data = {"critic/score/mean": 0.5, "val-core/gsm8k/acc": 0.25}
    run = read(json.dumps({"step": 1, "data": data}))
    assert dict(run[0]) == {"critic/score/mean": 0.5, "valid/gsm8k/acc": 0.25}
