"""Recording reads nothing back, keeps little, and imports nothing heavy."""

import gc
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch
from devices import on_cuda, transfers

import truetally as tt


def record_everything(tally, tensor):
    for _ in range(600):
        tally.loss("loss", tensor(2.0), weight=tensor(3))
        tally.mean("mean", tensor(2.0), weight=0.5)
        tally.rate("rate", tensor(7))
        tally.min("min", tensor(1.0))
        tally.last("last", tensor(1.0))
    with tally.step() as step:
        tally.loss("masked", tensor([1.0, 2.0]), mask=tensor([True, False]))
        tally.sum("groups", tensor([1, 2]), by=tensor([0, 1]), labels=["a", "b"])
        tally.max("max", tensor([1, 2]))
        tally.distribution("distribution", tensor([1.0, 2.0]))
        tally.norm("norm", [tensor([3.0]), tensor([4.0])])
        tally.flops(tensor(100), peak=1e3)
        step.discard("overflow", when=tensor(False))


def test_a_device_is_read_only_at_the_flush_and_only_once(tally):
    before = transfers()
    record_everything(tally, on_cuda)
    assert transfers() == before
    report = tally.flush(1)
    assert transfers() == before + 1
    assert (report["loss"], report["rate"], report["norm"]) == (2.0, 4200, 5.0)


def test_tensors_that_cannot_be_read_record_and_harm_no_other_key(tally):
    record_everything(tally, lambda data: torch.tensor(data, device="meta"))
    tally.sum("host", 1)
    with pytest.warns(tt.TallyWarning, match="could not be read"):
        report = tally.flush(1)
    assert report["host"] == 1 and isinstance(report["loss"], tt.Undefined)


def test_a_million_recordings_take_bounded_memory(tally):
    tracemalloc.start()
    for step in range(1_000_000):
        tally.mean("x", step + 0.5, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000
    assert tally.flush(1)["x"] == 500_000.0


def test_a_device_holds_a_bounded_number_of_tensors(tally):
    def alive():
        return sum(type(thing) is torch.Tensor and thing.is_cuda for thing in gc.get_objects())

    value, no = on_cuda(1.0), on_cuda(False)
    before = alive()
    for _ in range(3500):
        tally.mean("x", value)
    assert alive() - before < 600
    for _ in range(3500):
        with tally.step() as step:
            step.discard("overflow", when=no)
    assert alive() - before < 600 + 2 * 1024
    report = tally.flush(1)
    assert report["x/weight"] == report["steps"] == 3500


def test_threads_that_record_during_flushes_lose_nothing(tally):
    def count():
        for _ in range(50_000):
            tally.sum("n", 1)

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        tally.flush(0)
    tally.flush(1)
    assert tally.total()["n"] == 150_000


def test_a_thread_that_peeks_changes_nothing(tally):
    def train():
        for step in range(5000):
            with tally.phase("train"), tally.step():
                tally.sum("n", 1)
            if step % 50 == 49:
                tally.flush(step)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=train)
    sys.setswitchinterval(1e-5)
    try:
        thread.start()
        while thread.is_alive():
            tally.peek()
    finally:
        sys.setswitchinterval(interval)
    assert tally.total()["train/n"] == tally.total()["train/steps"] == 5000


def test_importing_and_using_it_loads_neither_torch_nor_numba(tmp_path):
    program = f"""
import sys, truetally as tt
with tt.Tally({str(tmp_path)!r}, sinks=[]) as tally:
    tally.mean("x", [1.0, 2.0])
    tally.add("bleu", tt.text.bleu(["a b c d"], ["a b c d"]))
    with tally.step():
        tally.norm("g", [[3.0, 4.0]])
print(tt.read({str(tmp_path)!r}).total()["x"], sorted({{"torch", "numba"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "1.5 []\n", done.stderr
