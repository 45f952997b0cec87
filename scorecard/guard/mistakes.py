"""Runs ordinary scripts with and without the guard's one line, and says what came of it."""

import ast
import contextlib
import io
import random
import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import truetally as tt
from truetally.analysis.detectors import KINDS

FOLDER = Path(__file__).with_name("scripts")
SCRIPTS = {
    path.stem.replace("_", "-"): path for path in sorted(FOLDER.glob("*.py")) if path.stem != "toys"
}


@dataclass
class Result:
    findings: list  # the guard's, at the end
    alarms: set  # the kinds of all that the console was told
    checked: list  # what `truetally check` makes of the guard's states
    traces: list  # the weights, the buffers, the random states and what was printed


class Alarms(tt.sinks.Console):
    def __init__(self):
        super().__init__(stream=io.StringIO())
        self.kinds = set()

    def alert(self, finding):
        self.kinds |= {finding.kind} & set(KINDS)


def run(program, folder=None, **options):
    """Call `program(watch, tally)`, which calls `watch(model, optimizer)`.

    Without a folder, that attaches no guard.
    """
    models, guards, alarms = [], [], Alarms()

    def watch(model, optimizer):
        models.extend(model if isinstance(model, list) else [model])
        if folder:
            guards.append(tt.guard(model, optimizer, tally, **options))

    random.seed(0)
    torch.manual_seed(0)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", tt.TallyWarning)
        with tt.Tally(folder, sinks=[alarms], distributed=False) as tally:
            program(watch, tally)
    weights = [str(value.tolist()) for model in models for value in model.state_dict().values()]
    traces = [weights, torch.get_rng_state().tolist(), random.getstate(), printed.getvalue()]
    checked = tt.analysis.check(tt.read(folder)) if folder else []
    own = [finding for finding in checked if finding.kind in (*KINDS, "unwatched")]
    return Result(guards[-1].findings if guards else [], alarms.kinds, own, traces)


def script(kind, *flags):
    """Return a script as a program, with the guard's line after the one that makes `optimizer`."""
    return partial(_execute, SCRIPTS[kind], flags)


def story(kind):
    return ast.get_docstring(ast.parse(SCRIPTS[kind].read_text())).partition(": ")[2]


def complaints(program, folder, kind=None):
    """Return the finding of this kind, if any, and all that is wrong with a program's run."""
    guarded, bare = run(program, folder), run(program)
    found = next((finding for finding in guarded.findings if finding.kind == kind), None)
    wrong = {
        "it was missed": kind and not found,
        f"there is another alarm: {guarded.findings}": guarded.alarms - {kind},
        "the log gives other findings": (
            [finding for finding in guarded.checked if finding.kind in KINDS] != guarded.findings
        ),
        "the guard has left a trace": guarded.traces != bare.traces,
    }
    return found, [complaint for complaint, holds in wrong.items() if holds]


def _execute(path, flags, watch, tally):
    tree = ast.parse(path.read_text())
    made = next(
        i for i, node in enumerate(tree.body) if ast.unparse(node).startswith("optimizer =")
    )
    tree.body.insert(made + 1, ast.parse("watch(model, optimizer)").body[0])
    with mock.patch.multiple(sys, argv=[str(path), *flags], path=[str(FOLDER), *sys.path]):
        exec(compile(tree, path, "exec"), {"__name__": "__main__", "watch": watch})
