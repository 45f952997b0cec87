import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from truetally.cli import main
from truetally.recipes.mlm.corpus import Samples, encode_corpus, read_text
from truetally.recipes.mlm.task import MaskedModel
from truetally.recipes.options import EncoderOptions, MaskingOptions
from truetally.recipes.vocabulary import PAD, RESERVED
from truetally.runlog import read


def cells(line):
    return {
        key: float(value.replace(",", ""))
        for key, value in (cell.split() for cell in line.split(" | "))
    }


def test_with_no_file_it_shows_the_window_and_the_run(run_dir, capsys):
    flags = ["--max-update=12", "--log-interval=4", "--warmup-updates=2", "--encoder-layers=1"]
    assert main(["train", "mlm", f"--save-dir={run_dir}", *flags]) == 0

    run = read(run_dir)
    lines = [cells(x) for x in capsys.readouterr().out.splitlines() if x.startswith("step")]
    assert len(lines) == 3
    for shown, window in zip(lines, run, strict=True):
        for prefix, report in {"": window, "run/": run.total(stop=window.step)}.items():
            for key in ("loss", "loss/ppl", "tokens/per_s"):
                assert shown[prefix + key] == pytest.approx(report[key], rel=1e-3)
    total = run.total()
    assert total["loss/weight"] == total["label_tokens"]
    assert total["label_tokens"] == pytest.approx(0.15 * total["tokens"], rel=0.05)
    assert total["tokens"] < total["padded_tokens"] <= 12 * 1024
    assert run[-1]["loss"] < run[0]["loss"]


def test_validation_equals_the_direct_calculation_on_any_ranks(mlm_words, spread, corpus, run_dir):
    text = corpus / "train.en"
    spread(2, *mlm_words, "--max-update=30", "--warmup-updates=5", "--tokens-per-sample=8")

    samples = encode_corpus(read_text(text), MaskingOptions(text, 200, 8), seed=5).valid
    saved = torch.load(run_dir / "checkpoint_last.pt", weights_only=True)
    model = MaskedModel(len(saved["provenance"]["vocabulary"]), EncoderOptions(32, 32, 1)).eval()
    model.load_state_dict(saved["model"])
    alone = [[*map(torch.tensor, samples.batch([i], 0))] for i in range(len(samples.lengths))]
    logits = torch.cat([model(ids, chosen) for ids, chosen, _ in alone])
    targets = torch.cat([targets for *_, targets in alone])
    loss, report = F.cross_entropy(logits, targets).item(), read(run_dir)[-1]
    assert len(alone) > 2
    assert report["valid/loss"] == pytest.approx(loss, rel=1e-6)
    assert report["valid/loss/ppl"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert report["valid/accuracy"] == (logits.argmax(1) == targets).sum().item() / len(targets)
    assert report["valid/tokens"] == sum(samples.lengths)


def test_masking_follows_berts_shares_and_changes_each_epoch():
    rng = np.random.default_rng(0)
    rows = [rng.integers(4, 1000, size=rng.integers(1, 80)).tolist() for _ in range(1000)]
    samples = Samples(rows, vocabulary_size=1000, mask_prob=0.3, seed=1)
    ids, chosen, targets = samples.batch(range(1000), epoch=1)

    shown = ids.take(chosen)
    assert len(set(chosen)) == sum(samples.labels)
    assert len(chosen) / sum(samples.lengths) == pytest.approx(0.3, abs=0.005)
    assert (shown == 1000).mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == targets).mean() == pytest.approx(0.1, abs=0.015)
    assert shown.min() >= len(RESERVED)
    ids.put(chosen, targets)
    assert [row[row != PAD].tolist() for row in ids] == rows
    assert not np.array_equal(samples.batch(range(1000), epoch=2)[1], chosen)


@pytest.mark.filterwarnings("default::truetally.TallyWarning")
@pytest.mark.parametrize("flags", [["--max-update=0"], ["--max-update=3", "--fp16"]])
def test_a_text_of_one_word_ends_with_a_summary(mlm_words, corpus, run_dir, capsys, flags):
    (corpus / "train.en").write_text("hello")
    assert main([*mlm_words, *flags]) == 0
    output, errors = capsys.readouterr()
    assert "none is held out" in errors
    assert "Validation: valid/loss n/a" in output
    assert f"updates {read(run_dir)[-1].step} |" in output


def test_a_text_on_one_long_line_is_used_whole(mlm_words, corpus, run_dir, capsys):
    (corpus / "train.en").write_text("the dog sees 日本語 " * 500, "utf-8")
    assert main([*mlm_words, "--max-epoch=1"]) == 0
    total = read(run_dir).total()
    assert total["tokens"] + total["valid/tokens"] > 2000
    assert re.search(rf"{total['examples']} training", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("text", "flag", "cause"),
    [
        (" \n", "--cpu", "has no text"),
        ("text", "--max-tokens=5", "cannot hold one sample"),
        ("text", "--mask-prob=0", "above 0 and below 1"),
        ("text", "--decoder-layers=1", "unrecognized"),
    ],
)
def test_unusable_input_is_one_line(mlm_words, corpus, run_dir, capsys, text, flag, cause):
    (corpus / "train.en").write_text(text)
    assert main([*mlm_words, flag]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not run_dir.exists()
