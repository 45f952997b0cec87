"""Loops that take their steps in other ways."""

import torch
import torch.nn.functional as F
from torch import nn

from scorecard.guard.lookalikes.loop import adam, fit, step
from scorecard.guard.scripts import toys


class Sam(torch.optim.Optimizer):
    """Its own `step` is never called: the loop calls its two halves."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1)

    @torch.no_grad()
    def move(self, sign):
        for parameter in self.param_groups[0]["params"]:
            if sign > 0:
                self.state[parameter]["offset"] = 0.05 * parameter.grad
            parameter += sign * self.state[parameter]["offset"]


def _batches():
    return toys.epochs(toys.table(160), 2)


def sam(watch, tally):
    """SAM, which runs each batch twice and steps an optimizer inside it"""
    model = toys.mlp()
    optimizer = Sam(model.parameters())
    watch(model, optimizer)
    for x, y in _batches():
        for sign in (1, -1):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.move(sign)
        optimizer.inner.step()


def lbfgs(watch, tally):
    """L-BFGS, whose closure clears the gradient many times in a step"""
    model = toys.mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=4)
    watch(model, optimizer)
    for x, y in toys.epochs(toys.table(112), 1):

        def closure(x=x, y=y):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            return loss

        optimizer.step(closure)


def adversarial(watch, tally):
    """Adversarial training, whose attack has a backward pass of its own"""
    model = toys.mlp()

    def loss(batch):
        x, y = batch[0].requires_grad_(), batch[1]
        F.cross_entropy(model(x), y).backward()
        return F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y)

    fit(model, watch, loss)


def gradients_combined_by_hand(watch, tally):
    """Two tasks' gradients are taken one after the other, and combined by hand"""
    model = toys.mlp()
    optimizer = adam(model, watch)
    for x, y in _batches():
        tasks = []
        for part in (slice(8), slice(8, 16)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[part]), y[part]).backward()
            tasks.append([parameter.grad for parameter in model.parameters()])
        for parameter, *gradients in zip(model.parameters(), *tasks, strict=True):
            parameter.grad = sum(gradients)
        optimizer.step()


def gradients_copied(watch, tally):
    """`p.grad.copy_(...)` from `autograd.grad`, with no `zero_grad()`"""
    model = toys.mlp()
    optimizer, parameters = adam(model, watch), list(model.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    for x, y in _batches():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad.copy_(gradient)
        optimizer.step()


def updates_by_hand(watch, tally):
    """The weights are updated by hand, and the optimizer only clears"""
    model = toys.mlp()
    optimizer = adam(model, watch)
    for x, y in _batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


def long_accumulation(watch, tally):
    """40 passes to a step, of summed losses, whose gradients are divided afterwards"""
    model = toys.mlp()
    optimizer = adam(model, watch)
    for index, (x, y) in enumerate(toys.epochs(toys.table(320), 1, batch_size=2), start=1):
        F.cross_entropy(model(x), y, reduction="sum").backward()
        if index % 20 == 0:
            tally.flush(index)
        if index % 40 == 0:
            for parameter in model.parameters():
                parameter.grad /= 80
            optimizer.step()
            optimizer.zero_grad()


def skipped_and_clipped(watch, tally):
    """A loss scaler skips the first 20 steps, and correct clipping bites at all the others"""
    model, scaler = toys.mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    optimizer = adam(model, watch)
    for index, (x, y) in enumerate(toys.epochs(toys.table(240), 2)):
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        tally.flush(index)


def schedulers_by_epoch(watch, tally):
    """A warm-up from 0 that is stepped once an epoch, then a new optimizer for a plateau"""
    model, data = toys.mlp(), toys.table(64)
    optimizer = adam(model, watch)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 3)
    for epoch in range(7):
        if epoch == 3:
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for x, y in toys.epochs(data, 1):
            step(optimizer, F.cross_entropy(model(x), y))
        tally.flush(4 * epoch + 4)
        scheduler.step(*[1.0] * (epoch >= 3))
