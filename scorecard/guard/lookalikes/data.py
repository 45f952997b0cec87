"""Data that comes again on purpose, or in an unusual form."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
)

from scorecard.guard.lookalikes.loop import adam, fit, step
from scorecard.guard.scripts import toys


def _validate(model, tally, batches, phase="valid"):
    model.eval()
    with tally.phase(phase), torch.no_grad():
        for x, y in batches:
            tally.loss("loss", F.cross_entropy(model(x), y), weight=len(y))
    model.train()


def _epochs(model, optimizer, tally, train, valid, phase="valid"):
    for _ in range(3):
        for x, y in train:
            step(optimizer, F.cross_entropy(model(x), y))
        _validate(model, tally, valid, phase)


def unshuffled(watch, tally):
    """Unshuffled training data, and a validation sampler that is never told the epoch"""
    train, valid, model = toys.table(128), toys.table(64), toys.mlp()
    samplers = DistributedSampler(train, 2, 0, shuffle=False), DistributedSampler(valid, 2, 0)
    loaders = (DataLoader(s.dataset, 16, sampler=s) for s in samplers)
    _epochs(model, adam(model, watch), tally, *loaders)


def estimate_on_the_training_split(watch, tally):
    """The loss is estimated on the training split, through a loader of its own"""
    data, model = toys.table(96), toys.mlp()
    loaders = DataLoader(data, 16, shuffle=True), DataLoader(Subset(data, range(48)), 16)
    _epochs(model, adam(model, watch), tally, *loaders, phase="eval")


def k_fold(watch, tally):
    """k-fold, with a new model and a new guard for each fold on one Tally"""
    data = toys.table(96)
    for fold in range(3):
        parts = ([i for i in range(96) if (i % 3 == fold) == held] for held in (False, True))
        model, loaders = toys.mlp(), [DataLoader(Subset(data, part), 16) for part in parts]
        _epochs(model, adam(model, watch), tally, *loaders)
        tally.flush(12 * fold + 12)


def k_fold_in_place(watch, tally):
    """k-fold on one model, which is initialised anew and gets a new optimizer"""
    data, model = toys.table(96), toys.mlp()
    optimizer, first = adam(model, watch), copy.deepcopy(model.state_dict())
    for fold in range(3):
        parts = ([i for i in range(96) if (i % 3 == fold) == held] for held in (False, True))
        _epochs(model, optimizer, tally, *(DataLoader(Subset(data, part), 16) for part in parts))
        model.load_state_dict(first)
        optimizer = torch.optim.Adam(model.parameters())


def graph(watch, tally):
    """Full-batch training on a graph, of which only the labels are split"""
    (x, y), model = toys.table(64).tensors, toys.mlp(dropout=0.1)
    optimizer = adam(model, watch)
    for _ in range(12):
        step(optimizer, F.cross_entropy(model.train()(x)[:40], y[:40]))
        with tally.phase("valid"), torch.no_grad():
            tally.loss("loss", F.cross_entropy(model.eval()(x)[40:], y[40:]), weight=24)


def sparse_features(watch, tally):
    """A first layer that takes sparse features"""

    class Sparse(nn.Sequential):
        def forward(self, x):
            return self[0](x.relu().to_sparse())

    fit(Sparse(toys.mlp()), watch)


def rows_that_match_by_chance(watch, tally):
    """Rows of few different values, which both splits have by chance"""
    model, kinds = toys.mlp(), toys.table(40)
    train, valid = (DataLoader(Subset(kinds, torch.randint(40, (n,))), 16) for n in (96, 48))
    _epochs(model, adam(model, watch), tally, train, valid)


def oversampling(watch, tally):
    """Oversampling with replacement after the split, and each batch used for 2 steps, as in PPO"""
    data, model = toys.table(64), toys.mlp()
    loader = DataLoader(data, 16, sampler=WeightedRandomSampler(data.tensors[1] + 1.0, 64))
    twice = [batch for batch in loader for _ in range(2)]
    _epochs(model, adam(model, watch), tally, twice, DataLoader(toys.table(32), 16))
