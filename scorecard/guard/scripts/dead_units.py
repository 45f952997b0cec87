"""dead-units: A rate that is far too high kills a CNN's ReLUs."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.cnn()
optimizer = torch.optim.Adam(model.parameters(), 1e-2 if healthy else 1.0)
for x, y in toys.epochs(toys.images(160), 4):
    loss = F.cross_entropy(model(x / 255), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
