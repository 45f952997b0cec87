"""unregistered-layer: An MLP keeps its hidden layers in a Python list."""

import torch
import torch.nn.functional as F
import toys
from torch import nn

healthy = toys.start()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(20, 20) for _ in range(2)]
        self.hidden, self.head = nn.ModuleList(hidden) if healthy else hidden, nn.Linear(20, 3)

    def forward(self, x):
        for layer in self.hidden:
            x = layer(x).relu()
        return self.head(x)


model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in toys.epochs(toys.table(96), 2):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
