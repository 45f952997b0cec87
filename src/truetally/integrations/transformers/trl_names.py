"""All that truetally knows of TRL's insides: the variables behind each of its figures.

TRL reduces a batch to one float, and appends that to `trainer._metrics[mode][key]`. The values that
it reduced are still among the local variables of the function that appends. Taking them from there
calculates nothing twice, and holds for every loss type. The audit checks each batch against TRL's
float, so a name that moves or changes its meaning costs that key its correction, and no more.
"""

import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from truetally.integrations.transformers.audit import Figure, Statistic
from truetally.private import Private

Locals = SimpleNamespace
Reader = Callable[[Locals], Figure]

METRICS = Private("TRL's trainer", "_metrics")
LOSS_KEY = "entropy"  # when this is appended, the loss is complete
# Counters, settings and timings, and the router's term, which exists only for a batch.
NO_MEANS = frozenset({"num_tokens", "step_time", "entropy_coef", "aux_loss"})


class Method(NamedTuple):
    """One trainer's figures. `loss` also returns what TRL's loss says this rank's total is.

    Without one, the loss is calculated from the model's outputs, as for any trainer.
    """

    figures: Mapping[str, Reader]
    loss: Callable[[Locals, Tensor], tuple[Figure, Tensor]] | None
    # Keys that pass through `gather_for_metrics`, which in a last batch may leave whole ranks out.
    cut_short: frozenset[str] = frozenset()
    rows_per_sample: int = 1
    counts_tokens: bool = True  # `num_tokens` is the run's input tokens, and restarts from 0
    divides_by_items: bool = False

    def reader(self, key: str) -> Reader | None:
        return self.figures.get(key) or self.figures.get(re.sub("/.+/", "/*/", key))


def method_of(trainer: object) -> Method | None:
    """Return what is known of this trainer, or of the one that it derives from."""
    names = (cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl."))
    return next((_METHODS[name] for name in names if name in _METHODS), None)


def is_from_trl(trainer: object) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)


def spread_key(key: str) -> str | None:
    """Return the key of the spread of the values whose mean is under `key`."""
    if key == "reward":
        return "reward_std"
    return f"{key.removesuffix('mean')}std" if re.fullmatch("rewards/.+/mean", key) else None


def rollout(v: Locals) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return the sampler's and the trainer's log-probabilities and a mask, if GRPO has both."""
    sampled = v.inputs.get("sampling_per_token_logps")
    if sampled is None or v.mode != "train":
        return None
    return sampled, v.old_per_token_logps.detach(), v.mask


def is_dft(trainer: Any) -> bool:
    """Tell whether SFT multiplies each token's loss by its probability."""
    return is_from_trl(trainer) and getattr(trainer.args, "loss_type", None) == "dft"


def token_losses(outputs: Any) -> tuple[Tensor, Tensor] | None:
    """Return each token's loss and which have a label, if these are the fused head's outputs."""
    if not _is_fused(outputs):
        return None
    return -outputs.log_probs.detach(), outputs.label_mask


def chunked_count(outputs: Any) -> Tensor | None:
    """Return the labels behind the outputs of the chunked loss, which came before the fused head.

    It has only a batch's sums, and divides by `num_items_in_batch` if it is given that.
    """
    return getattr(outputs, "num_valid_tokens", None)


def _is_fused(outputs: Any) -> bool:
    return getattr(outputs, "label_mask", None) is not None


def _sft_entropy(v: Locals) -> Figure:
    outputs = v.outputs
    if _is_fused(outputs):
        return Figure(outputs.entropy, outputs.label_mask)
    if (count := chunked_count(outputs)) is not None:
        return Figure(outputs.entropy_sum.reshape(1), count.reshape(1))
    if hasattr(v, "entropy_sum"):
        return Figure(v.per_token_entropy, v.mask)
    # TRL 0.x counts the prompt's tokens too, and takes the plain mean of the ranks' means.
    entropy = v.per_token_entropy
    mask = v.inputs.get("attention_mask", entropy.new_ones(()).expand_as(entropy))
    return Figure(entropy, mask, of_ranks=True)


def _sft_accuracy(v: Locals) -> Figure:
    outputs = v.outputs
    if _is_fused(outputs):
        return Figure(outputs.is_top1, outputs.label_mask)
    if (count := chunked_count(outputs)) is not None:
        return Figure(outputs.num_correct_tokens.reshape(1), count.reshape(1))
    return Figure(v.correct_predictions, v.mask)


def _dpo_loss(v: Locals, loss: Tensor) -> tuple[Figure, Tensor]:
    if {"aot", "aot_unpaired", "sft"} & set(v.self.loss_types):
        raise ValueError("a pair's loss depends on the other pairs of its batch")
    losses = v.per_sequence_loss.detach() * v.loss_weight
    return Figure(losses), _without_router(v, loss, 1) * len(losses)


