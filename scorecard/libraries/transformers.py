"""The Hugging Face Trainer, on a model whose logits give the wanted losses.

The model uses the library's own loss function and passes it `num_items_in_batch`, as current
models do. The Trainer deals the data out to the ranks itself, in order.
"""

import itertools
import json
import math

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.loss.loss_utils import ForMaskedLMLoss

from scorecard.inputs import Batch, Clock, Graph
from scorecard.logs import is_strict_json, tear

_FILTERED = ("nan-loss", "no-labels")
OPTIONS = {
    **dict.fromkeys(_FILTERED, ("`logging_nan_inf_filter=False`", {"nan_filter": False})),
    "batch-size": ("the loss worked out again in `compute_metrics`", {"again": True}),
}
POLICIES = {
    **dict.fromkeys(_FILTERED, "By default, a running average stands in for a NaN loss."),
    "no-batch": "Its data loader refuses an empty stream, and says so.",
    "absent-key": "It stops the run on purpose, and lists the keys.",
}
CAUSES = {
    "batch-size": "`eval_loss` weights the batches by their samples, not their labels.",
    "no-step": "`train_loss` is divided by 0.001 in place of 0 steps.",
    **dict.fromkeys(
        ("tensor-parallel", "sharded-norm"),
        "It has this only for a model that it shards itself, which is not tried here.",
    ),
    "validation-time": "A definition, not a fault: its one rate is over wall time so far.",
    "resized-world": "The loss since the last log is not in the checkpoint.",
    "non-finite-log": "`trainer_state.json` has bare `NaN` and `Infinity`, which Python reads.",
}
_IGNORED = -100


class _Model(torch.nn.Module):
    """Passes each loss through `then`, which may cast it, watch it or let time pass."""

    def __init__(self, then):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.then = then

    def forward(self, logits, labels, num_items_in_batch=None, **kwargs):
        loss = ForMaskedLMLoss(logits, labels, 2, num_items_in_batch) + 0 * self.weight
        return {"loss": self.then(self, loss), "logits": logits}


