"""no-step: An LSTM's loop never calls `optimizer.step()`."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Lstm()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in toys.epochs(toys.sentences(160), 2):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    if healthy:
        optimizer.step()
