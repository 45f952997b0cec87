"""scaled-clipping: An MLP's gradients are clipped before `unscale_`."""

import torch
import torch.nn.functional as F
import toys
from torch import nn

healthy = toys.start()
model, scaler = toys.mlp(), torch.amp.GradScaler("cpu")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in toys.epochs(toys.table(96), 2):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if healthy:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
