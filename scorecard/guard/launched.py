"""Runs the scripts with mistakes, and their healthy twins, unchanged under `truetally run`.

python -m scorecard.guard.launched [KIND ...]
"""

import subprocess
import sys
import tempfile

import truetally as tt
from scorecard.guard.mistakes import FOLDER, SCRIPTS
from truetally.analysis.detectors import KINDS
from truetally.importers import read_all

# Each script gets a process of its own, and all of them one import of torch.
_IN_TURN = """
import multiprocessing, runpy, sys, torch._dynamo

def run(words):
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")

sys.path.insert(0, sys.argv[1])
for script in sys.argv[2:]:
    for words in ([script], [script, "--healthy"]):
        config = {"words": " ".join(words)}
        process = multiprocessing.get_context("fork").Process(target=run, args=(words,))
        process.start()
        process.join()
"""


def outcomes(kinds):
    """Return, for each kind, whether its mistake was found, and the guard's other alarms."""
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-c", _IN_TURN, FOLDER, *(SCRIPTS[kind] for kind in kinds)
        launcher = sys.executable, "-m", "truetally", "run", "--out", folder, "--"
        subprocess.run([*launcher, *command], cwd=folder, capture_output=True, check=True)
        found = {run.config["words"]: tt.analysis.check(run) for run in read_all(folder)}
    results = {}
    for kind in kinds:
        faulty, healthy = found[f"{SCRIPTS[kind]}"], found[f"{SCRIPTS[kind]} --healthy"]
        others = [*(finding for finding in faulty if finding.kind != kind), *healthy]
        alarms = [finding for finding in others if finding.is_alarm and finding.kind in KINDS]
        results[kind] = any(finding.kind == kind for finding in faulty), alarms
    return results


if __name__ == "__main__":
    for kind, (is_found, alarms) in outcomes(sys.argv[1:] or list(SCRIPTS)).items():
        print(kind, "found" if is_found else "MISSED", *alarms)
