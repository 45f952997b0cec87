"""`python -m scorecard.guard`: progress on stderr, the tables on stdout.

The exit status is 1 if a fault is missed or a healthy run raises an alarm.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scorecard import runner
from scorecard.guard import faults, lookalikes, mistakes, real_runs, trials
from scorecard.guard.training import EVERY, FLUSH
from scorecard.table import markdown
from truetally.analysis.detectors import KINDS

BENCHMARK = Path(__file__).resolve().parents[2] / "benchmarks" / "guard.py"
IDLE_SECONDS = 60


def answers(module, task, size, **arguments):
    print(task, size, *arguments.values(), file=sys.stderr)
    outcome = runner.run(module.__name__, task, arguments, (size,), IDLE_SECONDS)
    if not isinstance(outcome, runner.Answers):
        raise RuntimeError(f"{task} failed: {getattr(outcome, 'trace', outcome)}")
    return outcome.ranks


def by_story(cases):
    """Group each case's trials, one for each rank, by what the case is about."""
    stories = {}
    for ranks in cases:
        stories.setdefault(ranks[0].story, []).append(ranks)
    return stories


def layouts(cases):
    return ", ".join(dict.fromkeys(ranks[0].layout for ranks in cases))


def sound(cases):
    return sum(not list(trials.complaints(ranks)) for ranks in cases)


def waits(cases):
    """Yield the most steps that a fault ran until a flush brought it: from a start, and later."""
    found = [ranks[0] for ranks in cases if ranks[0].kind in ranks[0].outcome.alarms]
    for later in (False, True):
        chosen = [trial for trial in found if (trial.begins == faults.LATER) == later]
        yield str(max((t.outcome.alarms[t.kind] - t.begins + 1 for t in chosen), default=""))


def planted_and_healthy():
    cases = []
    for size in trials.WORLDS:
        ranks = answers(trials, "run_world", size)
        cases += [[rank[name] for rank in ranks] for name in ranks[0]]
    planted = sorted((c for c in cases if c[0].kind), key=lambda c: KINDS.index(c[0].kind))
    rows = [
        [f"`{c[0][0].kind}`", story, layouts(c), f"{sound(c)} of {len(c)}", *waits(c)]
        for story, c in by_story(planted).items()
    ]
    header = ["finding", "fault", "layouts", "caught", "steps, from a start", "steps, later"]
    print(f"With `every={EVERY}` and a flush every {FLUSH} steps:\n\n{markdown(header, rows)}\n")
    healthy = by_story(ranks for ranks in cases if not ranks[0].kind)
    print_alarms(
        "healthy run", [[s, layouts(c), len(c), len(c) - sound(c)] for s, c in healthy.items()]
    )
    return sound(cases) == len(cases)


def scripts():
    def tried(program, kind=None):
        with tempfile.TemporaryDirectory() as folder:
            return mistakes.complaints(program, folder, kind)

    rows, passed = [], True
    for kind in sorted(mistakes.SCRIPTS, key=KINDS.index):
        found, wrong = tried(mistakes.script(kind), kind)
        twin = tried(mistakes.script(kind, "--healthy"))[1]
        verdict = "; ".join(wrong) or found.severity
        rows.append([f"`{kind}`", mistakes.story(kind), verdict, "; ".join(twin) or "quiet"])
        passed &= not (wrong or twin)
    print(markdown(["finding", "script", "found as", "its twin"], rows), end="\n\n")
    rows = [[p.__doc__, "; ".join(tried(p)[1]) or "quiet"] for p in lookalikes.PROGRAMS.values()]
    print(markdown(["look-alike", "the guard"], rows), end="\n\n", flush=True)
    return passed and all(row[1] == "quiet" for row in rows)


def real():
    rows = []
    for name in ("translation", "mlm"):
        found = [
            alarms
            for size, seeds in real_runs.SEEDS.items()
            for alarms in answers(real_runs, "recipes", size, name=name, seeds=seeds)[0]
        ]
        story = f"The {name} recipe, with a resume: a seed each, in fp32, bf16 or fp16"
        rows.append([story, "single, ddp", len(found), sum(map(bool, found))])
    (found,) = answers(real_runs, "lora", 1)
    rows.append(
        ["TRL's SFT with LoRA, checkpointing and accumulation", "single", 1, int(bool(found))]
    )
    print_alarms(f"{real_runs.STEPS} steps at the guard's defaults", rows)
    return not any(row[-1] for row in rows)


def cost():
    return subprocess.run([sys.executable, BENCHMARK]).returncode == 0


def print_alarms(title, rows):
    header = [title, "layouts", "runs", "false alarms"]
    print(markdown(header, [[*map(str, row)] for row in rows]), end="\n\n", flush=True)


def main():
    parts = {"scripts": scripts, "planted": planted_and_healthy, "real": real, "cost": cost}
    parser = argparse.ArgumentParser(prog="python -m scorecard.guard", description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=list(parts), help="default: all"
    )
    chosen = parser.parse_args().parts
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    runner.preload([trials.__name__, real_runs.__name__, "torch._dynamo"])
    passed = [parts[name]() for name in chosen]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
