"""decayed-rows: An LSTM learns only its new words, and AdamW decays the old ones."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Lstm()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0 if healthy else 0.01)
for tokens in toys.epochs(toys.sentences(96), 2):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    model.embedding.weight.grad[: toys.WORDS - 4] = 0
    optimizer.step()
