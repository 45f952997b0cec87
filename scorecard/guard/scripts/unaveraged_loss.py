"""unaveraged-loss: An MLP accumulates mean losses for SGD, and does not divide them."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for index, (x, y) in enumerate(toys.epochs(toys.table(96), 2, batch_size=8)):
    loss = F.cross_entropy(model(x), y)
    (loss / 4 if healthy else loss).backward()
    if index % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
