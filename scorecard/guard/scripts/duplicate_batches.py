"""duplicate-batches: Two workers each read the whole of an LSTM's stream."""

import torch
import torch.nn.functional as F
import toys
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    get_worker_info,
)

healthy = toys.start()


class Stream(IterableDataset):
    rows = toys.sentences(96)

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if healthy else self.rows)


model = toys.Lstm()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in DataLoader(Stream(), 8, num_workers=2, multiprocessing_context="fork"):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
