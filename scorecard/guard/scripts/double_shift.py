"""double-shift: A Llama is given labels that are shifted already."""

import torch
import toys

healthy = toys.start()
model = toys.llama()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in toys.epochs(toys.sentences(96), 2):
    labels = tokens[:, :-1] if healthy else tokens[:, 1:]
    loss = model(input_ids=tokens[:, :-1], labels=labels.contiguous()).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
