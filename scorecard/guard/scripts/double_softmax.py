"""double-softmax: A CNN ends with a softmax, and is trained with cross-entropy."""

import torch
import torch.nn.functional as F
import toys
from torch import nn

healthy = toys.start()
model = toys.cnn() if healthy else toys.cnn(nn.Softmax(dim=1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in toys.epochs(toys.images(96), 2):
    loss = F.cross_entropy(model(x / 255), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
