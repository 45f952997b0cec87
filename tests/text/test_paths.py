"""When the kernels are used, their cache, and their threads."""

import os
import subprocess
import sys
import threading
import tracemalloc

import pytest

from truetally import kernels, text
from truetally.text import paths

KERNEL = """
import sys
from truetally import kernels

@kernels.kernel()
def double(x):
    return x + x

value = eval(sys.argv[1])
try:
    with kernels.cached_only():
        print("cached", double(value))
except kernels.NotCached:
    print("compiled", double(value))
"""


def python(*args, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    )


def output(process):
    printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0
    return printed.strip()


def lines(count, shift=0):
    return (f"w{n % 97} w{(n + shift) % 7}, and w{n % 13} or w{n % 5}." for n in range(count))


def test_small_inputs_never_load_numba_and_every_kind_is_registered():
    script = """
import sys, truetally.text as text
from truetally.states.state import KINDS
for name in ("bleu", "chrf", "ter", "wer", "cer"):
    assert name in KINDS
    getattr(text, name)(["a small batch of text"] * 32, ["a small batch of words"] * 32)
print("numba" in sys.modules, "torch" in sys.modules)
"""
    assert output(python("-c", script)) == "False False"


def test_many_small_inputs_take_a_cached_kernel_but_never_compile_one(fresh_paths, monkeypatch):
    loads = []

    def load(metric):
        loads.append(metric.kind)
        if metric is text.Chrf:
            kernels._missed()
        paths._ready.add(metric.kind)

    monkeypatch.setattr(paths, "_load", load)
    for metric, ends_fast in [(text.Bleu, True), (text.Chrf, False)]:
        chosen = [paths._use_kernels(metric, 5000) for _ in range(5000)]
        assert (chosen[0], chosen[-1]) == (False, ends_fast)
    assert loads == ["bleu", "chrf"]


def test_a_large_stream_takes_the_kernels_from_its_first_batch(fresh_paths, monkeypatch):
    monkeypatch.setattr(text.bleu_score, "_row", lambda *_: pytest.fail("the plain path ran"))
    assert text.bleu(lines(100_000), lines(100_000)).score == 100


def test_kernels_can_be_compiled_ahead(fresh_paths):
    text.compile_kernels()
    assert paths._ready == {"bleu", "chrf", "ter"}


@pytest.mark.parametrize("metric", [text.bleu, text.chrf, text.ter])
def test_threads_change_nothing(fast, monkeypatch, metric):
    alone = text.by_sentence(metric, lines(14_000), lines(14_000, 1))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert text.by_sentence(metric, lines(14_000), lines(14_000, 1)) == alone
    assert any(thread.name.startswith("truetally") for thread in threading.enumerate())


def test_memory_does_not_grow_with_the_input(fast, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    text.compile_kernels()
    peaks = []
    for count in (25_000, 75_000):
        tracemalloc.start()
        text.bleu(lines(count), lines(count, 1))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_gets_threads_of_its_own():
    script = """
import os, signal
from truetally.kernels import map_in_threads
run = lambda: sum(map_in_threads(abs, range(-50, 0), 2))
run()
if not os.fork():
    signal.alarm(60)
    print(run(), flush=True)
    os._exit(0)
os.wait()
"""
    assert output(python("-W", "ignore", "-c", script)) == "1275"


def test_ranks_share_a_cache_and_outlive_damage_to_it(tmp_path):
    (script := tmp_path / "double.py").write_text(KERNEL)
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def at_once(*values):
        return [output(p) for p in [python(script, value, **cache) for value in values]]

    assert at_once("2", "0.25") == ["compiled 4", "compiled 0.5"]
    damaged, _ = tmp_path.glob("cache/*/*")
    damaged.write_bytes(damaged.read_bytes()[:100])
    assert at_once("2", "0.25") in (["cached 4", "compiled 0.5"], ["compiled 4", "cached 0.5"])


def test_a_kernel_runs_where_no_cache_can_be_written(tmp_path):
    (script := tmp_path / "double.py").write_text(KERNEL)
    # A file in the folder's place stops even the superuser.
    (blocked := tmp_path / "__pycache__").write_text("")
    places = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), str(blocked))
    assert output(python(script, "2", **places)) == "compiled 4"
