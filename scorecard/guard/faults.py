"""Faults that raise no error. `names` is what the finding has to say."""

import copy

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from scorecard.guard.training import EVERY, WIDTH, WORDS, Model, Training, local

LATER = EVERY + 1  # just after an inspection, which is the longest wait for the next


class Unreduced(Training):
    """`ddp.module(x)` in place of `ddp(x)`"""

    kind, names = "replica-drift", ("embedding.weight", "rank 1")

    def logits(self, tokens, labels):
        return (self.model if self.faulty else self.wrapped)(tokens)


class ClippedOnOneRank(Training):
    """A replicated layer norm is clipped on one tensor-parallel rank"""

    kind, layout, names = "replica-drift", "tp", ("block.norm.weight", "rank 1")

    def update(self):
        if self.faulty and self.rank == 1:
            local(self.model.block.norm.weight.grad).clamp_(-1e-4, 1e-4)
        super().update()


class FlippedBit(Training):
    """One weight's lowest bit flips on one rank"""

    kind, names = "replica-drift", ("head.weight on rank 1",)

    def update(self):
        super().update()
        if self.step == self.begins and self.rank == 1:
            local(self.model.head.weight).view(torch.int32)[3, 5] ^= 1


class HeadReplaced(Training):
    """The head is replaced after the optimizer is made"""

    kind, layout, names = "not-optimized", "single", ("head.weight and head.bias",)

    def backward(self):
        if self.step == self.begins:
            self.model.head = nn.Linear(WIDTH, WORDS)
        super().backward()


class ShardedTooLate(Training):
    """The model is sharded after the optimizer is made"""

    kind, layout, names = "not-optimized", "fsdp", ("embedding.weight", "6 more")

    def build(self):
        self.model, self.scheduler = Model(), None
        self.optimizer = self.make_optimizer()
        self.wrapped = self.parallelize(self.model)


class ReentrantCheckpoint(Training):
    """Reentrant checkpointing follows a frozen embedding"""

    kind, layout, names = "no-gradient", "single", ("block.norm.weight",)

    def make_model(self):
        model = Model()
        model.embedding.requires_grad_(False)
        model.reentrant = True
        return model


class StrayDetach(Training):
    """A stray `detach`"""

    kind, layout, names = "no-gradient", "fsdp", ("embedding.weight",)

    def backward(self):
        self.model.detaches = self.faulty
        super().backward()


class RoundedAway(Training):
    """bf16 weights, with Adam at 1e-6 and no master copy"""

    kind, names = "lost-update", ("bfloat16", "%", ".weight")

    def make_model(self):
        return Model().bfloat16()

    def update(self):
        self.optimizer.param_groups[0]["lr"] = 1e-6 if self.faulty else 5e-2
        super().update()


class NeverCleared(Training):
    """`zero_grad` is left out"""

    kind, names = "stale-gradient", ("Step ",)

    def clear(self):
        if not self.faulty:
            super().clear()


class OneSeed(Training):
    """One seed, and no distributed sampler"""

    kind, names = "same-batch", ("ranks 0 and ",)

    def batch(self, step):
        self.data_rank = 0 if self.faulty else self.data_rank
        return super().batch(step)


class FreshLoader(Training):
    """A resume in mid-epoch, with a fresh loader"""

    kind, resumes_after, begins, epoch_began = "data-replay", 15, 16, 1

    @property
    def names(self):
        return (f"from step 16 on are those from step {self.epoch_began} on",)

    def batch(self, step):
        return super().batch(step - self.begins + self.epoch_began if self.faulty else step)


class _Scheduled(Training):
    kind, resumes_after, begins = "resume-reset", 15, 16

    def make_scheduler(self):
        return LambdaLR(self.optimizer, lambda done: min((done + 1) / 8, 8 / (done + 1)))


class SchedulerNotLoaded(_Scheduled):
    """A resume loads no scheduler"""

    names = ("learning rate", "it was 0.005333", "is 0.0025")

    def parts_to_load(self):
        return ["model", "optimizer"]


