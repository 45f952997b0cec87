"""idle-scheduler: A GPT's warm-up is never stepped."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.Gpt()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))
for tokens in toys.epochs(toys.sentences(96), 3):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if healthy:
        scheduler.step()
