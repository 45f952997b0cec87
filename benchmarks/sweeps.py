"""`truetally runs` on 1,000 runs beside `json.loads` on their lines, and how often it is right."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import medians, print_table

import truetally as tt
from truetally.analysis.seeds import verdicts

RUNS, WINDOWS, SWEEPS = 1000, 50, 2000
SHAPES = [(2, 2), (2, 3), (2, 5), (5, 2), (5, 3), (5, 5), (20, 2), (20, 3), (20, 5)]
NOISES = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape),
    "skewed (log-normal)": lambda rng, shape: rng.lognormal(size=shape),
    "one seed in ten fails": lambda rng, shape: rng.normal(30 * (rng.random(shape) < 0.1)),
}


def speed():
    with tempfile.TemporaryDirectory() as folder:
        for n in range(RUNS):
            with tt.Tally(f"{folder}/{n}", sinks=[], config={"lr": n // 5, "seed": n % 5}) as tally:
                for step in range(1, WINDOWS + 1):
                    for name in ("loss", "valid/loss"):
                        tally.loss(name, random.gauss(2 + n / RUNS + 4 / step, 0.01), weight=100)
                    tally.rate("tokens", 100)
                    tally.flush(step)

        def runs():
            command = [sys.executable, "-m", "truetally", "runs", folder]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        def parse():
            for log in Path(folder).glob("*/tally.jsonl"):
                list(map(json.loads, log.read_text().splitlines()))

        took = medians({"runs": runs, "parse": parse}, rounds=3)
    row = [f"{took['runs']:.1f}", f"{took['parse']:.2f}", f"{took['runs'] / took['parse']:.1f}"]
    title = f"{RUNS:,} runs of {WINDOWS} windows, in seconds"
    print_table(title, ["truetally runs", "json.loads", "ratio"], [row])


def called_worse(noise, shape, paired, gap):
    """Return the share of sweeps that call any setting worse, or with a `gap` the one that is."""
    rng, count, sweeps = np.random.default_rng(1), 0, SWEEPS // (4 if gap else 1)
    for _ in range(sweeps):
        figures = noise(rng, shape)
        figures[0] += gap
        rows = enumerate(figures.tolist())
        found = verdicts([{(paired or -i, s): x for s, x in enumerate(row)} for i, row in rows])
        count += "worse" in (found[:1] if gap else found)
    return f"{count / sweeps:.1%}"


def honesty():
    cases = [(f"equal, {name}", noise, 0) for name, noise in NOISES.items()]
    cases += [(f"one is {gap} deviations worse", NOISES["Gaussian"], gap) for gap in (3, 5)]
    rows = [
        [name, seeds, *(called_worse(noise, shape, seeds == "shared", gap) for shape in SHAPES)]
        for name, noise, gap in cases
        for seeds in ("shared", "own")
    ]
    header = ["settings", "seeds", *(f"{settings} × {seeds}" for settings, seeds in SHAPES)]
    print_table("Sweeps with the verdict `worse`, by settings × seeds", header, rows)


if __name__ == "__main__":
    speed()
    honesty()
