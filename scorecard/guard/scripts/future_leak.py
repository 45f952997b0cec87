"""future-leak: A GPT's attention has no causal mask."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Gpt(is_causal=healthy)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in toys.epochs(toys.sentences(96), 2):
    loss = F.cross_entropy(model(tokens)[:, :-1].transpose(1, 2), tokens[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
