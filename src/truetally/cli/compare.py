"""`truetally compare`: where two runs part, and with `--tolerance` a gate on their being alike."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any

from truetally.analysis.comparison import (
    ROUNDING,
    Comparison,
    Difference,
    Pair,
    PairedScore,
    comparison_of,
)
from truetally.analysis.curves import Curves
from truetally.analysis.finding import counted, listed, shown
from truetally.analysis.settings import spelled
from truetally.analysis.summary import figure_text, in_reading_order, is_headline
from truetally.cli.reading import (
    ALARM,
    WHAT_A_RUN_IS,
    add_key_names,
    aligned,
    describe,
    matching,
    paragraph,
    read_one,
    say,
    strict,
    wrapped,
)
from truetally.errors import InputError
from truetally.runlog import Run

_PAIRED = {True: "these two models differ", False: "within noise", None: ""}
_MOST_SETTINGS = 20
_ONE_OF_EACH = (
    "One run of each cannot show that a setting is better, as another seed may differ as much. "
    "`truetally runs` judges settings over several seeds."
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help=WHAT_A_RUN_IS)
    add("b", metavar="B", help="another; each difference is B less A")
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="exit with 1 unless the runs agree within this share, such as 1e-3, at every step",
    )
    add("--keys", nargs="+", metavar="PATTERN", help="only these keys, such as loss 'valid/*'")
    add("--to", dest="stop", type=int, metavar="STEP", help="leave out the steps after this one")
    add("--all", action="store_true", help="list every setting, minor reading and statistic")
    add("--json", action="store_true", help="print the comparison as JSON")
    add(
        "--run",
        action="append",
        metavar="N",
        help="which run of a log that holds several: once for both, or once for A and once for B",
    )
    add_key_names(parser)


def run(args: argparse.Namespace) -> int:
    choices = args.run or [None]
    if len(choices) > 2:
        raise InputError("--run is given once for both runs, or once for each")
    a = Curves(_until(read_one(args.a, args, choices[0]), args.stop))
    b = Curves(_until(read_one(args.b, args, choices[-1]), args.stop))
    keys = None
    if args.keys:
        for pattern in args.keys:
            if not matching(a.keys() & b.keys(), [pattern]):
                raise InputError(f"no key of both runs matches {pattern}")
        keys = matching(dict.fromkeys([*in_reading_order(a), *in_reading_order(b)]), args.keys)
    is_gate = args.tolerance is not None
    comparison = comparison_of(a, b, args.tolerance if is_gate else ROUNDING, keys)
    if args.json:
        print(json.dumps(_as_json(comparison), indent=2, allow_nan=False))
    else:
        say(*_lines(a, b, comparison, args))
    return ALARM if is_gate and not comparison.same else 0


def _until(run: Run, stop: int | None) -> Run:
    if stop is None or not len(run) or Curves(run).steps[-1] <= stop:
        return run
    kept = run[: int((Curves(run).steps <= stop).sum())]
    return Run(kept, source=run.source, units=run.units, keep_order=True, roles=run.roles)


def _lines(a: Curves, b: Curves, comparison: Comparison, args: argparse.Namespace) -> Iterator[str]:
    yield from (f"A  {describe(a.run)}", f"B  {describe(b.run)}", "")
    yield from _settings(a.run, b.run, list(comparison.settings), args.all)
    for sentence in (*_parting(comparison, args.tolerance), *comparison.caveats):
        yield from wrapped(sentence)
    every = comparison.differences
    first = comparison.parts.key if comparison.parts else None
    main = [d for d in every if args.all or args.keys or d.key == first or is_headline(a, d.key)]
    for table in (_last(main, comparison.scores), _best(main), _paired(comparison.scores)):
        if len(table) > 1:
            yield from ("", *aligned(table))
    yield ""
    if comparison.parts and args.tolerance is None:
        yield from wrapped(_ONE_OF_EACH)
    if len(every) > len(main):
        yield f"--all shows {counted(len(every) - len(main), 'more key')}."
    compared = {d.key for d in every}
    if not args.keys and (aside := [key for key in a if key in b and key not in compared]):
        yield from wrapped(f"Left out, as times, memory or summaries: {listed(aside)}.")
    if comparison.speed:
        slow, fast = comparison.speed
        yield from wrapped(
            f"B is {fast.times_as_fast_as(slow):.2f} times as fast as A: the median of {slow.key} "
            f"is {shown(fast.median)} against {shown(slow.median)}."
        )
    else:
        yield "The logs share no measure of speed."
    for name, keys in zip("AB", comparison.only_keys, strict=True):
        if keys:
            yield from wrapped(f"Only {name} logs {listed(keys, most=6)}.")
    for name, curves, findings in zip("AB", (a, b), comparison.only_findings, strict=True):
        for finding in findings:
            heading, *rest = paragraph(finding, curves.run)
            yield from ("", f"Only in {name}, {heading}", *rest)
    if args.tolerance is not None:
        verdict = "The same" if comparison.same else "Not the same"
        why = f": {'; '.join(comparison.mismatches)}" if comparison.mismatches else ""
        yield from ("", *wrapped(f"{verdict} within {args.tolerance:g}{why}."))


def _settings(a: Run, b: Run, names: Sequence[str], every: bool) -> Iterator[str]:
    if names:
        shown = names if every else names[:_MOST_SETTINGS]
        rows = [[name, spelled(a.config, name), spelled(b.config, name), ""] for name in shown]
        yield from (*aligned([["setting", "A", "B", ""], *rows]), "")
        if more := len(names) - len(shown):
            yield from (f"--all shows {counted(more, 'more setting')}.", "")
    elif a.config and b.config:
        yield "The settings are the same."
    elif a.config or b.config:
        yield f"Only {'A' if a.config else 'B'} has settings, so they are not compared."


def _parting(comparison: Comparison, tolerance: float | None) -> Iterator[str]:
    within = "" if tolerance is None else f" by more than {tolerance:g}"
    steps = [d.last.step for d in comparison.differences if d.last]
    if parts := comparison.parts:
        a, b = _told_apart(parts.a, parts.b)
        yield f"The runs part{within} at step {parts.step:,}: {parts.key} is {a} in A and {b} in B."
    elif steps:
        yield f"The runs do not part{within} at any step that both logged, up to {max(steps):,}."
    else:
        yield "The runs have no figure at a step in common."


def _told_apart(a: float, b: float) -> tuple[str, str]:
    """Write two figures with as many digits as it takes to see that they differ."""
    if figure_text(a) != figure_text(b) or isinstance(a, int) or isinstance(b, int):
        return figure_text(a), figure_text(b)
    digits = next((n for n in range(5, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def _change(a: float, b: float) -> str:
    if a == b:
        return "0"
    try:
        return "" if b - a != b - a else "+" * (b > a) + figure_text(b - a)
    except OverflowError:
        return ""


def _last(differences: Sequence[Difference], scores: Sequence[PairedScore]) -> list[list[str]]:
    paired = {score.key for score in scores}  # their own table says more of their noise
    rows = [["last shared", "step", "A", "B", "B - A", "parts at", ""]]
    for d in differences:
        if last := d.last:
            figures = figure_text(last.a), figure_text(last.b), _change(last.a, last.b)
            noise = "within noise" * (d.within_noise and d.key not in paired)
            parts = (f"{d.parts.step:,}", noise) if d.parts else ("", "")
            rows.append([d.key, f"{last.step:,}", *figures, *parts])
    return rows


def _best(differences: Sequence[Difference]) -> list[list[str]]:
    rows = [["best", "A", "at step", "B", "at step", "B - A", ""]]
    for d in differences:
        if d.best:
            cells = [cell for r in d.best for cell in (figure_text(r.value), f"{r.step:,}")]
            rows.append([d.key, *cells, _change(d.best[0].value, d.best[1].value), ""])
    return rows


def _paired(scores: Sequence[PairedScore]) -> list[list[str]]:
    rows = [["paired", "step", "problems", "B - A", "stderr", ""]]
    for score in scores:
        difference, stderr, problems = score.paired
        steps = " and ".join(f"{step:,}" for step in dict.fromkeys(score.steps))
        figures = _change(0.0, difference), figure_text(stderr), _PAIRED[score.beyond_noise]
        rows.append([score.key, steps, f"{problems:,}", *figures])
    return rows


def _as_json(comparison: Comparison) -> dict[str, Any]:
    speed = None
    if comparison.speed:
        a, b = comparison.speed
        ratio = strict(b.times_as_fast_as(a))
        speed = {"key": a.key, "a": strict(a.median), "b": strict(b.median), "ratio": ratio}
    parts = comparison.parts
    findings = [[finding.to_dict() for finding in found] for found in comparison.only_findings]
    return {
        "same": comparison.same,
        "mismatches": comparison.mismatches,
        "parts": parts and {"key": parts.key, **_pair(parts)},
        "keys": {d.key: _key(d) for d in comparison.differences},
        "paired": {score.key: _score(score) for score in comparison.scores},
        "speed": speed,
        "only_keys": dict(zip("ab", comparison.only_keys, strict=True)),
        "only_findings": dict(zip("ab", findings, strict=True)),
        "caveats": comparison.caveats,
        "settings": {name: {"a": a, "b": b} for name, (a, b) in comparison.settings.items()},
    }


def _key(d: Difference) -> dict[str, Any]:
    best = None
    if d.best:
        a, b = d.best
        best = {"a_step": a.step, "b_step": b.step, **_figures(a.value, b.value)}
    return {
        "last": d.last and _pair(d.last),
        "best": best,
        "parts_at": d.parts and d.parts.step,
        "beyond_noise": False if d.within_noise else None,
    }


def _score(score: PairedScore) -> dict[str, Any]:
    figures = {name: strict(value) for name, value in score.paired._asdict().items()}
    steps = dict(zip(("a_step", "b_step"), score.steps, strict=True))
    return {**steps, **figures, "beyond_noise": score.beyond_noise}


def _pair(pair: Pair) -> dict[str, Any]:
    return {"step": pair.step, **_figures(pair.a, pair.b)}


def _figures(a: float, b: float) -> dict[str, Any]:
    known = _change(a, b) != ""
    return {"a": strict(a), "b": strict(b), "difference": strict(b - a) if known else None}
