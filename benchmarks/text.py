"""Text metrics beside sacreBLEU, bleuscore and jiwer, on one thread.

It scores WMT22 outputs from the folder that TRUETALLY_TEST_DATA names, as the tests do.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = "1"

import itertools
import math
import sys
import time
import tracemalloc
from pathlib import Path

import bleuscore
import jiwer
from sacrebleu.metrics import BLEU, CHRF, TER
from timing import medians, print_table

from truetally import text
from truetally.text.files import read_lines

BESIDE_THE_CHECKOUT = Path(__file__).resolve().parents[2] / "shared" / "data"
WMT22 = Path(os.environ.get("TRUETALLY_TEST_DATA", BESIDE_THE_CHECKOUT)) / "wmt22"
PEERS = {text.bleu: BLEU, text.chrf: CHRF, text.ter: TER}
CASES = [
    ("BLEU", text.bleu, {}, "de-en", "PROMT", "A"),
    ("BLEU", text.bleu, {}, "en-de", "PROMT", "AB"),
    ("BLEU, intl", text.bleu, {"tokenize": "intl"}, "en-de", "PROMT", "A"),
    ("BLEU, zh", text.bleu, {"tokenize": "zh"}, "en-zh", "Online-W", "A"),
    ("chrF", text.chrf, {}, "de-en", "PROMT", "A"),
    ("chrF", text.chrf, {}, "en-de", "PROMT", "AB"),
    ("chrF++", text.chrf, {"word_order": 2}, "en-de", "PROMT", "A"),
    ("TER", text.ter, {}, "de-en", "PROMT", "A"),
]


def load(pair, system, references):
    streams = [read_lines(WMT22 / pair / f"ref.{name}.txt") for name in references]
    return read_lines(WMT22 / pair / f"hyp.{system}.txt"), streams


def forget_tokenised_lines(metric):
    """Empty sacreBLEU's caches: a model's output is new each time that it is scored."""
    tokenizer = getattr(metric, "tokenizer", None)
    for part in (tokenizer, getattr(tokenizer, "_post_tokenizer", None)):
        if part is not None:
            type(part).__call__.cache_clear()


def compare(ours, theirs, rounds):
    """Return the table's last three cells, once both are seen to give the same score."""
    scores = {}
    contenders = {
        "ours": lambda: scores.update(ours=ours()),
        "theirs": lambda: scores.update(theirs=theirs()),
    }
    seconds = medians(contenders, rounds, time.process_time)
    assert math.isclose(scores["ours"], scores["theirs"], abs_tol=1e-9), scores
    times = [f"{1000 * seconds[name]:,.1f} ms" for name in contenders]
    return [*times, f"{seconds['theirs'] / seconds['ours']:.1f}×"]


def against_peers(title, metric, options, pair, system, references):
    hyps, streams = load(pair, system, references)
    if metric is text.ter:  # sacreBLEU would take most of a minute over them all
        hyps, streams = hyps[::4], [stream[::4] for stream in streams]
    refs = [list(group) for group in zip(*streams, strict=True)]
    peer = PEERS[metric](**options)

    def ours():
        return metric(hyps, refs, **options).score

    def sacrebleu():
        forget_tokenised_lines(peer)
        return peer.corpus_score(hyps, streams).score

    def rust():
        return 100 * bleuscore.compute(refs, hyps, 4, False, ref_len_method="closest")["bleu"]

    case = [title, pair, len(references)]
    yield [*case, "sacreBLEU", *compare(ours, sacrebleu, 5 if metric is text.bleu else 3)]
    if title == "BLEU":
        yield [*case, "bleuscore", *compare(ours, rust, 15)]


def against_jiwer(name):
    hyps, (refs,) = load("de-en", "PROMT", "A")
    # jiwer does not split at a no-break space.
    hyps, refs = ([" ".join(line.split()) for line in side] for side in (hyps, refs))
    ours, theirs = getattr(text, name), getattr(jiwer, name)
    cells = compare(lambda: ours(hyps, refs).score, lambda: 100 * theirs(refs, hyps), 5)
    return [name.upper(), "de-en", 1, "jiwer", *cells]


def growth(metric):
    """Return time and peak memory at one size and at ten times that, on streamed input."""
    hyps, (refs,) = load("de-en", "PROMT", "A")

    def run(copies):
        repeated = (itertools.chain.from_iterable([side] * copies) for side in (hyps, refs))
        return metric(*repeated)

    seconds = medians({5: lambda: run(5), 50: lambda: run(50)}, 3, time.process_time)
    peaks = []
    for copies in seconds:
        tracemalloc.start()
        name = run(copies).name
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB")
        tracemalloc.stop()
    times = [f"{1000 * s:,.0f} ms" for s in seconds.values()]
    return [name, *times, f"{seconds[50] / seconds[5]:.1f}×", *peaks]


def main():
    if not WMT22.is_dir():
        print("Skipped: TRUETALLY_TEST_DATA must name a folder with wmt22 in it.", file=sys.stderr)
        return
    text.compile_kernels()
    print_table(
        "One WMT22 system, about 2,000 segments (TER: every fourth)",
        ["metric", "pair", "references", "peer", "truetally", "peer's time", "ratio"],
        [row for case in CASES for row in against_peers(*case)]
        + [against_jiwer(name) for name in ("wer", "cer")],
    )
    print_table(
        "9,920 segments and 99,200",
        ["metric", "time", "at ten times", "ratio", "peak memory", "at ten times"],
        [growth(metric) for metric in PEERS],
    )


if __name__ == "__main__":
    main()
