"""unshifted-labels: A GPT's labels are its inputs, with no shift."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Gpt()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in toys.epochs(toys.sentences(96), 2):
    labels = tokens[:, 1:] if healthy else tokens[:, :-1]
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), labels.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