class OptimizerNotLoaded(_Scheduled):
    """A resume loads no optimizer"""

    names = ("optimizer's state", "15 steps", "taken 0")

    def parts_to_load(self):
        return ["model", "scheduler"]


class LeftInEvaluation(Training):
    """`train()` is not called after validating"""

    kind = "eval-mode"

    @property
    def names(self):
        return f"from step {self.begins} on", "block.dropout"

    def backward(self):
        if self.step == self.begins:
            self.wrapped.eval()
        super().backward()


class AllMasked(Training):
    """The collator masks every label"""

    kind, names = "no-labels", ("100%",)

    def batch(self, step):
        tokens, labels = super().batch(step)
        return tokens, torch.full_like(labels, -100) if self.faulty else labels


class SomeMasked(Training):
    """The collator masks every label of every fourth batch"""

    kind, names, begins = "no-labels", ("29%",), LATER

    def batch(self, step):
        tokens, labels = super().batch(step)
        return tokens, torch.full_like(labels, -100) if self.faulty and step % 4 == 0 else labels

    def logits(self, tokens, labels):
        return self.wrapped(tokens, labels=labels)


class NanLoss(Training):
    """One rank's loss is NaN, once"""

    kind = "nonfinite"

    @property
    def names(self):
        return f"after step {self.begins}.", "on rank 1."

    def loss(self, tokens, labels):
        loss = super().loss(tokens, labels)
        return loss * torch.nan if (self.step, self.rank) == (self.begins, 1) else loss


class InfiniteActivation(NanLoss):
    """One rank's activations overflow, once"""

    def loss(self, tokens, labels):
        factor = torch.inf if (self.step, self.rank) == (self.begins, 1) else 1
        with self.model.block.up.register_forward_hook(lambda _, __, output: output * factor):
            return Training.loss(self, tokens, labels)


class StaleSampler(Training):
    """New weights are never sent to the sampler"""

    kind, names = "stale-rollout", ("KL of",)

    def backward(self):
        if self.step == 1 or not self.faulty:
            self.sampler = copy.deepcopy(self.model).eval()
        tokens, _ = self.batch(self.step)
        with torch.no_grad():
            policy = torch.distributions.Categorical(logits=self.sampler(tokens))
            sampled = policy.sample()
            trained = torch.distributions.Categorical(logits=self.model.eval()(tokens))
        self.model.train()
        if self.guard:
            self.guard.rollout(policy.log_prob(sampled), trained.log_prob(sampled), mask=tokens > 0)
        super().backward()


_AT_ANY_STEP = [
    Unreduced,
    ClippedOnOneRank,
    FlippedBit,
    HeadReplaced,
    StrayDetach,
    RoundedAway,
    NeverCleared,
    OneSeed,
    LeftInEvaluation,
    AllMasked,
    NanLoss,
    InfiniteActivation,
    StaleSampler,
]
_SHARDED = [RoundedAway, NeverCleared, OneSeed, LeftInEvaluation, AllMasked, NanLoss, FreshLoader]

# Each is a class, and what to change in it.
ON_TWO_RANKS = [
    *((fault, {"begins": begins}) for fault in _AT_ANY_STEP for begins in (1, LATER)),
    (SomeMasked, {}),
    (ShardedTooLate, {}),
    (ReentrantCheckpoint, {}),
    (FreshLoader, {}),
    (FreshLoader, {"epoch_began": 9, "guard_comes_first": True}),
    (SchedulerNotLoaded, {}),
    (OptimizerNotLoaded, {"guard_comes_first": True}),
    *((fault, {"layout": "fsdp"}) for fault in [*_SHARDED, OptimizerNotLoaded]),
    (NeverCleared, {"layout": "tp"}),
]
ON_FOUR_RANKS = [
    (FlippedBit, {"layout": "hsdp", "names": ("head.weight on rank 3", "rank 1")}),
    *((fault, {"layout": "fsdp+tp"}) for fault in (ClippedOnOneRank, OneSeed, NeverCleared)),
]
