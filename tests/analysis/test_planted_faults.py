"""Real recipe runs: a planted fault is caught at its step, and healthy seeds raise nothing."""

import dataclasses
import math
import time
from functools import partial
from unittest.mock import patch

import pytest
import torch
from ranks import on_ranks

import truetally as tt
from truetally.analysis import check
from truetally.cli import main
from truetally.recipes import loop, optimization
from truetally.recipes.demo.grammar import generate
from truetally.recipes.ranks import Rank
from truetally.recipes.translation.task import TranslationTask

FAULT = 41
TINY = ["--encoder-embed-dim=32", "--encoder-ffn-embed-dim=32", "--encoder-layers=1"]
TINY += ["--decoder-layers=1", "--vocab-size=200", "--max-tokens=128", "--warmup-updates=10"]
TINY += ["--max-update=80", "--log-interval=2", "--validate-interval-updates=16", "--no-save"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder, pairs = tmp_path_factory.mktemp("corpus"), generate(1010, seed=0)
    for split, part in {"train": pairs[10:], "valid": pairs[:10]}.items():
        (folder / f"{split}.en").write_text("".join(f"{p.english}\n" for p in part), "utf-8")
        (folder / f"{split}.de").write_text("".join(f"{p.german}\n" for p in part), "utf-8")
    return folder


def one_rank(index, world_size, job, fault):
    """Train, and pass each training batch's loss through `fault(loss, update, rank)`."""
    take_turn, loss = loop.take_turn, TranslationTask.loss

    def faulty_turn(task, updater, tally, work, *rest):
        def faulty_loss(*arguments):
            return fault(loss(*arguments), work.turn.update, index)

        with patch.object(TranslationTask, "loss", faulty_loss):
            return take_turn(task, updater, tally, work, *rest)

    with patch.object(loop, "take_turn", faulty_turn):
        job(Rank(index, world_size, torch.device("cpu")))


@pytest.fixture
def train(corpus, tmp_path):
    def train(*flags, fault=lambda loss, *_: loss, ranks=1):
        def launch(job, *_, **__):
            if ranks == 1:
                # On the wall clock, a busy machine really would slow the run down.
                with patch.object(loop, "Tally", partial(tt.Tally, clock=time.process_time)):
                    one_rank(0, 1, job, fault)
            else:
                on_ranks(ranks, one_rank, ranks, job, fault)

        words = ["train", "translation", str(corpus), "-s=en", "-t=de", f"--save-dir={tmp_path}"]
        with patch("truetally.cli.train.launch", launch):
            assert main([*words, *TINY, *flags]) == 0
        return check(tt.read(tmp_path))

    return train


@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_run_raises_nothing(train, seed):
    assert train(f"--seed={seed}") == []


def test_a_huge_learning_rate(train, monkeypatch):
    rate = optimization.learning_rate
    monkeypatch.setattr(
        optimization, "learning_rate", lambda n, *rest: rate(n, *rest) * (1000 if n >= FAULT else 1)
    )
    first = train()[0]
    assert (first.kind, first.key, first.step) == ("divergence", "loss", FAULT + 1)


def test_a_learning_rate_that_is_huge_from_the_start(train):
    first = train("--lr=10", "--log-interval=1")[0]
    assert first.kind == "divergence" and first.step <= 3


def test_a_learning_rate_too_small_to_learn(train):
    assert [finding.kind for finding in train("--lr=1e-9")] == ["stuck"]


def test_a_nan_batch(train):
    def fault(loss, update, _):
        return dataclasses.replace(loss, total=loss.total * math.nan) if update == FAULT else loss

    (finding,) = train(fault=fault)
    assert (finding.kind, finding.key, finding.step) == ("nonfinite", "loss", FAULT + 1)
    assert finding.severity == "error"


def test_a_slow_rank(train):
    def fault(loss, update, rank):
        time.sleep(0.25 if rank == 1 and update >= FAULT else 0)
        return loss

    findings = train("--max-update=54", fault=fault, ranks=2)
    assert {finding.kind for finding in findings} <= {"straggler", "slowdown"}
    (finding,) = (finding for finding in findings if finding.kind == "straggler")
    assert (finding.kind, finding.key) == ("straggler", "forward") and "Rank 1" in finding.message
    assert FAULT - 3 <= finding.step <= FAULT + 1
