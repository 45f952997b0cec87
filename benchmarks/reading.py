"""Reading a long run log beside `json.loads` on its lines, merging it, and drawing its page.

Also `truetally check` on other tools' console logs, beside a plain loop that finds each line's
pairs of a name and a number with one regular expression, and keeps nothing.
"""

import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import medians, print_table

import truetally as tt
from truetally.analysis import check, write_report

LOGS = ((10_000, False), (10_000, True), (100_000, False))
DISTINCT_WINDOWS = 1000

CONSOLE_MEGABYTES = 100
CONSOLES = {
    "nanoGPT": "iter {step}: loss {loss:.4f}, time {time:.2f}ms, mfu {speed:.2f}%\n",
    "Hugging Face": "\r{share:3}%|{bar:10}| {step}/{steps} [{clock}<50:00, {speed:5.2f}it/s]\r"
    "{{'loss': {loss:.4f}, 'grad_norm': {norm}, 'learning_rate': {lr}, 'epoch': {epoch:.2f}}}\n",
    "torchtitan": "[rank0]:[titan] 2025-01-01 10:{clock:.5},123 - root - INFO - step: {step}  "
    "loss: {loss:.4f}  grad_norm:  {norm:.4f}  memory: 66.91GiB(37.51%)  tps: 7,282  "
    "mfu: {speed:.2f}%\n",
}
PLAIN_LOOP = r"""
import re, sys
pair = re.compile(r"([A-Za-z_]+)'?[:= ]+(-?\d[\d.e+-]*)")
with open(sys.argv[1]) as file:
    for line in file:
        pair.findall(line)
"""
CHECK = "import sys, truetally.cli; truetally.cli.main(['check', sys.argv[1]])"


def write_log(folder, windows, mixed):
    """Log windows of 20 metrics with a real Tally, and repeat them to the length asked for.

    A `mixed` log also has steps, a timer and a distribution.
    """
    rng = random.Random(0)
    with tt.Tally(folder, sinks=[]) as tally:
        for step in range(1, DISTINCT_WINDOWS + 1):
            tally.loss("loss", 2 + math.cos(step / 160) / 9 + rng.gauss(0, 0.02), weight=4096)
            tally.rate("tokens", rng.randrange(4000, 4096))
            tally.last("lr", 1e-3 / math.sqrt(step))
            for index in range(17):
                (tally.mean, tally.sum, tally.max)[index % 3](f"metric{index}", rng.random())
            if mixed:
                with tally.step(), tally.timer("forward"):
                    tally.distribution("length", [rng.randrange(64) for _ in range(8)])
            tally.flush(step)
    log = Path(folder) / "tally.jsonl"
    header, *lines = log.read_text().splitlines()
    branch = json.loads(header)["branch"]
    bodies = [line[line.index('"values"') :] for line in lines]
    with log.open("w") as file:
        print(header, file=file)
        for step in range(1, windows + 1):
            place = f'"branch":"{branch}","window":{step},"step":{step}'
            print(f"{{{place},{bodies[step % len(bodies)]}", file=file)
    return log


def load_every_line(log):
    with log.open() as file:
        for line in file:
            json.loads(line)


def seconds(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def write_console(log, line, megabytes):
    """Write a row for every step of a healthy run, in which every figure varies."""
    rng = random.Random(0)

    def row(step, steps):
        done = step / steps
        figures = {"loss": 2 + 3 / (1 + 30 * done) + rng.gauss(0, 0.02), "norm": 1 + rng.random()}
        figures |= {"time": rng.gauss(220, 3), "speed": rng.gauss(31, 0.3), "lr": 3e-5 * (1 - done)}
        figures |= {"clock": f"{step // 600:02}:{step // 10 % 60:02}", "epoch": 3 * done}
        bar = {"share": int(100 * done), "bar": "█" * int(10 * done)}
        return line.format(step=step, steps=steps, **figures, **bar)

    steps = int(megabytes * 1e6 / len(row(333_333, 700_001).encode()))
    with log.open("w") as file:
        file.writelines(row(step, steps) for step in range(1, steps + 1))
    return steps


def cost(program, log):
    """Return the CPU seconds and the peak megabytes of a whole process, its start included."""
    process = subprocess.Popen([sys.executable, "-c", program, log], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def console_rows(scratch, megabytes):
    log = Path(scratch) / "console.log"
    for tool, line in CONSOLES.items():
        steps = write_console(log, line, megabytes)
        turns = [(cost(PLAIN_LOOP, log), cost(CHECK, log)) for _ in range(3)]
        loop, check = (statistics.median(turn[i][0] for turn in turns) for i in (0, 1))
        times = [f"{loop:.1f} s", f"{check:.1f} s", f"{check / loop:.2f}×"]
        yield [tool, f"{steps:,}", *times, f"{turns[0][1][1]:.0f} MB"]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        header = ["tool", "rows", "plain loop", "`truetally check`", "ratio", "peak memory"]
        title = f"A console log of {CONSOLE_MEGABYTES} MB, and nothing but rows (CPU time)"
        print_table(title, header, list(console_rows(scratch, CONSOLE_MEGABYTES)))

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for windows, mixed in LOGS:
            log = write_log(Path(scratch) / f"{windows}-{mixed}", windows, mixed)
            run = tt.read(log)
            contenders = {
                "json": lambda log=log: load_every_line(log),
                "read": lambda log=log: tt.read(log),
                "total": run.total,
            }
            spent = medians(contenders, rounds=max(1, 30_000 // windows), clock=time.process_time)
            rows.append(
                [
                    f"{windows:,}" + ", mixed" * mixed,
                    f"{log.stat().st_size / 1e6:.0f} MB",
                    f"{spent['json']:.2f} s",
                    f"{spent['read']:.2f} s",
                    f"{spent['read'] / spent['json']:.2f}×",
                    f"{spent['total']:.2f} s",
                    f"{spent['total'] / spent['read']:.2f}×",
                ]
            )
        header = ["windows", "log", "`json.loads`", "`tt.read`", "to `json.loads`"]
        header += ["`run.total()`", "to `tt.read`"]
        print_table("Reading windows of 20 metrics (CPU time)", header, rows)

        checking, _ = seconds(lambda: check(run))
        drawing, page = seconds(lambda: write_report(run, Path(scratch) / "report.html"))
        times = [f"{spent:.1f} s" for spent in (checking, drawing)]
        print_table(
            f"After reading {len(run):,} windows",
            ["`check`", "`write_report`", "the page"],
            [[*times, f"{page.stat().st_size / 1e6:.1f} MB"]],
        )


if __name__ == "__main__":
    main()
