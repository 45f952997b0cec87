"""raw-inputs: A CNN gets pixels from 0 to 255."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.cnn()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for x, y in toys.epochs(toys.images(96), 2):
    loss = F.cross_entropy(model(x / 255 if healthy else x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
