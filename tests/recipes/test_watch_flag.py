import pytest
import torch

from truetally.cli import main
from truetally.runlog import read


@pytest.mark.parametrize("recipe", ["train_words", "mlm_words"])
def test_watching_keeps_its_schedule_across_a_restart_and_changes_nothing(
    request, run_dir, tmp_path, recipe
):
    words = [*request.getfixturevalue(recipe), "--validate-interval-updates=1", "--batch-size=2"]
    watched = [*words, "--watch=e4m3", "--watch-interval=3", "--cpu"]
    assert main([*watched, "--max-update=2"]) == main([*watched, "--max-update=6"]) == 0
    assert main([*words, "--max-update=6", "--cpu", f"--save-dir={tmp_path / 'plain'}"]) == 0

    run = read(run_dir)
    assert [report.step for report in run if "numerics/output/gradient/mse" in report] == [1, 3, 6]
    assert not [key for key in run.total() if key.startswith("valid/numerics")]
    assert [r["loss"] for r in run] == [r["loss"] for r in read(tmp_path / "plain")]


def test_the_figures_are_those_of_the_models_tensors_without_the_loss_scale(mlm_words, run_dir):
    flags = ["--watch=e4m3", "--max-update=1", "--lr=0", "--fp16", "--fp16-init-scale=1024"]
    assert main([*mlm_words, *flags]) == 0

    [report] = read(run_dir)
    weight = torch.load(run_dir / "checkpoint_last.pt", weights_only=True)["model"]["output.weight"]
    error = weight.to(torch.float8_e4m3fn).float() - weight
    assert report["numerics/output/weight/mse"] == pytest.approx(error.square().mean().item(), 1e-2)
    # A logit's gradient is (probability - is the label) / labels, and all start out unlikely.
    assert report["numerics/output/gradient/amax"] == pytest.approx(
        1 / report["label_tokens"], rel=0.02
    )
