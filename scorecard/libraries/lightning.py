"""Lightning's Trainer: `self.log` with `on_epoch`, `batch_size` and `sync_dist`, and callbacks."""

import csv
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.throughput import Throughput, get_available_flops
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from scorecard.inputs import Batch, Clock, Graph
from scorecard.logs import tear

_WEIGHTS = ("rank-weights", "dummy-batch", "weightless-nan")
_KEYS = ("one-rank-key", "late-key", "different-keys", "pipeline")
OPTIONS = {
    **dict.fromkeys((*_WEIGHTS, *_KEYS, "key-order"), ("torchmetrics objects", {"objects": True})),
    "padded-sampler": ("unpadded shards and a torchmetrics object", {"objects": True}),
    "large-count": ("the counts cast to float64", {"cast": torch.float64}),
    "absent-key": ("`EarlyStopping(strict=False)`, which saves no checkpoint", {"strict": False}),
    "rewound-log": ("TensorBoard's `purge_step`", {"purge": True}),
}
POLICIES = {
    **dict.fromkeys(_KEYS, "The docs of `self.log` require the same keys on all ranks."),
    "padded-sampler": "It warns that its sampler repeats samples, and advises one device.",
    "large-count": "It converts integers to float32, with a warning.",
    "still-clock": "`ThroughputMonitor` refuses a time that has not increased.",
    "absent-key": "`ModelCheckpoint` stops the run on purpose, and lists the keys.",
}
CAUSES = {
    **dict.fromkeys(_WEIGHTS[:2], "`sync_dist` averages the batch sizes as integers."),
    "key-order": "The ranks' values are paired by their order, not their names.",
    "weightless-nan": "NaN times a batch size of 0 is NaN.",
    "sharded-norm": "Its `grad_norm` utility is of one process's parameters.",
    "resumed-speed": "`ThroughputMonitor` counts from the restart.",
    "resized-world": "What `self.log` has accumulated is not in the checkpoint.",
    "rewound-log": "The abandoned steps stay in the event files.",
}


class _Module(pl.LightningModule):
    """Calls `train(self, batch)` and `validate(self, batch)` in its steps."""

    def __init__(self, train=None, validate=None, objects=()):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.means = torch.nn.ModuleDict({key: MeanMetric() for key in objects})
        self.on_training, self.on_validation = train, validate or train

    def training_step(self, batch):
        self.on_training(self, batch)
        return self.weight * 0

    def validation_step(self, batch):
        self.on_validation(self, batch)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def record(self, values, weight=1, **options):
        """Log each value for the epoch, or else feed and log the torchmetrics objects."""
        options |= {"on_step": False, "on_epoch": True, "batch_size": weight}
        for key, value in values.items():
            if self.means:
                self.means[key].update(value, weight)
            else:
                self.log(key, value, sync_dist=True, **options)
        for key, metric in self.means.items():
            self.log(key, metric, **options)


def _log_loss(module, batch):
    module.record({"mean": batch.loss}, batch.labels)


def _loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def _trainer(rank, callbacks=(), **changes):
    settings = {
        "accelerator": "cpu",
        "devices": rank.world_size,
        "strategy": "ddp" if rank.world_size > 1 else "auto",
        "use_distributed_sampler": False,
        "max_epochs": 1,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "logger": False,
        "default_root_dir": rank.folder,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(callbacks=list(callbacks), **settings | changes)


def _figures(trainer):
    figures = {key: figure.item() for key, figure in trainer.callback_metrics.items()}
    return figures | {"updates": trainer.global_step}


def _fit(rank, module, batches, validation=None, resume=None, **settings):
    trainer = _trainer(rank, limit_val_batches=1.0 if validation else 0, **settings)
    checkpoint = rank.folder / resume if rank.restarted else None
    trainer.fit(module, _loader(batches), _loader(validation or []), ckpt_path=checkpoint)
    return _figures(trainer)


def _validate(rank, module, batches, **settings):
    trainer = _trainer(rank, **settings)
    trainer.validate(module, _loader(batches), verbose=False)
    return _figures(trainer)


def _each_step(rank):
    return ModelCheckpoint(rank.folder, "{step}", every_n_train_steps=1, save_top_k=-1)


def mean(rank, batches, loop, objects=False):
    module, own = _Module(_log_loss, objects=["mean"] * objects), batches[rank.index]
    if loop == "evaluation":
        return _validate(rank, module, own)
    if loop == "interrupted":
        stop = pl.callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True)
        )
        return _fit(rank, module, own * 2, callbacks=[stop], accumulate_grad_batches=2 * len(own))
    return _fit(rank, module, own, accumulate_grad_batches=len(own) or 1)


def evaluation(rank, sequences, sizes):
    return {"means": [mean(rank, [Batch.of(sequences, n)], "evaluation")["mean"] for n in sizes]}


def train_then_evaluate(rank, training, evaluation):
    module = _Module(lambda module, batch: module.record({"training": batch.loss}), _log_loss)
    return _fit(rank, module, training, evaluation, accumulate_grad_batches=len(training))


def accuracy(rank, predictions, targets, objects=False):
    def step(module, index):
        module.record({"accuracy": float(predictions[index] == targets[index])})

    indices = rank.shard(targets) if objects else range(len(targets))
    module = _Module(step, objects=["accuracy"] * objects)
    return _validate(rank, module, indices, use_distributed_sampler=not objects)


