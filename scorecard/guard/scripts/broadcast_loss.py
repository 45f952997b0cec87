"""broadcast-loss: An MLP's predictions of shape (N, 1) meet targets of shape (N,)."""

import torch
import torch.nn.functional as F
import toys

healthy = toys.start()
model = toys.mlp(outputs=1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in toys.epochs(toys.table(96), 2):
    loss = F.mse_loss(model(x).squeeze(1) if healthy else model(x), y.float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
