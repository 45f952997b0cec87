"""The scores that WMT22's organisers published."""

import csv
import random

import pytest

from truetally import text
from truetally.text.files import read_lines


def published(shared_data):
    folder = shared_data / "wmt22"
    with open(folder / "published_scores.tsv", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            pair = folder / row["pair"]
            streams = [read_lines(pair / f"ref.{name}.txt") for name in row["refs"].split(",")]
            hyps = read_lines(pair / f"hyp.{row['system']}.txt")
            metric = getattr(text, row["metric"].partition("-")[0])
            options = {"tokenize": row["tokenize"]} if metric is text.bleu else {}
            yield metric, hyps, list(zip(*streams, strict=True)), options, float(row["published"])


def test_all_66_whole_and_from_random_shards(shared_data, fast):
    rng, checked = random.Random(22), 0
    for metric, hyps, refs, options, score in published(shared_data):
        whole = metric(hyps, refs, **options)
        shards = [[] for _ in range(rng.randint(2, 9))]
        for index in rng.sample(range(len(hyps)), len(hyps)):
            rng.choice(shards[1:]).append(index)  # the first stays empty
        merged = sum(metric([hyps[i] for i in s], [refs[i] for i in s], **options) for s in shards)
        assert whole.score == pytest.approx(score, abs=1e-12, rel=0)
        assert merged == whole
        checked += 1
    assert checked == 66
