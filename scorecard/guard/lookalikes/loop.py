"""The plain loop that the look-alikes vary."""

import torch
import torch.nn.functional as F

from scorecard.guard.scripts import toys


def adam(model, watch):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    watch(model, optimizer)
    return optimizer


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, watch, loss=None, batches=None):
    """Train on `loss(batch)`, which by default classifies a table's rows."""
    optimizer = adam(model, watch)
    for batch in toys.epochs(toys.table(112), 2) if batches is None else batches:
        step(optimizer, loss(batch) if loss else F.cross_entropy(model(batch[0]), batch[1]))


def next_token_loss(logits, tokens, ahead=1):
    return F.cross_entropy(logits[:, :-ahead].flatten(0, 1), tokens[:, ahead:].flatten())
