"""What truetally uses of transformers and Accelerate beyond their documented interfaces.

The plain attributes that are read here raise if they have moved. Every figure rests on them, so
the shield then leaves all of them the Trainer's own.
"""

from collections.abc import Sized
from pathlib import Path
from typing import Any, NamedTuple

from accelerate import data_loader
from transformers import Trainer

from truetally.private import Private

_STOCK_TRAINING = "training's figures stay the Trainer's own, and there is no guard"
_NO_STATE = "checkpoints hold no tally_state.json, so train_loss starts anew at a resume"

# The mixin overrides these, which does nothing once the Trainer has stopped calling them.
_TRAINING = [
    Private("Trainer", name, _STOCK_TRAINING)
    for name in ("_inner_training_loop", "_maybe_log_save_evaluate", "get_batch_samples")
]
_SAVE = Private("Trainer", "_save_checkpoint", _NO_STATE)
_OUTPUT_DIR = Private("Trainer", "_get_output_dir", _NO_STATE)
_CHECKPOINT = Private("transformers.trainer_utils", "PREFIX_CHECKPOINT_DIR", _NO_STATE)
DEFAULT_OBJECTIVE = Private(
    "transformers.trainer_utils",
    "default_compute_objective",
    "a search's default objective may add up truetally's keys, so pass compute_objective=",
)


class Epoch(NamedTuple):
    """A loader's `samples`, of which the ranks take `together` at a time."""

    samples: int
    together: int
    is_filled: bool  # the last batches are filled up with repeats


def can_follow_training() -> bool:
    """Tell whether the Trainer has the methods that mark a training and its steps."""
    _SAVE.of(Trainer)  # if it is gone, no later call would come to say so
    return all(name.of(Trainer) for name in _TRAINING)


def checkpoint_folder(trainer: Trainer, trial: Any) -> Path | None:
    """Return where this step's checkpoint goes, if the Trainer still says so."""
    find = _OUTPUT_DIR.of(trainer)
    prefix = find and _CHECKPOINT.get()
    return Path(find(trial), f"{prefix}-{trainer.state.global_step}") if prefix else None


def parallel_sizes(trainer: Any) -> tuple[int, int]:
    """Return how many tensor-parallel and context-parallel ranks are handed each batch."""
    if trainer.args.world_size == 1:
        return 1, 1
    if hasattr(trainer, "get_cp_size"):
        return trainer.get_tp_size(), trainer.get_cp_size()
    config = getattr(trainer.accelerator, "parallelism_config", None)  # before transformers 5
    return trainer.get_tp_size(), 1 if config is None else config.cp_size


def batches_in_step(trainer: Any) -> int:
    """Return how many batches this optimizer step has. An epoch's last may have fewer."""
    usual = trainer.args.gradient_accumulation_steps
    return getattr(trainer, "current_gradient_accumulation_steps", usual)  # type: ignore[no-any-return]


def training_loader(trainer: Trainer) -> Any:
    """Return the loader that is being read, if it is one of Accelerate's."""
    return trainer.accelerator.gradient_state.active_dataloader


def is_at_end(loader: Any) -> bool:
    """Tell whether a loader of Accelerate's has given its last batch."""
    kinds = data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher
    return isinstance(loader, kinds) and bool(loader.end_of_dataloader)


def dispatched_remainder(loader: Any) -> int | None:
    """Return the real samples of all last batches, if the first rank reads for all."""
    return loader.remainder if isinstance(loader, data_loader.DataLoaderDispatcher) else None


def is_sharded_stream(loader: Any) -> bool:
    """Tell whether each rank reads a whole `IterableDataset`, and keeps its own share."""
    return isinstance(loader.dataset, data_loader.IterableDatasetShard)


def epoch_of(loader: Any) -> Epoch | None:
    """Describe a loader whose batch sampler has one batch size and a known length.

    Its own `remainder` is wrong under a sampler that repeats, as GRPO's does.
    """
    sampler, shards, is_filled = getattr(loader, "batch_sampler", None), 1, False
    while hasattr(sampler, "batch_sampler"):  # the ranks wrap it, and so does a resume
        if isinstance(sampler, data_loader.BatchSamplerShard):
            shards = 1 if sampler.split_batches else sampler.num_processes
            is_filled = sampler.even_batches and not sampler.drop_last
        sampler = sampler.batch_sampler  # type: ignore[union-attr]
    size, samples = getattr(sampler, "batch_size", None), getattr(sampler, "sampler", None)
    samples = samples if isinstance(samples, Sized) else getattr(loader, "dataset", None)
    if not size or not isinstance(samples, Sized) or dispatched_remainder(loader) is not None:
        return None
    return None if is_sharded_stream(loader) else Epoch(len(samples), size * shards, is_filled)