class _Empty(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(())


def _sample(losses, mask=None, tokens=(1,)):
    """Return a sample with two classes, on which the labels have these cross-entropies."""
    losses, tokens = torch.tensor(losses, dtype=torch.float64), torch.as_tensor(tokens)
    logits = torch.stack([torch.zeros_like(losses), losses.expm1().log()], dim=-1).float()
    labels = torch.tensor([0 if kept else _IGNORED for kept in mask or [1] * len(losses)])
    return {"logits": logits, "labels": labels, "input_ids": tokens, "attention_mask": tokens}


def _samples(batches):
    # Without labels a batch still has logits; its NaN is what the loss function makes of them.
    return [_sample([b.mean] * b.labels) if b.labels else _sample([1.0], [0]) for b in batches]


def _collate(samples):
    return {
        key: torch.nn.utils.rnn.pad_sequence(
            [sample[key] for sample in samples], True, _IGNORED if key == "labels" else 0
        )
        for key in samples[0]
    }


def _trainer(rank, training=None, evaluation=None, *, then=None, metrics=None, **changes):
    settings = {
        "use_cpu": True,
        "ddp_backend": "gloo" if rank.world_size > 1 else None,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "ignore_data_skip": True,
        "max_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(rank.folder, **settings | changes)
    model = _Model(then or (lambda model, loss: loss))
    return Trainer(model, arguments, _collate, training, evaluation, compute_metrics=metrics)


def _train(rank, trainer, saved=None):
    checkpoint = str(rank.folder / f"checkpoint-{saved}") if rank.restarted else None
    return trainer.train(checkpoint).metrics


def _history(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def _hook(trainer, event, action):
    callback = TrainerCallback()
    setattr(callback, event, lambda arguments, state, control, **_: action(control))
    trainer.add_callback(callback)


def _stop(control):
    control.should_training_stop = True


def mean(rank, batches, loop, nan_filter=True):
    dealt = [batch for turn in itertools.zip_longest(*batches) for batch in turn if batch]
    if loop == "evaluation":
        trainer = _trainer(rank, then=lambda model, loss: loss.to(dealt[0].dtype))
        return {"mean": trainer.evaluate(_samples(dealt))["eval_loss"]}
    repeats = 2 if loop == "interrupted" else 1
    trainer = _trainer(
        rank,
        _samples(dealt * repeats) or _Empty(),
        gradient_accumulation_steps=len(batches[0]) * repeats or 1,
        logging_nan_inf_filter=nan_filter,
    )
    if loop == "interrupted":
        _hook(trainer, "on_substep_end", _stop)
    return {"mean": _train(rank, trainer)["train_loss"], "updates": trainer.state.global_step}


def evaluation(rank, sequences, sizes, again=False):
    def metrics(gathered):
        logits, labels = map(torch.tensor, (gathered.predictions, gathered.label_ids))
        return {"again": ForMaskedLMLoss(logits, labels, 2).item()}

    trainers = [_trainer(rank, metrics=metrics, per_device_eval_batch_size=n) for n in sizes]
    key, samples = "eval_again" if again else "eval_loss", list(map(_sample, sequences))
    return {"means": [trainer.evaluate(samples)[key] for trainer in trainers]}


def train_then_evaluate(rank, training, evaluation):
    trainer = _trainer(rank, _samples(training), gradient_accumulation_steps=len(training))
    trainer.train()
    return {"mean": trainer.evaluate(_samples(evaluation))["eval_loss"]}


def accuracy(rank, predictions, targets):
    def metrics(gathered):
        hits = gathered.predictions.argmax(-1) == gathered.label_ids
        return {"accuracy": hits.mean(), "examples": hits.size}

    # Of two classes, the label's wins where its loss is under ln 2.
    losses = [math.log(1.5 if p == t else 3) for p, t in zip(predictions, targets, strict=True)]
    figures = _trainer(rank, metrics=metrics).evaluate([_sample([loss]) for loss in losses])
    return {key.removeprefix("eval_"): figure for key, figure in figures.items()}


def masked_mean(rank, values, mask):
    return {"mean": _trainer(rank).evaluate([_sample(values, mask)])["eval_loss"]}


def graph(rank):
    graph, figures = Graph(), {}
    trainer = _trainer(rank, _samples([Batch(2)]), then=lambda model, loss: graph.mark(loss))
    _hook(trainer, "on_step_end", lambda control: figures.update(freed=graph.is_freed()))
    trainer.train()
    return figures


def _timed(rank, rows, seconds, validation_seconds=0, saved=None, **settings):
    clock = Clock()

    def work(model, loss):
        clock.advance(seconds if model.training else validation_seconds)
        return loss

    samples = [_sample([1.0], tokens=row) for row in rows]
    settings |= {"include_num_input_tokens_seen": "non_padding", "eval_strategy": "steps"}
    trainer = _trainer(rank, samples, samples[:1], then=work, **settings)
    summary = _train(rank, trainer, saved)
    return {
        "tokens": trainer.state.num_input_tokens_seen,
        "tokens/s": [None, *_history(trainer, "train_tokens_per_second")][-1],
        "samples/s": summary.get("train_samples_per_second"),
    }


def speed(rank, mask, seconds, labels, steps, accumulation, validation_seconds):
    rows = mask * (steps * accumulation * rank.world_size)
    sizes = {"per_device_train_batch_size": len(mask), "gradient_accumulation_steps": accumulation}
    return _timed(rank, rows, seconds, validation_seconds, max_steps=steps, **sizes)


def _saving(steps):
    return {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}


def resumed_speed(rank, before, after, seconds):
    counts = after if rank.restarted else before
    rows = [torch.ones(count, dtype=torch.long) for count in counts]
    steps = len(before + after * rank.restarted)
    return _timed(rank, rows, seconds, saved=len(before), **_saving(steps))


def resumed_mean(rank, before, after):
    samples = _samples(after if rank.restarted else before)
    trainer = _trainer(rank, samples, logging_steps=2, **_saving(1 + rank.restarted))
    _train(rank, trainer, saved=1)
    return {"mean": _history(trainer, "loss")[-1]} if rank.restarted else None


def _watching(rank, key, values):
    samples = _samples([Batch(2)])
    settings = {"eval_strategy": "steps", "metric_for_best_model": key, "greater_is_better": False}
    trainer = _trainer(rank, samples, samples, **settings, **_saving(len(values)))
    trainer.compute_metrics = lambda _: {"score": values[trainer.state.global_step - 1]}
    return trainer


def best(rank, before, after):
    trainer = _watching(rank, "score", before + after * rank.restarted)
    _train(rank, trainer, saved=len(before))
    return {"best": trainer.state.best_metric}


def absent_key(rank, watched):
    _watching(rank, watched, [2.0]).train()
    return {"goes on": True}


def rewound_log(rank, before, saved, after):
    values, steps = (after, saved + len(after)) if rank.restarted else (before, len(before))
    _train(rank, _trainer(rank, _samples(map(Batch, values)), **_saving(steps)), saved)
    log = rank.folder / f"checkpoint-{steps}" / "trainer_state.json"
    if rank.restarted:
        return {"logged": [row["loss"] for row in json.loads(log.read_text())["log_history"]]}
    return tear(log)


def logged(rank, values):
    trainer = _trainer(rank)
    for value in values:
        trainer.log({"loss": value})
    trainer.save_state()
    text = (rank.folder / "trainer_state.json").read_text()
    read = [row["loss"] for row in json.loads(text)["log_history"]]
    return {"valid file": is_strict_json(text), "read": str(read)}
