"""How often `check` cries wolf on simulated healthy runs, and which planted faults it finds.

    python -m scorecard.verdicts [--first-seed N] [--seeds N]

The thresholds were tuned on seeds 0 to 29, so the default is 30 others, from 1,000 on.
"""

import argparse
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from truetally import Report, Run
from truetally.analysis import Finding, check

LENGTHS = (30, 100, 400, 2000)
STRIDE = 10  # steps in a window
Figures = dict[str, np.ndarray]


class Draw:
    """The parts that one run of `n` windows is made of. `t` is the share of it that is done."""

    def __init__(self, name: str, n: int, seed: int) -> None:
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), n, seed])
        self.n, self.t = n, np.arange(1, n + 1) / n
        self.uniform = self.rng.uniform
        self.at = int(n * self.uniform(0.3, 0.85))  # where a fault is planted

    def power_law(self) -> np.ndarray:
        return self.uniform(1.5, 3) + self.uniform(4, 8) * (1 + 100 * self.t) ** -0.6

    def decay(self, start: float, end: float, speed: float) -> np.ndarray:
        return end + (start - end) * np.exp(-speed * self.t)

    def noise(self, low: float, high: float, memory: float = 0) -> np.ndarray:
        """Log-normal factors, each of which keeps `memory` of the last."""
        shocks = self.rng.normal(0, self.uniform(low, high), self.n)
        for i in range(1, self.n if memory else 0):
            shocks[i] = memory * shocks[i - 1] + np.sqrt(1 - memory**2) * shocks[i]
        return np.exp(shocks)

    def sometimes(self, values: np.ndarray, times: int = 15) -> np.ndarray:
        """Leave a figure out of most windows, as validation is."""
        return np.where(np.arange(1, self.n + 1) % (self.n // times) == 0, values, np.nan)

    def solved(self, chance: np.ndarray) -> np.ndarray:
        return self.rng.binomial(32, chance) / 32

    def after(self, before: np.ndarray, then: np.ndarray) -> np.ndarray:
        return np.where(np.arange(self.n) < self.at, before, then)


def _pretraining(d: Draw) -> np.ndarray:
    return d.power_law() * d.noise(0.005, 0.03)


def _fine_tuning(d: Draw) -> np.ndarray:
    return d.decay(d.uniform(1.5, 2.5), 1, 8) * d.noise(0.05, 0.15)


def _smoothed(d: Draw) -> np.ndarray:
    return d.power_law() * d.noise(0.04, 0.14, memory=d.uniform(0.7, 0.9))


def _classifier(d: Draw) -> np.ndarray:
    """Batches of 32, in which each wrong answer costs a few nats."""
    wrong = d.rng.binomial(32, d.decay(0.6, d.uniform(0.003, 0.03), 12))
    return np.round(d.rng.gamma(wrong + 0.1, 3) / 32, 4)


def _with_validation(d: Draw) -> Figures:
    level = d.power_law()
    valid = np.maximum(level, level[d.n // 2]) * d.noise(0.003, 0.02)
    return {"loss": level * d.noise(0.01, 0.05), "valid/loss": d.sometimes(valid)}


HEALTHY: dict[str, Callable[[Draw], np.ndarray | Figures]] = {
    "pre-training": _pretraining,
    "fine-tuning": _fine_tuning,
    "smoothed before it is logged": _smoothed,
    "a classifier's batches": _classifier,
    "small batches": lambda d: d.power_law() * d.noise(0.2, 0.45),
    "long tails": lambda d: (
        d.power_law() * np.exp(d.uniform(0.02, 0.05) * d.rng.standard_t(4, d.n))
    ),
    "a little gain at once": lambda d: d.decay(1.3, 1, 25) * d.noise(0.04, 0.12),
    "a little gain throughout": lambda d: (1 - d.uniform(0.05, 0.1) * d.t) * d.noise(0.01, 0.035),
    "a hard batch now and then": lambda d: (
        (2 - d.t / 2) * d.noise(0.07, 0.1) * np.where(d.uniform(size=d.n) < 0.03, 1.7, 1)
    ),
    "rounded near zero": lambda d: np.round(d.decay(2, 0, 20) + d.rng.exponential(1e-4, d.n), 4),
    "diffusion": lambda d: d.decay(0.5, 0.1, 30) * d.rng.gamma(k := d.uniform(1.5, 6), 1 / k, d.n),
    "a drop at each epoch": lambda d: 1.8 * 0.65 ** np.floor(d.t * 2.999) * d.noise(0.03, 0.1),
    "a warm-up's hump": lambda d: (
        d.decay(3, 1.5, 3) * (1 + 0.25 * np.exp(-(((d.t - 0.1) / 0.06) ** 2))) * d.noise(0.01, 0.04)
    ),
    "warm restarts": lambda d: {
        "lr": (rate := 1 - d.t * 3.9 % 1),
        "loss": d.decay(3, 1, 6) * (0.8 + 0.2 * rate) * d.noise(0.01, 0.04),
    },
    "a negative loss": lambda d: _pretraining(d) - 4,
    "validation that levels off": _with_validation,
    "a reward that wanders up": lambda d: {
        "reward": d.solved(np.minimum(0.95, d.decay(0.2, 0.7, 4) * d.noise(0.03, 0.12, 0.8))),
        "loss": d.rng.normal(0, 0.01, d.n),
    },
}


def _spike(base: Callable[[Draw], np.ndarray], low: float, high: float, lasts: int = 1):
    def plant(d: Draw) -> np.ndarray:
        loss, fading = base(d), 0.5 ** np.arange(lasts)
        loss[d.at : d.at + lasts] *= 1 + (d.uniform(low, high) - 1) * fading
        return loss

    return plant


def _overfit(d: Draw) -> Figures:
    level = d.power_law()
    valid = level * (1 + d.uniform(0.3, 0.8) * np.maximum(0, d.t - 0.4) / 0.6)
    return {
        "loss": level * d.noise(0.01, 0.05),
        "valid/loss": d.sometimes(valid * d.noise(0, 0.02)),
    }


def _swings(d: Draw) -> np.ndarray:
    return d.uniform(2, 8) * np.exp(d.rng.exponential(d.uniform(1, 1.5), d.n))


# The kinds of alarm that count as finding each fault.
FAULTS: dict[str, tuple[str, Callable[[Draw], np.ndarray | Figures]]] = {
    "a small spike in pre-training": ("spike", _spike(_pretraining, 1.4, 2)),
    "a spike that fades in pre-training": ("spike", _spike(_pretraining, 1.4, 4, lasts=4)),
    "a spike in fine-tuning": ("spike", _spike(_fine_tuning, 2.5, 5)),
    "a spike that fades in fine-tuning": ("spike", _spike(_fine_tuning, 2.5, 5, lasts=4)),
    "a spike in a smoothed loss": ("spike", _spike(_smoothed, 2, 4, lasts=4)),
    "a spike among small batches": ("spike", _spike(HEALTHY["small batches"], 8, 20)),
    "a jump that stays": ("divergence", lambda d: _pretraining(d) * d.after(1, d.uniform(1.6, 4))),
    "a steady rise": (
        "divergence",
        lambda d: _fine_tuning(d) * np.interp(np.arange(d.n), [d.at, d.n], [1, d.uniform(3, 6)]),
    ),
    "an explosion": (
        "divergence",
        lambda d: _smoothed(d) * 10 ** np.interp(np.arange(d.n), [d.at, d.n], [0, 12]),
    ),
    "no learning": ("stuck", lambda d: d.uniform(1, 10) * d.noise(0.001, 0.02)),
    "a small fall, and then none": (
        "stuck",
        lambda d: d.decay(5.6, 5, d.n / 2) * d.noise(0.0003, 0.002),
    ),
    "settling at chance": (
        "stuck",
        lambda d: d.decay(7, np.log(d.rng.choice([2, 10, 100])), d.n) * d.noise(0.0001, 0.002),
    ),
    "wild swings": ("unstable spike divergence", _swings),
    "overfitting": ("overfit", _overfit),
    "a reward that collapses": (
        "reward-collapse",
        lambda d: {"reward": d.solved(d.after(d.decay(0.2, 0.8, 10), 0.05))},
    ),
}


@dataclass(frozen=True)
class Outcome:
    """A simulated run's alarms, and the step of its fault if it has one."""

    name: str
    windows: int
    seed: int
    planted_at: int
    alarms: list[Finding]

    @property
    def is_right(self) -> bool:
        if self.name in HEALTHY:
            return not self.alarms
        kinds = FAULTS[self.name][0].split()
        found = [alarm for alarm in self.alarms if alarm.kind in kinds]
        if kinds == ["spike"]:
            return any(abs(alarm.step - self.planted_at) <= 2 * STRIDE for alarm in found)
        return bool(found)


def simulated(name: str, draw: Draw) -> Run:
    made = (HEALTHY[name] if name in HEALTHY else FAULTS[name][1])(draw)
    columns = made if isinstance(made, dict) else {"loss": made}
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return Run(
        Report(values={k: v for k, v in zip(columns, row, strict=True) if v == v}, step=STRIDE * n)
        for n, row in enumerate(rows, start=1)
    )


def outcomes(name: str, seeds: Sequence[int]) -> Iterator[Outcome]:
    for n in LENGTHS:
        for seed in seeds:
            draw = Draw(name, n, seed)
            alarms = [finding for finding in check(simulated(name, draw)) if finding.is_alarm]
            yield Outcome(name, n, seed, STRIDE * (draw.at + 1), alarms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=30)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    runs = len(seeds) * len(LENGTHS)
    for title, names in {"healthy run | false alarms": HEALTHY, "fault | missed": FAULTS}.items():
        print(f"| {title} | of |\n| --- | --- | --- |")
        wrong = {name: sum(not o.is_right for o in outcomes(name, seeds)) for name in names}
        for name, count in wrong.items():
            print(f"| {name} | {count} | {runs} |")
        print(f"| all | {sum(wrong.values())} | {runs * len(names):,} |\n")


if __name__ == "__main__":
    main()
