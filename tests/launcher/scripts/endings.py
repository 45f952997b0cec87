"""Loops in which something goes amiss, or which the launcher has to leave alone."""

import ctypes
import sys
import time
import warnings
from importlib.machinery import PathFinder

import torch
from loops import fit
from parts import run_forked, tagger


def holds_the_gil():
    fit(tagger())
    if PathFinder.find_spec("truetally") is None:
        print("truetally is absent", flush=True)
    time.sleep(1)  # for its last window to be written
    while True:
        ctypes.PyDLL(None).sleep(600)


def own_tally():
    import truetally as tt

    with tt.Tally("own", sinks=[]) as tally:
        fit(tagger(), after_epoch=lambda: tally.sum("mine", 1))


def our_error():
    sys.modules["truetally.launcher.inside.losses"].term_of = None
    fit(tagger())


def strict_warnings():
    model = torch.jit.script(tagger())
    warnings.simplefilter("error", UserWarning)
    fit(model)


run_forked([globals()[name] for name in sys.argv[1].split(",")])
