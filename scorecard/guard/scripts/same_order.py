"""same-order: A `DistributedSampler` is never told the epoch."""

import torch
import torch.nn.functional as F
import toys
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
)

healthy = toys.start()
data = toys.table(128)
sampler = DistributedSampler(data, num_replicas=2, rank=0)
loader = DataLoader(data, 16, sampler=sampler)
model = toys.mlp()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for epoch in range(3):
    if healthy:
        sampler.set_epoch(epoch)
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
