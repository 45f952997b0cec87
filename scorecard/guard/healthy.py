"""Healthy runs that look like faults."""

import copy
from itertools import chain, islice, repeat

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LambdaLR
from torch.utils.data import DataLoader

from scorecard.guard.training import WIDTH, WORDS, Model, Training


class Plain(Training):
    """Plain training, with a constant attention mask among its inputs"""


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.a = nn.Linear(frozen.in_features, 2, bias=False)
        self.b = nn.Linear(2, frozen.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.frozen(x) + self.b(self.a(x))


class Lora(Training):
    """LoRA on frozen layers, with B at zero"""

    def make_model(self):
        model = Model().requires_grad_(False)
        model.block.up = LowRank(model.block.up)
        return model


class Tied(Training):
    """Tied weights"""

    def make_model(self):
        model = Model()
        model.head.weight = model.embedding.weight
        return model


class SparseRows(Training):
    """A sparse embedding, of which a batch touches few rows"""

    def make_model(self):
        model = Model()
        model.embedding = nn.Embedding(100 * WORDS, WIDTH, sparse=True)
        return model

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), self.rate)


class Experts(nn.ModuleList):
    chosen = 0

    def forward(self, x):
        return self[self.chosen](x)


class RareHead(Training):
    """A head or an expert that only every 15th batch uses"""

    def make_model(self):
        model = Model()
        model.head = Experts(nn.Linear(WIDTH, WORDS) for _ in range(2))
        return model

    def parallelize(self, model):
        return DistributedDataParallel(model, find_unused_parameters=True)

    def backward(self):
        self.model.head.chosen = int(self.step % 15 == 0)
        super().backward()


class OwnExperts(Training):
    """Each rank has experts of its own"""

    def parallelize(self, model):
        own = ["head.weight", "head.bias"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, own)
        return super().parallelize(model)


class ShardedByHand(Training):
    """A classifier that is sharded by hand, beside a backbone under DDP"""

    def parallelize(self, model):
        torch.manual_seed(self.rank)
        model.head = nn.Linear(WIDTH, WORDS)
        model.embedding = DistributedDataParallel(model.embedding)
        model.block = DistributedDataParallel(model.block)
        return model


class FromZeroToZero(Training):
    """bf16 weights, with a rate that starts and ends at 0"""

    rate, steps = 5e-2, 40

    def make_model(self):
        return Model().bfloat16()

    def make_scheduler(self):
        return LambdaLR(self.optimizer, lambda done: min(done / 15, (40 - done) / 25) ** 2)


class CosineRestarts(Training):
    """Cosine restarts, and a resume just as the first cycle ends"""

    resumes_after = 10

    def make_scheduler(self):
        return CosineAnnealingWarmRestarts(self.optimizer, 10)


class Resumed(Training):
    """A resume in mid-epoch that loads everything"""

    resumes_after = 13

    def make_scheduler(self):
        return LambdaLR(self.optimizer, lambda done: min((done + 1) / 8, 8 / (done + 1)))


class Unshuffled(Training):
    """A resume with unshuffled data, at an epoch's end or in a later epoch"""

    epoch = 10
    resumes_after, steps = 20, 35

    def build(self):
        super().build()
        self.loader = DataLoader([Training.batch(self, i) for i in range(self.epoch)], None)
        epochs = chain.from_iterable(repeat(self.loader))
        self.batches = islice(epochs, self.step % self.epoch, None)

    def batch(self, step):
        return next(self.batches)


class Accumulated(Training):
    """Accumulation under `no_sync`, with gradients zeroed in place after the forward pass"""

    def parallelize(self, model):
        return DistributedDataParallel(model, gradient_as_bucket_view=True)

    def clear(self):
        pass

    def backward(self):
        with self.wrapped.no_sync():
            loss = self.loss(*self.batch(2 * self.step))
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.data.zero_()
            loss.backward()
        self.loss(*self.batch(2 * self.step + 1)).backward()


class Scaled(Training):
    """fp16 autocast, with steps that the loss scaler skips"""

    fused = False

    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=3)
        return torch.optim.AdamW(self.model.parameters(), self.rate, fused=self.fused)

    def backward(self):
        with torch.autocast("cpu", torch.float16):
            loss = self.loss(*self.batch(self.step))
        self.scaler.scale(loss).backward()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class MasterCopy(Training):
    """bf16 weights at 1e-6, with an fp32 master copy"""

    rate = 1e-6

    def make_model(self):
        return Model().bfloat16()

    def make_optimizer(self):
        self.masters = [p.detach().float().requires_grad_() for p in self.model.parameters()]
        return torch.optim.AdamW(self.masters, self.rate)

    def clear(self):
        self.model.zero_grad()

    def update(self):
        pairs = list(zip(self.model.parameters(), self.masters, strict=True))
        for parameter, master in pairs:
            master.grad = parameter.grad.float()
        super().update()
        for parameter, master in pairs:
            parameter.data.copy_(master)


