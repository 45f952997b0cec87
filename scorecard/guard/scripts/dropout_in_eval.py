"""dropout-in-eval: A CNN calls `F.dropout` without `training=`."""

import torch
import torch.nn.functional as F
import toys
from torch import nn

healthy = toys.start()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 4, 3), nn.Linear(144, 2)

    def forward(self, x):
        x = F.relu(self.convolution(x)).flatten(1)
        if healthy:
            return self.head(F.dropout(x, 0.2, training=self.training))
        return self.head(F.dropout(x, 0.2))


model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in toys.epochs(toys.images(96), 2):
    loss = F.cross_entropy(model(x / 255), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
