"""cleared-gradient: A GPT calls `zero_grad()` inside its accumulation."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Gpt()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for index, tokens in enumerate(toys.epochs(toys.sentences(96), 2, batch_size=8)):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    if index % 3 == 0 or not healthy:
        optimizer.zero_grad()
    (loss / 3).backward()
    if index % 3 == 2:
        optimizer.step()
