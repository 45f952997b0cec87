"""One rank's part in one update, and what it records.

Nothing here waits for the device: counts are taken on the host, and losses go to the Tally as
tensors.
"""

import numpy as np
import torch

from truetally.recipes.loading import Work
from truetally.recipes.optimization import Updater
from truetally.recipes.ranks import Rank
from truetally.recipes.task import Task
from truetally.recording.tally import Tally


def take_turn(task: Task, updater: Updater, tally: Tally, work: Work, rank: Rank) -> None:
    """Train on `work`. An update that overflows fp16 is skipped, and its losses are dropped."""
    turn, options = work.turn, updater.options
    peak = options.peak_tflops and options.peak_tflops * 1e12
    _seed_dropout(rank, options.seed, turn.update)
    with tally.step() as step:
        tally.last("epoch", turn.epoch)
        if turn.is_dummy and options.use_bmuf:
            return  # nobody waits for its gradient, and Adam would move on a gradient of zero
        updater.optimizer.zero_grad()
        for done, batch in enumerate(work.batches, start=1):
            with tally.paused(turn.is_dummy), updater.accumulating(done < len(work.batches)):
                # The backward pass waits for the slowest rank, so only this one can show which.
                with tally.timer("forward"), updater.autocast():
                    loss = task.loss(updater.model, batch)
                updater.backward(loss.total, work)
                loss.record(tally)
                tally.flops(loss.flops, peak=peak, dtype=options.precision)
        step.discard("overflow", when=updater.step(turn.update, tally))


def _seed_dropout(rank: Rank, seed: int, update: int) -> None:
    """Make dropout differ between ranks, and leave no generator's state for a checkpoint."""
    [mixed] = np.random.SeedSequence([seed, update, rank.index]).generate_state(1)
    if rank.device.type == "cuda":
        torch.cuda.manual_seed(int(mixed))
    else:
        torch.default_generator.manual_seed(int(mixed))