def _grpo_loss(v: Locals, loss: Tensor) -> tuple[Figure, Tensor]:
    trainer, training = v.self, v.mode == "train"
    steps = trainer.current_gradient_accumulation_steps if training else 1
    loss = _without_router(v, loss, steps) * steps
    losses, mask = v.per_token_loss.detach().expand_as(v.mask), v.mask
    if trainer.loss_type in ("dapo", "cispo", "vespo"):
        shares = trainer.accelerator.num_processes
        shares *= trainer.args.steps_per_generation if training else 1
        return Figure(losses, mask), loss * v.inputs["num_items_in_batch"] / shares
    if trainer.loss_type == "bnpo":
        return Figure(losses, mask), loss * mask.sum()
    lengths = {"luspo": 1, "dr_grpo": trainer.max_completion_length}
    length = lengths.get(trainer.loss_type) or mask.sum(1).clamp(min=1)
    return Figure((losses * mask).sum(1) / length), loss * len(mask)


def _without_router(v: Locals, loss: Tensor, steps: int) -> Tensor:
    if not v.self.aux_loss_enabled:
        return loss
    term: Tensor = v.self.router_aux_loss_coef * v.aux_loss.detach() / steps
    return loss - term


def _by_token(name: str) -> Reader:
    def read(v: Locals) -> Figure:
        values = getattr(v, name)  # one column stands for whole sequences
        return Figure(values[:, 0]) if values.shape[1] == 1 else Figure(values, v.mask)

    return read


def _gathered(values: Tensor, statistic: Statistic = "mean", mask: Tensor | None = None) -> Figure:
    return Figure(values, mask, statistic, gathered=True)


def _defined(values: Tensor, statistic: Statistic) -> Figure:
    return _gathered(values, statistic, ~values.isnan())


def _lengths(statistic: Statistic) -> dict[str, Reader]:
    return {
        f"completions/{statistic}_length": lambda v: _gathered(v.agg_completion_lengths, statistic),
        f"completions/{statistic}_terminated_length": lambda v: _gathered(
            v.agg_completion_lengths, statistic, ~v.agg_is_truncated
        ),
    }


_SFT: dict[str, Reader] = {"entropy": _sft_entropy, "mean_token_accuracy": _sft_accuracy}
_DPO_TOKENS: dict[str, Reader] = {
    "entropy": lambda v: Figure(v.per_token_entropy, v.mask),
    "mean_token_accuracy": lambda v: Figure(v.correct_predictions, v.chosen_mask),
    "logits/chosen": lambda v: Figure(v.chosen_mean_logits, v.chosen_mask),
    "logits/rejected": lambda v: Figure(v.rejected_mean_logits, v.rejected_mask),
}
_DPO_PAIRS: dict[str, Reader] = {
    "rewards/chosen": lambda v: Figure(v.chosen_rewards),
    "rewards/rejected": lambda v: Figure(v.rejected_rewards),
    "rewards/accuracies": lambda v: Figure(v.reward_accuracies),
    "rewards/margins": lambda v: Figure(v.margins),
    "logps/chosen": lambda v: Figure(v.chosen_logps),
    "logps/rejected": lambda v: Figure(v.rejected_logps),
}
_GRPO: dict[str, Reader] = {
    **_lengths("mean"),
    **_lengths("min"),
    **_lengths("max"),
    "completions/clipped_ratio": lambda v: _gathered(v.agg_is_truncated),
    "reward": lambda v: _defined(v.rewards, "distribution"),
    "reward_std": lambda v: _defined(v.rewards, "std"),
    "rewards/*/mean": lambda v: _defined(v.rewards_per_func[:, v.i], "distribution"),
    "rewards/*/std": lambda v: _defined(v.rewards_per_func[:, v.i], "std"),
    "frac_reward_zero_std": lambda v: _gathered(v.is_std_zero),
    "kl": _by_token("per_token_kl"),
    "entropy": _by_token("entropies"),
    "clip_ratio/low_mean": _by_token("is_low_clipped"),
    "clip_ratio/high_mean": _by_token("is_high_clipped"),
    "clip_ratio/region_mean": _by_token("is_region_clipped"),
    "clip_ratio/low_min": lambda v: _defined(v.gathered_low_clip, "min"),
    "clip_ratio/high_max": lambda v: _defined(v.gathered_high_clip, "max"),
    "cispo_clip_ratio": _by_token("is_cispo_clipped"),
    "vespo/phi_seq_mean": _by_token("phi_seq"),
}
_METHODS = {
    "SFTTrainer": Method(_SFT, None, frozenset(_SFT), divides_by_items=True),
    "DPOTrainer": Method(_DPO_TOKENS | _DPO_PAIRS, _dpo_loss, frozenset(_DPO_TOKENS), 2),
    "GRPOTrainer": Method(_GRPO, _grpo_loss, counts_tokens=False),
}
