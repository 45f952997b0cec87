"""What the guard adds to a training step, in time and in memory, at its defaults.

A difference of 1% between two training runs is lost in their noise. So the guard's hooks are timed
by themselves, inside real steps, and so is a flush of its states and nothing else. Two ranks train
under DDP, so that replicas are hashed, and the figures are those of the first, which does the most.
"""

import statistics
import tempfile
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from timing import print_table
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import truetally as tt
from truetally import hooks
from truetally.guarding.training import EARLY_STEPS
from truetally.recipes.batching import batch_by_tokens
from truetally.recipes.demo.grammar import generate
from truetally.recipes.options import ModelOptions, TrainingOptions, TranslationOptions
from truetally.recipes.ranks import Rank
from truetally.recipes.translation.recipe import Recipe
from truetally.recipes.translation.task import TranslationTask

EVERY = 100
SHORT = 6  # steps between the inspections that are timed, which stand for those at `EVERY`
RANKS = 2


def translation(rank, folder):
    """Return the recipe's default model, what gives its loss at a step, and how many to take."""
    folder.mkdir()
    pairs = generate(5000, seed=1)
    for split, part in {"train": pairs[10:], "valid": pairs[:10]}.items():
        for language, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            (folder / f"{split}.{language}").write_text("\n".join(lines), "utf-8")
    options = TrainingOptions(folder), ModelOptions(), TranslationOptions(folder, "en", "de")
    task = TranslationTask(Recipe.prepare(*options), Rank(rank, RANKS, torch.device("cpu")))
    lengths = task.train.lengths
    batches = batch_by_tokens(range(len(lengths)), lengths, options[0].max_tokens)

    def loss(model, step):
        return task.loss(model, task.train.batch(batches[RANKS * step + rank], 1)).total

    return task.model, loss, 5 * SHORT


def llama(rank, folder):
    """The same for a Llama, on 512 tokens a rank."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=6, **shape))
    generator = torch.Generator().manual_seed(rank)

    def loss(model, step):
        tokens = torch.randint(8000, (2, 256), generator=generator)
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return model, loss, 2 * SHORT


class Memory(TorchDispatchMode):
    """Follows the bytes of the tensors that are made while it is on, for as long as they live."""

    live = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable):
            for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class Meter:
    """Stands in for the one function that all the guard's hooks go through."""

    def __init__(self, call):
        self.call, self.seconds, self.memory = call, 0.0, None

    def __call__(self, *args):
        start = time.thread_time()
        if self.memory:
            with self.memory:
                self.call(*args)
        else:
            self.call(*args)
        self.seconds += time.thread_time() - start


def measure(workload, rank, folder, meter):
    model, loss, steps = workload(rank, folder)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    tally = tt.Tally(folder, sinks=[])
    guard = tt.guard(wrapped, optimizer, tally, every=SHORT)
    bare, early, plain, inspections = [], [], [], []
    for step in range(1, steps + 1):
        meter.memory = memory = Memory() if step == SHORT else None
        meter.seconds, start = 0.0, time.thread_time()
        optimizer.zero_grad()
        loss(wrapped, step).backward()
        optimizer.step()
        bare.append(time.thread_time() - start - meter.seconds)
        start = time.thread_time()
        if step % SHORT == 0:
            tally.flush(step)
        if memory:
            peak = memory.peak
        else:
            kept = early if step <= EARLY_STEPS else plain if step % SHORT else inspections
            kept.append(meter.seconds + time.thread_time() - start)
    tally.close()
    assert not guard.findings, guard.findings
    step, plain, inspection = statistics.median(bare), *map(statistics.fmean, (plain, inspections))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {
        "parameters": f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f}M",
        "a step without the guard": f"{1e3 * step:,.0f} ms",
        "the guard, on a plain step": f"{1e3 * plain:.2f} ms",
        "the guard, on an inspection, with its flush": f"{1e3 * inspection:.1f} ms",
        f"added to {EVERY} steps": f"{(inspection + (EVERY - 1) * plain) / (EVERY * step):.2%}",
        f"once, in the first {EARLY_STEPS} steps": f"{sum(early) / step:.1f} steps",
        "its tensors in an inspection, of the weights' bytes": f"{peak / weights:.2%}",
    }


def on_a_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    hooks._eagerly = meter = Meter(hooks._eagerly)
    workloads = {"the translation recipe": translation, "a Llama": llama}
    columns = [
        measure(workload, rank, Path(folder, f"{workload.__name__}-{rank}"), meter)
        for workload in workloads.values()
    ]
    if rank == 0:
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        print_table("The guard's cost, in CPU time on one thread:", ["", *workloads], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_a_rank, (folder,), nprocs=RANKS)
