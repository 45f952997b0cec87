import pytest
import torch
from ranks import on_ranks

import truetally as tt


def train(tally, fused=False, measured=False, **options):
    """Take steps whose gradients have the norms 1, 3, inf and 8, under a real loss scaler."""
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([weight], lr=0.25, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for gradient in (1.0, 3.0, 3e38, 8.0):
        with tally.step() as step:
            optimizer.zero_grad()
            scaler.scale(weight.sum() * gradient).backward()
            if not measured:
                scaler.unscale_(optimizer)
                norm = torch.nn.utils.clip_grad_norm_([weight], 2.0)
                options |= {"grad_norm": norm, "max_norm": 2.0}
            scaler.step(optimizer)
            step.discard(
                "overflow", tt.health.record_step(tally, optimizer, scaler=scaler, **options)
            )
            scaler.update()
    assert optimizer.state[weight]["step"] == 3
    return tally.flush(4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_counted_and_left_out_of_the_norm(fused):
    report = train(tt.Tally(sinks=[]), fused)
    figures = [report[key] for key in ("lr", "grad_norm", "clipped", "loss_scale", "skipped")]
    assert figures == [0.25, 4.0, 2 / 3, 512, 1] and report["steps/discarded"] == 1


@pytest.mark.parametrize("fused", [False, True])
def test_without_clipping_the_unscaled_gradients_are_measured(fused):
    assert train(tt.Tally(sinks=[]), fused, measured=True)["grad_norm"] == 4.0


def test_a_step_that_ranks_take_together_counts_once():
    def both_ways(rank):
        return [train(tt.Tally(sinks=[]), replicated=alike)["skipped"] for alike in (True, False)]

    assert on_ranks(2, both_ways) == [[1, 2]] * 2


def test_whether_a_nan_was_clipped_is_not_made_up():
    tally, optimizer = tt.Tally(sinks=[]), torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    for norm in (float("nan"), 3.0):
        tt.health.record_step(tally, optimizer, grad_norm=norm, max_norm=1.0)
    report = tally.flush(1)
    assert (report["clipped/nonfinite"], report["clipped/finite"]) == (1, 1.0)


def test_a_call_at_the_wrong_moment_says_when_to_make_it():
    tally, optimizer = tt.Tally(sinks=[]), torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    with pytest.raises(RuntimeError, match=r"before scaler\.update"):
        tt.health.record_step(tally, optimizer, scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="before zero_grad"):
        tt.health.record_step(tally, optimizer)
    assert len(tally.flush(1)) == 0
