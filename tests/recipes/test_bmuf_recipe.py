import math
import re

import pytest
import torch

from truetally.cli import main
from truetally.runlog import read

BMUF = ["--use-bmuf", "--global-sync-iter=4", "--warmup-iterations=2"]


def replicas_in(run_dir):
    saved = torch.load(run_dir / "checkpoint_last.pt", weights_only=True)
    return [saved, *saved["replicas"]]


def weights(replica):
    return torch.cat([tensor.flatten() for tensor in replica["model"].values()])


def own_losses(output, rank):
    found = re.findall(rf"step +(\d+) .*\| loss +(\S+) .*\| rank {rank} alone", output)
    return {int(step): loss for step, loss in found}


def test_three_ranks_share_ten_batches_and_show_their_own_figures(train_words, succeed, run_dir):
    flags = ["--use-bmuf", "--global-sync-iter=3", "--warmup-iterations=0", "--use-nbm"]
    flags += ["--average-sync", "--batch-size=6", "--log-interval=1", "--max-epoch=3"]
    flags += ["--validate-interval=9", "--save-interval=9", "--distributed-world-size=3"]
    output = succeed(*train_words, *flags)

    run = read(run_dir)
    assert [report.step for report in run] == [3, 6, 9, 12]
    assert (run.total()["examples"], run.total()["steps"]) == (3 * 60, 12)
    assert run.total()["grad_norm/weight"] == 3 * 10
    own = [own_losses(output, rank) for rank in range(3)]
    assert [sorted(losses) for losses in own] == [[1, 2, 4, 5, 7, 8, 10, 11]] * 3
    assert len({losses[1] for losses in own}) == 3
    # Since the sync, the others have had only the dummy that ends the first epoch.
    assert [losses[4] == "n/a" for losses in own] == [False, True, True]

    first, *others = replicas_in(run_dir)
    for other in others:
        assert torch.equal(weights(other), weights(first))
        assert torch.equal(other["optimizer"][0]["exp_avg"], first["optimizer"][0]["exp_avg"])


@pytest.mark.parametrize("bmuf", [True, False], ids=["bmuf", "ddp"])
def test_an_overflow_on_one_replica_hangs_nothing(mlm_words, spread, run_dir, bmuf):
    def overflow_first_update_of_rank_1(index):
        """Blow up one backward pass, as a bad batch would, beyond what fp16 holds."""
        factors = iter([1e9] if index == 1 else [])

        def on_forward(module, inputs, output):
            is_fp16_logits = (
                type(module).__name__ == "MaskedModel" and output.dtype == torch.float16
            )
            if is_fp16_logits and output.requires_grad:
                output.register_hook(lambda gradient: gradient * next(factors, 1))

        torch.nn.modules.module.register_module_forward_hook(on_forward)

    flags = ["--fp16", "--fp16-init-scale=128", "--max-update=4", "--batch-size=2"]
    if bmuf:
        # The first sync comes while one replica has yet to take a step.
        flags += ["--use-bmuf", "--global-sync-iter=1", "--warmup-iterations=0", "--average-sync"]
    output = spread(2, *mlm_words, *flags, before=overflow_first_update_of_rank_1)[0]

    total, replicas = read(run_dir).total(), replicas_in(run_dir)
    assert (total["steps"], total["steps/discarded/overflow"], total["skipped"]) == (4, 1, 1)
    assert math.isfinite(total["loss"] + total["grad_norm"] + total["valid/loss"])
    assert "skipped 1" in output
    assert total["samples"] - total["examples"] == (2 if bmuf else 4)
    steps = [replica["optimizer"][0]["step"].item() for replica in replicas]
    scales = [replica["scaler"]["scale"] for replica in replicas]
    assert (steps, scales) == (([4, 3], [128, 64]) if bmuf else ([3], [64]))
    assert torch.equal(weights(replicas[0]), weights(replicas[-1]))


def test_validation_between_syncs_scores_the_saved_model(mlm_words, spread, run_dir, tmp_path):
    flags = [*BMUF, "--batch-size=2", "--warmup-updates=0", "--lr=0.05"]
    spread(2, *mlm_words, *flags, "--max-update=7")
    first, second = replicas_in(run_dir)
    assert not torch.equal(weights(first), weights(second))

    alone = [*mlm_words, f"--save-dir={tmp_path / 'alone'}", "--max-update=0"]
    assert main(alone) == 0
    [untrained] = replicas_in(tmp_path / "alone")
    swapped = untrained | {"model": first["model"], "finished": False}
    torch.save(swapped, tmp_path / "alone" / "checkpoint_last.pt")
    assert main(alone) == 0
    direct = read(tmp_path / "alone")[-1]["valid/loss"]
    assert read(run_dir)[-1]["valid/loss"] == pytest.approx(direct, rel=1e-6)


def test_the_block_flags_reach_the_update_rule(mlm_words, run_dir):
    def after(updates, *flags):
        quick = [f"--max-update={updates}", "--batch-size=2", "--warmup-updates=0", "--no-resume"]
        assert main([*mlm_words, *quick, *flags]) == 0
        return weights(replicas_in(run_dir)[0])

    start, local = after(2), after(4)
    rule = ["--block-lr=0.5", "--block-momentum=0.6"]
    torch.testing.assert_close(after(4, *BMUF, *rule), start + 0.5 * (local - start))
    nesterov = after(4, *BMUF, *rule, "--use-nbm")
    torch.testing.assert_close(nesterov, start + 0.5 * 1.6 * (local - start))
