import os
import re
import sys

import pytest

from truetally.cli import main


@pytest.fixture
def refusal(train_words, run_dir, capsys):
    """Runs the command, checks that it stopped before training, and returns its one line."""

    def refusal(*flags):
        assert main([*train_words, *flags]) == 2
        output, errors = capsys.readouterr()
        assert output == ""
        assert not (run_dir / "tally.jsonl").exists()
        [line] = errors.splitlines()
        return line

    return refusal


@pytest.mark.parametrize("name", ["train.en", "train.de", "valid.en", "valid.de"])
def test_a_missing_file_is_named(corpus, refusal, run_dir, name):
    (corpus / name).unlink()
    assert str(corpus / name) in refusal()
    assert not run_dir.exists()


def test_unequal_files_are_named_with_their_lengths(corpus, refusal):
    (corpus / "valid.de").write_text("eins\nzwei\n")
    assert re.search(r"valid\.en has 11 lines but .*valid\.de has 2", refusal())


def test_surplus_blank_lines_are_named_as_the_cause(corpus, refusal):
    with (corpus / "train.de").open("a") as file:
        file.write("\n \n")
    assert "ends in blank lines" in refusal()


@pytest.mark.parametrize("text", ["", " \n\n"])
def test_a_file_without_text_is_named(corpus, refusal, text):
    (corpus / "train.en").write_text(text)
    assert "train.en has no text" in refusal()


@pytest.mark.parametrize("folder", ["train.en", "train.en/run"])
def test_a_file_in_the_way_of_the_run_folder_is_named(corpus, refusal, folder):
    assert f"cannot write to {corpus / folder}" in refusal(f"--save-dir={corpus / folder}")


def test_an_unwritable_output_file_is_found_before_training(refusal, run_dir):
    (run_dir / "valid.hyp").mkdir(parents=True)
    assert f"cannot write to {run_dir / 'valid.hyp'}" in refusal()


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write anywhere")
def test_a_read_only_folder_is_named(refusal, run_dir):
    run_dir.mkdir(mode=0o555)
    assert f"cannot write to {run_dir}: Permission denied" in refusal()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--max-update=-1", "--max-update: expected a whole number"),
        ("--distributed-world-size=0", "1 or more"),
        ("--lr=nan", "--lr: expected a number"),
        ("--adam-betas=0.9", "expected a pair"),
        ("--adam-betas=(0.9, 1)", "below 1"),
        ("--eval-bleu-args=beam=5", "expected JSON"),
        ('--eval-bleu-args={"beams": 5}', "'beams' is not one of beam,"),
        ('--eval-bleu-args={"beam": 0}', "beam: expected a whole number"),
        ("--encoder-embed-dim=30", "among 4 attention heads"),
        ("--vocab-size=10", "use at least"),
        ("--max-tokens=2", "every training pair is longer than --max-tokens 2"),
        ("--decoder-embed-dim=30", "--decoder-embed-dim 30 cannot be divided"),
        ("--watch=mxfp9", "mxfp8"),
        ("--watch-interval=5", "does nothing without --watch"),
        ("--arch=lstm", "expected compact or"),
        ("--fp16 --bf16", "one of --fp16 and --bf16"),
        ("--block-momentum=0", "--block-momentum does nothing without --use-bmuf"),
        ("--fp16-init-scale=8", "does nothing without --fp16"),
        ("--optimizer=sgd --adam-eps=1", "does nothing without --optimizer adam"),
        ("--criterion=cross_entropy --label-smoothing=0.1", "without --criterion label_smoothed"),
        ("--best-checkpoint-metric=blue", "expected loss or nll_loss or ppl or bleu"),
        ("--best-checkpoint-metric=bleu --maximize-best-checkpoint-metric", "needs --eval-bleu"),
    ],
)
def test_an_unusable_setting_is_explained(refusal, flag, cause):
    assert cause in refusal(*re.split(" (?=--)", flag))


def test_a_missing_extra_is_named_before_training(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    assert "'moses' extra" in refusal("--eval-bleu-detok=moses")


def test_a_world_size_that_contradicts_torchrun_is_refused(refusal, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 2 ranks" in refusal("--distributed-world-size=3")


def test_under_torchrun_bad_input_is_reported_once(corpus, train_words, start, torchrun):
    (corpus / "valid.de").unlink()
    _, errors = start(*train_words, launcher=torchrun).communicate()
    [line] = [line for line in errors.splitlines() if line.startswith("truetally: error")]
    assert "valid.de" in line
    assert re.search(r"exitcode\s*: 2\b", errors)
