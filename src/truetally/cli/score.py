"""`truetally score`: text metrics from files. Flags keep sacreBLEU's names."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from truetally import text
from truetally.errors import InputError, printable
from truetally.text import printing, significance, tokenizers
from truetally.text.bleu_score import SMOOTHING
from truetally.text.counting import Counted, count, sentence_states
from truetally.text.files import STDIN, stream_lines
from truetally.text.metric import whole_number
from truetally.text.parallel import ParallelFiles
from truetally.text.printing import Result
from truetally.text.segments import SUBWORDS

METRICS = ("bleu", "chrf", "ter", "wer", "cer")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s REF [REF ...] [-i HYP [HYP ...]] [-m METRIC [METRIC ...]] [options]"
    group: argparse._ActionsContainer = parser

    def switch(*names: str, help: str) -> None:
        group.add_argument(*names, action="store_true", help=help)

    def number(*names: str, default: int, help: str) -> None:
        group.add_argument(
            *names, type=int, default=default, metavar="N", help=f"{help} ({default})"
        )

    add = parser.add_argument
    add("references", nargs="+", metavar="REF", help="files with one reference on each line")
    add(
        "-i", "--input", nargs="+", action="extend", metavar="HYP", help="one file a system (stdin)"
    )
    add("-m", "--metrics", nargs="+", action="extend", choices=METRICS, type=str.lower)
    add("-l", "--language-pair", metavar="SRC-TGT", help="the target chooses BLEU's tokeniser")
    add("--remove-subwords", choices=SUBWORDS, help="join the pieces of words first")
    number("-nr", "--num-refs", default=1, help="references on each line, with tabs between")
    switch("-lc", "--lowercase", help="ignore case in BLEU, WER and CER")
    switch("--force", help="do not warn of text that looks unfit for a metric")

    group = parser.add_argument_group("output")
    group.add_argument("-f", "--format", choices=("text", "json", "latex"), default="text")
    switch("-b", "--score-only", help="print bare scores")
    number("-w", "--width", default=1, help="decimals")
    switch("-sl", "--sentence-level", help="print a line for each segment")
    switch("-q", "--quiet", help="show no progress bar")

    group = parser.add_argument_group("BLEU")
    group.add_argument("-tok", "--tokenize", choices=[*tokenizers.OWN, *tokenizers.BORROWED])
    group.add_argument("-s", "--smooth-method", choices=SMOOTHING, default="exp")
    group.add_argument("-sv", "--smooth-value", type=float, metavar="X", help="for floor or add-k")

    group = parser.add_argument_group("chrF")
    number("-cc", "--chrf-char-order", default=6, help="longest character n-gram")
    number("-cw", "--chrf-word-order", default=0, help="longest word n-gram; 2 gives chrF++")
    number("--chrf-beta", default=2, help="weight of recall")
    switch("--chrf-whitespace", help="keep whitespace in character n-grams")
    switch("--chrf-lowercase", help="ignore case")
    switch("--chrf-eps-smoothing", help="smooth as chrF++.py, NLTK and Moses do")

    group = parser.add_argument_group("TER")
    switch("--ter-case-sensitive", help="mind case")
    switch("--ter-normalized", help="tokenise as tercom does")
    switch("--ter-no-punct", help="remove punctuation")
    switch("--ter-asian-support", help="extend those two to Chinese and Japanese")

    group = parser.add_argument_group("bootstrap resampling")
    switch("-ci", "--confidence", help="add 95%% confidence intervals")
    switch("-pbs", "--paired-bs", help="test each system against the first")
    names = ("-cin", "--confidence-n", "-pbsn", "--paired-bs-n")
    number(*names, default=significance.RESAMPLES, help="resamples")
    number("--seed", default=significance.SEED, help="for the resamples")


def run(args: argparse.Namespace) -> int:
    systems = [None if path == "-" else path for path in args.input or ["-"]]
    try:
        _check(args, systems)
        metrics = _metrics(args)
    except (ValueError, ImportError) as error:
        raise InputError(str(error)) from None
    files = ParallelFiles(systems, args.references, args.num_refs, args.remove_subwords)
    counted = count(metrics, files.batches(warn_for=[] if args.force else metrics))
    if sys.stderr.isatty() and not args.quiet and not (args.sentence_level and sys.stdout.isatty()):
        counted = _with_progress(counted, args.references[0])
    if args.sentence_level:
        _print_sentences(args, metrics, counted)
        return 0
    results = _results(args, metrics, counted, len(systems))
    named = [(path or STDIN, row) for path, row in zip(systems, results, strict=True)]
    if args.score_only and len(named) == 1:
        print(*map(Result.figure, results[0]), sep="\n")
    elif args.score_only:
        for name, row in named:
            print(printable(name), *map(Result.cell, row), sep="\t")
    elif args.format == "text":
        print(printing.as_table(named) if len(named) > 1 else printing.as_lines(results[0]))
    else:
        print(printing.as_json(named) if args.format == "json" else printing.as_latex(named))
    return 0


def _check(args: argparse.Namespace, systems: list[str | None]) -> None:
    whole_number("--width", args.width, 0)
    whole_number("--num-refs", args.num_refs, 1, 10_000)
    whole_number("--seed", args.seed, 0, 2**64 - 1)
    whole_number("the number of resamples", args.confidence_n, 1, significance.MOST_RESAMPLES)
    if None in systems and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("no hypotheses: name their file with -i, or pipe them in")
    if systems.count(None) > 1:
        raise InputError("only one system can come from standard input")
    if args.paired_bs and len(systems) < 2:
        raise InputError("--paired-bs compares systems: give -i the baseline, then the others")
    if args.sentence_level and (len(systems) > 1 or args.confidence or args.format == "latex"):
        raise InputError("--sentence-level takes one system, without --confidence or -f latex")


def _metrics(args: argparse.Namespace) -> list[text.TextMetric]:
    """Return an empty state for each metric, in sacreBLEU's order."""

    def flags(prefix: str) -> dict[str, bool]:
        return {k.removeprefix(prefix): v for k, v in vars(args).items() if k.startswith(prefix)}

    pair = re.fullmatch(r"[^-]+-([a-z]+)([-_].*)?", (args.language_pair or "xx-xx").lower())
    if not pair:
        raise InputError(f"-l takes a pair such as en-de, not {args.language_pair!r}")
    case = {"lowercase": args.lowercase}
    options = {
        "bleu": {
            "tokenize": args.tokenize,
            "trg_lang": pair[1],
            "smooth_method": args.smooth_method,
            "smooth_value": args.smooth_value,
            "effective_order": args.sentence_level,
            **case,
        },
        "chrf": flags("chrf_"),
        "ter": flags("ter_"),
        "wer": case,
        "cer": case,
    }
    chosen = [name for name in METRICS if name in (args.metrics or ["bleu"])]
    return [getattr(text, name)([], [], **options[name]) for name in chosen]


