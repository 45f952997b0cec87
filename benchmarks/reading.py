"""Reading a long run log, beside `json.loads` on every line of it, and the size of its page."""

import json
import math
import random
import tempfile
import time
from pathlib import Path

from timing import medians, print_table

import truetally as tt
from truetally.analysis import check, write_report

SIZES = (10_000, 100_000)
DISTINCT_WINDOWS = 1000


def write_log(folder, windows):
    """Log windows of 20 metrics with a real Tally, and repeat them to the length asked for."""
    rng = random.Random(0)
    with tt.Tally(folder, sinks=[]) as tally:
        for step in range(1, DISTINCT_WINDOWS + 1):
            tally.loss("loss", 2 + math.cos(step / 160) / 9 + rng.gauss(0, 0.02), weight=4096)
            tally.rate("tokens", rng.randrange(4000, 4096))
            tally.last("lr", 1e-3 / math.sqrt(step))
            for index in range(17):
                (tally.mean, tally.sum, tally.max)[index % 3](f"metric{index}", rng.random())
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


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for windows in SIZES:
            log = write_log(Path(scratch) / str(windows), windows)
            contenders = {
                "json": lambda log=log: load_every_line(log),
                "read": lambda log=log: tt.read(log),
            }
            spent = medians(contenders, rounds=1, clock=time.process_time)
            rows.append(
                [
                    f"{windows:,}",
                    f"{log.stat().st_size / 1e6:.0f} MB",
                    f"{spent['json']:.2f} s",
                    f"{spent['read']:.2f} s",
                    f"{spent['read'] / spent['json']:.2f}×",
                    f"{spent['read'] / windows * 1e6:.0f} µs",
                ]
            )
        header = ["windows", "log", "`json.loads`", "`tt.read`", "ratio", "a window"]
        print_table("Reading windows of 20 metrics (CPU time)", header, rows)

        run = tt.read(log)
        checking, _ = seconds(lambda: check(run))
        drawing, page = seconds(lambda: write_report(run, Path(scratch) / "report.html"))
        merging, _ = seconds(run.total)
        times = [f"{spent:.1f} s" for spent in (checking, drawing, merging)]
        print_table(
            f"After reading {len(run):,} windows",
            ["`check`", "`write_report`", "`run.total()`", "the page"],
            [[*times, f"{page.stat().st_size / 1e6:.1f} MB"]],
        )


if __name__ == "__main__":
    main()
