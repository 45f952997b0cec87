"""However random observations are cut into ranks, batches, flushes and restarts, the figures are
those of exact arithmetic.
"""

import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from devices import on_cpu, on_cuda
from ranks import on_ranks

import truetally as tt

SEEDS = range(25)


def observations(seed):
    """Return rows of a value, a weight, a count, and whether the row is unmasked."""
    rng = random.Random(seed)
    spoiled = seed % 5 == 0

    def row():
        value = rng.choice([-1, 1]) * math.ldexp(rng.random(), rng.randint(-40, 40))
        weight = rng.choice([0, 1, rng.randint(1, 10**6), rng.random() if seed % 2 else 2])
        kept = rng.random() < 0.8
        if rng.random() < 0.05 and (spoiled or not kept):
            value = rng.choice([math.nan, math.inf, -math.inf])
        return value, weight, rng.randint(-(2**62), 2**62), kept

    return [(0.5, 0, 1, True), *(row() for _ in range(rng.choice([2, 40, 1500])))]


def record(tally, rows, rng):
    convert = rng.choice([np.asarray, on_cpu, on_cuda])
    if rng.random() < 0.5:
        batches = [(*map(np.array, row[:3]), None) for row in rows if row[3]]
    else:
        batches = [map(np.array, zip(*rows, strict=True))]
    for batch in batches:
        value, weight, count, mask = (None if part is None else convert(part) for part in batch)
        tally.mean("mean", value, weight, mask=mask)
        tally.sum("sum", value, mask=mask)
        tally.sum("count", count, mask=mask)
        tally.min("min", value, mask=mask)
        tally.max("max", count, mask=mask)
        tally.worst("worst", value, ids=count, k=7, mask=mask)


def run(rank, world_size, folder):
    totals = []
    for seed in SEEDS:
        rng, rows = random.Random(-seed), observations(seed)
        tally = tt.Tally(folder / str(seed), sinks=[])
        step = 0
        while rows:
            size, owner = rng.choice([1, 2, 7, 700]), rng.randrange(world_size)
            own_rng = random.Random(rng.random())
            if owner == rank:
                record(tally, rows[:size], own_rng)
            rows, step = rows[size:], step + 1
            if rng.random() < 0.2:
                tally.flush(step)
            if rng.random() < 0.1:
                tally.share()
                saved, tally = tally.state_dict(), tt.Tally(folder / str(seed), sinks=[])
                tally.load_state_dict(saved)
        tally.flush(step + 1)
        totals.append(tally.total())
    return totals


def assert_close(report, key, terms, divisor=1):
    finite = [Fraction(v) * Fraction(w) for v, w in terms if math.isfinite(v)]
    spoiled = [v for v, _ in terms if not math.isfinite(v)]
    assert report.get(f"{key}/nonfinite", 0) == len(spoiled)
    if spoiled:
        assert report[key] == pytest.approx(sum(spoiled), nan_ok=True)
    got = report[f"{key}/finite" if spoiled else key]
    if not divisor:
        assert isinstance(got, tt.Undefined)
    elif terms:
        assert abs(Fraction(got) * divisor - sum(finite)) <= sum(map(abs, finite)) / 10**12


@pytest.mark.parametrize("world_size", [1, 3])
def test_any_split_gives_the_exact_figures(tmp_path, world_size):
    ranks = on_ranks(world_size, run, world_size, tmp_path)
    for seed, *reports in zip(SEEDS, *ranks, strict=True):
        report = reports[0]
        assert all(other == report for other in reports)
        assert tt.read(tmp_path / str(seed)).total() == report

        rows = [row for row in observations(seed) if row[3]]
        weighted = [(value, weight) for value, weight, *_ in rows if weight]
        finite_weight = sum(Fraction(w) for v, w in weighted if math.isfinite(v))
        assert_close(report, "mean", weighted, finite_weight)
        assert_close(report, "sum", [(row[0], 1) for row in rows])
        assert report["count"] == sum(row[2] for row in rows) and type(report["count"]) is int
        assert report["max"] == max(row[2] for row in rows)
        smallest = torch.tensor([row[0] for row in rows], dtype=torch.float64).min().item()
        assert report["min"] == pytest.approx(smallest, rel=0, abs=0, nan_ok=True)
        values, ids = (np.array([row[column] for row in rows]) for column in (0, 2))
        order = np.lexsort((-ids, values))[::-1][:7]
        np.testing.assert_equal(report.states["worst"].top, [(values[i], ids[i]) for i in order])