class KahanSGD(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            owed = self.state[parameter].setdefault("owed", torch.zeros_like(parameter))
            owed -= self.defaults["lr"] * parameter.grad
            before = parameter.clone()
            parameter += owed
            owed -= parameter - before


class Kahan(Training):
    """bf16 weights at 1e-6, with Kahan summation"""

    def make_model(self):
        return Model().bfloat16()

    def make_optimizer(self):
        return KahanSGD(self.model.parameters(), {"lr": 1e-6})


class StochasticSGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            bits = (parameter.float() - self.defaults["lr"] * parameter.grad).view(torch.int32)
            bits += torch.randint_like(bits, 1 << 16)
            parameter.copy_((bits & -(1 << 16)).view(torch.float32))


class StochasticRounding(Kahan):
    """bf16 weights at 1e-6, with stochastic rounding"""

    def make_optimizer(self):
        return StochasticSGD(self.model.parameters(), 1e-6)


class TwoOptimizers(Training):
    """One optimizer for the matrices, as Muon is used, and AdamW for the rest"""

    def make_optimizer(self):
        matrices = [p for p in self.model.block.parameters() if p.ndim == 2]
        rest = [p for p in self.model.parameters() if all(p is not m for m in matrices)]
        return [getattr(torch.optim, "Muon", torch.optim.SGD)(matrices), torch.optim.AdamW(rest)]

    def clear(self):
        self.model.zero_grad()

    def update(self):
        for optimizer in self.optimizer:
            optimizer.step()


class Adversarial(Training):
    """A GAN, whose generator leaves gradients in the discriminator"""

    layout = "single"

    def build(self):
        parts = {"generator": Model(), "critic": nn.Linear(WORDS, 1)}
        self.model = self.wrapped = nn.ModuleDict(parts)
        self.optimizer = [torch.optim.Adam(part.parameters()) for part in parts.values()]
        self.scheduler = None

    def clear(self):
        self.optimizer[1].zero_grad()

    def backward(self):
        self.fake = self.model.generator(self.batch(self.step)[0])
        real = self.model.critic(torch.randn_like(self.fake))
        (self.model.critic(self.fake.detach()) - real).sigmoid().mean().backward()

    def update(self):
        self.optimizer[1].step()
        if self.step % 2 == 0:
            self.optimizer[0].zero_grad()
            self.model.critic(self.fake).neg().sigmoid().mean().backward()
            self.optimizer[0].step()


class BatchNorm(Training):
    """Batch norm, whose buffers differ between ranks, or which is frozen on purpose"""

    frozen = False

    def make_model(self):
        model = Model()
        model.block.dropout = nn.BatchNorm1d(6).train(not self.frozen)
        return model


class Checkpointed(Training):
    """Activation checkpointing under bf16 autocast"""

    reentrant = False

    def backward(self):
        self.model.reentrant = self.reentrant
        with torch.autocast("cpu", torch.bfloat16):
            loss = self.loss(*self.batch(self.step))
        loss.backward()


class Validated(Training):
    """Validation on one batch for all ranks, without `no_grad`, and a copy of the model"""

    def backward(self):
        self.model.eval()
        for model in (self.model, copy.deepcopy(self.model)):
            model(torch.full((2, 6), self.step % WORDS))
        self.model.train()
        super().backward()


class OwnReplicas(Training):
    """Replicas that step on their own, with `replicas=False`"""

    guard_options = (("replicas", False),)

    def parallelize(self, model):
        return model


class Closure(Training):
    """The optimizer runs the passes, in a closure"""

    def backward(self):
        pass

    def update(self):
        self.optimizer.step(closure=super().backward)


ON_TWO_RANKS = [
    *((Plain, {"layout": layout}) for layout in ("single", "ddp", "fsdp", "tp")),
    *((run, {}) for run in (Lora, Tied, SparseRows, RareHead, OwnExperts, FromZeroToZero)),
    *((run, {}) for run in (CosineRestarts, Resumed, Accumulated, MasterCopy, Kahan)),
    *((run, {}) for run in (StochasticRounding, TwoOptimizers, Adversarial, Validated)),
    *((run, {}) for run in (OwnReplicas, Closure, ShardedByHand)),
    *((Unshuffled, {"resumes_after": step}) for step in (10, 20, 23)),
    *((Scaled, {"fused": fused}) for fused in (False, True)),
    *((BatchNorm, {"frozen": frozen}) for frozen in (False, True)),
    *((Checkpointed, {"reentrant": reentrant}) for reentrant in (False, True)),
    *((run, {"layout": "fsdp"}) for run in (Checkpointed, Resumed)),
]
ON_FOUR_RANKS = [(Plain, {"layout": layout, "steps": 10}) for layout in ("hsdp", "fsdp+tp")]
