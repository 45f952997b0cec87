"""batch-first: An LSTM classifier is made without `batch_first=True`."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Lstm(batch_first=healthy, outputs=2)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in toys.epochs(toys.sentences(96), 2):
    loss = F.cross_entropy(model(tokens)[:, -1], tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