def _with_progress(counted: Iterator[Counted], reference: str) -> Iterator[Counted]:
    from tqdm import tqdm

    # A pipe can be read only once, so its bar has no end.
    total = sum(1 for _ in stream_lines(reference)) if os.path.isfile(reference) else None
    with tqdm(total=total, unit=" lines", unit_scale=True, delay=0.5, leave=False) as bar:
        for nrefs, rows in counted:
            yield nrefs, rows
            bar.update(len(nrefs))


def _print_sentences(
    args: argparse.Namespace, metrics: list[text.TextMetric], counted: Iterator[Counted]
) -> None:
    for nrefs, (tables,) in counted:
        columns = (sentence_states(m, rows, nrefs) for m, rows in zip(metrics, tables, strict=True))
        for states in zip(*columns, strict=True):
            results = [Result(state, args.width) for state in states]
            if args.format == "json" and not args.score_only:
                records = [result.record() for result in results]
                print(json.dumps(records if len(records) > 1 else records[0]))
            else:
                print(*map(Result.figure if args.score_only else Result.line, results), sep="\t")


def _results(
    args: argparse.Namespace,
    metrics: list[text.TextMetric],
    counted: Iterator[Counted],
    n_systems: int,
) -> list[list[Result]]:
    """Return results by system and metric. Only resampling keeps every segment's row."""
    states, kept = [list(metrics) for _ in range(n_systems)], []
    for nrefs, by_system in counted:
        for totals, tables in zip(states, by_system, strict=True):
            totals[:] = (s._plus_rows(rows, nrefs) for s, rows in zip(totals, tables, strict=True))
        if args.confidence or args.paired_bs:
            kept.append((nrefs, by_system))
    results = [[Result(state, args.width) for state in totals] for totals in states]
    if not kept:
        return results
    all_nrefs = np.concatenate([nrefs for nrefs, _ in kept])
    resampling = f"bs:{args.confidence_n}|seed:{args.seed}|"
    for m, metric in enumerate(metrics):
        tables = [np.concatenate([rows[s][m] for _, rows in kept]) for s in range(n_systems)]
        estimates = significance.estimate(metric, tables, all_nrefs, args.confidence_n, args.seed)
        for row, estimate in zip(results, estimates, strict=True):
            row[m] = replace(row[m], estimate=estimate, resampling=resampling)
    return results
