"""What each integration adds to a training step, beside the same step without it.

The difference of two long steps is mostly noise, so it is also taken with a model that does next
to nothing, where the same bookkeeping is a larger share.
"""

import logging
import tempfile
import time
import warnings
from functools import partial

import lightning
import torch
import transformers
from accelerate import Accelerator
from timing import medians, print_table
from torchmetrics.classification import MulticlassAccuracy

import truetally as tt
from truetally.integrations.lightning import TallyCallback
from truetally.integrations.torchmetrics import Summed
from truetally.integrations.transformers import TallyTrainer

STEPS = 10  # timed in each run, with one log among them; a first step warms up
BATCH, LENGTH = 8, 64


class Clock:
    """CPU time that passes from the end of a run's first step to the end of its last."""

    seconds = 0.0

    def __call__(self):
        return self.seconds

    def step_ended(self, step):
        if step == 1:
            self._start = time.process_time()
        elif step == STEPS + 1:
            self.seconds += time.process_time() - self._start


CLOCK = Clock()


class Trivial(torch.nn.Module):
    """Takes the same batches as the real model, and predicts one of two tokens."""

    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Embedding(2, 2)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.logits(input_ids)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def small_llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def samples(vocabulary):
    ids = torch.randint(vocabulary, ((STEPS + 1) * BATCH, LENGTH))
    return [{"input_ids": r, "attention_mask": torch.ones_like(r), "labels": r} for r in ids]


def record(tally, loss, batch):
    tally.loss("loss", loss, weight=(batch["labels"][:, 1:] != -100).sum())
    tally.rate("tokens", batch["attention_mask"].sum())


def hugging_face(model, data, folder, tallied):
    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            CLOCK.step_ended(state.global_step)

    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(
        folder, num_train_epochs=1, per_device_train_batch_size=BATCH, logging_steps=STEPS, **quiet
    )
    cls = TallyTrainer if tallied else transformers.Trainer
    trainer = cls(model, args, train_dataset=data, callbacks=[Timing()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def in_lightning(model, data, folder, tallied):
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            if tallied:
                record(self.tally, loss, batch)
            return loss

        def on_train_batch_end(self, *_):
            CLOCK.step_ended(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=STEPS,
        callbacks=[TallyCallback(folder)] if tallied else [],
        **dict.fromkeys(quiet, False),
    ).fit(module, torch.utils.data.DataLoader(data, BATCH))


def in_accelerate(model, data, folder, tallied, metric=None):
    accelerator, tally = Accelerator(cpu=True), tt.Tally(folder, sinks=[])
    summed = metric and Summed(metric)
    parts = model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(data, BATCH)
    model, optimizer, loader = accelerator.prepare(*parts)
    for step, batch in enumerate(loader, start=1):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if metric is not None:
            pair = batch["input_ids"] % 2, batch["labels"] % 2
            if tallied:
                tally.add("accuracy", summed(*pair))
            else:
                metric.update(*pair)
        elif tallied:
            record(tally, loss, batch)
        if step == STEPS and tallied:
            tally.flush(step)
        elif step == STEPS and metric is not None:
            metric.compute()
        CLOCK.step_ended(step)


def with_torchmetrics(*arguments):
    in_accelerate(*arguments, metric=MulticlassAccuracy(2))


def step_seconds(run, model, data, rounds):
    with tempfile.TemporaryDirectory() as folder:
        both = {tallied: partial(run, model, data, folder, tallied) for tallied in (False, True)}
        seconds = medians(both, rounds, CLOCK)
    return seconds[False] / STEPS, seconds[True] / STEPS


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tt.TallyWarning)
    logging.disable(logging.WARNING)
    model, rows = small_llama(), []
    for name, run in [
        ("`TallyTrainer`", hugging_face),
        ("`TallyCallback`", in_lightning),
        ("a Tally under Accelerate", in_accelerate),
        ("`Summed`, against the bare metric", with_torchmetrics),
    ]:
        without, within = step_seconds(run, model, samples(1024), rounds=13)
        bare, tallied = step_seconds(run, Trivial(), samples(2), rounds=25)
        added = tallied - bare
        direct = f"{without * 1e3:.1f} ms", f"{within * 1e3:.1f} ms", f"{within / without - 1:+.1%}"
        rows.append((name, *direct, f"{added * 1e6:.0f} µs", f"{added / without:.2%}"))
    title = f"One step of a {model.num_parameters():,}-parameter Llama on {BATCH * LENGTH} tokens"
    header = ["", "without", "with", "change", "added to a trivial model", "as a share of the step"]
    print_table(title, header, rows)


if __name__ == "__main__":
    main()
