"""Models that are in one mode or the other on purpose, or are only partly used."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
)

from scorecard.guard.lookalikes.loop import adam, fit, step
from scorecard.guard.scripts import toys


def gan(watch, tally):
    """A GAN: fakes without gradients, real and fake passes, the critic in the generator's turn"""
    generator, critic = toys.mlp(20, dropout=0.1), toys.mlp(1, dropout=0.1)
    optimizers = [torch.optim.Adam(part.parameters()) for part in (generator, critic)]
    watch([generator, critic], optimizers)
    for real, _ in toys.epochs(toys.table(112), 2):
        with torch.no_grad():
            fake = generator(torch.randn(16, 20))
        optimizers[1].zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(fake)).mean().backward()
        optimizers[1].step()
        step(optimizers[0], F.softplus(-critic(generator(torch.randn(16, 20)))).mean())


def pseudo_labels(watch, tally):
    """Pseudo-labels for a second loader's rows, made in training mode"""
    model, unlabelled = toys.mlp(dropout=0.1), toys.epochs(toys.table(112), 2)

    def loss(batch):
        rows, _ = next(unlabelled)
        with torch.no_grad():
            guesses = model(rows).argmax(1)
        return F.cross_entropy(model(torch.cat([batch[0], rows])), torch.cat([batch[1], guesses]))

    fit(model, watch, loss)


def update_bn(watch, tally):
    """`update_bn` on other data, between epochs"""
    model = nn.Sequential(nn.BatchNorm1d(20), toys.mlp(dropout=0.1))
    optimizer, data, other = adam(model, watch), toys.table(112), DataLoader(toys.table(48), 16)
    for _ in range(2):
        for x, y in toys.epochs(data, 1):
            step(optimizer, F.cross_entropy(model(x), y))
        torch.optim.swa_utils.update_bn(other, model)


def monte_carlo_dropout(watch, tally):
    """Monte Carlo dropout in validation, by a layer and by `F.dropout(training=True)`"""

    class Net(nn.Sequential):
        def forward(self, x):
            return self[0](F.dropout(x, 0.1, training=True))

    model = Net(toys.mlp(dropout=0.1))
    fit(model, watch)
    model.eval()[0][2].train()
    with tally.phase("valid"), torch.no_grad():
        for x, y in toys.epochs(toys.table(32), 2):
            tally.loss("loss", F.cross_entropy(model(x), y), weight=len(y))


def vae(watch, tally):
    """A VAE, which samples in evaluation mode too, from torch's generator and from Python's"""

    class Vae(nn.Sequential):
        def forward(self, x):
            mean, spread = self[0](x).chunk(2, 1)
            return self[1](mean + random.random() * spread.exp() * torch.randn_like(mean))

    model = Vae(toys.mlp(8), nn.Linear(4, 20))
    fit(model, watch, lambda batch: F.mse_loss(model(batch[0]), batch[0]))


def frozen_backbone(watch, tally):
    """A frozen backbone and frozen batch norm in evaluation mode, under a head that trains"""
    backbone = toys.mlp(20, dropout=0.1).requires_grad_(False).eval()
    fit(nn.Sequential(backbone, nn.BatchNorm1d(20).eval(), toys.mlp(dropout=0.1)), watch)


def policy_in_eval(watch, tally):
    """A policy that acts and learns in evaluation mode"""
    model = toys.mlp(dropout=0.1).eval()
    optimizer = adam(model, watch)
    for _ in range(6):
        states = torch.randn(16, 20)
        with torch.no_grad():
            actions = torch.stack([model(state).softmax(0).multinomial(1) for state in states])
        for _ in range(2):
            step(
                optimizer, -(model(states).log_softmax(1).gather(1, actions) * states[:, :1]).mean()
            )


def unused_pooler(watch, tally):
    """BERT's pooler runs, and its output goes nowhere"""
    model, batches = toys.bert().train(), toys.epochs(toys.sentences(112), 2)
    fit(model, watch, lambda x: F.cross_entropy(model(x)[0][:, 0], x[:, 0] % 2), batches)


def unused_output(watch, tally):
    """A second head runs, and the loss leaves its output out"""

    class Heads(nn.Sequential):
        def forward(self, x):
            return [head(x) for head in self]

    model = Heads(toys.mlp(), toys.mlp())
    fit(model, watch, lambda batch: F.cross_entropy(model(batch[0])[0], batch[1]))


def progressive_growing(watch, tally):
    """Progressive growing, whose later blocks are idle for 110 steps"""

    class Growing(nn.Sequential):
        depth = 1

        def forward(self, x):
            return sum(block(x) for block in list(self)[: self.depth])

    model = Growing(nn.Linear(20, 3), nn.Linear(20, 3))
    optimizer = adam(model, watch)
    for index, (x, y) in enumerate(toys.epochs(toys.table(320), 6)):
        model.depth = 1 + (index >= 110)
        step(optimizer, F.cross_entropy(model(x), y))
        if index % 10 == 0:
            tally.flush(index)


def partial_loads(watch, tally):
    """Loads of an adapter alone and of all but the head, and a second try with other keys"""
    model, saved = toys.mlp(), toys.mlp().state_dict()
    optimizer = adam(model, watch)
    model.load_state_dict({f"module.{key}": value for key, value in saved.items()}, strict=False)
    model.load_state_dict({"0.bias": saved["0.bias"]}, strict=False)
    model.load_state_dict({key: saved[key] for key in list(saved)[:-2]}, strict=False)
    for x, y in toys.epochs(toys.table(112), 1):
        step(optimizer, F.cross_entropy(model(x), y))


def stateful_forward(watch, tally):
    """A forward pass that counts, prints, keeps a queue and draws from a generator of its own"""

    class Stateful(nn.Sequential):
        def forward(self, x):
            self.calls += 1
            self.queue.append(x.mean())
            self.total += x.sum()
            print(self.calls)
            return self[0](x * self.random.random() + sum(self.queue) + self.total / self.calls)

    model = Stateful(toys.mlp())
    model.calls, model.queue, model.random = 0, [], random.Random(0)
    model.register_buffer("total", torch.zeros(()))
    fit(model, watch)
