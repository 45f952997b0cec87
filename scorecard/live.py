"""Which simulated runs the live watch would stop, and how soon.

    python -m scorecard.live [--first-seed N] [--seeds N]

It has the runs of `scorecard.verdicts`, healthy ones that look like a divergence for a while, and
losses that turn and are lost. The thresholds were set on seeds below 2,000.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scorecard import verdicts
from scorecard.verdicts import Draw
from truetally import Report
from truetally.analysis import Finding
from truetally.analysis.live import Watch

LENGTHS = (100, 400, 2000)
AFTER_THE_TURN = 40  # windows, at least


def _since(d: Draw) -> np.ndarray:
    return np.maximum(0, np.arange(d.n) - d.at + 1)


def _base(d: Draw) -> np.ndarray:
    return verdicts.HEALTHY[d.rng.choice(["pre-training", "fine-tuning"])](d)


def _hump(d: Draw) -> np.ndarray:
    peak = d.uniform(10, 40)
    hump = np.exp(-(((np.arange(d.n) - peak) / (peak / 2)) ** 2))
    return d.decay(3, 1.5, 3) * (1 + d.uniform(0.5, 2) * hump) * d.noise(0.01, 0.05)


def _fading(low: float, high: float, windows: tuple[float, float]) -> Callable[[Draw], np.ndarray]:
    def plant(d: Draw) -> np.ndarray:
        fading = np.exp(-(_since(d) - 1) / d.uniform(*windows))
        return _base(d) * d.after(1, 1 + (d.uniform(low, high) - 1) * fading)

    return plant


LOOK_ALIKES: dict[str, Callable[[Draw], np.ndarray]] = {
    "a warm-up's hump of 1.5 to 3 times": _hump,
    "one window of 3 to 1,000 times": lambda d: (
        _base(d) * np.where(_since(d) == 1, 10 ** d.uniform(0.5, 3), 1)
    ),
    "a spike of 2 to 6 times that takes long to heal": _fading(2, 6, (5, 60)),
    "new data at 1.3 to 3 times, for good": lambda d: _base(d) * d.after(1, d.uniform(1.3, 3)),
    "new data, mixed in by degrees": lambda d: (
        _base(d) * (1 + d.uniform(0.3, 0.8) * np.minimum(1, _since(d) / d.uniform(10, 100)))
    ),
    "a new task": lambda d: (
        d.after(d.decay(2.3, 0.05, 20), 0.05 + 2.5 * np.exp(-_since(d) / d.uniform(5, 50)))
        * d.noise(0.03, 0.15)
    ),
}
LOST: dict[str, Callable[[Draw], np.ndarray]] = {
    "8 to 100% more in each window": lambda d: (
        _base(d) * d.uniform(1.08, 2) ** np.minimum(_since(d), 200)
    ),
    "a climb of 15 to 50% of its level a window": lambda d: (
        _base(d) * (1 + d.uniform(0.15, 0.5) * _since(d))
    ),
    "a jump of 6 to 200 times": lambda d: _base(d) * d.after(1, 10 ** d.uniform(0.78, 2.3)),
    "a classifier falls back to chance": lambda d: d.after(
        d.decay(2.3, 0.2, 20) * d.noise(0.05, 0.2), 2.303 * d.noise(0.001, 0.01)
    ),
    "NaN": lambda d: d.after(_base(d), np.inf),
}


class Outcome(NamedTuple):
    """A run's alarms, and how many windows after its turn the first error came."""

    alarms: list[Finding]
    stopped_after: int | None


def replayed(windows: Iterable[Report], turn: int = 0) -> Outcome:
    """Show a watch the windows one by one, until it would stop the run."""
    watch = Watch()
    for index, window in enumerate(windows):
        if any(finding.severity == "error" for finding in watch.take(window)):
            return Outcome(watch.findings, index - turn + 1)
    return Outcome(watch.findings, None)


def outcomes(name: str, seeds: Sequence[int], lengths: Sequence[int]) -> Iterator[Outcome]:
    for n, seed in ((n, seed) for n in lengths for seed in seeds):
        draw = Draw(name, n, seed)
        if make := (LOOK_ALIKES | LOST).get(name):
            draw.at = min(draw.at, n - AFTER_THE_TURN)
            losses = enumerate(make(draw).tolist(), start=1)
            run = [Report(values={"loss": v}, step=verdicts.STRIDE * i) for i, v in losses]
        else:
            run = list(verdicts.simulated(name, draw))
        yield replayed(run, draw.at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for title, names in {
        "healthy run": verdicts.HEALTHY,
        "healthy, but like a divergence": LOOK_ALIKES,
        "lost run": LOST,
        "other fault": verdicts.FAULTS,
    }.items():
        print(f"| {title} | runs | with an alarm | stopped | windows to the stop: median, most |")
        print("| --- | --- | --- | --- | --- |")
        for name in names:
            found = list(outcomes(name, seeds, LENGTHS))
            stops = [o.stopped_after for o in found if o.stopped_after is not None]
            delay = f"{np.median(stops):.0f}, {max(stops)}" if stops else ""
            alarmed = sum(bool(outcome.alarms) for outcome in found)
            print(f"| {name} | {len(found)} | {alarmed} | {len(stops)} | {delay} |", flush=True)
        print()


if __name__ == "__main__":
    main()
