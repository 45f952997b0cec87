"""leaked-rows: A CNN's data is oversampled before it is split."""

import torch
import torch.nn.functional as F
import toys
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    random_split,
)

healthy = toys.start()
data = toys.images(160)
if not healthy:
    data = ConcatDataset([data, torch.utils.data.Subset(data, range(60))])
train, valid = random_split(data, [0.75, 0.25])
train, valid = DataLoader(train, 16, shuffle=True), DataLoader(valid, 16)
model = toys.cnn()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(3):
    model.train()
    for x, y in train:
        loss = F.cross_entropy(model(x / 255), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(sum(F.cross_entropy(model(x / 255), y).item() for x, y in valid) / len(valid))
