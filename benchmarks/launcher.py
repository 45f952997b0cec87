"""What `truetally run` adds to a script: to its start, and to a step of about 100 ms.

A difference of 1% between two training runs is lost in their noise. So the script times all of
truetally's hooks by themselves, inside real steps, and adds the CPU time of its other threads and
of the launcher's process. The start lasts from the command to the end of the first step.
"""

import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

from timing import print_table

SKIPPED, TIMED = 200, 200  # steps: the first have short windows, and the guard's early evidence
ROUNDS = 3


def train(steps):
    """An ordinary loop, which yields after each step."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.Sequential(nn.Embedding(500, 128), nn.TransformerEncoder(layer, 4))
    model.append(nn.Linear(128, 500))
    optimizer = torch.optim.AdamW(model.parameters())
    words = torch.randint(500, (8 * steps, 64))
    for inputs, labels in DataLoader(TensorDataset(words, words // 2), 8, shuffle=True):
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def start():
    import psutil

    launcher = psutil.Process().parent()  # from now on, it works beside the script
    before = sum(launcher.cpu_times()[:2]) if "truetally" in launcher.cmdline() else 0
    next(train(1))
    print(json.dumps({"time": time.time(), "cpu": before + time.process_time()}))


def steps():
    import psutil

    spent, depth, marks = [0.0], [0], []

    def timed(function):
        def call(*args):
            depth[0], began = depth[0] + 1, time.thread_time()
            try:
                return function(*args)
            finally:
                depth[0] -= 1
                spent[0] += (time.thread_time() - began) * (not depth[0])

        return call

    for step, _ in enumerate(train(SKIPPED + TIMED), start=1):
        if step == 1:
            hooks, patches = (
                sys.modules[f"truetally.{m}"] for m in ("hooks", "launcher.inside.patches")
            )
            hooks._eagerly, patches._tell = timed(hooks._eagerly), timed(patches._tell)
        if step in (1, SKIPPED, SKIPPED + TIMED):
            threads = time.process_time() - time.thread_time()
            launcher = sum(psutil.Process().parent().cpu_times()[:2])
            marks.append((step, time.thread_time() - spent[0], spent[0], threads, launcher))
    print(json.dumps(marks))


def measured(what, is_watched):
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "truetally", "run", "--out", folder, "--"]
        command = [*launcher * is_watched, sys.executable, __file__, what]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def main():
    # An installed package has its bytecode, and a checkout may not.
    compileall.compile_dir(find_spec("truetally").submodule_search_locations[0], quiet=1)
    starts = {False: [], True: []}
    for _ in range(ROUNDS):
        for is_watched, times in starts.items():
            began, figures = time.time(), measured("start", is_watched)
            times.append((figures["time"] - began, figures["cpu"]))
    alone, watched = ([*map(statistics.median, zip(*t, strict=True))] for t in starts.values())
    rows = [
        (clock, f"{a:.2f} s", f"{b:.2f} s", f"{b - a:.2f} s")
        for clock, a, b in zip(("wall", "CPU"), alone, watched, strict=True)
    ]
    print_table("To the end of the first step", ("time", "alone", "watched", "added"), rows)
    marks, rows = measured("steps", True), []
    for before, after in zip(marks, marks[1:], strict=False):  # noqa: RUF007
        count, *seconds = (b - a for a, b in zip(before, after, strict=True))
        own, hooks, threads, launcher = (1000 * part / count for part in seconds)
        added = f"{hooks:.2f} ms", f"{threads:.2f} ms", f"{(hooks + threads) / own:.2%}"
        rows.append(
            (f"{before[0] + 1} to {after[0]}", f"{own:.0f} ms", *added, f"{launcher:.2f} ms")
        )
    header = "steps", "alone", "hooks, with the guard", "threads", "added", "the launcher's process"
    print_table("CPU time of a step", header, rows)


if __name__ == "__main__":
    {"start": start, "steps": steps, "": main}["".join(sys.argv[1:])]()
