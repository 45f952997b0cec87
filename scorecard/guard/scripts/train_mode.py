"""train-mode: An MLP is validated with its dropout on."""

import torch
import torch.nn.functional as F
import toys
from torch.utils.data import (
    DataLoader,
)

healthy = toys.start()
train, valid = DataLoader(toys.table(128), 16, shuffle=True), DataLoader(toys.table(48), 16)
model = toys.mlp(dropout=0.3)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(3):
    model.train()
    for x, y in train:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if healthy:
        model.eval()
    with torch.no_grad():
        print(sum(F.cross_entropy(model(x), y).item() for x, y in valid) / len(valid))
