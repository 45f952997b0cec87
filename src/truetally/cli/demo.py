"""`truetally demo`: train on two ranks, then check the figures against a direct calculation."""

import argparse
from functools import partial
from pathlib import Path

from truetally.analysis import write_report
from truetally.errors import InputError, printable
from truetally.recipes.demo import recipe as demo
from truetally.recipes.flag_values import COUNT, SEED
from truetally.recipes.launch import launch, under_torchrun
from truetally.recipes.translation.recipe import HYPOTHESES_FILE
from truetally.text.files import read_lines


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, default="runs/demo", metavar="DIR", help="run folder (%(default)s)")
    add("--max-update", type=COUNT, default=demo.UPDATES, metavar="N", help="updates (%(default)s)")
    add("--seed", type=SEED, default=1, metavar="N", help="for corpus and model (%(default)s)")
    add("--cpu", action="store_true", help="use no GPU")


def run(args: argparse.Namespace) -> int:
    if under_torchrun():
        raise InputError("the demo starts its own ranks: run it without torchrun")
    recipe = demo.prepare(args.out, args.seed, args.max_update)
    print("Training a translation model on a corpus generated from a small grammar.")
    print("It has German word order and agreement, but is far easier than real text.\n")
    audit = launch(partial(demo.train, recipe), demo.RANKS, cpu=args.cpu)
    assert audit is not None

    print()
    for role, path in [
        ("source", recipe.translation.data / "valid.en"),
        ("reference", recipe.translation.data / "valid.de"),
        ("model", args.out / HYPOTHESES_FILE),
    ]:
        print(f"{role:<11}{printable(read_lines(path)[0])}")
    print(f"\nThe log, the translations and the corpus are in {printable(str(args.out))}")
    print(f"\n{audit.table()}")
    if not audit.agrees:
        print(
            "\nThe logged figures differ from the direct calculation. This is a bug in truetally."
        )
    page = write_report(args.out, args.out / demo.REPORT_FILE)
    print(f"\nThe run's charts are in {printable(str(page))}")
    return 0 if audit.agrees else 1
