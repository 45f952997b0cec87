"""What the sinks and the fairseq module add to the training step of a small model.

The additions are below the noise of a step, so runs with and without them cannot be compared.
Instead the CPU time of one run is split: the model's steps, and all else on any thread.
"""

import os
import tempfile
import time
from functools import partial

import torch
from timing import print_table

import truetally as tt
from truetally.integrations.fairseq import metrics

FLUSH_EVERY = 10
SECONDS = 12  # for each integration: long enough for a sink to batch as it would in a real run
TOKENS = 8 * 64

os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
)


def training_step():
    """Return one update of a two-layer Transformer language model with 0.65M parameters."""
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(1000, 128),
        torch.nn.TransformerEncoder(layer, 2),
        torch.nn.Linear(128, 1000),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(1000, (8, 64))

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return step


def typical_report():
    tally = tt.Tally(sinks=[])
    with tally.step():
        tally.loss("loss", 2.5, TOKENS)
        tally.loss("nll_loss", 2.2, TOKENS)
        tally.rate("tokens", TOKENS)
        tally.mean("gnorm", 1.5)
        tally.last("lr", 1e-3)
        tally.distribution("length", torch.randint(5, 200, (8 * FLUSH_EVERY,)))
    return tally.flush(1)


def wait_for(sink):
    while sink is not None and (sink._courier._waiting or sink._courier._carried):
        time.sleep(0.1)


def split_cpu_time(step, log, sink=None):
    """Train, and return the seconds of one step and the seconds that logging adds to it."""
    log()  # connects
    wait_for(sink)
    model, steps = 0.0, 0
    start, end = time.process_time(), time.monotonic() + SECONDS
    while time.monotonic() < end:
        before = time.thread_time()
        for _ in range(FLUSH_EVERY):
            step()
        model += time.thread_time() - before
        steps += FLUSH_EVERY
        log()
    wait_for(sink)
    return model / steps, (time.process_time() - start - model) / steps


def fairseq_logging(loss):
    """Log what fairseq's trainer and its label-smoothed criterion do, for one interval."""
    for update in range(FLUSH_EVERY):
        with metrics.aggregate("train"), metrics.aggregate("train_inner"):
            metrics.log_start_time("train_wall", priority=800, round=0)
            metrics.log_scalar("lr", 1e-3, weight=0, priority=300)
            metrics.log_scalar("num_updates", update, weight=0, priority=200)
            metrics.log_speed("ups", 1.0, priority=100, round=2)
            metrics.log_scalar("gnorm", loss, priority=400, round=3)
            metrics.log_scalar("clip", loss, priority=500, round=1)
            with metrics.aggregate() as this_step:
                metrics.log_scalar("wpb", TOKENS, priority=180, round=1)
                metrics.log_speed("wps", TOKENS, priority=90, round=1)
                metrics.log_scalar("bsz", 8, priority=190, round=1)
                metrics.log_scalar("loss", loss, TOKENS, round=3)
                metrics.log_scalar("nll_loss", loss, TOKENS, round=3)
                metrics.log_derived("ppl", lambda meters: 2 ** meters["nll_loss"].avg)
                this_step.get_smoothed_values()
            metrics.log_stop_time("train_wall")
    metrics.get_smoothed_values("train_inner")
    metrics.reset_meters("train_inner")


def main(folder):
    torch.set_num_threads(1)
    step, report, loss = training_step(), typical_report(), torch.tensor(2.5)
    sinks = {
        "TensorBoard": tt.sinks.TensorBoard(folder),
        "MLflow, SQLite store": tt.sinks.MLflow(tracking_uri=f"sqlite:///{folder}/mlflow.db"),
        "W&B, offline": tt.sinks.WandB(dir=folder),
    }
    step()
    seconds = {"fairseq `metrics`": split_cpu_time(step, partial(fairseq_logging, loss))}
    for name, sink in sinks.items():
        seconds[name] = split_cpu_time(step, partial(sink.write, report), sink)
        sink.close()
    print_table(
        f"A report of {len(report)} figures and a histogram every {FLUSH_EVERY} steps",
        ["", "step", "added", "share"],
        [
            [name, f"{model * 1e3:.1f} ms", f"{added * 1e6:.0f} µs", f"{added / model:.2%}"]
            for name, (model, added) in seconds.items()
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(scratch)
