import pytest
import torch

from truetally.cli import main
from truetally.recipes.optimization import Updater
from truetally.runlog import read


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("train_words", ["--fp16", "--update-freq=2"]),
        ("mlm_words", ["--use-bmuf", "--global-sync-iter=3", "--warmup-iterations=0"]),
    ],
)
def test_a_guarded_run_and_its_resume_find_nothing_and_change_nothing(
    request, spread, run_dir, tmp_path, recipe, flags
):
    words = [*request.getfixturevalue(recipe), *flags, "--batch-size=2", "--cpu"]
    for updates in (6, 15):
        first, _ = spread(2, *words, "--guard", f"--max-update={updates}")
        assert first.endswith("Guard:      found nothing\n")
    spread(2, *words, "--max-update=15", f"--save-dir={tmp_path / 'plain'}")

    assert read(run_dir).total()["layers/output/grad_norm"] > 0
    guarded, plain = (
        torch.load(folder / "checkpoint_last.pt", weights_only=True)["model"]
        for folder in (run_dir, tmp_path / "plain")
    )
    assert all(torch.equal(guarded[name], plain[name]) for name in plain)


def test_a_resume_that_loses_the_optimizer_is_shown(train_words, monkeypatch, capsys):
    words = [*train_words, "--guard", "--cpu", "--batch-size=4"]
    assert main([*words, "--max-update=5"]) == 0
    load = Updater.load_state_dict
    monkeypatch.setattr(
        Updater, "load_state_dict", lambda self, state: load(self, {**state, "optimizer": {}})
    )
    assert main([*words, "--max-update=10"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("truetally warning: resume-reset: After the resume at step 6") == 1
    assert "Guard:      found resume-reset at update 6\n" in printed