def keys(rank, windows, objects=False):
    names = sorted({key for window in windows for values in window for key in values})
    module = _Module(
        lambda module, _: module.record(windows[module.current_epoch][rank.index]),
        objects=names * objects,
    )
    return _fit(rank, module, [0], max_epochs=len(windows))


def replicated_mean(rank, batches, copies):
    group = rank.data_parallel_group(copies)

    def step(module, batch):
        module.record({"mean": batch.loss}, batch.labels, sync_dist_group=group)
        module.record({"labels": batch.labels}, reduce_fx="sum", sync_dist_group=group)

    return _validate(rank, _Module(step), [batches[rank.index // copies]])


def total(rank, values, dtype, cast=None):
    module = _Module(lambda module, value: module.record({"total": value}, reduce_fx="sum"))
    return _validate(rank, module, torch.tensor(values, dtype=dtype).to(cast))


def changed_later(rank, value):
    def step(module, tensor):
        module.record({"mean": tensor})
        tensor.zero_()

    return _validate(rank, _Module(step), [torch.tensor(value)])


def graph(rank):
    graph, figures = Graph(), {}

    def step(module, _):
        module.record({"loss": graph.loss()})
        figures["freed"] = graph.is_freed()

    _fit(rank, _Module(step), [0])
    return figures


def _monitored(rank, masks, seconds, validation_seconds=0, callbacks=(), **settings):
    clock = Clock()
    module = _Module(
        lambda *_: clock.advance(seconds), lambda *_: clock.advance(validation_seconds)
    )
    monitor = ThroughputMonitor(len, length_fn=lambda mask: int(mask.sum()), window_size=2)
    logger = CSVLogger(rank.folder, name="", version=int(rank.restarted))
    validation = masks[:1] if validation_seconds else None
    _fit(
        rank, module, masks, validation, callbacks=[monitor, *callbacks], logger=logger, **settings
    )
    if rank.index > 0:
        return None
    row = {key: float(cell) for row in _rows(logger) for key, cell in row.items() if cell}
    scope = "train" if rank.world_size > 1 else "train/device"
    return {
        "tokens": row["train/lengths"],
        "tokens/s": row.get(f"{scope}/items_per_sec"),
        "samples/s": row.get(f"{scope}/samples_per_sec"),
    }


def _rows(logger):
    with open(logger.experiment.metrics_file_path, newline="") as file:
        return list(csv.DictReader(file, strict=True))


def speed(rank, mask, seconds, labels, steps, accumulation, validation_seconds):
    masks = [torch.tensor(mask)] * (steps * accumulation)
    settings = {"accumulate_grad_batches": accumulation, "val_check_interval": accumulation}
    return _monitored(rank, masks, seconds, validation_seconds, **settings)


def mfu(rank, flops, device):
    with mock.patch("torch.cuda.get_device_name", return_value=device):
        peak = get_available_flops(torch.device("cuda"), torch.bfloat16)
    throughput = Throughput(peak, window_size=2)
    for second in (1, 2):
        throughput.update(time=second, batches=second, samples=second, flops=flops)
    return {"mfu": throughput.compute()["device/mfu"]}


def resumed_speed(rank, before, after, seconds):
    masks = [torch.ones(1, tokens) for tokens in (after if rank.restarted else before)]
    saver = ModelCheckpoint(rank.folder, "end")
    epochs = 1 + rank.restarted
    return _monitored(rank, masks, seconds, callbacks=[saver], resume="end.ckpt", max_epochs=epochs)


def resumed_mean(rank, before, after):
    # An epoch of two batches, with the checkpoint between them. A loader starts anew on resuming.
    batches = [(after if rank.restarted else before)[rank.index]] * 2
    saver = _each_step(rank)
    return _fit(rank, _Module(_log_loss), batches, resume="step=1.ckpt", callbacks=[saver])


def best(rank, before, after):
    values = before + after * rank.restarted
    module = _Module(lambda module, _: module.record({"loss": values[module.current_epoch]}))
    lowest = ModelCheckpoint(rank.folder, monitor="loss")
    latest = ModelCheckpoint(rank.folder, "end")
    _fit(rank, module, [0], resume="end.ckpt", callbacks=[lowest, latest], max_epochs=len(values))
    return {"best": lowest.best_model_score.item()}


def absent_key(rank, watched, strict=True):
    watcher = ModelCheckpoint(monitor=watched) if strict else EarlyStopping(watched, strict=False)
    _fit(rank, _Module(_log_loss), [Batch(2)], [Batch(2)], callbacks=[watcher])
    return {"goes on": True}


def rewound_log(rank, before, saved, after, purge=False):
    values = before[:saved] + after if rank.restarted else before
    module = _Module(lambda module, _: module.log("loss", values[module.global_step]))
    options = {"purge_step": saved} if purge and rank.restarted else {}  # its steps start at 0
    logger = TensorBoardLogger(rank.folder, "", "log", default_hp_metric=False, **options)
    settings = {"logger": logger, "callbacks": [_each_step(rank)]}
    _fit(rank, module, values, resume=f"step={saved}.ckpt", **settings)
    if rank.restarted:
        events = EventAccumulator(logger.log_dir).Reload().Scalars("loss")
        return {"logged": [event.value for event in events]}
    return tear(max(rank.folder.glob("log/events.*")))


def logged(rank, values):
    logger = CSVLogger(rank.folder)
    for step, value in enumerate(values):
        logger.log_metrics({"loss": value}, step)
    logger.save()
    read = [float(row["loss"]) if row["loss"] else None for row in _rows(logger)]
    return {"valid file": True, "read": str(read)}  # the strict reader raises on a bad one
