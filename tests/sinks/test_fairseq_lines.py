import io
import json
import math
import re

import pytest
from devices import Clock

import truetally as tt
from truetally.sinks import Console
from truetally.states import Elapsed

STAMP = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \| INFO \| ")


def lines(report, **options):
    stream = io.StringIO()
    Console(stream=stream, **options).write(report)
    assert all(STAMP.match(line) for line in stream.getvalue().splitlines())
    return [STAMP.sub("", line) for line in stream.getvalue().splitlines()]


@pytest.fixture
def report():
    clock = Clock()
    tally = tt.Tally(sinks=[], clock=clock)
    tally.loss("loss", math.log(16), 10)
    tally.loss("nll_loss", math.log(8), 10)
    tally.rate("tokens", 10)
    tally.mean("gnorm", 1.0, weight=0)
    clock.now = 4.0
    with tally.phase("dev"):
        tally.loss("loss", math.log(4), 10)
        clock.now = 5.0
    return tally.flush(1_000_250)


def test_simple_lines_are_in_bits_with_a_summary_for_each_phase(report):
    assert lines(report, style="simple", steps_per_epoch=1000) == [
        "train_inner | epoch 1001:    250 / 1000 loss=4, nll_loss=3, ppl=8, tokens=10, wps=2.5, "
        "gnorm=None, num_updates=1000250",
        "dev | epoch 1001 | valid on 'dev' subset | loss 2 | ppl 4 | num_updates 1000250",
    ]


def test_json_lines_hold_numbers_as_strings(report):
    keys = ["loss", "gnorm", "dev/loss"]
    found = lines(report, style="json", steps_per_epoch=1000, keys=keys)
    assert [json.loads(line.partition(" | ")[2]) for line in found] == [
        {"epoch": 1001, "update": 1000.25, "loss": "4", "gnorm": None, "num_updates": "1000250"},
        {"epoch": 1001, "dev_loss": "2", "dev_num_updates": "1000250"},
    ]


def test_without_an_epochs_length_the_run_or_the_recorded_epoch_stands_in():
    report = tt.Report(values={"epoch": 3, "lr\n": 1e-5}, step=7)
    assert lines(report, style="simple", total=9) == [
        r"train_inner | epoch 003:      7 / 9 lr\n=1e-05, num_updates=7"
    ]
    assert (
        "epoch 001:      7 / ? n=1" in lines(tt.Report(values={"n": 1}, step=7), style="simple")[0]
    )
    with pytest.raises(ValueError, match="'simple' or 'json'"):
        Console(style="tqdm")


def number(text):
    return int(text) if text.isdigit() else float(text)


def test_real_simple_lines_are_reproduced(shared_data):
    text = (shared_data / "logs" / "fairseq-restarts.log").read_text()
    real = re.findall(r"train_inner \| epoch 001:.*", text)
    assert len(real) > 10
    for line in real:
        values = {key: number(value) for key, value in re.findall(r"(\w+)=([^,]+)", line)}
        report = tt.Report(values=values, step=int(re.search(r"(\d+) / 1021", line)[1]))
        assert lines(report, style="simple", steps_per_epoch=1021) == [line]

    real = re.findall(r"valid \| epoch .*", (shared_data / "logs" / "fairseq-bleu.log").read_text())
    assert len(real) == 50
    for line in real:
        cells = dict(cell.split() for cell in line.split(" | ")[3:])
        values = {f"valid/{key}": number(value) for key, value in cells.items()}
        elapsed = Elapsed(1.0, {"valid": 1.0})
        report = tt.Report(values=values, step=values["valid/num_updates"], elapsed=elapsed)
        assert lines(report, style="simple", steps_per_epoch=1101) == [line]


def test_real_json_lines_are_reproduced(shared_data):
    text = (shared_data / "logs" / "fairseq-hydra-fp16.log").read_text()
    real = re.findall(r"\[train_inner\]\[INFO\] - (.*)", text)[:20]
    assert len(real) == 20
    for body in real:
        row = json.loads(body)
        values = {key: number(value) for key, value in row.items() if isinstance(value, str)}
        report = tt.Report(values=values, step=values["num_updates"])
        assert lines(report, style="json", steps_per_epoch=51_480) == [f"train_inner | {body}"]
