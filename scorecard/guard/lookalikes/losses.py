"""Losses and layers that are unusual on purpose."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.guard.lookalikes.loop import fit, next_token_loss, step
from scorecard.guard.scripts import toys


def log_softmax_twice(watch, tally):
    """`log_softmax` before cross-entropy, with label smoothing"""
    model = nn.Sequential(toys.mlp(), nn.LogSoftmax(1))
    fit(model, watch, lambda batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1))


def soft_targets(watch, tally):
    """A teacher's softmax as the targets, from a teacher that is hidden in a list"""
    model = toys.mlp()
    model.teachers = [toys.mlp().requires_grad_(False)]
    fit(model, watch, lambda b: F.cross_entropy(model(b[0]), model.teachers[0](b[0]).softmax(1)))


def pairwise_differences(watch, tally):
    """Differences between all pairs, broadcast on purpose"""
    model = toys.mlp(1)

    def loss(batch):
        scores, targets = model(batch[0]), batch[1].float()[:, None]
        spread = (scores - scores.T).square().mean()
        return F.mse_loss(scores - scores.T, targets - targets.T) + 0.01 * spread

    fit(model, watch, loss)


def contrastive(watch, tally):
    """Contrastive logits, with a temperature that only the optimizer holds"""
    model, temperature = toys.mlp(8), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), temperature])
    watch(model, optimizer)
    for x, _ in toys.epochs(toys.table(112), 2):
        logits = model(x) @ model(x + 0.1 * torch.randn_like(x)).T * temperature
        step(optimizer, F.cross_entropy(logits, torch.arange(len(x))))


def margin_that_is_met(watch, tally):
    """A margin loss that falls to exactly 0"""
    model, (x, y) = toys.mlp(), toys.table(16).tensors
    fit(model, watch, lambda _: F.multi_margin_loss(model(x), y), range(70))


def idle_experts(watch, tally):
    """An expert whose gate is 0, and an adapter whose second layer stays near 0"""

    class Gated(nn.Sequential):
        def forward(self, x):
            return self[0](x) + 0 * self[1](x) + self[2](x)

    model = Gated(toys.mlp(), toys.mlp(), toys.mlp())
    nn.init.zeros_(model[2][-1].weight)
    fit(model, watch)


def pixels_scaled_inside(watch, tally):
    """A CNN that divides its pixels by 255 inside `forward`"""

    class Scaling(nn.Sequential):
        def forward(self, x):
            return self[0](x / 255)

    fit(Scaling(toys.cnn()), watch, batches=toys.epochs(toys.images(112), 2))


def rows_that_no_batch_uses(watch, tally):
    """AdamW on an embedding with unused rows, and frozen rows that are restored at each step"""
    model = toys.Lstm()
    optimizer, weight = torch.optim.AdamW(model.parameters()), model.embedding.weight
    watch(model, optimizer)
    frozen = weight[:20].detach().clone()
    for tokens in toys.epochs(toys.sentences(112) % 40, 1):
        optimizer.zero_grad()
        next_token_loss(model(tokens), tokens).backward()
        weight.grad[:20] = 0
        optimizer.step()
        weight.data[:20] = frozen
